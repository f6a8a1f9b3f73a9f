"""Cross-validated error and risk, and choosing a fit's options by them."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.data.schema import Schema
from jbayes.decision.classifier import Classifier
from jbayes.decision.row_policy import with_policy_columns
from jbayes.densities.fitter import Fitter
from jbayes.densities.registry import choose_fitter
from jbayes.fitting.fit import fit
from jbayes.fitting.groups import read_grouped
from jbayes.fitting.held_out import CrossValidation, Trial, Validator
from jbayes.fitting.summarize import OPTIONS, POLICY, fit_arguments
from jbayes.support.labels import listing
from jbayes.support.reprs import brief

# These need only the decisions.
_COUNTED = ("risk", "error")
_CRITERIA = (*_COUNTED, "log_loss", "brier")
# Trials share their folds' summaries while their held-out scores take no more numbers than this.
_MOST_SCORES = 1 << 25


def cross_validate(
    x: Any,
    y: Any,
    density: str | Fitter = "auto",
    *,
    folds: Any = 5,
    repeats: int | None = None,
    groups: Any = None,
    fold_seed: int = 0,
    policy: Mapping[str, Any] | None = None,
    weights: Any = None,
    classes: Iterable[Any] | None = None,
    features: Iterable[Any] | None = None,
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
) -> CrossValidation:
    """Evaluate `fit(x, y, density, ...)` on rows that each fit did not see.

    Every figure is what refitting by hand would give. The intervals are for the model that is fitted to all rows.

    Args:
        x: an array, a sparse matrix or a frame.
        y: as for `fit`.
        density: as for `fit`.
        folds: a number of stratified random folds; a fold for each row; "loo", for leave-one-out; or "bootstrap",
            for the .632+ estimates of error and risk.
        repeats: how often to draw random folds (1), or the number of bootstrap samples (50).
        groups: a value for each row, or the name of a column, which is then no feature. Rows with the same value,
            such as one patient's, are held out together, also within each "auto" fit. Without them, an image's
            pixels are held out in patches of one class.
        fold_seed: the seed of random folds.
        policy: as for `evaluate`.
        weights: as for `fit`.
        classes: as for `fit`.
        features: as for `fit`.
        priors: as for `fit`. They also reweight the result.
        loss: as for `fit`.
        reject_cost: as for `fit`.
        actions: as for `fit`.
        ddof: as for `fit`.
        shrinkage: as for `fit`.
        pooling: as for `fit`.
        smoothing: as for `fit`.
        binarize: as for `fit`.
        categorical: as for `fit`.
        components: as for `fit`.
        starts: as for `fit`.
        seed: as for `fit`.
        df: as for `fit`.
        bandwidth: as for `fit`.
        transform: as for `fit`.

    Returns:
        A `CrossValidation`: the report of `evaluate`, with each row's held-out `posterior`.

    Raises:
        ValueError: when a class has fewer than two rows or groups, one fold holds all of a class, a group is missing
            or lies in several given folds, or `fit` refuses a fold.

    Examples:
        >>> import jbayes as jb
        >>> x, y = [[0.0], [1.0], [2.0], [5.0], [3.4], [7.0]], [0, 0, 0, 1, 1, 1]
        >>> jb.cross_validate(x, y, "lda", folds="loo").n_errors
        1
    """
    given = dict(locals())
    return next(_validate(given, [Trial(*fit_arguments(given), policy)]))


def _validate(given: Mapping[str, Any], trials: Sequence[Trial]) -> Iterator[CrossValidation]:
    """Trials that need the same of the rows, which are therefore read and summarised once."""
    schema = Schema.of(given["features"], given["classes"], trials[0].fitter.needs.categorical)
    schema = with_policy_columns(schema, trials[0].policy)
    batch = read_grouped(given["x"], schema, given["y"], given["weights"], given["groups"])
    folds, pixels = given["folds"], batch.placement
    if pixels is not None and np.ndim(folds):
        folds = pixels.pick(folds, "folds")
    validator = Validator(batch.located(), folds, given["repeats"], given["fold_seed"])
    step = _MOST_SCORES // (len(batch) * len(batch.classes) * validator.repeats + 1) + 1
    for first in range(0, len(trials), step):
        for report in validator.run(trials[first : first + step], given.get("criterion") not in _COUNTED):
            if pixels is not None and report.posterior is not None:
                report = dataclasses.replace(report, posterior=pixels.spread(report.posterior, np.nan))
            yield report


@brief
class Tuned(NamedTuple):
    """The result of `tune`.

    Attributes:
        model: the winner, fitted to all rows.
        best: the options that were chosen for it.
        trials: for each trial, its options and its `CrossValidation`.

    Examples:
        >>> import jbayes as jb
        >>> x, y = [[0.0], [1.0], [2.0], [5.0], [3.4], [7.0]], [0, 0, 0, 1, 1, 1]
        >>> tuned = jb.tune(x, y, "lda", grid={"shrinkage": [0, 0.5]}, folds="loo")
        >>> [(options, report.n_errors) for options, report in tuned.trials]
        [({'shrinkage': 0}, 1), ({'shrinkage': 0.5}, 1)]
    """

    model: Classifier
    best: dict[str, Any]
    trials: list[tuple[dict[str, Any], CrossValidation]]


def tune(
    x: Any,
    y: Any,
    density: str | Fitter | Sequence[str | Fitter] = "qda",
    *,
    grid: Mapping[str, Iterable[Any]] | None = None,
    criterion: str = "risk",
    folds: Any = 5,
    repeats: int | None = None,
    groups: Any = None,
    fold_seed: int = 0,
    policy: Mapping[str, Any] | None = None,
    weights: Any = None,
    classes: Iterable[Any] | None = None,
    features: Iterable[Any] | None = None,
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
) -> Tuned:
    """Choose the density and options that do best in cross-validation. Ties go to the earlier trial.

    Args:
        x: as for `cross_validate`.
        y: as for `cross_validate`.
        density: one, or a list of them to compare. Each gets the options that it reads.
        grid: the values to try for each option. The default covers shrinkage, for "qda" also pooling, and for counts
            smoothing; but no option that is given.
        criterion: "risk", "error", "log_loss" or "brier". Only with the last two do the trials' reports judge the
            posteriors, which takes most of the time.
        folds: as for `cross_validate`.
        repeats: as for `cross_validate`.
        groups: as for `cross_validate`.
        fold_seed: as for `cross_validate`.
        policy: as for `evaluate`. The model takes it, unless it depends on columns.
        weights: as for `fit`.
        classes: as for `fit`.
        features: as for `fit`.
        priors: as for `fit`.
        loss: as for `fit`.
        reject_cost: as for `fit`.
        actions: as for `fit`.
        ddof: as for `fit`.
        shrinkage: as for `fit`.
        pooling: as for `fit`.
        smoothing: as for `fit`.
        binarize: as for `fit`.
        categorical: as for `fit`.
        components: as for `fit`.
        starts: as for `fit`.
        seed: as for `fit`.
        df: as for `fit`.
        bandwidth: as for `fit`.
        transform: as for `fit`.

    Returns:
        A `Tuned`, with the winner fitted to all rows, and every trial.

    Raises:
        ValueError: when the criterion is unknown, the grid has an option with no values or one that no density reads,
            there is no grid for the density, or as for `cross_validate`.

    Examples:
        >>> import jbayes as jb
        >>> x, y = [[-1.0], [0.0], [0.5], [1.0], [-9.0], [-7.0], [6.0], [8.0]], [0, 0, 0, 0, 1, 1, 1, 1]
        >>> jb.tune(x, y, ["lda", "qda"], grid={"shrinkage": [0]}, folds="loo").best
        {'density': 'qda', 'shrinkage': 0}
    """
    given = dict(locals())
    if criterion not in _CRITERIA:
        raise ValueError(f"criterion is {criterion!r}, but must be one of {listing(_CRITERIA)}")
    arguments, choices = zip(*_candidates(given), strict=True)
    trials, alike, reports = list(map(_trial, arguments, choices)), defaultdict(list), {}
    for index, (trial, choice) in enumerate(zip(trials, choices, strict=True)):
        changes_rows = any(name in given and name not in (*OPTIONS, *POLICY, "density") for name in choice)
        alike[index if changes_rows else repr(trial.fitter.needs)].append(index)
    for members in alike.values():
        for index, report in zip(members, _validate(arguments[members[0]], [trials[i] for i in members]), strict=True):
            reports[index] = dataclasses.replace(report, posterior=None)
    if getattr(reports[0], criterion) is None:
        raise ValueError(f"no action names a class, so there is no {criterion}: choose by 'risk'")
    best = min(range(len(trials)), key=lambda index: getattr(reports[index], criterion).value)
    of_rows = {name: arguments[best][name] for name in ("weights", "groups", "classes", "features")}
    fitter, own, policy = trials[best]
    model = fit(x, y, fitter, **of_rows, **own)
    if policy and not with_policy_columns(Schema(), policy).policy_columns:
        model = model.replace(**policy)
    return Tuned(model, choices[best], [(choice, reports[index]) for index, choice in enumerate(choices)])


def _candidates(given: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """For each trial, all of its arguments, and those of them that were chosen for it."""
    grid = None if given["grid"] is None else {name: list(values) for name, values in given["grid"].items()}
    listed = given["density"] if grid is None else grid.pop("density", given["density"])
    several = isinstance(listed, list | tuple)
    densities = list(listed) if several else [listed]
    if not densities or not all((grid or {}).values()):
        raise ValueError("each option in the grid, and a list of densities, needs one or more values")
    fitters = [choose_fitter(density, {}) for density in densities]
    for density, fitter in zip(densities, fitters, strict=True):
        # An option that no density reads stays, to be reported.
        unread = {name for other in fitters for name in other.options} - set(fitter.options)
        own = {name: None if name in unread else value for name, value in given.items()} | {"density": density}
        if grid is None and not (fitter.grid or several):
            raise ValueError(f"there is no default grid for {fitter.name!r}: pass grid={{option: values}}")
        # An option that a Fitter was made with counts as given.
        free = [name for name in fitter.grid if own.get(name) is None and fitter.is_default(name)]
        axes = {name: fitter.grid[name] for name in free} if grid is None else grid
        axes = {"density": [density], **axes} if several else axes
        axes = {name: values for name, values in axes.items() if name not in unread}
        for values in itertools.product(*axes.values()):
            choice = dict(zip(axes, values, strict=True))
            yield own | {name: value for name, value in choice.items() if name in own}, choice


def _trial(arguments: dict[str, Any], choice: dict[str, Any]) -> Trial:
    """A choice may also set an option that only its fitter knows."""
    fitter, own = fit_arguments(arguments)
    fitter = choose_fitter(fitter, {name: value for name, value in choice.items() if name not in arguments})
    return Trial(fitter, own, arguments["policy"])
