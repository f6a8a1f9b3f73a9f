"""What the families of counts share. Their log-likelihoods are all linear in the counts, so sparse rows stay sparse."""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
import scipy
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, divide, lift, matmul, module_of
from jbayes.data.counting import MISSING, VALUES, Counting, CountSummary
from jbayes.data.summary import Needs, Summary
from jbayes.densities.family import Family, check_not_stacked
from jbayes.densities.fitter import SHRINKAGE, SMOOTHING, SMOOTHING_GRID, Fitted, Fitter
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.normal.covariances import grand_mean
from jbayes.densities.reductions import Reduction, to_scores
from jbayes.engine.cells import AnyRows, CellFunction, HostCells, product, row_sums
from jbayes.engine.sparse import WIDE
from jbayes.pytree import Pytree, Static, is_traced


def one_table(leaf: AnyArray, name: str) -> AnyArray:
    check_not_stacked(leaf, 2, name)
    return lift(leaf)[1]


def by_feature_rows(table: Float[AnyArray, "C d"]) -> Float[AnyArray, "d C"]:
    """A copy in which each feature's numbers lie together, as a product with sparse rows reads them."""
    return np.array(table.T, order="C") if isinstance(table, np.ndarray) else table.T


def log_factorial(counts: AnyArray) -> AnyArray:
    return (scipy.special if isinstance(counts, np.ndarray) else jax.scipy.special).gammaln(abs(counts) + 1)


def where_possible(scores: Float[AnyArray, "C T"], x: AnyRows, violation: CellFunction) -> Float[AnyArray, "C T"]:
    """-inf for the rows with a cell whose `violation` is not 0."""
    return module_of(scores).where(row_sums(x, lambda cells: abs(violation(cells))) == 0, scores, -np.inf)


@jax.jit
def has_negative(x: Float[Array, "T d"]) -> Array:
    """For each row. The ONNX export knows this call by its name."""
    return x.clip(max=0).sum(1) != 0


def where_not_negative(scores: Float[AnyArray, "C T"], x: AnyRows) -> Float[AnyArray, "C T"]:
    if isinstance(x, jax.Array):
        return module_of(x).where(has_negative(x), -np.inf, scores)
    if isinstance(x, HostCells) and x.values.min(initial=0) >= 0:
        return scores
    # Terms of one sign cannot cancel, so this takes half the passes of `where_possible`.
    return module_of(scores).where(row_sums(x, lambda cells: cells.clip(max=0)) == 0, scores, -np.inf)


def is_not_negative(x: AnyArray) -> AnyArray:
    return x >= 0


class LogProduct(Pytree):
    """sum_i x_i log(base_i) for each class, with 0 log 0 = 0."""

    logs: Float[AnyArray, "d C"]
    # 1 where the base is 0; None if it is known to be nowhere.
    zeros: Float[AnyArray, "d C"] | None

    def __init__(self, bases: Float[AnyArray, "C d"]) -> None:
        bases = by_feature_rows(bases)
        if is_traced(bases) or not bases.all():
            xp, zeros = module_of(bases), bases == 0
            self.logs, self.zeros = xp.log(xp.where(zeros, 1, bases)), zeros.astype(bases.dtype)
        else:
            self.logs, self.zeros = np.log(bases, out=bases), None

    def __call__(self, x: AnyRows, sums: Any = None) -> Float[AnyArray, "C T"]:
        """With `sums`, the `column_sums`, it is that of 1 - x."""

        def times(table: AnyArray, index: int) -> AnyArray:
            return (product(x, table) if sums is None else sums[index] - product(x, table)).T

        total = times(self.logs, 0)
        return total if self.zeros is None else module_of(total).where(times(self.zeros, 1) > 0, -np.inf, total)

    def column_sums(self) -> tuple[AnyArray, AnyArray | None]:
        return self.logs.sum(0), None if self.zeros is None else self.zeros.sum(0)


class CountKernel(Kernel):
    """Its rows may be sparse, if none of their cells is missing."""

    product: LogProduct
    # The (C, d) table if cells may be missing, and else its (C, 1) sums.
    totals: AnyArray
    relative: Static[bool]

    @classmethod
    def of(cls, table: AnyArray, relative: bool, missing: int) -> Self:
        return cls(LogProduct(table), table if missing else table.sum(1, keepdims=True), relative)

    @property
    def width(self) -> int:
        return 2 * sum(self.product.logs.shape)

    def _observed_total(self, observed: Observed) -> Float[Array, "C #T"]:
        if observed is None:
            return self.totals.sum(1, keepdims=True)
        return matmul(self.totals, observed.T.astype(self.totals.dtype))


class CountFamily(Family):
    """One whose kernel for complete rows takes sparse ones too."""

    def reduction(self, dtype: np.dtype, relative: bool) -> Reduction:
        return to_scores(self.kernel(dtype, relative), self.n_classes, additive=relative)


class Totals(NamedTuple):
    """Each class's rows, its sum of each feature, and the rows in which it measured that. A fit overwrites `sums`."""

    counts: Float[np.ndarray, " C"]
    sums: Float[np.ndarray, "C d"]
    measured: Float[np.ndarray, "C #d"]
    # The features that vary within a class or between them, if that is known.
    varying: np.ndarray | None = None

    @staticmethod
    def of(summary: Summary, key: str | float = VALUES) -> "Totals":
        """`key` is as for `Counting`."""
        own = summary.marginals
        if isinstance(summary, CountSummary):
            return Totals.of_sparse(own.counts, summary.table(key), summary.table(MISSING))
        if key != VALUES:
            raise ValueError("this summary does not hold what `binarize=` needs: make it with the same option")
        varying = own.scatter.any(0) | grand_mean(own.feature_counts, own.means)[1].any(0)
        return Totals(own.counts, own.feature_counts * own.means, own.feature_counts, varying)

    @staticmethod
    def of_sparse(counts: np.ndarray, sums: Any, missing: Any) -> "Totals":
        measured = counts[:, None]
        if missing.nnz:
            measured = measured - missing.toarray()
            measured *= measured > 1e-12 * counts[:, None]
        return Totals(counts, sums.toarray(), measured)

    def centre(self) -> Float[np.ndarray, " d"]:
        """Each feature's mean over all rows."""
        return divide(self.sums.sum(0), self.measured.sum(0))

    def constant(self) -> np.ndarray:
        """The features that never vary. Sums alone show those whose mean is one whole number in every class."""
        if self.varying is not None:
            return ~self.varying
        whole = np.round(centre := self.centre())
        constant = abs(centre - whole) <= 1e-12 * whole
        at = np.flatnonzero(constant & (whole > 0))
        expected = np.broadcast_to(self.measured, self.sums.shape)[:, at] * whole[at]
        constant[at] = np.isclose(self.sums[:, at], expected, 1e-12, 0).all(0)
        return constant

    def completed(self) -> Float[np.ndarray, "C d"]:
        """`sums`, as if no cell were missing. A class that never measured a feature takes the mean of all."""
        if (self.measured == self.counts[:, None]).all():
            return self.sums
        return np.where(self.measured > 0, divide(self.sums, self.measured), self.centre()) * self.counts[:, None]


class CountFitter(Fitter):
    """Unless `shrinkage` is 0, a constant feature gets the same law in every class."""

    grid = SMOOTHING_GRID
    # As for `Needs`.
    support: ClassVar[Any]
    smoothing: float = SMOOTHING
    shrinkage: float | str = SHRINKAGE

    @property
    def summed(self) -> str | float:
        """What it sums, as for `Counting`."""
        return VALUES

    @property
    def needs(self) -> Needs:
        support = self.support if self.summed == VALUES else None
        return Needs(support=support, counting=Counting((self.summed,), support))

    def density(self, totals: Totals, classes: Any) -> tuple[CountFamily, np.ndarray]:
        """The density, and the features that it gives the same law in every class."""
        raise NotImplementedError

    def fit(self, summary: Summary) -> Fitted:
        density, alike = self.density(Totals.of(summary, self.summed), summary.moments.classes)
        if density.n_features < WIDE:
            return Fitted(density, ignored=alike)
        # Most hashed words never occur, which is no news. They change no posterior, unless they are impossible.
        return Fitted(density, unused=alike & (self.smoothing == 0))

    def _smoothed_means(self, totals: Totals, extra_rows: float) -> tuple[np.ndarray, np.ndarray]:
        """(sums + smoothing) / (rows + `extra_rows`), and the constant features, which pool all classes."""
        (_, sums, measured, _), ignored = totals, totals.constant() & (self.shrinkage != 0)

        def rows(counts: np.ndarray) -> np.ndarray:
            return np.where(counts + extra_rows > 0, counts + extra_rows, 1)

        pooled = (sums.sum(0) + self.smoothing) / rows(measured.sum(0))
        sums += self.smoothing
        sums /= rows(measured)
        np.copyto(sums, pooled, where=ignored | (measured == 0))
        return sums, ignored

    def _absent(self, centre: np.ndarray) -> np.ndarray:
        """The counts that are always 0."""
        return (centre == 0) & centre.any() & (self.shrinkage != 0)
