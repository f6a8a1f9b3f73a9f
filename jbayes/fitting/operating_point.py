"""Thresholds that are order statistics of real rows, so that a rate holds whether or not the densities are true."""

import math
import numbers
from typing import Any

import numpy as np
import scipy

from jbayes.data.batch import NO_LABELS, Batch, read_batch
from jbayes.decision.classifier import Classifier
from jbayes.decision.scoring import Scorer

_RISK_OF_EXCEEDING = 0.05
# A loss matrix can hold odds up to about this logarithm.
_MOST_LOG_ODDS = 650.0
# A threshold stands at most this share above its row, so that rounding cannot carry a run of ties across it.
_MARGIN = 1e-3


def operating_point(
    model: Classifier,
    data: Any,
    y: Any = None,
    *,
    false_alarm: float | None = None,
    reject_rate: float | None = None,
    outlier_rate: float | None = None,
    max_missing: float | None = None,
) -> Classifier:
    """The model with thresholds under which each given rate holds on new rows like these, with 95% confidence.

    Of n rows, m may pass a threshold, where m is the most for which `P(Binomial(n, rate) <= m) <= 0.05`. A later
    change of priors, loss or calibration moves the rates.

    Args:
        model: any `Classifier`.
        data: an array or a frame of about 3 / rate rows or more, which the model was not fitted to.
        y: as for `evaluate`. Only `false_alarm` uses it; without it, all rows are of class 0.
        false_alarm: for two classes, the most that class 0 may be taken for class 1. It sets the loss of a miss.
        reject_rate: the most rows that may be rejected, outliers included. It sets `reject_cost`.
        outlier_rate: the most rows that may be rejected as outliers. It sets `outlier_level`.
        max_missing: as for `evaluate`.

    Returns:
        A `Classifier` with those thresholds.

    Raises:
        ValueError: when no rate is given, one is not between 0 and 1, there are too few rows for it, outliers use up
            `reject_rate`, or `false_alarm` is given for more than two classes.

    Examples:
        >>> import jbayes as jb, numpy as np
        >>> x = np.random.default_rng(0).standard_t(2, (10_000, 1))
        >>> detector = jb.operating_point(jb.Classifier(jb.Gaussian([[0], [1]], [[1]])), x, false_alarm=0.01)
        >>> print(detector.decide(x).mean())
        0.0083
    """
    batch = read_batch(data, Scorer(model, max_missing=max_missing).schema, NO_LABELS if y is None else y)
    return set_thresholds(model, batch, y is not None, false_alarm, reject_rate, outlier_rate)


def set_thresholds(
    model: Classifier, batch: Batch, labelled: bool, false_alarm: Any, reject_rate: Any, outlier_rate: Any
) -> Classifier:
    rates = {"false_alarm": false_alarm, "reject_rate": reject_rate, "outlier_rate": outlier_rate}
    if not (given := {name: rate for name, rate in rates.items() if rate is not None}):
        raise ValueError("give a rate to hold: `false_alarm=`, `reject_rate=` or `outlier_rate=`")
    for name, rate in given.items():
        if not (isinstance(rate, numbers.Real) and 0 < float(rate) < 1):
            raise ValueError(f"{name} is {rate!r}, but must be a number between 0 and 1, such as 0.01 for 1%")
    if false_alarm is not None:
        model = _cap_false_alarms(
            model, batch.take(np.flatnonzero(batch.codes == 0)) if labelled else batch, false_alarm
        )
    if outlier_rate is not None:
        typicality = Scorer(model, ["typicality"]).run(batch).typicality
        model = model.replace(outlier_level=max(-_threshold(-typicality, outlier_rate, "rows", 0), 0))
    if reject_rate is not None:
        scores = Scorer(model, ["risk"] if model.outlier_level is None else ["risk", "typicality"]).run(batch)
        risks = np.ascontiguousarray(scores.risk.T[: len(model.loss_actions)]).min(0)
        if model.outlier_level is not None:
            risks[scores.typicality < model.outlier_level] = np.inf
        if (cost := _threshold(risks, reject_rate, "rows", np.finfo(float).tiny)) == np.inf:
            raise ValueError(f"reject_rate is {reject_rate:g}, which outliers or forbidden actions use up: raise it")
        model = model.replace(reject_cost=cost)
    return model


def _cap_false_alarms(model: Classifier, negatives: Batch, rate: float) -> Classifier:
    loss = np.array(model.loss, np.float64)
    quiet, alarm = loss.argmin(0)[[0, -1]]
    if loss.shape != (2, 2) or quiet == alarm or not np.isfinite(loss[:, 0]).all():
        raise ValueError(
            "false_alarm needs two classes, and an action for each at a finite loss, besides any rejection"
        )
    logs = Scorer(model, ["log_posterior"]).run(negatives).log_posterior
    cut = _threshold(logs[:, 1] - logs[:, 0], rate, f"rows of class {model.classes[0]!r}", _MARGIN)
    if cut > _MOST_LOG_ODDS:
        raise ValueError(
            f"the model gives too many rows of class {model.classes[0]!r} log odds of {cut:.0f} or more for the other, "
            "which no loss can outweigh: calibrate it first"
        )
    # Only the differences within a column count, and beside a larger loss a tiny one would be rounded away.
    loss[alarm, 1], loss[quiet, 1] = 0, (loss[alarm, 0] - loss[quiet, 0]) * np.exp(-max(cut, -_MOST_LOG_ODDS))
    return model.replace(loss=loss)


def _threshold(values: np.ndarray, rate: float, what: str, least_margin: float) -> float:
    """A value that new ones exceed at no more than this rate. Invalid rows, which are NaN, do not count."""
    values = np.sort(values[~np.isnan(values)].astype(np.float64))
    counts = np.arange(int(rate * len(values)) + 1)
    allowed = np.count_nonzero(scipy.special.bdtr(counts, len(values), rate) <= _RISK_OF_EXCEEDING) - 1
    if allowed < 0:
        needed = math.ceil(math.log(_RISK_OF_EXCEEDING) / math.log1p(-rate))
        raise ValueError(f"there are {len(values):,} valid {what}, and a rate of {rate:g} needs {needed:,} or more")
    if not np.isfinite(value := values[-1 - allowed]):
        return float(value)
    return float(
        value + min((values[values > value].min(initial=np.inf) - value) / 2, _MARGIN * abs(value) + least_margin)
    )
