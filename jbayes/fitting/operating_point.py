"""Thresholds that are order statistics of real rows, so that a rate holds whether or not the densities are true."""

import dataclasses
import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy

from jbayes.data.batch import NO_LABELS, Batch, read_batch
from jbayes.data.schema import Schema
from jbayes.data.screening import FitWarning
from jbayes.decision.classifier import Classifier
from jbayes.decision.host import compute_on_host
from jbayes.decision.outputs import UNROUNDED
from jbayes.decision.policy import REJECT
from jbayes.decision.row_policy import RowPolicy, without_budget
from jbayes.decision.scoring import Scorer
from jbayes.support.labels import Label, find_labels, listing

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
    action: Any = None,
    policy: Mapping[str, Any] | None = None,
    max_missing: float | None = None,
) -> Classifier:
    """The model with thresholds under which each given rate holds on new rows like these, with 95% confidence.

    Of n rows, m may pass a threshold, where m is the most for which `P(Binomial(n, rate) <= m) <= 0.05`. A later
    change of priors or calibration moves the rates.

    A `reject_rate` is a budget. It raises the cost of an action until only the rows where it saves most still take it.
    The model then keeps the loss that it was set for, even one that depends on columns, and refuses any other.
    Reports count the action at its real cost, if it had one.

    Args:
        model: any `Classifier`.
        data: an array or a frame of about 3 / rate rows or more, which the model was not fitted to.
        y: as for `evaluate`. Only `false_alarm` uses it; without it, all rows are of class 0.
        false_alarm: for two classes, the most that class 0 may be taken for class 1. It sets the loss of a miss.
        reject_rate: the most rows that may be rejected, outliers included; or that may take `action`.
        outlier_rate: the most rows that may be rejected as outliers. It sets `outlier_level`.
        action: the action that `reject_rate` caps, such as "review". By default "reject", which is added if need be.
        policy: as for `score`. The result holds it. Only with a `reject_rate` may it depend on columns.
        max_missing: as for `evaluate`.

    Returns:
        A `Classifier` with those thresholds.

    Raises:
        ValueError: when no rate is given, one is not between 0 and 1, there are too few rows for it, outliers use up
            `reject_rate`, `false_alarm` is given for more than two classes, or there are more actions than classes and
            `action` does not say which to cap.

    Warns:
        FitWarning: when the budget is not needed, or ties let no row take the action.

    Examples:
        >>> import jbayes as jb, numpy as np
        >>> x = np.random.default_rng(0).standard_t(2, (10_000, 1))
        >>> detector = jb.operating_point(jb.Classifier(jb.Gaussian([[0], [1]], [[1]])), x, false_alarm=0.01)
        >>> print(detector.decide(x).mean())
        0.0083
    """
    targets = Targets(model, policy, action, false_alarm, reject_rate, outlier_rate)
    schema = dataclasses.replace(targets.schema, max_missing=max_missing)
    return targets.met_on(read_batch(data, schema, NO_LABELS if y is None else y), y is not None)


class Targets:
    """The arguments of `operating_point`, checked before any row is read."""

    def __init__(
        self, model: Classifier, policy: Any, action: Any, false_alarm: Any, reject_rate: Any, outlier_rate: Any
    ) -> None:
        rates = {"false_alarm": false_alarm, "reject_rate": reject_rate, "outlier_rate": outlier_rate}
        if not (given := {name: rate for name, rate in rates.items() if rate is not None}):
            raise ValueError("give a rate to hold: `false_alarm=`, `reject_rate=` or `outlier_rate=`")
        for name, rate in given.items():
            if not (isinstance(rate, numbers.Real) and 0 < float(rate) < 1):
                raise ValueError(f"{name} is {rate!r}, but must be a number between 0 and 1, such as 0.01 for 1%")
        self._false_alarm, self._reject_rate, self._outlier_rate = false_alarm, reject_rate, outlier_rate
        self._model, self._by_row = without_budget(model, policy)
        if false_alarm is not None and not self._by_row.is_fixed:
            raise ValueError("`false_alarm=` sets one loss for all rows, so the policy cannot depend on a column")
        if reject_rate is not None:
            earlier = None if model.budget is None else model.actions[model.budget.action]
            self._action = _budgeted_action(self._model, action, earlier)
        elif action is not None:
            raise ValueError("`action=` names what `reject_rate=` caps, so give that too")
        elif model.budget is not None:
            raise ValueError("this would move the rate that the model's budget caps: give `reject_rate=` again too")
        elif not self._by_row.is_fixed:
            raise ValueError("a model holds a policy that depends on a column only with a budget: give `reject_rate=`")

    @property
    def schema(self) -> Schema:
        key = self._by_row.priors and self._by_row.priors.column
        return dataclasses.replace(self._model.schema, key=key, amounts=self._by_row.amount_columns)

    def met_on(self, batch: Batch, labelled: bool) -> Classifier:
        model = self._model
        if self._false_alarm is not None:
            negatives = batch.take(np.flatnonzero(batch.codes == 0)) if labelled else batch
            model = _cap_false_alarms(model, negatives, self._false_alarm)
        if self._outlier_rate is not None:
            typicality = _typicality(model, batch)
            model = model.replace(outlier_level=max(-_threshold(-typicality, self._outlier_rate, "rows", 0), 0))
        if self._reject_rate is not None:
            return _cap_action(model, self._by_row, batch, self._action, self._reject_rate)
        return model


def _typicality(model: Classifier, batch: Batch) -> np.ndarray:
    return compute_on_host(model, frozenset([UNROUNDED]), {"x": batch.rows}, missing=True)[UNROUNDED]


def _budgeted_action(model: Classifier, asked: Any, earlier: Label | None) -> Label:
    """`earlier` is the action of a budget that this one replaces."""
    choices = tuple(dict.fromkeys([*model.actions, REJECT]))
    earlier = earlier if earlier in choices else None
    if asked is None and earlier is None:
        # A loss with a way out of its own, such as "review", would leave a new "reject" unused.
        if len(model.loss_actions) > model.n_classes and REJECT not in model.loss_actions:
            raise ValueError(f"say which action `reject_rate=` caps, with `action=`: one of {listing(choices)}")
        return REJECT
    if (index := find_labels([earlier if asked is None else asked], choices, loose=True)[0]) is None:
        raise ValueError(f"`action=` is {asked!r}, but the actions are {listing(choices)}")
    if earlier is not None and earlier != choices[index]:
        raise ValueError(f"this model has a budget for {earlier!r}, and can hold only one: use the model without it")
    return choices[index]


def _cap_action(model: Classifier, by_row: RowPolicy, batch: Batch, action: Label, rate: float) -> Classifier:
    """Raise the action's cost by what it saves in the last row that the budget allows."""
    named = action in model.loss_actions
    index = model.loss_actions.index(action) if named else len(model.loss_actions)
    scorer = Scorer(model, ["risk"])
    scorer.policy = by_row
    risks = np.ascontiguousarray(scorer.run(batch).risk.T)
    with np.errstate(invalid="ignore"):
        rivals = np.delete(risks, index, 0) if named else risks[:index]
        savings = rivals.min(0, initial=np.inf) - (risks[index] if named else 0)
    if model.outlier_level is not None:
        savings[_typicality(model, batch) < model.outlier_level] = np.inf if action == REJECT else -np.inf
    if (cut := _threshold(savings, rate, "rows", float(np.finfo(float).tiny))) == np.inf:
        raise ValueError(f"reject_rate is {rate:g}, which outliers or forbidden actions use up: raise it")
    # An infinite reject cost only keeps the action for outliers.
    cost = model.loss[index] if named else None if model.reject_cost == np.inf else model.reject_cost
    # A budget never makes an action cheaper than it is.
    least = 0.0 if named else -np.inf if cost is None else float(cost)
    share = np.mean(savings[~np.isnan(savings)] > max(cut, least))
    if cut <= least:
        said = f"{action!r} is within the budget at its own cost, for {share:.1%} of these rows, so that cost stays"
        warnings.warn(said, FitWarning, stacklevel=4)
    elif not share:
        said = f"no row takes {action!r}, since more rows tie for first place than the budget allows"
        warnings.warn(said, FitWarning, stacklevel=4)
    changes: dict[str, Any] = {"reject_cost": max(cut, least)}
    if named:
        changes = {"loss": model.loss + max(cut, least) * (np.arange(len(model.loss)) == index)[:, None]}
    return model.replace(**changes, budget=by_row.budget(index, cost))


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
