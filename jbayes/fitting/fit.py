"""`fit`: labelled rows, or their moments, to a classifier."""

import numbers
import warnings
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from jbayes.arrays import AnyArray, namespace
from jbayes.classifier import Classifier
from jbayes.fitting import covariances
from jbayes.fitting.moments import Moments, moments
from jbayes.labels import listing

DENSITIES = ("lda", "qda", "naive")


class FitWarning(UserWarning):
    """Says what `fit` left out or regularised."""


class FitDetails(NamedTuple):
    """What a fit did beyond the textbook estimate.

    Attributes:
        shrinkage: (C,), how far each class's covariance was moved toward the pooled variances.
        ignored: (d,), true for the constant and redundant features, which have the same law in every class.
        n_incomplete, n_unlabelled: the rows left out for a missing feature, or for having no label.
    """

    shrinkage: AnyArray
    ignored: AnyArray
    n_incomplete: AnyArray
    n_unlabelled: AnyArray


@overload
def fit(x: Any, y: Any = ..., density: str = ..., *, details: Literal[False] = ..., **options: Any) -> Classifier: ...
@overload
def fit(
    x: Any, y: Any = ..., density: str = ..., *, details: Literal[True], **options: Any
) -> tuple[Classifier, FitDetails]: ...
def fit(
    x: Any,
    y: Any = None,
    density: str = "qda",
    *,
    weights: Any = None,
    ddof: float = 1,
    shrinkage: float | str = "auto",
    pooling: float = 0.0,
    classes: Iterable[Any] | None = None,
    features: Iterable[Any] | None = None,
    details: bool = False,
    **options: Any,
) -> Classifier | tuple[Classifier, FitDetails]:
    """Fit class densities, and priors unless they are given.

    Args:
        x: an array (n, d), a frame, or `Moments`.
        y, weights: a value for each row, or the name of a column. Weights are frequencies.
        density: "lda" (one covariance), "qda" (one for each class) or "naive" (independent features).
        ddof: a class's scatter is divided by its count less this; 0 gives the maximum-likelihood estimate.
        shrinkage: s in (1 - s) cov + s diag(pooled variances). "auto" is 0 for a healthy covariance and 0.1
            for a singular one. Unless it is 0, constant and redundant features are also made harmless.
        pooling: p in (1 - p) cov + p pooled covariance, from QDA (0) to LDA (1).
        classes: the classes in order; by default the sorted labels. Traced labels need it.
        features: the frame's columns to use, or names for the array's.
        details: also return `FitDetails`, in place of a `FitWarning`.
        options: `priors`, `loss`, `reject_cost` and `actions`, as for `Classifier`.

    >>> import jbayes as jb
    >>> model = jb.fit([[3.0], [5.0], [6.0], [8.0]], ["salmon", "salmon", "bass", "bass"], "lda")
    >>> model.classes, model.density.cov
    (('bass', 'salmon'), array([[2.]]))
    """
    check_options(density, ddof, shrinkage, pooling)
    if not isinstance(x, Moments):
        if y is None:
            raise ValueError("fit needs y: the label of each row, or the name of the label column")
        summary = moments(x, y, weights, classes=classes, features=features, diagonal=density == "naive")
    elif any(value is not None for value in (y, weights, features)):
        raise ValueError("moments hold their labels, weights and features already: call fit(moments, density=...)")
    elif x.diagonal and density != "naive":
        raise ValueError(f"{density!r} needs full moments, and these were made with diagonal=True")
    else:
        summary = x if classes is None else x.with_classes(classes)
    if not summary.traced:
        _check_counts(summary, ddof)

    estimated = covariances.estimate(summary, density, ddof, shrinkage, pooling)
    xp = namespace(summary)
    if summary.traced:
        unusable = estimated.singular | (summary.counts <= 0)
        estimated = estimated._replace(means=xp.where(unusable[:, None], xp.nan, estimated.means))
    elif estimated.singular.any():
        which = "the pooled covariance" if density == "lda" else _covariance_of(summary, estimated.singular)
        raise ValueError(f"{which} is singular, and shrinkage is 0: leave shrinkage at 'auto', or drop features")
    if options.get("priors") is None:
        options["priors"] = summary.counts / summary.counts.sum()
    model = Classifier(
        covariances.to_density(estimated, density),
        classes=summary.classes,
        features=summary.features,
        **options,
    )
    amounts = xp.broadcast_to(estimated.shrinkage, summary.counts.shape)
    report = FitDetails(amounts, estimated.ignored, summary.n_incomplete, summary.n_unlabelled)
    if details:
        return model, report
    if not summary.traced and (said := notes(model, report, automatic=shrinkage == "auto")):
        warnings.warn("; ".join(said), FitWarning, stacklevel=2)
    return model


def notes(model: Classifier, details: FitDetails, automatic: bool) -> list[str]:
    """`details` in words. Shrinkage is news only if it was `automatic`."""
    said = []
    if details.n_unlabelled:
        said.append(f"left out {details.n_unlabelled:,} row(s) with no label")
    if details.n_incomplete:
        said.append(f"left out {details.n_incomplete:,} row(s) with a missing feature")
    if details.ignored.any():
        names = model.features or range(model.n_features)
        ignored = [names[index] for index in np.flatnonzero(details.ignored)]
        said.append(f"feature {listing(ignored)} is constant or a combination of others, and is ignored")
    if automatic and details.shrinkage.any():
        said.append(
            f"{_covariance_of(model, details.shrinkage)} was singular, and is shrunk "
            f"{covariances.AUTO_SHRINKAGE:.0%} toward the pooled variances"
        )
    return said


def _covariance_of(owner: Classifier | Moments, marked: np.ndarray) -> str:
    return f"the covariance of class {listing([owner.classes[index] for index in np.flatnonzero(marked)])}"


def check_options(density: str, ddof: float, shrinkage: float | str, pooling: float) -> None:
    def within(value: Any, most: float) -> bool:
        return isinstance(value, numbers.Real) and 0 <= float(value) <= most

    if not isinstance(density, str) or density not in DENSITIES:
        raise ValueError(f"density is {density!r}, but must be one of {listing(DENSITIES)}")
    if not within(ddof, np.finfo(float).max):
        raise ValueError(f"ddof is {ddof!r}, but must be a number of 0 or more")
    if shrinkage != "auto" and not within(shrinkage, 1):
        raise ValueError(f"shrinkage is {shrinkage!r}, but must be 'auto' or a number from 0 to 1")
    if not within(pooling, 1):
        raise ValueError(f"pooling is {pooling!r}, but must be a number from 0 to 1")


def _check_counts(summary: Moments, ddof: float) -> None:
    counts = np.asarray(summary.counts)
    left_out = f"{summary.n_incomplete:,} with a missing feature and {summary.n_unlabelled:,} with no label"
    if not counts.any():
        raise ValueError(f"there are no rows to fit, after leaving out {left_out}")
    if empty := [label for label, count in zip(summary.classes, counts, strict=True) if not count]:
        raise ValueError(f"class {listing(empty)} has no rows to fit, after leaving out {left_out}")
    if not np.isfinite(summary.scatter).all():
        raise ValueError("the variance of a feature overflows float64: rescale it, or correct its extreme values")
    varied = np.asarray(summary.scatter).reshape(len(counts), -1).any(1)
    if (short := varied & (counts <= ddof)).any():
        raise ValueError(
            f"class {summary.classes[short.argmax()]!r} has a total weight of {counts[short.argmax()]:g}, no more "
            f"than ddof={ddof}: weights are frequencies, so scale them up or pass ddof=0"
        )
