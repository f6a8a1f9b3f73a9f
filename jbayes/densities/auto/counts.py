"""The choice for sparse counts: among the naive Bayes families and their smoothing, by held-out log loss.

The held-out rows come from a sample, and their sums are taken from those of all rows. So each candidate is judged and
calibrated at about its full size, and the winner is fitted to every row.
"""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from jbayes.arrays import FLOAT64
from jbayes.data.batch import Batch
from jbayes.data.counting import MISSING, VALUES, Counting, CountSummary, row_keys
from jbayes.data.sample import RowSample
from jbayes.data.summary import Needs, Summarizing, Summary
from jbayes.densities.auto.folding import FOLDS, dealt, separable
from jbayes.densities.auto.tempering import MOST_OFFSETS, Tempered, temper, with_priors
from jbayes.densities.bernoulli import BernoulliFitter
from jbayes.densities.complement import ComplementFitter
from jbayes.densities.counts import CountFitter, Totals
from jbayes.densities.fitter import Candidate, Fitted
from jbayes.densities.multinomial import MultinomialFitter
from jbayes.densities.poisson import PoissonFitter
from jbayes.engine.cells import HostCells, each_cell
from jbayes.engine.sparse import WIDE, SparseRows, refuse_writing_out
from jbayes.engine.workers import map_units

COUNTING = Counting((VALUES, 0.0), sampled=True)
# Rows with more than this share of positive cells are measurements, such as pixels.
_MOST_FILLED = 0.1
_SMOOTHINGS, _FIRST_SMOOTHING = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0), 4
_ENOUGH_HELD_OUT, _LEAST_HELD_OUT, _MOST_SCORES = 4000, 500, 1 << 21
# A family whose first log loss is this many times the best one's gets no second smoothing.
_HOPELESS = 1.5
# Larger models are tried one at a time, so that memory does not grow with the cores.
_MOST_SIDE_BY_SIDE = 1 << 22


def holds_counts(summary: CountSummary) -> bool:
    """Whether the rows are mostly empty and nowhere negative, and are not a few patterns that repeat."""
    cells = summary.moments.counts.sum() * summary.n_features
    if summary.sums.negative or summary.table(0.0).sum() > _MOST_FILLED * cells:
        return False
    if summary.n_features >= WIDE:
        return True
    # Copies are held out together, so the indicators of a few categories would always be judged on unseen ones.
    assert summary.sample is not None
    rows: Any = summary.sample.rows(summary.moments.classes).numbers
    return 2 * len(np.unique(row_keys(rows.matrix))) >= len(rows)


def written_out(summary: CountSummary, needs: Needs) -> Summary:
    """A dense summary of the sample, for the rows that are not counts."""
    assert summary.sample is not None
    batch: Any = summary.sample.rows(summary.moments.classes)
    matrix, count = batch.numbers.matrix, max(summary.moments.counts.sum(), len(batch))
    try:
        refuse_writing_out(count, summary.n_features, matrix.nnz * count / len(batch))
    except ValueError:
        raise ValueError(
            "these sparse rows are too large to be made dense, and hold negative values, so they are not counts: make "
            "them positive (for a HashingVectorizer, with alternate_sign=False), or keep fewer features"
        ) from None
    kept: Any = RowSample.of(dataclasses.replace(batch, numbers=SparseRows(matrix)), bounded=True).rows(batch.classes)
    dense = Summarizing(needs).run(dataclasses.replace(kept, numbers=kept.numbers[:]))
    return dataclasses.replace(dense, moments=dense.moments.replace(counts=summary.moments.counts))


class _Fold(NamedTuple):
    """Held-out rows, and the rows and sums that the others leave, over the features that occur at all."""

    held_out: Batch
    counts: np.ndarray
    tables: dict[Any, Any]

    @staticmethod
    def of(summary: CountSummary, held_out: Batch, columns: np.ndarray) -> "_Fold":
        taken: Any = Counting(COUNTING.keys)(held_out)
        assert isinstance(held_out.numbers, SparseRows)
        tables = {}
        for key in taken.sums.tables:
            left = (summary.table(key) - taken.table(key))[:, columns]
            # What is left of a sum that was taken away whole is rounding.
            left.data *= left.data > 1e-9 * left.data.max(initial=0) / summary.moments.counts.sum()
            tables[key] = left
        rows = dataclasses.replace(held_out, numbers=SparseRows(held_out.numbers.matrix[:, columns]))
        return _Fold(rows, summary.moments.counts - taken.moments.counts, tables)

    def scores(self, fitter: CountFitter) -> np.ndarray:
        """(C, n) log-likelihoods of the held-out rows, up to a constant. A missing cell is taken as 0."""
        totals = Totals.of_sparse(self.counts, self.tables[fitter.summed], self.tables[MISSING])
        density, rows = fitter.density(totals, self.held_out.classes)[0], self.held_out.numbers
        assert isinstance(rows, SparseRows)
        return np.asarray(density.kernel(FLOAT64, True)(each_cell(HostCells.of(rows.matrix).merged(), np.nan_to_num)))


def _held_out(batch: Batch) -> list[np.ndarray]:
    """The rows of some stratified folds. Groups stay together, or else the copies of a row do."""
    assert isinstance(batch.numbers, SparseRows)
    if batch.groups is None:
        groups = np.unique(np.c_[batch.codes, row_keys(batch.numbers.matrix)], axis=0, return_inverse=True)[1].ravel()
    else:
        groups = separable(batch.codes, batch.groups)
    n_groups, most = groups.max() + 1, max(_MOST_SCORES // len(batch.classes), _LEAST_HELD_OUT)
    n_rows = n_groups if batch.groups is None else len(batch)
    count = max(FOLDS, math.ceil(n_rows / most))
    wanted = math.ceil(min(_ENOUGH_HELD_OUT * count / n_groups, most * count / n_rows))
    return [np.flatnonzero(held) for held in itertools.islice(dealt(batch.codes, groups, count), wanted)]


class _Search:
    """`unit` is about the weight of one row, which scales the smoothings."""

    def __init__(self, summary: CountSummary, folds: list[_Fold], unit: float) -> None:
        self.smoothings = [unit * own for own in _SMOOTHINGS]
        self.folds, self.priors = folds, summary.moments.counts / summary.moments.counts.sum()
        self.y = np.concatenate([fold.held_out.codes for fold in folds])
        weights = np.concatenate([fold.held_out.frequencies for fold in folds]) / unit
        self.weights = with_priors(weights, self.y, self.priors)

    def tempered(self, fitter: CountFitter, fully: bool = False) -> Tempered:
        scores, offsets = np.hstack([fold.scores(fitter) for fold in self.folds]), len(self.priors) <= MOST_OFFSETS
        return temper(np.ascontiguousarray(scores), self.y, self.weights, np.log(self.priors), fully and offsets)

    def best_smoothing(self, fitter: CountFitter, loss: float) -> CountFitter:
        """Steps from the first smoothing, which has this `loss`, for as long as that helps."""
        for steps in self.smoothings[:_FIRST_SMOOTHING][::-1], self.smoothings[_FIRST_SMOOTHING + 1 :]:
            for smoothing in steps:
                trial = dataclasses.replace(fitter, smoothing=smoothing)
                if not (lower := self.tempered(trial).log_loss) < loss:
                    break
                fitter, loss = trial, lower
            if fitter.smoothing != self.smoothings[_FIRST_SMOOTHING]:
                break
        return fitter


def _ranked(summary: CountSummary, folds: list[_Fold], unit: float) -> list[tuple[Tempered, CountFitter]]:
    """Each family at its best smoothing, best first."""
    search = _Search(summary, folds, unit)
    first = search.smoothings[_FIRST_SMOOTHING]
    fitters = [MultinomialFitter(smoothing=first), BernoulliFitter(smoothing=first, binarize=0.0)]
    fitters += [ComplementFitter(smoothing=first), *[PoissonFitter(smoothing=first)] * (not summary.sums.fractional)]
    each: Any = map if np.prod(folds[0].tables[VALUES].shape) > _MOST_SIDE_BY_SIDE else map_units
    losses = [own.log_loss for own in each(search.tempered, fitters)]

    def refined(start: tuple[CountFitter, float]) -> tuple[Tempered, CountFitter]:
        fitter = search.best_smoothing(*start) if start[1] < _HOPELESS * min(losses) else start[0]
        return search.tempered(fitter, fully=True), fitter

    return sorted(each(refined, zip(fitters, losses, strict=True)), key=lambda pair: pair[0].log_loss)


def choose_counts(summary: CountSummary) -> Fitted:
    assert summary.sample is not None
    batch = summary.sample.rows(summary.moments.classes)
    columns = np.flatnonzero(summary.table(0.0).sum(0))
    if len(batch.classes) < 2 or not len(columns) or not (held_out := _held_out(batch)):
        plain = MultinomialFitter()
        return plain.fit(summary)._replace(candidates=(Candidate(_describe(plain), float("nan")),))
    unit = 10.0 ** round(np.log10(batch.frequencies.mean()))
    # The sums of all rows would keep those of a held-out group that the sample lacks.
    whole: Any = summary if batch.groups is None else Counting(COUNTING.keys)(batch)
    ranked = _ranked(summary, [_Fold.of(whole, batch.take(rows), columns) for rows in held_out], unit)
    (_, sharpness, offsets), best = ranked[0]
    return best.fit(summary)._replace(
        calibration=(1 / sharpness, offsets - offsets.mean()),
        candidates=tuple(Candidate(_describe(fitter), own.log_loss) for own, fitter in ranked),
        equal_priors=False,
    )


def _describe(fitter: CountFitter) -> str:
    cells = "" if fitter.summed == VALUES else " of the positive cells"
    return f"{fitter.name} naive Bayes{cells}, smoothing {fitter.smoothing:g}"
