"""The classes that a search separates, read from a Gaussian classifier or from `Moments`."""

from typing import Any, NamedTuple

import numpy as np

from jbayes.arrays import AnyArray, divide, lift
from jbayes.data.moments import Moments
from jbayes.decision.classifier import Classifier
from jbayes.densities.family import check_not_stacked
from jbayes.evaluation.problem import are_gaussian, normals_of, priors_of
from jbayes.selection.matrices import Factored, Matrices, stacked


class Classes(NamedTuple):
    """`pooled` is a stack of one covariance. `own` has each class's, or is None if they are taken to be equal."""

    means: AnyArray
    pooled: Matrices
    own: Matrices | None
    priors: AnyArray


def check_source(source: Any) -> None:
    if isinstance(source, Moments):
        if source.diagonal:
            raise ValueError("the search needs full moments, and these were made with diagonal=True: leave that out")
        check_not_stacked(source.means, 2, "means")
    elif not isinstance(source, Classifier):
        raise ValueError(
            f"source is a {type(source).__name__}, but must be a Gaussian classifier or Moments: "
            "for labelled rows, pass jb.moments(x, y)"
        )
    elif not (source.family.as_low_rank() or are_gaussian(source)):
        raise ValueError(
            f"the model's density is {type(source.density).__name__}, but the search needs Gaussian classes: "
            "pass jb.moments(x, y) of its rows"
        )


def small_classes(source: Classifier | Moments, unpooled: bool, k: int) -> AnyArray:
    """Marks the classes with too few complete rows: none, or for a covariance of their own under 2 (k + 1).

    Such a covariance would be singular on every subset, or so nearly that chance would choose the features.
    """
    if not isinstance(source, Moments):
        return np.full(source.n_classes, False)
    return source.counts / source.row_weights < 2 * (k + 1) if unpooled else source.counts <= 0


def read_classes(source: Classifier | Moments, unpooled: bool, k: int) -> Classes:
    """For subsets of k features. A small class takes the pooled covariance, and one whose rows all have holes goes."""
    if isinstance(source, Moments):
        return _of_moments(source, unpooled, k)
    if (density := source.family.as_low_rank()) is None or source.traced:
        normals = normals_of(source) if density is None else (density.means, density.cov)
        _, means, cov, priors = lift(*normals, priors_of(source))
        if cov.ndim == 2:
            return Classes(means, cov[None], None, priors)
        return Classes(means, (priors[:, None, None] * cov).sum(0)[None], cov, priors)
    _, means, factors, variances, priors = lift(density.means, density.factors, density.variances, priors_of(source))
    own = Factored.of(factors.reshape(-1, *factors.shape[-2:]), variances)
    if density.shared:
        return Classes(means, own, None, priors)
    return Classes(means, own.mixed(np.arange(len(own))[None], priors), own, priors)


def _of_moments(source: Moments, unpooled: bool, k: int) -> Classes:
    if unpooled and source.pooled:
        raise ValueError(
            "this criterion needs each class's scatter, and these moments are pooled: pass jb.moments(x, y)"
        )
    if not source.traced:
        source = _checked(source, unpooled)
    xp, counts, means = lift(source.counts, source.means, source.squares)[:3]
    freedom, small = xp.maximum(counts - source.row_weights, 0), small_classes(source, unpooled, k)
    means, priors = xp.where(counts[:, None] > 0, means, np.nan), counts / counts.sum()
    if source.rows is None or source.traced:
        pooled = lift(source.pooled_scatter, counts)[1][None] / freedom.sum()
        own = (
            xp.where(small[:, None, None], pooled, divide(source.scatter, freedom[:, None, None])) if unpooled else None
        )
        return Classes(means, pooled, own, priors)
    roots, codes = source.roots().T[None], source.rows.codes
    pooled = Factored.of(np.ascontiguousarray(roots) / np.sqrt(freedom.sum()))
    each = (
        pooled if small[j] else Factored.of(roots[..., codes == j] / np.sqrt(freedom[j])) for j in range(len(small))
    )
    return Classes(means, pooled, stacked(*each) if unpooled else None, priors)


def _checked(source: Moments, unpooled: bool) -> Moments:
    if source.n_incomplete and np.count_nonzero(source.counts) > 1:
        source = source.without_empty_classes()
    rows = np.asarray(source.counts / source.row_weights)
    # Of two classes, one with no spread would take the other's covariance, and leave none to compare.
    if (short := rows <= (1 if (unpooled and len(rows) == 2) or (rows <= 1).all() else 0)).any():
        raise ValueError(
            f"class {source.classes[short.argmax()]!r} has {rows[short.argmax()]:g} complete row(s), too few for "
            "this criterion: add rows, or leave out the class or a feature that it lacks"
        )
    if not np.isfinite(source.squares).all():
        raise ValueError("a feature is too large for float64 to hold its variance: rescale it")
    return source
