"""Classes that are each a mixture of normal components."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, lift, parameter, probabilities, safe_log
from jbayes.data.moments import Moments
from jbayes.densities.discrete import draw_categories
from jbayes.densities.evidence import EvidenceKernel, FromComponents, Groups
from jbayes.densities.family import Covariance, Family, Location, ParameterTable, Simplex, by_feature, check_not_stacked
from jbayes.densities.fitter import Fitted, is_count, option
from jbayes.densities.gaussian import Gaussian, distance_kernel
from jbayes.densities.general_mixture import Mixture
from jbayes.densities.kernel import CheckedKernel, Kernel, Observed
from jbayes.densities.normal.climbing import Prior, Stopping, climb, least_rows, race
from jbayes.densities.normal.covariances import Estimated
from jbayes.densities.normal.em import Components, WeightedRows
from jbayes.densities.registry import register
from jbayes.densities.row_fitter import EllipticalFitter, Start
from jbayes.engine.workers import spans
from jbayes.support import limits

# Starts race on at most so many rows, or so many for each component and feature.
_MOST_RACED_ROWS, _RACED_ROWS_EACH = 1000, 20
# Their covariances take at most so many numbers in one race.
_MOST_RACED_NUMBERS = 1 << 18
_SEEDS_TRIED, _LLOYD_STEPS = 3, 6
# Sizes are compared after a rough climb.
_ROUGH, _FINAL = Stopping(30, 1e-4, 1e-4), Stopping(gain=1e-8, creeping_gain=1e-5)


class GaussianMixture(Family):
    """Classes that are each a mixture of normal components.

        p(x|j) = sum_m weights[j, m] N(x; means[j, m], cov[j, m])

    Args:
        weights: (C, M); each row sums to 1. A class with fewer than M components gives the others weight 0.
        means: (C, M, d).
        cov: (C, M, d, d), each symmetric and positive definite.

    Raises:
        ValueError: when the shapes do not match, the weights are not probabilities, or a covariance is not valid.

    Examples:
        >>> import jbayes as jb
        >>> means, cov = [[[-3.0], [3.0]], [[0.0], [0.0]]], [[[[1.0]], [[1.0]]]] * 2
        >>> sides = jb.GaussianMixture([[0.5, 0.5], [1.0, 0.0]], means, cov)
        >>> jb.Classifier(sides).decide([[-3.0], [0.0], [3.0]]).tolist()
        [0, 1, 0]
    """

    name = "gaussian_mixture"
    weights: Simplex
    means: Location
    cov: Covariance

    def __init__(self, weights: Any, means: Any, cov: Any) -> None:
        weights, means, cov = parameter(weights, "weights"), parameter(means, "means"), parameter(cov, "cov")
        if means.ndim != 3 or weights.shape != means.shape[:2] or cov.shape != (*means.shape, means.shape[2]):
            raise ValueError(
                f"weights, means and cov have shapes {weights.shape}, {means.shape} and {cov.shape}, but must be "
                "(C, M), (C, M, d) and (C, M, d, d) for C classes, M components and d features"
            )
        self.weights, self.means, self.cov = probabilities(weights, "weights"), means, cov
        try:
            self.components()
        except ValueError as error:
            raise ValueError(f"counting the components of all classes in one run, {error}") from None

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        terms = self.components().log_prob(x, observed).reshape(self.weights.shape)
        return jax.nn.logsumexp(terms + safe_log(self.weights), axis=1)

    @property
    def n_features(self) -> int:
        return self.means.shape[-1]

    def components(self) -> Gaussian:
        """The components as classes of their own.

        Returns:
            A `Gaussian` of C M classes: the components of the first class, then of the second, and so on.
        """
        check_not_stacked(self.means, 3, "means")
        d = self.n_features
        return self.derived("components", lambda: Gaussian(self.means.reshape(-1, d), self.cov.reshape(-1, d, d)))

    def as_mixture(self) -> Mixture:
        return Mixture(self.weights, self.components())

    def deviations(self) -> Float[AnyArray, "C M d"]:
        """Each feature's standard deviation in each component.

        Returns:
            (C, M, d).
        """
        return self.components().deviations().reshape(self.means.shape)

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        log_weights = safe_log(lift(self.weights)[1])[..., None]
        return _MixtureKernel(distance_kernel(self.components(), dtype, relative, missing), log_weights)

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> EvidenceKernel | None:
        members, log_weights = np.arange(self.weights.size, dtype=np.int32), safe_log(lift(self.weights)[1])
        inner = self.components().evidence_kernel(dtype, missing, groups)
        return FromComponents(inner, members.reshape(self.weights.shape), log_weights, groups)

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        component_key, row_key = jax.random.split(key)
        component = y * self.weights.shape[1] + draw_categories(component_key, self.weights, y)
        return self.components().sample(row_key, component)

    def marginal(self, indices: Int[AnyArray, " k"]) -> "GaussianMixture":
        kept, shape = self.components().marginal(indices), (*self.weights.shape, len(indices))
        return GaussianMixture(self.weights, kept.means.reshape(shape), kept.cov.reshape(*shape, -1))

    def parameter_tables(self, names: Sequence[Any]) -> Iterator[ParameterTable]:
        rows = (
            [(f"weight of component {m}", *weights), *by_feature(names, self.means[:, m], self.deviations()[:, m])]
            for m, weights in enumerate(self.weights.T)
        )
        yield "GaussianMixture: mean (standard deviation)", itertools.chain.from_iterable(rows)

    def _details(self) -> tuple[str, ...]:
        return (f"up to {self.weights.shape[-1]} components",)


class _MixtureKernel(CheckedKernel):
    normal: Any
    log_weights: AnyArray

    @property
    def width(self) -> int:
        return self.normal.width

    def _by_class(self, values: Float[Array, "CM T"]) -> Float[Array, "C M T"]:
        return values.reshape(*self.log_weights.shape[:2], values.shape[1])

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        return jax.nn.logsumexp(self._by_class(self.normal(x, observed)) + self.log_weights, axis=1)

    def rounding(self, x: Float[Array, "T d"], scores: Float[Array, "C T"]) -> Float[Array, "C T"]:
        components = self.normal(x)
        errors = self._by_class(self.normal.rounding(x, components))
        # A component's error counts by the most that its share of the class could be.
        slack = errors * np.finfo(x.dtype).eps
        log_shares = jnp.minimum(self._by_class(components) + self.log_weights - scores[:, None] + slack, 0)
        return (errors * jnp.exp(log_shares)).sum(1) + abs(scores) + 4

    def tails(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        return jnp.where(self.log_weights > -jnp.inf, self._by_class(self.normal.tails(x, observed)), 0).max(1)


def _sizes(components: Any) -> list[Any]:
    if components is None:
        return [1, 2, 3, 4, 5]
    return list(components) if isinstance(components, Iterable) else [components]


class MixtureFitter(EllipticalFitter):
    """For each class, the mixture of least BIC among the sizes, each by EM from the best of its starts."""

    name = "mixture"
    components: int | Iterable[int] | None = option(
        None,
        "The sizes among which BIC chooses; by default 1 to 5.",
        "one or more counts",
        lambda given: bool(_sizes(given)) and all(is_count(size, 1) for size in _sizes(given)),
        many=True,
    )
    starts: int = option(4, "Random starts for each size.", "a whole number of 1 or more", lambda n: is_count(n, 1))
    seed: int = option(0, "Of those starts.", "a whole number of 0 or more", lambda n: is_count(n, 0))

    def fit_rows(self, rows: list[tuple[np.ndarray, np.ndarray]], naive: Estimated, marginals: Moments) -> Fitted:
        limits.COMPONENTS.check(min(_sizes(self.components)), "a class would have")
        limits.REPEATS.check(self.starts, "the starts would be")
        starts = list(map(Start, naive.means, naive.cov, np.zeros_like(naive.cov)))
        fitted = self.fit_classes(rows, starts, naive, marginals, self._fit_class)
        found = fitted.density
        slots = np.arange(max(len(each.shares) for each in found))
        weights = [np.pad(each.shares, (0, len(slots) - len(each.shares))) for each in found]
        means, cov = ([getattr(each, name).take(slots, 0, mode="clip") for each in found] for name in ("means", "cov"))
        return fitted._replace(density=GaussianMixture(weights, means, cov))

    def _fit_class(self, index: int, rows: WeightedRows, start: Start, prior: Prior) -> Components | None:
        mean, scale, rng = start.means, np.sqrt(start.variances), np.random.default_rng([self.seed, index])
        total, d, sizes = rows.weights.sum(), len(mean), sorted(_sizes(self.components))
        units, stopping = np.outer(scale, scale), _ROUGH if sizes[1:] else _FINAL

        def ranked_starts(size: int) -> list[Components]:
            """In standard units."""
            if size == 1:
                return [Components(np.ones(1), np.zeros((1, d)), np.eye(d)[None])]
            x, weights, most = rows.x, rows.weights, max(_MOST_RACED_ROWS, _RACED_ROWS_EACH * size * d)
            if len(x) > most:
                # A systematic sample repeats a row only if that row weighs more than its share.
                order = rng.permutation(len(x))
                drawn = order[np.searchsorted(weights[order].cumsum(), (np.arange(most) + 0.5) * (total / most))]
                x, weights = x[drawn], np.full(most, total / most)
            sample, raced = WeightedRows(((x - mean) / scale).astype(np.float32), weights), []
            for span in spans(self.starts, _MOST_RACED_NUMBERS // (size * d * d + len(x)) + 1):
                seeds = _seeds(sample, size, span.stop - span.start, rng)
                raced += race(sample, seeds, prior._replace(added=prior.added / units))
            return sorted(raced, key=lambda found: -found.log_likelihood)

        def best_of(size: int) -> Components | None:
            starts = (Components(own.shares, mean + own.means * scale, own.cov * units) for own in ranked_starts(size))
            return next(filter(None, (climb(rows, own, prior, stopping) for own in starts)), None)

        def bic(found: Components) -> float:
            return (len(found.shares) * (1 + d + d * (d + 1) / 2) - 1) * np.log(total) - 2 * found.log_likelihood

        candidates: list[Components] = []
        for size in sizes:
            # Larger mixtures are not tried once rows run short, or two in a row have lost to a smaller one.
            beaten = len(candidates) > 2 and min(map(bic, candidates[:-2])) < min(map(bic, candidates[-2:]))
            if size > sizes[0] and (beaten or total < size * least_rows(d)):
                break
            candidates += filter(None, [best_of(size)])
        ranked = sorted(candidates, key=bic)
        return next(filter(None, (climb(rows, each, prior, _FINAL) if sizes[1:] else each for each in ranked)), None)


def _seeds(rows: WeightedRows, size: int, count: int, rng: np.random.Generator) -> Components:
    """A stack of starts for rows in standard units, from greedy k-means++ and a few of Lloyd's steps."""
    x, weights = np.nan_to_num(rows.x), (rows.weights / rows.weights.mean()).astype(rows.x.dtype)
    norms, means = np.einsum("ij,ij->i", x, x), np.empty((count, size, x.shape[1]), x.dtype)

    def distances(centres: np.ndarray) -> np.ndarray:
        """Squared, and without the rows' `norms`."""
        return (centres**2).sum(-1, keepdims=True) - 2 * centres @ x.T

    nearest, every = np.ones((count, len(x)), x.dtype), np.arange(count)
    for k in range(size):
        # Of a few rows drawn for each start, it takes the one that leaves the others nearest.
        totals = (weights * nearest).cumsum(1, float)
        spots = rng.random((count, _SEEDS_TRIED if k else 1)) * totals[:, -1:]
        tried = x[np.array(list(map(np.searchsorted, totals, spots)))]
        left = (norms + distances(tried)).clip(1e-12, nearest[:, None] if k else None)
        best = (left @ weights).argmin(1)
        means[:, k], nearest = tried[every, best], left[every, best]
    # Those steps lead most starts to one place, so every other start does without.
    moved = means[::2]
    for _ in range(_LLOYD_STEPS):
        apart = distances(moved)
        members = (apart == apart.min(1, keepdims=True)) * weights
        counts = members.sum(2, keepdims=True)
        np.divide(members @ x, counts, out=moved, where=counts > 0)
    cov = np.broadcast_to(np.eye(x.shape[1]) / size, (*means.shape, x.shape[1]))
    return Components(np.full((count, size), 1 / size), means.astype(float), cov)


register(GaussianMixture, MixtureFitter)
