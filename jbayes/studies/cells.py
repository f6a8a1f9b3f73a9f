"""A cell of a study, which is a truth, a training size and a fit; and the work of running its replicates."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jbayes.decision.classifier import Classifier
from jbayes.engine.blas import one_blas_thread
from jbayes.engine.workers import in_float64, spans
from jbayes.evaluation.problem import are_gaussian
from jbayes.studies.base import Context
from jbayes.studies.draws import FEWEST_ROWS, Draws, Sizes, Stream
from jbayes.studies.estimators import PLUG_IN, Estimators, find_estimator, loss_table
from jbayes.studies.normal_rules import NormalLearner, fits_in_stacks
from jbayes.studies.rules import Learner, Rules, as_truth
from jbayes.studies.stacks import BLOCK_NUMBERS
from jbayes.support import limits

# A work unit has at most so many replicates: fitted in stacks; or one at a time, without and with refits.
_STACKED, _SINGLE, _REFITTED = 64, 8, 1
# Fewer numbers than this are drawn sooner as rows than as moments.
_MOST_NEEDLESS_NUMBERS = 1 << 12
# A study of up to about so many fits spends longer compiling than running.
_MOST_LIGHT_FITS = 5000


class Cell(NamedTuple):
    """A `Learner` holds the truth and the fit."""

    learner: Learner
    sizes: Sizes

    @property
    def shape(self) -> tuple[int, int]:
        """Of a training set."""
        return sum(self.sizes) if isinstance(self.sizes, tuple) else self.sizes, self.learner.truth.n_features

    @property
    def stacks(self) -> bool:
        return fits_in_stacks(self.learner.fitter, *self.shape)


class Outcomes(NamedTuple):
    """Of a cell's replicates: the true risk and then each estimate, or NaN where a fit failed.

    Attributes:
        noise: the variance that simulation added to each value; NaN for a true risk that is exact.
    """

    values: Float[np.ndarray, "1+E replicates"]
    noise: Float[np.ndarray, "1+E replicates"]


@dataclass(frozen=True)
class Experiment:
    """What is done in each of the `cells`. Called with a unit of work, it gives those replicates' `Outcomes`."""

    cells: Sequence[Cell]
    seed: int
    replicates: int
    estimators: Sequence[str]
    resamples: int
    test_rows: int
    exact: bool

    def run(self, context: Context) -> list[Outcomes]:
        steps = [self._step(cell) for cell in self.cells]
        units = [(index, span) for index, step in enumerate(steps) for span in spans(self.replicates, step)]
        results = iter(context.map(self, units))
        return [Outcomes(*np.dstack([*itertools.islice(results, -(-self.replicates // step))])) for step in steps]

    def check(self) -> None:
        """Refuse what would not fit in memory."""
        count = 2 * len(self.cells) * self.replicates * (1 + len(self.estimators))
        limits.STUDY_NUMBERS.check(count, "the results would be")
        for cell in self.cells:
            limits.STUDY_NUMBERS.check(self._size(cell), "one replicate would be")
            limits.STUDY_NUMBERS.check(self.test_rows * cell.shape[1], "the test rows of one replicate would be")

    def why_it_fails(self, cell: Cell) -> str:
        """What `fit` says of the first training set."""
        x, y, _ = in_float64(lambda: Draws(self.seed, range(1)).rows(cell.learner.truth, cell.sizes))
        try:
            cell.learner.fit_one(x[0], y[0])
        except ValueError as error:
            return str(error)
        return "too few rows are left when some are held out"

    @property
    def _needs_rows(self) -> bool:
        return any(name != PLUG_IN for name in self.estimators)

    def _draws_moments(self, cell: Cell) -> bool:
        large = math.prod(cell.shape) > _MOST_NEEDLESS_NUMBERS
        return large and cell.stacks and not self._needs_rows and are_gaussian(cell.learner.truth)

    def _size(self, cell: Cell) -> int:
        """About how many numbers one replicate holds."""
        n, d = cell.shape
        return n * d * (not self._draws_moments(cell)) + cell.learner.truth.n_classes * d * d * cell.stacks

    def _step(self, cell: Cell) -> int:
        most = _STACKED if cell.stacks else _REFITTED if self._needs_rows else _SINGLE
        return min(max(BLOCK_NUMBERS // self._size(cell), 1), most)

    def __call__(self, unit: tuple[int, slice]) -> np.ndarray:
        cell, draws = self.cells[unit[0]], Draws(self.seed, range(self.replicates)[unit[1]])
        # BLAS's own threads would compete with ours, and could change the last digits.
        with one_blas_thread():
            return np.array(self._outcomes(cell, draws))

    def _outcomes(self, cell: Cell, draws: Draws) -> Outcomes:
        learner, truth = cell.learner, cell.learner.truth
        priors = truth.priors if isinstance(cell.sizes, tuple) else None
        fits = self.replicates * len(self.cells) * (self.resamples if self._needs_rows else 1)
        stacked = NormalLearner(learner.fitter, truth, learner.priors, heavy=fits > _MOST_LIGHT_FITS)
        rules: Rules
        if self._draws_moments(cell):
            rules = stacked.from_moments(draws.moments(truth, cell.sizes))
        else:
            learner, rows = stacked if cell.stacks else learner, draws.rows(truth, cell.sizes)
            rules = learner.fit(rows)
            estimators = Estimators(learner, rules, rows, draws, priors, self.resamples)
        values, noise = np.zeros((2, 1 + len(self.estimators), len(draws.numbers)))
        values[0], noise[0] = self._true_risks(rules, truth, draws)
        for at, name in enumerate(self.estimators, 1):
            if name == PLUG_IN:
                values[at], noise[at] = self._plug_in_risks(rules, priors, draws)
            else:
                values[at] = np.nan if rules.failed.all() else find_estimator(name)(estimators)
        return Outcomes(np.where(rules.failed, np.nan, values), noise)

    def _true_risks(self, rules: Rules, truth: Classifier, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        risks = rules.exact_risks(truth) if self.exact else np.full(len(draws.numbers), np.nan)
        lacking, noise = np.isnan(risks) & ~rules.failed, np.full(len(risks), np.nan)
        for span in spans(len(risks), BLOCK_NUMBERS // (self.test_rows * truth.n_features) + 1):
            if lacking[span].any():
                counted = self._count(rules[span].decide, truth, draws[span], Stream.TEST)
                risks[span], noise[span] = np.where(lacking[span], counted, (risks[span], noise[span]))
        return risks, noise

    def _plug_in_risks(self, rules: Rules, priors: np.ndarray | None, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        risks = rules.plug_in_risks(priors) if self.exact else np.full(len(draws.numbers), np.nan)
        noise = np.zeros(len(risks))
        for b in np.flatnonzero(np.isnan(risks) & ~rules.failed).tolist():
            own = slice(b, b + 1)
            # A fitted density that cannot be sampled has no such estimate.
            with suppress(ValueError):
                truth = as_truth(rules.model(b), priors)
                risks[own], noise[own] = self._count(rules[own].decide, truth, draws[own], Stream.PLUG_IN)
        return risks, noise

    def _count(self, decide: Callable[..., Any], truth: Classifier, draws: Draws, stream: Stream) -> np.ndarray:
        """Each rule's mean loss on new rows of its own, and the variance of that. Classes get their share of them."""
        sizes = np.maximum(np.round(self.test_rows * truth.priors).astype(int), FEWEST_ROWS)
        x, y, _ = draws.rows(truth, tuple(sizes.tolist()), stream)
        losses = loss_table(truth)[decide(x), y]
        means, squares = (np.add.reduceat(each, sizes.cumsum() - sizes, 1) / sizes for each in (losses, losses**2))
        return np.array([means @ truth.priors, (squares - means**2) / (sizes - 1) @ truth.priors**2])
