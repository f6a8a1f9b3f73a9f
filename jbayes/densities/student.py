"""Multivariate Student t classes, whose heavy tails make them robust to outliers."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, divide, lift, module_of, parameter, require
from jbayes.data.moments import Moments
from jbayes.densities.evidence import Evidence, EvidenceKernel, Groups, members, seen_groups
from jbayes.densities.family import (
    Covariance,
    Family,
    Location,
    ParameterTable,
    Positive,
    by_feature,
    check_not_stacked,
)
from jbayes.densities.fitter import Fitted, option, within
from jbayes.densities.gaussian import Gaussian, distance_kernel
from jbayes.densities.kernel import CheckedKernel, Kernel, Observed
from jbayes.densities.normal.climbing import Prior, Stopping, climb
from jbayes.densities.normal.conditionals import Conditionals
from jbayes.densities.normal.covariances import Estimated
from jbayes.densities.normal.em import Components, Expectation, WeightedRows
from jbayes.densities.normal.marginals import measure_row
from jbayes.densities.registry import register
from jbayes.densities.row_fitter import EllipticalFitter, Start
from jbayes.densities.sampling import draw_normal
from jbayes.pytree import is_traced

_LOG_DF_RANGE = np.log([1, 1000])
# The deviation of a normal, in median absolute deviations.
_DEVIATIONS_PER_MAD = 1.4826


class StudentT(Family):
    """Multivariate Student t classes, whose heavy tails make them robust to outliers.

        p(x|j) = c (1 + q / df)^(-(df + d) / 2)
        q = (x - means[j])' inv(scale[j]) (x - means[j])
        c = Gamma((df + d) / 2) / (Gamma(df / 2) sqrt(det(pi df scale[j])))

    Args:
        means: (C, d).
        scale: (d, d) or (C, d, d), as the `cov` of a `Gaussian`. For df above 2 the covariance is `scale * df / (df -
            2)`.
        df: the degrees of freedom: one positive number, or one for each class.

    Raises:
        ValueError: when the shapes do not match, `scale` is not symmetric and positive definite, or `df` is not
            positive.

    Examples:
        >>> import jbayes as jb
        >>> heavy = jb.Classifier(jb.StudentT([[4.0], [7.0]], [[1.0]], df=3))
        >>> heavy.posterior([[4.0], [-100.0]]).round(2)
        array([[0.94, 0.06],
               [0.53, 0.47]])
    """

    name = "student_t"
    means: Location
    scale: Covariance
    df: Positive

    def __init__(self, means: Any, scale: Any, df: Any) -> None:
        try:
            normal = Gaussian(means, scale)
        except ValueError as error:
            raise ValueError(str(error).replace("cov ", "scale ").replace("cov[", "scale[")) from None
        df = parameter(df, "df")
        if df.shape not in ((), (normal.n_classes,)):
            raise ValueError(f"df has shape {df.shape}, but must be one number, or one for each class")
        if not is_traced(df):
            require(df > 0, df, "df", "it must be positive")
        self.means, self.scale, self.df = normal.means, normal.cov, df
        self.derived("normal", lambda: normal)

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        squared, log_normaliser, d = measure_row(x, self.means, self.scale, observed)
        return _log_density(squared, log_normaliser + _log_normaliser_ratio(self.df, d), self.df, d)

    @property
    def _normal(self) -> Gaussian:
        """The normal densities whose covariances are `scale`."""
        check_not_stacked(self.means, 2, "means")
        return self.derived("normal", lambda: Gaussian(self.means, self.scale))

    def deviations(self) -> Float[AnyArray, "C d"]:
        """Each feature's scale in each class.

        Returns:
            (C, d), the square roots of the diagonal of `scale`.
        """
        return self._normal.deviations()

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        xp, df = lift(self.df)
        df = xp.broadcast_to(df, (self.n_classes,))[:, None]
        corrections = _log_normaliser_ratio(df, xp.arange(self.n_features + 1, dtype=df.dtype))
        return _StudentKernel(distance_kernel(self._normal, dtype, relative, missing), df, corrections)

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> EvidenceKernel | None:
        return _StudentEvidence(self._normal.make_evidence(dtype, missing, groups), self.kernel(dtype, False, missing))

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        normal_key, scale_key = jax.random.split(key)
        noise = draw_normal(normal_key, np.zeros((1, self.n_features)), self._normal.roots(), y)
        return _student_rows(scale_key, noise, self.means, self.df, jnp.asarray(y))

    def marginal(self, indices: Int[AnyArray, " k"]) -> "StudentT":
        normal = self._normal.marginal(indices)
        return StudentT(normal.means, normal.cov, self.df)

    def parameter_tables(self, names: Sequence[Any]) -> Iterator[ParameterTable]:
        freedom = ("degrees of freedom", *np.broadcast_to(self.df, self.n_classes))
        yield "StudentT: centre (scale)", itertools.chain([freedom], by_feature(names, self.means, self.deviations()))


@jax.jit
def _student_rows(key: Array, noise: Float[Array, "n d"], means: Array, df: Array, y: Int[Array, " n"]) -> Array:
    """Normal noise, divided by the root of a chi-square over its degrees of freedom."""
    df = jnp.broadcast_to(df.astype(noise.dtype), len(means))[y]
    return means[y] + noise * jnp.sqrt(df / jax.random.chisquare(key, df, dtype=noise.dtype))[:, None]


def _log_density(squared: AnyArray, log_normaliser: AnyArray, df: AnyArray, d: AnyArray) -> AnyArray:
    return log_normaliser - 0.5 * (df + d) * module_of(squared).log1p(squared / df)


def _log_normaliser_ratio(df: AnyArray, d: AnyArray) -> AnyArray:
    """The log normaliser of a t density in d dimensions, less that of the normal with the same scale."""
    xp, special = (jnp, jax.scipy.special) if is_traced(df, d) else (np, scipy.special)
    # The difference of two log-gammas would cancel when df is large.
    half = xp.maximum(d, 1) / 2
    return xp.where(d > 0, special.gammaln(half) - special.betaln(df / 2, half) - half * xp.log(df / 2), 0)


class _StudentKernel(CheckedKernel):
    normal: Any
    df: AnyArray
    # `_log_normaliser_ratio` for each class and number of observed features.
    corrections: AnyArray

    @property
    def width(self) -> int:
        return self.normal.width

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        squared, constants, n = self.normal.measure(x, observed)
        corrections = self.corrections[:, -1:] if observed is None else jnp.asarray(self.corrections)[:, n.astype(int)]
        return _log_density(squared, constants + corrections, self.df, n)

    def rounding(self, x: Float[Array, "T d"], scores: Float[Array, "C T"]) -> Float[Array, "C T"]:
        squared, constants, n = self.normal.measure(x)
        terms = abs(scores) + abs(constants) + abs(self.corrections[:, -1:])
        return self.normal.rounding_at(squared) * (self.df + n) / (self.df + squared) + 3 * terms

    def tails(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        squared, _, n = self.normal.measure(x, observed)
        tail = jax.scipy.special.betainc(self.df / 2, jnp.maximum(n, 1) / 2, self.df / (self.df + squared))
        return jnp.where(n > 0, tail, 1)


class _StudentEvidence(EvidenceKernel):
    """The other features are Student t too, at the distance that is left without this one's share."""

    normal: Conditionals
    kernel: Any

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Evidence:
        (squared, constants, n), groups = self.kernel.normal.measure(x, observed), self.normal.groups
        shares, seen = self.normal.shares(x, observed), seen_groups(observed, groups)
        sizes = np.ones((x.shape[1], 1), np.int32) if groups is None else members(groups).sum(1, np.int32)[:, None]
        left = n - sizes if seen is None else n.astype(np.int32) - jnp.where(seen.T, sizes, 0)
        constants = jnp.reshape(constants, (len(constants), 1, -1)) - shares.constants
        squared, corrections = jnp.maximum(squared[:, None] - shares.squared, 0), jnp.asarray(self.kernel.corrections)
        rest = _log_density(squared, constants + corrections[:, left], self.kernel.df[:, None], left.astype(x.dtype))
        return Evidence.of_rest(rest, self.kernel(x, observed), seen)


class StudentFitter(EllipticalFitter):
    """Maximum likelihood, by EM from medians."""

    name = "student"
    df: float | None = option(
        None, "Degrees of freedom; by default fitted.", "a positive number", lambda df: df is None or within(df, 1e-300)
    )

    def fit_rows(self, rows: list[tuple[np.ndarray, np.ndarray]], naive: Estimated, marginals: Moments) -> Fitted:
        medians, variances, tied = map(np.array, zip(*map(_robust_start, rows, naive.means, naive.cov), strict=True))
        # The likelihood grows without bound as a scale closes in on a value that most rows share, as 0 often is.
        pooled, usual = (np.average(each, 0, marginals.counts) for each in (variances * (1 - tied), tied))
        ridges = pooled * np.maximum(2 * np.maximum(tied, usual) - 1, 0)

        def attempt(j: int, own: WeightedRows, start: Start, prior: Prior) -> Components | None:
            first = Components(np.ones(1), start.means[None], np.diag(start.variances)[None])
            return climb(own, first, prior, Stopping(), self._law)

        fitted = self.fit_classes(rows, list(map(Start, medians, variances, ridges)), naive, marginals, attempt)
        _, means, scale, df, _ = zip(*fitted.density, strict=True)
        return fitted._replace(density=StudentT(np.concatenate(means), np.concatenate(scale), df))

    def _law(self, blocks: Iterable[Expectation]) -> Iterator[tuple[Expectation, np.ndarray, np.ndarray, float]]:
        def log_density(seen: Expectation, squared: np.ndarray, constants: np.ndarray, df: float) -> np.ndarray:
            return _log_density(squared, constants + ratio(df, seen.block.n_observed), df, seen.block.n_observed)

        def loss(log_df: float) -> float:
            return -sum(log_density(*each, np.exp(log_df))[0] @ each[0].block.weights for each in measured)

        ratio, measured = functools.cache(_log_normaliser_ratio), [(seen, *seen.measure()) for seen in blocks]
        df = self.df or float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=_LOG_DF_RANGE, method="bounded").x))
        for seen, squared, constants in measured:
            yield seen, log_density(seen, squared, constants, df), (df + seen.block.n_observed) / (df + squared), df


def _robust_start(
    rows: tuple[np.ndarray, np.ndarray], mean: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Medians, variances that outliers do not inflate, and the share of the rows that repeat each median.

    `mean` and `variances` stand in where the first two fail.
    """
    x, weights = rows

    def median(values: np.ndarray, otherwise: float) -> float:
        known = ~np.isnan(values)
        return (
            np.quantile(values[known], 0.5, weights=weights[known], method="inverted_cdf") if known.any() else otherwise
        )

    medians = np.array(list(map(median, x.T, mean)))
    distances = abs(x - medians)
    # Ties at the median are left out: where they are half the rows, the spread would be 0.
    spreads = np.array([median(column, 0) for column in np.where(distances > 0, distances, np.nan).T])
    tied = divide(np.maximum(weights @ (distances == 0) - 1, 0), weights @ ~np.isnan(x))
    return medians, np.where(spreads > 0, (spreads * _DEVIATIONS_PER_MAD) ** 2, variances), tied


register(StudentT, StudentFitter)
