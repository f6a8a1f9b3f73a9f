"""Error and risk measured on labelled rows."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from jbayes.data.batch import Batch, Job
from jbayes.data.columns import CellError
from jbayes.data.pixels import with_observed
from jbayes.decision.classifier import Classifier
from jbayes.decision.policy import read_priors
from jbayes.decision.scoring import Scorer
from jbayes.engine.workers import map_units, spans
from jbayes.evaluation.counts import Counts
from jbayes.evaluation.measured_report import Evaluation, Tally, report_of
from jbayes.evaluation.probabilities import tally_posteriors
from jbayes.evaluation.row_losses import tally_losses
from jbayes.evaluation.traced import any_traced, evaluate_in_trace
from jbayes.pytree import is_traced

_CHUNK_NUMBERS, _MOST_CHUNK_NUMBERS, _FEWEST_CHUNK_ROWS = 1 << 20, 1 << 23, 1 << 12


def evaluate(
    model: Classifier,
    data: Any,
    y: Any,
    *,
    weights: Any = None,
    priors: Any = None,
    policy: Mapping[str, Any] | None = None,
    max_missing: float | None = None,
    probabilities: bool = True,
    observed: Any = None,
) -> Evaluation:
    """Measure error, risk, confusion and the quality of the posteriors on labelled rows.

        risk = sum_i w_i loss[action(x_i), y_i] / sum_i w_i

    The other figures are as in `Report` and `Evaluation`.

    Args:
        model: the classifier.
        data: an array or a frame, as for `score`.
        y: a label for each row, or the name of a column. Rows with a missing label are left out.
        weights: the frequencies w, or the name of a column.
        priors: reweights a sample whose class mix is not the population's. It does not change the rule, or `auc`.
        policy: as for `score`. If losses depend on a column, `risk` is the mean of each row's.
        max_missing: as for `score`.
        probabilities: False leaves out `log_loss`, `brier`, `auc` and `reliability`, which take most of the time.
        observed: as for `score`.

    Returns:
        An `Evaluation`. If the model or any array is traced so is that, with NaN for rows that would be refused.

    Raises:
        ValueError: when a label is not one of the model's classes, no row is labelled and valid, a feature is missing
            too often, or `priors` needs a class that has no rows.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), loss=[[0, 1], [2, 0]])
        >>> report = jb.evaluate(model, [[3.0], [4.5], [6.0], [8.0]], [0, 0, 0, 1])
        >>> print(report.error.value, report.risk.value, report.auc.value)
        0.25 0.5 1.0
    """
    job, data = Evaluating(model, policy, priors, max_missing, probabilities), with_observed(data, observed)
    if job.model.traced or is_traced(priors) or any_traced(data, y, weights):
        return evaluate_in_trace(job.model, job.schema, data, y, weights, job.priors, probabilities)
    return job.report(job.on(data, y, weights))


class Evaluating(Job[Tally]):
    """The arguments are those of `evaluate`."""

    def __init__(
        self,
        model: Classifier,
        policy: Any = None,
        priors: Any = None,
        max_missing: Any = None,
        probabilities: bool = True,
    ) -> None:
        outputs = ["decision", "n_missing", *["log_posterior"] * probabilities]
        self._scorer = scorer = Scorer(model, outputs, policy, max_missing=max_missing)
        self.model, self.schema, self.width = scorer.model, scorer.schema, scorer.width
        if priors is not None and scorer.policy.priors is not None:
            raise ValueError("the policy's priors differ from row to row, so there are none to reweight the sample to")
        self.priors = None if priors is None else read_priors(priors, self.model.classes)

    def run(self, batch: Batch) -> Tally:
        def of_span(span: slice) -> Tally:
            try:
                scores = self._scorer.run(part := batch.between(span))
                return self.tally(part, scores.decision, scores.log_posterior, bool(scores.n_missing.any()))
            except CellError as error:
                error.row += span.start
                raise

        # The posteriors of all rows are never held at once.
        step = max(_CHUNK_NUMBERS // self.width, min(_FEWEST_CHUNK_ROWS, _MOST_CHUNK_NUMBERS // self.width))
        if len(batch) <= step or "log_posterior" not in self._scorer.outputs:
            return of_span(slice(0, len(batch)))
        return functools.reduce(operator.add, map_units(of_span, spans(len(batch), step)))

    def tally(self, batch: Batch, decisions: np.ndarray, log_posterior: Any = None, incomplete: bool = False) -> Tally:
        policy, shape = self._scorer.policy, (len(self.model.actions) + 1, self.model.n_classes + 1)
        losses = tally_losses(policy.cells, policy.terms(batch.amounts), decisions, batch.codes, batch.weights)
        posteriors = None if log_posterior is None else tally_posteriors(log_posterior, batch.codes, batch.weights)
        return Tally(Counts.of(shape, decisions, batch.codes, batch.weights), losses, posteriors, incomplete)

    def saw_missing(self, result: Tally) -> bool:
        return result.incomplete

    def report(self, tally: Tally) -> Evaluation:
        return report_of(self.model, np.asarray(self.model.real_costs), tally, self.priors, self._scorer.policy.cells)
