"""What is tallied of labelled rows, and the report that follows from it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax
import numpy as np

from jbayes.arrays import divide
from jbayes.decision.classifier import Classifier
from jbayes.decision.policy import is_zero_one
from jbayes.decision.row_policy import LossCell
from jbayes.evaluation.counts import Counts
from jbayes.evaluation.probabilities import PosteriorTally, Reliability, posterior_figures
from jbayes.evaluation.report import (
    Estimate,
    Report,
    action_rates,
    confusion,
    counted_mean,
    named_classes,
    proportion,
    wrong_cells,
)
from jbayes.evaluation.row_losses import LossTally, measured_risk, with_greatest_terms, worst_losses
from jbayes.support.labels import listing
from jbayes.support.reprs import MOST_ITEMS, brief


@brief
@dataclass(frozen=True)
class Evaluation(Report[Estimate]):
    """A `Report` of `Estimate`s from labelled rows, from `evaluate`.

    `confusion` is NaN for a class with no rows, and is computed when first read.

    Attributes:
        counts: (A, C), the rows (or their weight) of each action and class.
        n: the labelled rows.
        n_errors: those of them that name a wrong class or are invalid.
        n_invalid: the labelled rows with no posterior. They count only in `error`, and in `risk` at their class's
            greatest finite loss.
        n_unlabelled: the rows with no label, which count nowhere else.
        precision: (A,), the share of each action's rows that are of the class it names; NaN if it names none.
        kappa: Cohen's, (agreement - chance) / (1 - chance), over the rows whose action names a class.
        log_loss: the mean of `-log P(y|x)`. This and the rest are None if the probabilities were not asked for.
        brier: the mean of `sum_j (P(j|x) - [j = y])²`, halved for two classes.
        auc: the area under the ROC curve of `P(1|x)`; for more classes, the mean for each against the rest.
        reliability: a `Reliability`: how often events of each predicted probability came true.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]))
        >>> report = jb.evaluate(model, [[3.0], [4.5], [6.0], [8.0]], [0, 0, 0, 1])
        >>> print(report.counts.tolist(), report.precision.value, report.kappa)
        [[2, 0], [1, 1]] [1.  0.5] 0.5
    """

    confusion: Estimate = field(init=False)
    counts: np.ndarray
    n: float
    n_errors: float
    n_invalid: float
    n_unlabelled: float
    precision: Estimate
    kappa: float
    log_loss: Estimate | None
    brier: Estimate | None
    auc: Estimate | None
    reliability: Reliability | None

    def _tabulate(self) -> Estimate:
        return confusion(Counts.of_table(self.counts), self._worth)

    @property
    def _worth(self) -> float:
        """How many independent rows the intervals take each row for."""
        return 1

    @property
    def _stand_ins(self) -> dict[str, Any]:
        """For `brief`, which shows only the shape of a large table."""
        return {"confusion": self.counts} if self.counts.size > MOST_ITEMS else {}


_FIELDS = [each.name for each in fields(Evaluation)]


def with_all_fields(values: Mapping[str, Any]) -> Evaluation:
    """An `Evaluation` whose `confusion` is given too."""
    vars(found := object.__new__(Evaluation)).update(values)
    return found


jax.tree_util.register_pytree_with_keys(
    Evaluation,
    lambda found: ([(jax.tree_util.GetAttrKey(name), getattr(found, name)) for name in _FIELDS], None),
    lambda _, values: with_all_fields(dict(zip(_FIELDS, values, strict=True))),
)


@dataclass(frozen=True)
class Tally:
    """Tallies add. `counts` are by action and class, with a last row for invalid rows and a column for unlabelled."""

    counts: Counts
    losses: LossTally
    posteriors: PosteriorTally | None
    incomplete: bool

    def __add__(self, other: "Tally") -> "Tally":
        posteriors, incomplete = (
            self.posteriors and self.posteriors + other.posteriors,
            self.incomplete | other.incomplete,
        )
        return Tally(self.counts + other.counts, self.losses + other.losses, posteriors, incomplete)

    def __radd__(self, zero: int) -> "Tally":
        return self

    def scaled(self, by: float) -> "Tally":
        """That of the same rows with `by` times their weights."""
        counts = replace(self.counts, weights=self.counts.weights * by)
        losses = replace(self.losses, sums=self.losses.sums * by, squares=self.losses.squares * by)
        if (own := self.posteriors) is not None:
            rankings = (each._replace(weights=each.weights * by) for each in (own.negatives, own.positives))
            own = PosteriorTally(own.sums * by, own.bins * by, *rankings)
        return Tally(counts, losses, own, self.incomplete)


def report_of(
    model: Classifier, loss: np.ndarray, tally: Tally, priors: np.ndarray | None, cells: Sequence[LossCell] = ()
) -> Evaluation:
    """Only the names of the `model` are read."""
    n_actions, n_classes, every = len(model.actions), model.n_classes, tally.counts
    counts, judged = every.first(n_actions, n_classes), every.first(n_actions + 1, n_classes)
    invalid = judged.weights[judged.actions == n_actions].sum().item()
    unlabelled = every.weights[every.classes == n_classes].sum().item()
    if not len(counts.weights):
        why = (
            ". A row is invalid if it holds infinity or no class can produce it; all are if an optimiser has "
            "stepped the model itself, and not the parameters from jb.unconstrain"
        )
        counted = f"{invalid:g} are invalid and {unlabelled:g} have no label"
        raise ValueError(f"there are no rows to evaluate: {counted}{why * bool(invalid)}")
    if priors is not None and (absent := list(itertools.compress(model.classes, (priors > 0) & (counts.totals == 0)))):
        raise ValueError(f"class {listing(absent)} has no rows, so the sample cannot be reweighted to its prior")
    wrong = wrong_cells(model)
    if invalid:
        # An invalid row is an error at the greatest loss, so that spoiling the hard rows improves nothing.
        loss = np.vstack([loss, worst_losses(with_greatest_terms(loss, cells, tally.losses))])
        wrong = None if wrong is None else np.vstack([wrong, np.full(n_classes, True)])
    else:
        judged = counts
    figures: dict[str, Any] = dict.fromkeys(("log_loss", "brier", "auc", "reliability"))
    figures |= posterior_figures(tally.posteriors, priors) if tally.posteriors else {}
    error = None if wrong is None else counted_mean(wrong, judged, priors)
    if cells:
        risk = measured_risk(loss, cells, tally.losses, judged.table(), priors)
    elif error is not None and is_zero_one(loss) and model.actions == model.classes:
        risk = error
    else:
        risk = counted_mean(loss, judged, priors)
    return Evaluation(
        error=error,
        risk=risk,
        action_rates=action_rates(counts, priors),
        counts=counts.table(),
        n=judged.weights.sum().item(),
        n_errors=0 if wrong is None else judged.weights[wrong[judged.actions, judged.classes]].sum().item(),
        n_invalid=invalid,
        n_unlabelled=unlabelled,
        **_agreement(counts, named_classes(model), priors),
        **figures,
    )


def _agreement(counts: Counts, named: np.ndarray, priors: np.ndarray | None) -> dict[str, Any]:
    """Each action's precision, and Cohen's kappa."""
    said = named[counts.actions]
    scale = 1 if priors is None else divide(priors, counts.totals)[counts.classes]
    weights = counts.weights * scale * (said >= 0)
    taken, hits = counts.by_action(weights), counts.by_action(weights * (said == counts.classes))
    with np.errstate(invalid="ignore", divide="ignore"):
        precision = proportion(hits / taken, taken**2 / counts.by_action(weights * scale))
        chance = taken @ counts.by_class(weights)[named] / taken.sum() ** 2
        return {"precision": precision, "kappa": float((hits.sum() / taken.sum() - chance) / (1 - chance))}
