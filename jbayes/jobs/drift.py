"""Comparing rows with a model's training rows, and giving a model rows to compare with."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jbayes.data.batch import NO_LABELS, Batch, Job
from jbayes.data.files.inputs import OnProgress
from jbayes.data.files.scan import run_on_files
from jbayes.data.raster.opening import open_inputs
from jbayes.data.uniform import UniformSample
from jbayes.decision.classifier import Classifier
from jbayes.decision.monitor import Drift, Monitor
from jbayes.decision.profiling import FEWEST_ROWS, MOST_CLASSES, MOST_FEATURES, profiled
from jbayes.decision.rule import INVALID
from jbayes.decision.scoring import Scorer
from jbayes.engine.cluster import Executor
from jbayes.pytree import T


def drift(
    model: Classifier,
    data: Any,
    *,
    weights: Any = None,
    policy: Mapping[str, Any] | None = None,
    executor: Executor = None,
    on_progress: OnProgress | None = None,
    ignore: Iterable[str | int] | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    missing: Iterable[str] | None = None,
) -> Drift:
    """How far rows are from the model's training rows, for each feature and for the actions.

    Args:
        model: one with a `profile`, which a fit to rows gives, and so does `add_profile`.
        data: an array, a frame, or files as for `score_files`. Every row is counted, and none needs a label.
        weights: a frequency for each row, or the name of a column.
        policy: as for `score`. The training rows' actions are those of the same policy.
        executor: as for `score_files`.
        on_progress: as for `score_files`.
        ignore: as for `score_files`.
        delimiter: as for `score_files`.
        header: as for `score_files`.
        decimal: as for `score_files`.
        encoding: as for `score_files`.
        missing: as for `score_files`.

    Returns:
        A `Drift`, which gives the formulas. Its `moved` names the features that have plainly moved.

    Raises:
        ValueError: when the model has no profile, the profile has neither features nor actions to compare, or there
            are no rows.

    Examples:
        >>> import jbayes as jb, numpy as np
        >>> y = np.arange(1000) % 2
        >>> x = np.random.default_rng(0).normal(y[:, None], 1, (1000, 2))
        >>> model = jb.fit(x, y, "lda", features=["age", "income"])
        >>> jb.drift(model, x * [1, 60]).moved
        ('income',)
    """
    given, job = dict(locals()), _Drifting(model, policy)
    total, count = _run(job, given), len(job.scorer.model.actions)
    if not total[count + 1]:
        raise ValueError("there are no rows to compare")
    report = job.monitor.report(total[count:], total[:count], tells_all=True)
    assert report is not None
    if np.isnan(report.psi).all() and report.training_action_shares is None:
        raise ValueError(
            f"there is nothing to compare: a profile holds up to {MOST_FEATURES:,} dense features, and the actions of "
            f"up to {MOST_CLASSES} classes for the fitted densities and a policy that is the same for all rows"
        )
    return report


def add_profile(
    model: Classifier,
    data: Any,
    *,
    weights: Any = None,
    executor: Executor = None,
    on_progress: OnProgress | None = None,
    ignore: Iterable[str | int] | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    missing: Iterable[str] | None = None,
) -> Classifier:
    """The model with a profile of these rows in place of any that it has, for `drift` to compare new rows with.

    Args:
        model: any `Classifier`.
        data: as for `drift`.
        weights: as for `drift`.
        executor: as for `score_files`.
        on_progress: as for `score_files`.
        ignore: as for `score_files`.
        delimiter: as for `score_files`.
        header: as for `score_files`.
        decimal: as for `score_files`.
        encoding: as for `score_files`.
        missing: as for `score_files`.

    Returns:
        A `Classifier` that scores as the given one does. It keeps none of the rows.

    Raises:
        ValueError: when there are fewer than 20 rows.

    Examples:
        >>> import jbayes as jb, numpy as np
        >>> usual = np.random.default_rng(0).normal(5, 2, (500, 1))
        >>> fish = jb.add_profile(jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), features=["light"]), usual)
        >>> jb.drift(fish, usual + 3).moved
        ('light',)
    """
    given = dict(locals())
    sample = _run(_Sampling(model), given)
    if sample.n < FEWEST_ROWS:
        raise ValueError(f"there are {sample.n} rows, and a profile needs {FEWEST_ROWS} or more")
    return profiled(model, sample)


def _run(job: Job[T], given: Mapping[str, Any]) -> T:
    data = given["data"]
    if isinstance(data[0] if isinstance(data, list | tuple) and data else data, str | os.PathLike):
        return run_on_files(open_inputs(given), job)
    return job.on(data, NO_LABELS, given["weights"])


class _Drifting(Job[np.ndarray]):
    """Gives the weight of each action, and then a tally."""

    def __init__(self, model: Classifier, policy: Mapping[str, Any] | None) -> None:
        # A lost feature is reported as one that has moved. The profile cannot tell which rows would be outliers.
        self.scorer = Scorer(model, ["decision"], policy, max_missing=1)
        self.scorer.outlier_level = None
        if model.profile is None:
            raise ValueError(
                "this model has no profile of its training rows, because it was written by hand, imported, saved by an "
                "earlier version, passed through JAX, or fitted with profile=False, to a summary or to fewer than "
                f"{FEWEST_ROWS} rows: give it one with jb.add_profile or `jbayes add-profile`"
            )
        self.schema, self.width = self.scorer.schema, self.scorer.width
        self.monitor = Monitor(self.scorer.model, self.scorer.policy.is_fixed)

    def run(self, batch: Batch) -> np.ndarray:
        places = np.subtract(self.scorer.run(batch).decision, INVALID, dtype=np.intp)
        counts = np.bincount(places, batch.weights, len(self.scorer.model.actions) + 1)[1:]
        return np.append(counts, self.monitor.tally_all(batch))

    def saw_missing(self, result: np.ndarray) -> bool:
        return False


class _Sampling(Job[UniformSample]):
    def __init__(self, model: Classifier) -> None:
        self.schema = Scorer(model).schema

    def run(self, batch: Batch) -> UniformSample:
        return UniformSample.of(batch, labelled=False)
