"""What fits of counts need of sparse rows: each class's column sums, which are kept sparse too."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy

from jbayes.data.batch import Batch
from jbayes.data.batch_moments import batch_moments
from jbayes.data.columns import CellError
from jbayes.data.sample import Renaming, RowSample, smallest_keys
from jbayes.data.summary import Needs, Summary
from jbayes.engine.cells import CellFunction, HostCells, column_sums, each_cell
from jbayes.engine.rows import take_rows
from jbayes.engine.sparse import WIDE, SparseRows, csr_view, spans_by_size
from jbayes.engine.workers import map_units, spans
from jbayes.support import limits
from jbayes.support.labels import Label

_PIECE_CELLS, _GROUPED_CELLS = 1 << 18, 1 << 17
_MOST_SAMPLED_ROWS, _MOST_SAMPLED_CELLS, _LEAST_SAMPLED_ROWS = 20_000, 1 << 24, 1000
# What is summed, besides the cells above a threshold, whose key is that number.
VALUES, MISSING = "values", "missing"


class Sums(NamedTuple):
    """Sparse (C, d) tables, by what they sum; and whether any cell was `negative` or `fractional`, if that is known."""

    classes: tuple[Label, ...]
    tables: dict[str | float, Any]
    negative: bool = False
    fractional: bool = False

    def with_classes(self, classes: Sequence[Label]) -> "Sums":
        """In this order. Classes of one name merge, and new ones have no rows."""
        if tuple(classes) == self.classes:
            return self
        places, count = {label: index for index, label in enumerate(classes)}, len(self.classes)
        moves = np.ones(count), ([places[label] for label in self.classes], np.arange(count))
        order = scipy.sparse.csr_array(moves, (len(classes), count))
        return self._replace(classes=tuple(classes), tables={key: order @ own for key, own in self.tables.items()})


@dataclass(frozen=True)
class CountSummary(Summary):
    """A summary with `sums` in place of means and variances. Its `moments` count the rows, and have no features."""

    sums: Sums = dataclasses.field(kw_only=True, repr=False)

    @property
    def n_features(self) -> int:
        return self.sums.tables[MISSING].shape[1]

    def table(self, key: str | float) -> Any:
        """One of the sums, in the order of the classes."""
        return self.sums._replace(tables={key: self.sums.tables[key]}).with_classes(self.moments.classes).tables[key]

    def missing_shares(self) -> np.ndarray:
        return (self.table(MISSING).sum(0) / self.moments.counts.sum()).round(12).clip(0, 1)

    def meets(self, needs: Needs) -> bool:
        wanted = needs.counting
        return isinstance(wanted, Counting) and {*wanted.keys} <= {*self.sums.tables}

    def renamed(self, rename: Renaming, rename_levels: Renaming) -> "CountSummary":
        labels, sums = list(rename(self.moments.classes)), self.sums.with_classes(self.moments.classes)
        moments, sample = self.moments.relabelled(labels), self.sample and self.sample.renamed(rename, rename_levels)
        sums = sums._replace(classes=tuple(labels)).with_classes(moments.classes)
        return dataclasses.replace(self, moments=moments, sums=sums, sample=sample)

    def scaled(self, by: float) -> "CountSummary":
        summary, tables = super().scaled(by), {key: float(by) * own for key, own in self.sums.tables.items()}
        return dataclasses.replace(summary, sums=self.sums._replace(tables=tables))

    def __add__(self, other: Any) -> "CountSummary":
        if not isinstance(other, Summary):
            return NotImplemented
        a, b = self, other if isinstance(other, CountSummary) else _counted(other)
        if (a.features, a.n_features) != (b.features, b.n_features):
            raise ValueError(f"cannot merge summaries of different features: {a.n_features:,} and {b.n_features:,}")
        if a.sums.tables.keys() != b.sums.tables.keys():
            raise ValueError(
                "cannot merge these summaries: make them for the same density and options, and for 'auto' from "
                "batches that are all sparse or all dense"
            )
        moments = a.moments + b.moments
        _check_size(len(moments.classes), a.n_features)
        own, more = (each.sums.with_classes(moments.classes) for each in (a, b))
        tables = {key: own.tables[key] + more.tables[key] for key in own.tables}
        sums = Sums(moments.classes, tables, own.negative or more.negative, own.fractional or more.fractional)
        return dataclasses.replace(self, moments=moments, sums=sums, **self._shared(other))

    def __radd__(self, other: Any) -> "CountSummary":
        return self if isinstance(other, int) and other == 0 else self.__add__(other)


def _counted(summary: Summary) -> CountSummary:
    """A summary of dense rows, so that it can be added to one of sparse rows."""
    own = summary.marginals
    sums = own.feature_counts * own.means, np.maximum(own.counts[:, None] - own.feature_counts, 0)
    tables: Any = dict(zip((VALUES, MISSING), map(scipy.sparse.csr_array, sums), strict=True))
    moments = own.subset(np.arange(0))
    return CountSummary(moments, summary.features, fitter=summary.fitter, sums=Sums(own.classes, tables))


def _check_size(n_classes: int, n_features: int) -> None:
    limits.CLASSES.check(n_classes, "the data have at least")
    subject = f"a model of {n_classes:,} classes and {n_features:,} features would take"
    limits.MODEL_BYTES.check(8 * n_classes * n_features, subject)


@dataclass(frozen=True)
class Counting:
    """Summarises sparse rows, and dense ones whose values are not wanted. It leaves the others to `Summarizing`.

    Attributes:
        keys: what to sum: `VALUES`, and for a number the cells above it.
        support: as for `Needs`.
        sampled: it also keeps a sample of the rows.
    """

    keys: tuple[str | float, ...] = (VALUES,)
    support: tuple[Callable[[np.ndarray], np.ndarray], str] | None = None
    sampled: bool = False

    def __call__(self, batch: Batch) -> CountSummary | None:
        rows: Any = batch.numbers
        count, d = rows.shape
        if VALUES in self.keys and not isinstance(rows, SparseRows):
            return None
        _check_size(n_classes := len(batch.classes), d)
        batch = dataclasses.replace(batch, codes=np.asarray(batch.codes))
        # The rows that are not used go last.
        codes = np.where(batch.usable(), batch.codes, n_classes).astype(np.min_scalar_type(n_classes))
        order, starts = np.argsort(codes, kind="stable"), np.append(0, np.bincount(codes, minlength=n_classes).cumsum())
        weights, sparse = batch.frequencies, isinstance(rows, SparseRows)
        sizes = np.diff(rows.matrix.indptr) + 1 if sparse else np.broadcast_to(d, count)

        def of_classes(classes: slice) -> tuple[dict[Any, Any], Any]:
            """Their rows of each table, laid end to end."""
            own, width = order[starts[classes.start] : starts[classes.stop]], (classes.stop - classes.start) * d
            totals, flags = defaultdict[Any, Any](float), np.zeros(2, bool)
            for piece in (own[span] for span in spans_by_size(sizes[own], max(_PIECE_CELLS, d))):
                x, holes = self._cells(batch, piece)
                summed = {key: x if key == VALUES else each_cell(x, _above(key)) for key in self.keys}
                for key, cells in (summed if holes is None else summed | {MISSING: holes}).items():
                    if width > d:
                        shifts = np.repeat((batch.codes[piece] - classes.start) * d, np.diff(cells.starts))
                        cells = cells._replace(columns=cells.columns + shifts, n_columns=width)
                    totals[key] += column_sums(cells, weights[piece])
                if self.sampled:
                    flags |= x.values.min(initial=0) < 0, (x.values != np.floor(x.values)).any()
            return {key: _nonzero(total, classes.start * d) for key, total in totals.items()}, flags

        # Small classes of sparse rows are summed together, since each call has a fixed cost.
        work = np.bincount(codes, sizes, n_classes)[:n_classes] + d
        groups = list(spans_by_size(work, _GROUPED_CELLS) if sparse else spans(n_classes, 1))
        # Handing a lone group to a worker would take longer than a few rows do.
        found = list((map_units if len(groups) > 1 else map)(of_classes, groups))
        keys = *self.keys, MISSING
        tables = {key: _as_csr([own[key] for own, _ in found if key in own], n_classes, d) for key in keys}
        sums = Sums(batch.classes, tables, *(any(flags[at] for _, flags in found) for at in (0, 1)))
        moments = batch_moments(Batch(np.empty((count, 0)), batch.codes, batch.classes, batch.weights), diagonal=True)
        holds, sample = ("sample", _sample(batch)) if self.sampled else ("none", None)
        return CountSummary(moments, batch.features, holds=holds, sample=sample, sums=sums)

    def _cells(self, batch: Batch, rows: np.ndarray) -> tuple[Any, Any]:
        """These rows, checked and with 0 in their holes; and if they have holes, 1 in each."""
        allowed, remedy = self.support or (np.isfinite, "")
        x: Any
        if isinstance(batch.numbers, SparseRows):
            x = HostCells.of(batch.numbers.matrix[rows])
            # Sums do not mind if a cell is stored in parts, but a test or a threshold may.
            if self.keys == (VALUES,) and allowed(np.array(2.0)) and _all_sound(x.values, allowed):
                return x, None
            values = (x := x.merged()).values
        else:
            x = values = take_rows(batch.numbers, rows).astype(np.float64, copy=False)
        if _all_sound(values, allowed):
            return x, None
        if len(bad := np.flatnonzero(np.isinf(values) | ~(allowed(values) | np.isnan(values)))):
            at, value = bad[0], values.flat[bad[0]]
            row, column = (
                divmod(at, x.shape[1]) if x is values else (x.starts.searchsorted(at, "right") - 1, x.columns[at])
            )
            name = column if batch.features is None else repr(batch.features[column])
            remedy = "correct it, or mark it as missing" if np.isinf(value) else remedy
            raise CellError(f"feature {name} is {value:g}", int(rows[row]), remedy)
        return each_cell(x, np.nan_to_num), each_cell(x, lambda cells: 1.0 * np.isnan(cells))


def _all_sound(values: np.ndarray, allowed: Callable[[np.ndarray], np.ndarray]) -> bool:
    return bool(np.isfinite(values).all() and allowed(values).all())


def _above(threshold: Any) -> CellFunction:
    return lambda cells: 1.0 * (cells > threshold)


def _nonzero(cells: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
    places = np.flatnonzero(cells != 0)
    # The limit on a model's size keeps a place within int32.
    return cells[places], places.astype(np.int32) + first


def _as_csr(runs: list[tuple[np.ndarray, np.ndarray]], n_rows: int, n_columns: int) -> Any:
    """A table from runs of values, with their ascending places in the flattened table."""
    values, places = map(np.concatenate, zip((np.zeros(0), np.zeros(0, np.int32)), *runs, strict=True))
    firsts = np.arange(n_rows + 1, dtype=np.int32) * n_columns
    starts = places.searchsorted(firsts).astype(np.int32)
    return csr_view(values, places - np.repeat(firsts[:-1], np.diff(starts)), starts, n_columns)


def row_keys(matrix: Any) -> np.ndarray:
    """A number from 0 to 1 for each sparse row: the same for its copies, and otherwise as good as random."""
    # Whole numbers add up exactly, in whatever order the cells are stored.
    codes = np.random.default_rng(0).integers(1 << 63, size=matrix.shape[1], dtype=np.uint64) | np.uint64(1)
    keys = np.empty(matrix.shape[0])
    for span in spans_by_size(np.diff(matrix.indptr) + 1, _PIECE_CELLS):
        x = HostCells.of(matrix, span)
        bits = x.values.view(np.uint64)
        sums = x._replace(values=bits ^ bits >> np.uint64(32)).times(codes)
        # The middle is for empty rows, which should be neither the first to be sampled nor the last.
        keys[span] = (sums / 2.0**64 + 0.5) % 1
    return keys


def _sample(batch: Batch) -> RowSample:
    rows: Any = batch.numbers
    if rows.shape[1] < WIDE:
        # These may get the usual search, which should see the sample that it would of dense rows.
        return RowSample.of(batch, bounded=True)
    usable, keys = np.flatnonzero(batch.usable()), row_keys(rows.matrix)
    affordable = _MOST_SAMPLED_CELLS * len(batch) // (rows.matrix.nnz + 1)
    most = int(np.clip(affordable, _LEAST_SAMPLED_ROWS, _MOST_SAMPLED_ROWS))
    chosen = usable[smallest_keys(batch.codes[usable], keys[usable], most)]
    kept = dataclasses.replace(batch.take(chosen), weights=batch.frequencies[chosen])
    return RowSample(((kept, keys[chosen]),), most)
