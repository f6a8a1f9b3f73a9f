"""The error of choosing features and then fitting them, measured on rows that took no part in either."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jbayes.data.batch import Batch, read_batch
from jbayes.data.batch_moments import batch_moments
from jbayes.data.moments import Moments
from jbayes.data.patches import patches_of
from jbayes.data.schema import Schema
from jbayes.data.summary import Needs
from jbayes.decision.classifier import Classifier
from jbayes.densities.discriminant_analysis import Lda, Qda
from jbayes.densities.gaussian import Gaussian
from jbayes.engine.cluster import Executor
from jbayes.evaluation.measured import Evaluating
from jbayes.evaluation.report import Estimate
from jbayes.fitting.fit import fit
from jbayes.fitting.folds import OVERLAP, Folds
from jbayes.selection.criteria import UNPOOLED
from jbayes.selection.holes import excluding_scarce
from jbayes.selection.options import HEURISTICS, Options, whole_number
from jbayes.selection.search import Search, is_several


class Validation(NamedTuple):
    """The cross-validated error for each k, of a classifier with this density."""

    folds: int
    density: str
    errors: list[Estimate]


def cross_validate_selection(
    x: Any,
    y: Any,
    k: int | Iterable[int],
    *,
    folds: int = 10,
    fold_seed: int = 0,
    criterion: str = "auto",
    include: Iterable[Any] = (),
    exclude: Iterable[Any] = (),
    groups: Any = None,
    method: str = "auto",
    weights: Any = None,
    features: Iterable[Any] | None = None,
    executor: Executor = None,
) -> Any:
    """The error of choosing k features and fitting them, on rows that took no part in either.

    Each fold repeats the search on the other folds, and fits LDA; or QDA, if the criterion does not pool covariances.
    Features that most rows lack are left out, and then the rows that lack another.

    Args:
        x: the rows, as for `fit`.
        y: their labels, or the name of that column.
        k: the number of features, or several numbers.
        folds: the number of stratified random folds. An image's pixels are held out in patches of one class.
        fold_seed: the seed that deals the rows to the folds.
        criterion: as for `select_features`.
        include: as for `select_features`.
        exclude: as for `select_features`.
        groups: as for `select_features`.
        method: as for `select_features`.
        weights: as for `fit`.
        features: as for `fit`.
        executor: as for `select_features`.

    Returns:
        An `Estimate` of the share of rows that are misclassified, with its 95% interval; for several k, a list.

    Raises:
        ValueError: when there are under two folds, or `select_features` refuses the rows outside a fold.

    Examples:
        Features of pure noise score well on the rows that chose them, but err half the time on others.

        >>> import numpy as np
        >>> import jbayes as jb
        >>> x, y = np.random.default_rng(0).normal(size=(40, 30)), np.arange(40) % 2
        >>> bool(jb.select_features(jb.moments(x, y), 3).plugin_errors[0] < 0.3)
        True
        >>> error = jb.cross_validate_selection(x, y, 3)
        >>> bool(error.low < 0.5 < error.high)
        True
    """
    options = Options(1, criterion, method=method)
    if whole_number(folds, "folds") < 2:
        raise ValueError(f"folds is {folds}, but must be 2 or more")
    batch = read_batch(x, Schema.of(features, None, False), y, weights).located()
    include, exclude, groups, _ = excluding_scarce(batch_moments(batch, diagonal=True), include, exclude, groups)
    options = replace(options, include=include, exclude=exclude, groups=groups)
    ks: Any = k if is_several(k) else [k]
    validation = validate_search(batch, list(ks), options, folds, executor=executor, seed=fold_seed)
    if validation is None:
        # A search takes Ctrl-C as a request for its best so far, which is of no use here.
        raise KeyboardInterrupt
    return validation.errors if is_several(k) else validation.errors[0]


def validate_search(
    batch: Batch,
    ks: Sequence[int],
    options: Options,
    folds: int,
    seconds: float = math.inf,
    executor: Executor = None,
    seed: int = 0,
) -> Validation | None:
    """Repeat the search and the fit without each fold in turn. None if that is stopped, or outlasts `seconds`.

    The folds are stratified. The `options` give features by index.
    """
    deadline = time.monotonic() + seconds
    # A hole in an excluded feature costs no row.
    numbers, excluded = batch.numbers[:], np.isin(np.arange(batch.numbers.shape[1]), list(options.exclude))
    numbers = np.where(excluded & np.isnan(numbers), 0, numbers)
    complete = replace(batch, numbers=numbers).take(np.flatnonzero(np.isfinite(numbers).all(1)))
    try:
        return _validate_complete(complete, ks, options, folds, deadline, executor, seed)
    except ValueError as error:
        if len(complete) == len(batch):
            raise
        raise ValueError(
            f"{error}. A search uses only complete rows, and {len(batch) - len(complete):,} of the {len(batch):,} lack "
            "a feature: fill in the missing cells, or exclude the features that have them"
        ) from None


def _validate_complete(
    batch: Batch, ks: Sequence[int], options: Options, folds: int, deadline: float, executor: Executor, seed: int
) -> Validation | None:
    fitter = Qda() if options.criterion in UNPOOLED else Lda()
    worth, patches = 1 / OVERLAP, patches_of(batch).numbers
    if patches is not None:
        # For the intervals, a patch's pixels are taken to be right or wrong together.
        worth *= len(patches) / (np.bincount(patches) ** 2.0).sum()
    split, jobs, tallies = Folds(batch, folds, seed, patches), {}, defaultdict[int, Any](int)
    for fold, (training, held_out) in enumerate(split.splits(Needs(products=True, pooled=fitter.needs.pooled))):
        moments = training.moments.without_empty_classes()
        started, search = time.monotonic(), Search(moments, ks, replace(options, top=1))
        selections = search.run(max(deadline - started, 0), executor=executor)
        if search.method not in HEURISTICS and not all(selection.optimal for selection in selections):
            return None
        weights = held_out.frequencies * worth
        for k, (chosen,) in {selection.k: selection.subsets for selection in selections}.items():
            model = fit(moments.subset(chosen), None, fitter, details=True)[0]
            jobs[k] = Evaluating(_with_all_classes(model, training.moments), probabilities=False)
            tallies[k] += jobs[k].run(replace(held_out, numbers=held_out.numbers[:][:, chosen], weights=weights))
        # The first fold compiles, and so says little of the others.
        if fold and time.monotonic() + (time.monotonic() - started) * (split.count - 1 - fold) > deadline:
            return None
    return Validation(split.count, fitter.name, [error for k in ks if (error := jobs[k].report(tallies[k]).error)])


def _with_all_classes(model: Classifier, training: Moments) -> Classifier:
    """A class whose few rows are all held out is never decided, so those rows count as errors."""
    if (seen := training.counts > 0).all():
        return model
    density, places = model.density, seen.cumsum() - 1
    every = Gaussian(density.means[places], density.cov if density.shared else density.cov[places])
    return Classifier(every, priors=model.priors[places] * seen, classes=training.classes)
