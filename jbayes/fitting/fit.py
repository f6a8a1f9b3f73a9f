"""`fit`: labelled rows, or their summary, to a classifier."""

import dataclasses
import itertools
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from jbayes.arrays import AnyArray, namespace
from jbayes.data.moments import Moments
from jbayes.data.pixels import with_observed
from jbayes.data.screening import FitWarning
from jbayes.data.summary import Summary
from jbayes.decision.classifier import Classifier
from jbayes.decision.policy import Calibration
from jbayes.decision.profiling import profiled
from jbayes.densities.fitter import Candidate, Fitter
from jbayes.densities.normal.rank import covariance_of
from jbayes.densities.user import as_family
from jbayes.fitting.groups import SummarizingGroups
from jbayes.fitting.preparation import fit_density
from jbayes.fitting.summarize import check_traces, fit_arguments, holds_tracers, traced_summary
from jbayes.pytree import is_traced
from jbayes.support.labels import Label, listing, loosely
from jbayes.support.reprs import brief

AUTO = "auto"


@brief
class FitDetails(NamedTuple):
    """What a fit did beyond the textbook estimate.

    Attributes:
        counts: (C,), the rows of each class, or their total weight.
        shrinkage: (C,), how far each class's covariance was moved toward its target.
        ignored: (d,), true for the constant and redundant features, which change no output.
        n_incomplete: the rows that were left out for a missing feature.
        n_unlabelled: the rows that were left out for having no label.
        singular: (C,), true for the covariances that could not have been used without shrinkage.
        candidates: what "auto" tried, each with a `description` and a `log_loss`. The first is the one that it chose.
        lone_patches: true if "auto" was given an image in which most classes are labelled mainly in one patch.

    Examples:
        >>> import jbayes as jb
        >>> x, y = [[3.0, 1.0], [5.0, 1.0], [6.0, 1.0], [8.0, 1.0], [9.0, 1.0]], ["a", "a", "b", "b", None]
        >>> model, details = jb.fit(x, y, "lda", details=True)
        >>> print(details.counts, details.ignored, details.n_unlabelled)
        [2. 2.] [False  True] 1
    """

    counts: AnyArray
    shrinkage: AnyArray
    ignored: AnyArray
    n_incomplete: AnyArray
    n_unlabelled: AnyArray
    singular: AnyArray
    candidates: tuple[Candidate, ...] = ()
    lone_patches: bool = False


@overload
def fit(x: Any, y: Any = ..., density: Any = ..., *, details: Literal[False] = ..., **same: Any) -> Classifier: ...
@overload
def fit(
    x: Any, y: Any = ..., density: Any = ..., *, details: Literal[True], **same: Any
) -> tuple[Classifier, FitDetails]: ...
def fit(  # type: ignore[misc]
    x: Any,
    y: Any = None,
    density: str | Fitter = AUTO,
    *,
    weights: Any = None,
    groups: Any = None,
    observed: Any = None,
    classes: Iterable[Any] | None = None,
    features: Iterable[Any] | None = None,
    details: bool = False,
    profile: bool = True,
    priors: Any = None,
    loss: Any = None,
    reject_cost: float | None = None,
    actions: Iterable[Any] | None = None,
    ddof: float | None = None,
    shrinkage: float | str | None = None,
    pooling: float | None = None,
    smoothing: float | None = None,
    binarize: float | None = None,
    categorical: Iterable[Any] | None = None,
    components: int | Iterable[int] | None = None,
    starts: int | None = None,
    seed: int | None = None,
    df: float | None = None,
    bandwidth: Any = None,
    transform: str | None = None,
) -> Any:
    """Fit class densities, and priors unless they are given. Rows with missing features are used too.

    An option that is None has its density's default. A `FitWarning` tells of any rows that were left out, features that
    are ignored, and covariances that were singular.

    Args:
        x: an array (n, d) or (H, W, bands), a sparse matrix, a frame, `Moments` or a `Summary`.
        y: a label for each row, or the name of a column.
        density: "auto" chooses a density by cross-validation, and calibrates it; for traced rows and `Moments` it is
            "qda", and for a `Summary` what that was made for. Or name one: "lda" (one covariance), "qda" (one for each
            class), "naive" (independent features), "mixture", "student", "kernel", "bernoulli", "multinomial",
            "complement", "poisson", "categorical", another registered name, or a `Fitter`. Text columns are categories
            to "auto" and "naive", and 0/1 indicators to "lda", "qda", "student" and "mixture".
        weights: a frequency for each row, or the name of a column.
        groups: a value for each row, or the name of a column, which is then no feature. "auto" holds out rows with the
            same value together, such as one patient's, and so is calibrated for new patients.
        observed: for an array, false for the cells, or the pixels, that are missing whatever they hold.
        classes: the classes in order; by default the sorted labels. Traced labels need it.
        features: the frame's columns to use, or names for the array's.
        details: also return `FitDetails`, in place of a `FitWarning`.
        profile: whether the model gets the profile that `drift` needs. A small fit is quicker without.
        priors: as for `Classifier`; by default the class frequencies.
        loss: as for `Classifier`.
        reject_cost: as for `Classifier`.
        actions: as for `Classifier`.
        ddof: a class's scatter is divided by its count less this, 1 by default. 0 gives maximum likelihood.
        shrinkage: the s in `(1 - s) cov + s diag(pooled variances)`, or "ledoit-wolf". The default, "auto", estimates
            it, and gives 0 once there are 4 to 10 rows a feature. Unless it is 0, constant and redundant features are
            ignored.
        pooling: the p in `(1 - p) cov + p pooled covariance`, from QDA (0, the default) to LDA (1).
        smoothing: what is added to every count, 1 by default.
        binarize: for "bernoulli", a value above this counts as 1, and any other as 0.
        categorical: for "auto" and "naive", number columns to take as categories.
        components: a mixture's size, or the sizes among which BIC chooses for each class, 1 to 5 by default.
        starts: how many random starts each size of a mixture gets, 4 by default.
        seed: of those starts, 0 by default.
        df: the degrees of freedom for "student"; by default fitted for each class.
        bandwidth: for "kernel"; by default Scott's rule for each class and feature.
        transform: "normal_scores" fits the density to an increasing map of each number that makes it about normal.

    Returns:
        A `Classifier`; with `details`, that and its `FitDetails`.

    Raises:
        ValueError: when a class has no rows, a cell is infinite or outside the density's support, an option does not
            apply to the density, or a covariance is singular with `shrinkage=0`.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.fit([[3.0], [5.0], [6.0], [8.0]], ["salmon", "salmon", "bass", "bass"], "lda")
        >>> model.classes, model.density.cov
        (('bass', 'salmon'), array([[2.]]))
    """
    x = with_observed(x, observed)
    if density == AUTO and (isinstance(x, Moments | Summary) or holds_tracers(x, y, weights)):
        # There are no rows to choose on, unless a summary was made for that.
        density = getattr(x, "fitter", None) or (AUTO if getattr(x, "holds", None) == "sample" else "qda")
    fitter, policy = fit_arguments(locals())
    if isinstance(x, Moments | Summary):
        if any(value is not None for value in (y, weights, groups, features)):
            raise ValueError("a summary holds its labels, weights and features already: call fit(summary, density=...)")
        summary = _checked(x, fitter, classes)
    elif y is None:
        raise ValueError("fit needs y: the label of each row, or the name of the label column")
    elif holds_tracers(x, y, weights):
        summary = traced_summary(x, y, weights, classes, features, fitter)
    else:
        summary = SummarizingGroups(fitter.needs, features, classes, profiles=profile, groups=groups).on(x, y, weights)
    model, report = fit_summary(summary, fitter, policy)
    if details:
        return model, report
    if not is_traced(report) and (said := notes(model, report, fitter)):
        warnings.warn("; ".join(said), FitWarning, stacklevel=2)
    return model


def _checked(given: Moments | Summary, fitter: Fitter, classes: Iterable[Any] | None) -> Summary:
    """A summary that was not made for this fit, if it holds what the fit needs."""
    summary = Summary(given, given.features) if isinstance(given, Moments) else given
    if summary.moments.traced:
        check_traces(fitter)
    if not summary.meets(fitter.needs):
        raise ValueError(
            f"this summary does not hold what {fitter.name!r} needs: make it with jb.summarize and the same options"
        )
    return summary if classes is None else dataclasses.replace(summary, moments=summary.moments.with_classes(classes))


def fit_summary(summary: Summary, fitter: Fitter, policy: dict[str, Any]) -> tuple[Classifier, FitDetails]:
    marginals = summary.marginals
    if not marginals.traced:
        _check_counts(marginals, getattr(fitter, "ddof", 0))
    fitted, counts = fit_density(summary, fitter), marginals.counts
    xp = namespace(marginals, fitted.shrinkage, fitted.singular)
    if policy.get("priors") is None:
        policy = policy | {"priors": None if fitted.equal_priors else counts / counts.sum()}
    details = FitDetails(
        counts,
        xp.full(counts.shape, fitted.shrinkage),
        namespace(marginals).full(summary.n_features, fitted.ignored),
        marginals.n_incomplete + fitted.n_incomplete,
        marginals.n_unlabelled,
        xp.full(counts.shape, fitted.singular),
        fitted.candidates,
        fitted.lone_patches,
    )
    if not marginals.traced and 0 < (ignored := details.ignored | fitted.unused).sum() < summary.n_features:
        can_ignore = as_family(fitted.density).offers("marginal")
        policy = policy | {"ignored": np.flatnonzero(ignored & can_ignore)}
    policy = policy | {"missing_shares": summary.missing_shares()}
    if fitted.calibration is not None:
        policy = policy | {"calibration": Calibration(*fitted.calibration)}
    model = Classifier(fitted.density, classes=marginals.classes, features=summary.features, **policy)
    return model if summary.profiled is None or model.traced else profiled(model, summary.profiled), details


def notes(model: Classifier, details: FitDetails, fitter: Fitter) -> list[str]:
    """`details` in words."""
    said = []
    if details.n_unlabelled:
        said.append(
            f"left out {details.n_unlabelled:,} row(s) with no label: an empty cell, or one read as missing, such as NA"
        )
    if details.n_incomplete:
        said.append(f"left out {details.n_incomplete:,} row(s) with a missing feature")
    if alike := _look_alike(model.classes):
        said.append(f"the labels {listing(alike)} look alike, and are taken as different classes")
    named = zip(model.features or itertools.count(), model.family.levels, strict=False)
    for name, levels in named if any(model.family.levels) else ():
        if levels and (alike := _look_alike(levels)):
            said.append(f"the levels {listing(alike)} of feature {name!r} look alike, and are taken as different")
    if details.ignored.any():
        names = model.features or range(model.n_features)
        ignored = [names[index] for index in np.flatnonzero(details.ignored)]
        other = "text that hardly repeats" if details.candidates else "a combination of others"
        said.append(f"feature {listing(ignored)} is constant or {other}, and is ignored")
    if getattr(fitter, "shrinkage", None) == "auto" and details.singular.any():
        most = details.shrinkage[details.singular].max()
        said.append(f"{covariance_of(model.classes, details.singular)} was singular, and is shrunk by up to {most:.0%}")
    if details.lone_patches:
        said.append(
            "most classes are labelled mainly in one patch, so the posteriors may be far too sure elsewhere: "
            "label several patches of each"
        )
    return said


def _look_alike(classes: tuple[Label, ...]) -> list[Label]:
    """Words that differ only in case, outer spaces or Unicode form. Single letters may well be meant to."""
    if not (words := {label: loosely(label) for label in classes if isinstance(label, str)}):
        return []
    counts = Counter(words.values())
    return [label for label, word in words.items() if counts[word] > 1 and len(word) > 1]


def _check_counts(marginals: Moments, ddof: float) -> None:
    counts = np.asarray(marginals.counts)
    left_out = f"after leaving out {marginals.n_unlabelled:,} with no label"
    if marginals.n_incomplete:
        left_out += f" and {marginals.n_incomplete:,} with a missing feature"
    if not counts.any():
        raise ValueError(f"there are no rows to fit, {left_out}")
    if empty := [label for label, count in zip(marginals.classes, counts, strict=True) if not count]:
        raise ValueError(f"class {listing(empty)} has no rows to fit, {left_out}")
    if not np.isfinite(marginals.scatter).all():
        raise ValueError("the variance of a feature overflows float64: rescale it, or correct its extreme values")
    if ddof <= 1:
        return
    rows = counts / marginals.row_weights
    if (short := np.any(marginals.scatter, axis=1) & (rows <= ddof)).any():
        raise ValueError(
            f"class {marginals.classes[short.argmax()]!r} has {rows[short.argmax()]:g} rows, no more than "
            f"ddof={ddof}: pass a smaller `ddof=`"
        )
