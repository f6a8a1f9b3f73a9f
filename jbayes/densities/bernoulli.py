"""Bernoulli classes."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, namespace, read_only, require, safe_log, traced_dtype
from jbayes.densities.counts import CountFamily, CountFitter, LogProduct, Totals, one_table, where_possible
from jbayes.densities.discrete import grid
from jbayes.densities.family import class_table, sum_observed
from jbayes.densities.fitter import option, within
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.reductions import Reduction
from jbayes.densities.registry import register
from jbayes.engine.cells import AnyRows, each_cell
from jbayes.engine.workers import spans
from jbayes.pytree import Static, is_traced

_PIECE_NUMBERS = 1 << 16
BINARIZE: Any = option(
    None, "A value above this counts as 1, and any other as 0.", "0 or more", lambda b: b is None or within(b, 0)
)


class Bernoulli(CountFamily):
    """Independent features that are 0 or 1.

        p(x|j) = prod_i p[j, i]^x_i (1 - p[j, i])^(1 - x_i)

    Args:
        p: (C, d), the probability of 1.
        binarize: a threshold of 0 or more: a value above it counts as 1, and any other as 0. Without it, a value that
            is neither 0 nor 1 makes its row invalid.

    Raises:
        ValueError: when `p` is not a table of numbers from 0 to 1, or `binarize` is negative.

    Examples:
        >>> import jbayes as jb
        >>> jb.Classifier(jb.Bernoulli([[0.9, 0.5], [0.3, 0.5]])).posterior([1, 0]).round(3)
        array([0.75, 0.25])
    """

    name = "bernoulli"
    p: Annotated[AnyArray, "probability"]
    binarize: Static[float | None]

    def __init__(self, p: Any, binarize: float | None = None) -> None:
        p = class_table(p, "p")
        if not is_traced(p):
            require((p >= 0) & (p <= 1), p, "p", "a probability must be a number from 0 to 1")
        if not BINARIZE.test(binarize):
            raise ValueError(f"binarize is {binarize!r}, but must be {BINARIZE.wanted}")
        self.p, self.binarize = p, None if binarize is None else float(binarize)

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        return sum_observed(self.log_terms(x), observed)

    def log_terms(self, x: Float[Array, " d"]) -> Float[Array, "C d"]:
        x = _binarized(x, self.binarize)
        return safe_log(jnp.where(x == 1, self.p, jnp.where(x == 0, 1 - self.p, 0)))

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in super().arguments().items() if value is not None}

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        return _BernoulliKernel(one_table(self.p, "p"), self.binarize, missing)

    def reduction(self, dtype: np.dtype, relative: bool) -> Reduction:
        return super().reduction(dtype, relative)._replace(additive=False)

    @property
    def _one(self) -> float:
        """The least whole number that counts as 1."""
        return (self.binarize or 0) // 1 + 1.0

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        return jax.random.bernoulli(key, jnp.asarray(self.p)[y], mode="high").astype(traced_dtype(self.p)) * self._one

    def marginal(self, indices: Int[AnyArray, " k"]) -> "Bernoulli":
        return Bernoulli(namespace(self, indices).asarray(self.p)[:, indices], self.binarize)

    def support(self) -> Float[np.ndarray, "n d"]:
        return grid([np.array([[0], [self._one]])] * self.n_features)


def _binarized(cells: AnyArray, threshold: float | None) -> AnyArray:
    return cells if threshold is None else (cells > threshold).astype(cells.dtype)


class _BernoulliKernel(Kernel):
    """For complete rows and 0 < p < 1, `ones` holds the odds, and `constants` the logarithms of a row of zeros."""

    ones: LogProduct
    zeros: LogProduct | None
    constants: Any
    binarize: Static[float | None]

    def __init__(self, p: AnyArray, binarize: float | None, missing: int) -> None:
        self.binarize = binarize
        if missing or is_traced(p) or p.min() == 0 or p.max() == 1:
            self.ones, self.zeros = LogProduct(p), LogProduct(1 - p)
            self.constants = self.zeros.column_sums()
        else:
            self.ones, self.zeros = LogProduct(p), None
            self.constants = np.zeros((len(p), 1))
            # In pieces, since the table may fill much of the memory.
            for span in spans(p.shape[1], _PIECE_NUMBERS // len(p) + 1):
                self.ones.logs[span] -= (logs := np.log1p(-p[:, span])).T
                self.constants[:] += logs.sum(1, keepdims=True)

    @property
    def width(self) -> int:
        return 2 * sum(self.ones.logs.shape)

    def __call__(self, x: AnyRows, observed: Observed = None) -> Float[Array, "C T"]:
        x = each_cell(x, lambda cells: _binarized(cells, self.binarize))
        if self.zeros is None:
            scores = self.ones(x) + self.constants
        else:
            scores = self.ones(x) + (self.zeros(x, self.constants) if observed is None else self.zeros(observed - x))
        return where_possible(scores, x, lambda cells: cells * (1 - cells)) if self.binarize is None else scores


def _is_possible(x: AnyArray) -> AnyArray:
    return (x == 0) | (x == 1)


class BernoulliFitter(CountFitter):
    """p = (ones + smoothing) / (rows + 2 smoothing)."""

    name = "bernoulli"
    support = _is_possible, "a Bernoulli feature must be 0 or 1, unless `binarize=` gives a threshold"
    binarize: float | None = BINARIZE

    @property
    def summed(self) -> str | float:
        return super().summed if self.binarize is None else float(self.binarize)

    def density(self, totals: Totals, classes: Any) -> tuple[Bernoulli, np.ndarray]:
        p, constant = self._smoothed_means(totals, 2 * self.smoothing)
        # Weights that are added in another order may come to a little more.
        return Bernoulli(read_only(np.minimum(p, 1, out=p, where=p < 1 + 1e-9)), self.binarize), constant


register(Bernoulli, BernoulliFitter)
