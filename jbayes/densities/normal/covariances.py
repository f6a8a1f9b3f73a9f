"""From moments to normal densities whose covariances are usable.

A covariance with enough rows is left as the textbook has it. Every test and repair here is free of the features'
units and offsets, and works on concrete and traced moments alike.
"""

from typing import Any, NamedTuple

import numpy as np

from jbayes.arrays import AnyArray, divide, lift, namespace, traced_dtype
from jbayes.data.moments import Moments
from jbayes.densities.normal.rank import clearly_regular, is_singular, negligible, redundant, spectrum
from jbayes.densities.normal.shrinkage import ample_rows, fade, fade_together, pooling_strength, ridge_prior
from jbayes.densities.normal.spanned import Spanned, diagonal_like, standardised, whitened, with_features
from jbayes.pytree import is_traced

# The least shrinkage of a singular class. A tiny ridge would leave it certain of what its rows showed.
SINGULAR_SHRINKAGE = 0.1
# A feature that is constant within each class gets this share of its classes' least gap as its deviation.
_SEPARATING_DEVIATION = 1e-3
# The rows that a prior for a single variance is worth.
_VARIANCE_PRIOR_ROWS = 3
# Naive Bayes estimates each variance alone, so more features than this ask for no more rows.
_MOST_NAIVE_FEATURES = 4
# A traced model cannot leave a feature out, so it gives an ignored one a variance that no value can matter against.
_IGNORED_VARIANCE = 1e30


class Estimated(NamedTuple):
    """Means and covariances, with the repairs that they needed."""

    means: AnyArray
    # (C, d) variances for naive Bayes, (1, d, d) for LDA, (C, d, d) for QDA. With few rows the last two are `Spanned`.
    cov: AnyArray
    # For each covariance: how far it was shrunk, and whether it was singular before.
    shrinkage: AnyArray
    singular: AnyArray
    # What the classes' covariances are shrunk toward: (d, d), or (d,) for naive Bayes.
    target: AnyArray
    # For each feature: whether it was given the same law in every class.
    ignored: AnyArray

    @property
    def unusable(self) -> AnyArray:
        """For each covariance, whether it is still singular."""
        return self.singular & (self.shrinkage == 0)


def estimate(
    moments: Moments,
    kind: str,
    ddof: float,
    shrinkage: AnyArray | None,
    pooling: AnyArray,
    ignore: AnyArray = False,
    weak: AnyArray = False,
    marginals: Moments | None = None,
) -> Estimated:
    """Each class's mean, and its scatter over (rows - ddof), pooled and shrunk.

    Args:
        kind: "lda", "qda" or "naive".
        shrinkage: one amount, one for each covariance, or None for automatic. It and `pooling` may be traced. They
            are applied last, so that all else is still found in float64 if the moments are concrete.
        ignore, weak: features to ignore, and covariances that count as singular.
        marginals: the moments of the measured cells, if `moments` are those of rows whose holes were filled in.
    """
    repairs = shrinkage is None or is_traced(shrinkage) or bool(np.any(shrinkage))
    moments = moments.diagonals() if kind == "naive" else moments
    moments = moments.without_rounding() if repairs else moments
    xp, measured, means = lift(moments.feature_counts, moments.means, moments.squares)[:3]
    own, pooled = _unshrunk(moments, kind, ddof)
    marked = xp is not np or np.count_nonzero(ignore) or np.count_nonzero(weak)
    if not marked and _needs_no_repair(marginals or moments, own, kind):
        cov, none = _with_pooling(own, pooled, kind, pooling), np.zeros(means.shape[1], bool)
        target = pooled if kind == "naive" or shrinkage is None else np.diag(pooled.diagonal())
        amount = np.zeros(len(cov)) + (0 if shrinkage is None else shrinkage)
        moves = is_traced(amount) or amount.any()
        shrunk = _toward(target, cov, amount.reshape(-1, *[1] * target.ndim)) if moves else cov
        return Estimated(means, shrunk, amount, np.zeros(len(cov), bool), target, none)
    (centre, offsets), (within, total) = grand_mean(measured, means), _variances(moments, ddof)

    ignored = (total == 0) & repairs
    if repairs and kind != "naive":
        ignored |= ignore
        if not isinstance(pooled, Spanned):
            ignored |= redundant(pooled, moments.counts / moments.row_weights, offsets, total == 0)
    common = xp.where(total > 0, total, xp.where(centre != 0, centre**2, 1))
    common = common if xp is np else xp.where(ignored, _IGNORED_VARIANCE, common)
    # A class in which a feature was never measured gets the law of all classes together.
    unknown = ignored | (measured == 0)
    means, marginals = xp.where(unknown, centre, means), marginals or moments
    if shrinkage is None:
        variances = _steadied_variances(marginals, ddof, ignored)
    else:
        variances = xp.where(moments.freedom(1).any(0), within, total)
    variances = xp.where(ignored, common, xp.where(variances > 0, variances, separating_variances(means, variances)))

    if kind == "naive":
        cov = _with_pooling(own, pooled, kind, pooling)
        cov = namespace(cov).where(unknown, common, cov)
        rows = moments.freedom(1) / moments.row_weights[:, None]
        pace = fade(rows + 1, xp.clip((~ignored).sum(), 1, _MOST_NAIVE_FEATURES).astype(rows.dtype))
        automatic = pace * _VARIANCE_PRIOR_ROWS / (_VARIANCE_PRIOR_ROWS + rows) * ~unknown
        singular, target = cov <= 0, variances
        amount = namespace(cov).maximum(automatic, SINGULAR_SHRINKAGE * singular) if shrinkage is None else shrinkage
    else:
        own, pooled = (with_features(each, ignored, diagonal_like(each, common)) for each in (own, pooled))
        if shrinkage is None:
            rows = SampleSizes.of(marginals, ~ignored & (within > 0))
            lda = _shrink_pooled(means, pooled, variances, ignored, rows, xp.all(xp.asarray(weak)))
            return lda if kind == "lda" else _shrink_classes(own, lda, rows, weak, pooling)
        cov = _with_pooling(own, pooled, kind, pooling)
        singular = (_singular_once_pooled(own, pooled, kind, pooling) | weak)[:, None, None]
        target, amount = diagonal_like(own, variances), namespace(shrinkage).reshape(shrinkage, (-1, 1, 1))
    xp = namespace(cov, amount)
    dtype = cov.dtype if xp is np else traced_dtype(cov)
    amount, flat = xp.broadcast_to(xp.asarray(amount, dtype), singular.shape), (len(cov), -1)
    shrunk = _toward(target, cov, amount)
    return Estimated(means, shrunk, amount.reshape(flat).max(1), singular.reshape(flat).any(1), target, ignored)


def _toward(target: Any, cov: Any, amount: Any) -> Any:
    return (1 - amount) * cov + amount * target


def _with_pooling(own: Any, pooled: Any, kind: str, pooling: AnyArray) -> Any:
    return pooled[None] if kind == "lda" else _toward(pooled, own, pooling) if is_traced(pooling) or pooling else own


def _singular_once_pooled(own: Any, pooled: Any, kind: str, pooling: AnyArray) -> AnyArray:
    if kind == "lda" or not is_traced(pooling):
        return is_singular(_with_pooling(own, pooled, kind, pooling))
    # Any pooling leaves only the null directions that all classes share, so a grid of amounts needs just two tests.
    return is_singular(pooled[None]) | (is_singular(own) & (pooling == 0))


def _needs_no_repair(marginals: Moments, own: Any, kind: str) -> bool:
    """Whether rows are so ample, and covariances so regular, that no repair would change anything. Most are."""
    if isinstance(own, Spanned) or not marginals.squares.all():
        return False
    d, measured = own.shape[-1], marginals.feature_counts.min(1)
    # Counted by each class's least measured feature, these are no more than `SampleSizes.effective`.
    freedom = (measured / marginals.row_weights - 1) * (1 if kind == "naive" else (measured / marginals.counts) ** 4)
    least, total = min(freedom := freedom.tolist()), sum(freedom)
    needed = rows_for_no_shrinkage(kind, d) if kind != "lda" else 0
    ample = least > 0 and least + 1 >= needed and total + 1 >= rows_for_no_shrinkage("lda", d)
    return bool(ample and (own.all() if kind == "naive" else clearly_regular(own)))


def _unshrunk(moments: Moments, kind: str, ddof: float) -> tuple[Any, Any]:
    """The classes' covariances, which for LDA are not formed, and the pooled one."""
    freedom = moments.freedom(ddof) if kind == "naive" else moments.freedom(ddof)[:, :1, None]
    if (scatter := Spanned.of(moments)) is not None:
        pooled = divide(1, freedom.sum(0)) * scatter.sum(0)
        return pooled if kind == "lda" else divide(1, freedom) * scatter, pooled
    if kind == "lda":
        return (divide(lift(moments.pooled_scatter, freedom)[1], freedom.sum(0)),) * 2
    scatter = lift(moments.scatter, freedom)[1]
    return divide(scatter, freedom), divide(scatter.sum(0), freedom.sum(0))


def rows_for_no_shrinkage(kind: str, d: int) -> float:
    """From so many complete rows in every class, "auto" leaves a covariance that is not singular as it is.

    LDA needs them only in all classes together, not counting one row of each class but the first.
    """
    return float(ample_rows(min(d, _MOST_NAIVE_FEATURES) if kind == "naive" else d))


class SampleSizes(NamedTuple):
    """How much the rows can tell of the covariances of the features that vary within classes."""

    varying: AnyArray
    d: AnyArray
    # For each class: its degrees of freedom, and about what share of its pairs of cells were both measured.
    freedom: AnyArray
    paired: AnyArray

    @staticmethod
    def of(marginals: Moments, varying: AnyArray) -> "SampleSizes":
        xp, counts, measured = lift(marginals.counts, marginals.feature_counts)
        d = xp.maximum(varying.sum(), 1).astype(counts.dtype)
        paired = divide((measured * varying).sum(1), counts * d) ** 2
        return SampleSizes(varying, d, xp.maximum(counts / marginals.row_weights - 1, 0), paired)

    @property
    def effective(self) -> AnyArray:
        """`freedom`, discounted for holes. Inverting a covariance leans on rows with many cells, and not only two."""
        return self.freedom * self.paired**2


def pooled_amounts(standard: AnyArray, rows: SampleSizes, weak: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The a and r in (1 - a) cov + r I for LDA's covariance in `standard` units, and whether it is singular."""
    xp, total, pace = namespace(standard, rows), rows.freedom.sum(), fade(rows.effective.sum() + 1, rows.d)
    if xp is np and not (pace or weak or is_singular(standard)):
        return pace, pace, np.False_
    eigenvalues = spectrum(standard)
    singular = ((eigenvalues > 0).sum() < rows.varying.sum()) | weak
    strength, multiple = ridge_prior(eigenvalues, total, rows.d)
    amount = xp.where(singular, 1, pace) * strength / (strength + total)
    # Rows that show no spread at all leave no eigenvalue to move.
    amount = xp.maximum(amount * (rows.varying.any() | (total == 0)), SINGULAR_SHRINKAGE * weak)
    return amount, xp.maximum(amount * multiple, 10 * negligible(eigenvalues) * singular), singular


def _shrink_pooled(
    means: AnyArray, pooled: Any, variances: AnyArray, ignored: AnyArray, rows: SampleSizes, weak: AnyArray
) -> Estimated:
    """LDA's covariance, moved toward a multiple of its `variances`."""
    xp = namespace(pooled, variances)
    amount, ridge, singular = pooled_amounts(standardised(pooled, rows.varying / xp.sqrt(variances)), rows, weak)
    # A feature that varies only between classes needs a variance, but that is no reason to shrink the others.
    separating, repair = ~rows.varying & ~ignored, xp.maximum(amount, SINGULAR_SHRINKAGE)
    cov = (1 - amount) * pooled + diagonal_like(
        pooled, variances * xp.where(separating, repair, xp.where(ignored, amount, ridge))
    )
    amount, singular = xp.where(separating.any(), repair, amount), singular | separating.any()
    return Estimated(means, cov[None], amount[None], singular[None], cov, ignored)


def _shrink_classes(own: Any, lda: Estimated, rows: SampleSizes, weak: AnyArray, pooling: AnyArray) -> Estimated:
    """QDA's covariances, moved toward LDA's."""
    xp, varying = namespace(own), rows.varying
    own = with_features(own, ~varying, lda.target)
    singular = is_singular(own) | weak
    amount = fade_together(xp.where(singular, 0, rows.effective + 1), rows.d)
    if xp is not np or amount.any():
        # Holes that EM filled in from the covariances hide part of their differences.
        white, seen = whitened(own, lda.target, varying), divide(rows.freedom, rows.paired)
        strength = pooling_strength(white, seen, rows.d) * xp.where(rows.paired > 0, rows.paired, 1)
        amount = xp.maximum(amount * strength / (strength + rows.freedom), SINGULAR_SHRINKAGE * singular)
    moved = (amount + pooling * (1 - amount))[:, None, None]
    amount = (1 - pooling) * amount + pooling * lda.shrinkage
    singular = (singular & (pooling == 0)) | lda.singular
    amount = namespace(amount).where(singular & (amount == 0), lda.shrinkage, amount)
    return lda._replace(cov=(1 - moved) * own + moved * lda.target, shrinkage=amount, singular=singular)


def _variances(moments: Moments, ddof: float) -> tuple[AnyArray, AnyArray]:
    """Each feature's pooled variance, and that plus the variance of its class means."""
    _, measured, means, scatter = lift(moments.feature_counts, moments.means, moments.squares)
    within = divide(scatter.sum(0), moments.freedom(ddof).sum(0))
    return within, within + divide((measured * grand_mean(measured, means)[1] ** 2).sum(0), measured.sum(0))


def _steadied_variances(moments: Moments, ddof: float, ignored: AnyArray) -> AnyArray:
    """Pooled variances. Where rows are few they move toward the share of the total that is usual for a feature."""
    xp, (within, total) = namespace(moments), _variances(moments, ddof)
    rows = (moments.freedom(1) / moments.row_weights[:, None]).sum(0)
    known = (rows > 0) & ~ignored
    usual = xp.where(known.any(), divide((known * divide(within, total)).sum(), known.sum()), 1)
    added = _VARIANCE_PRIOR_ROWS * fade(rows.max() + 1, xp.maximum((~ignored).sum(), 1).astype(rows.dtype))
    return within + xp.where(rows > 0, divide(added, added + rows), 1) * (usual * total - within)


def grand_mean(measured: AnyArray, means: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The mean of all rows, and the class means less it: exactly 0 for a constant feature."""
    xp = namespace(measured, means)
    origin = xp.take_along_axis(means, measured.argmax(0)[None], 0)[0]
    steps = xp.where(measured > 0, means - origin, 0)
    shift = divide((measured * steps).sum(0), measured.sum(0))
    return origin + shift, steps - shift


def separating_variances(means: AnyArray, within: AnyArray) -> AnyArray:
    """For features with no variance `within` classes, one so small beside the gaps that they separate them."""
    xp = namespace(means)
    gaps = xp.diff(xp.sort(means, axis=0), axis=0)
    least = xp.where(gaps > 0, gaps, xp.inf).min(0, initial=xp.inf)
    return (_SEPARATING_DEVIATION * xp.where((within == 0) & (least < xp.inf), least, 1)) ** 2
