"""A bounded sample that stands for all rows, by priority sampling. Samples of batches add to one of the whole."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from jbayes.data.batch import Batch, Coded
from jbayes.engine.sparse import SparseRows
from jbayes.support.labels import Levels

_MOST_ROWS, _MOST_CELLS = 8192, 1 << 17
# Wide rows may pass that many cells, up to this many.
_LEAST_ROWS, _MOST_WIDE_CELLS = 1000, 1 << 22
_SEEDING_ROWS = 16


@dataclass(frozen=True)
class UniformSample:
    """Each row draws the key u / weight, for a uniform u. These are the rows whose keys are below `limit`.

    Attributes:
        parts: copies of the rows, with their keys. Those that only adding would need are not drawn yet.
        most: about how many rows are kept.
        n: how many they were drawn from.
    """

    parts: tuple[tuple[Batch, np.ndarray | None], ...]
    most: int
    n: int
    limit: float = np.inf

    @staticmethod
    def of(batch: Batch, labelled: bool = True) -> "UniformSample":
        """Of the rows that have some weight, and a label if they are `labelled`."""
        count, most = len(batch), _most_rows(batch)
        if batch.weights is None:
            # Each row has the same chance here too, and the time does not grow with their number.
            rows, stride = spread_rows(count, most)
            drawn = _on_host(batch.take(slice(None) if stride == 1 and isinstance(batch.numbers, SparseRows) else rows))
            if not labelled or drawn.usable().all():
                return UniformSample(((drawn, None),), most, count, 1 / stride)
        batch = _on_host(batch)
        rows = np.flatnonzero(batch.usable() if labelled else batch.frequencies)
        if len(rows) <= most:
            return UniformSample(((batch.take(rows), None),), most, len(rows))
        keys = _generator(batch).random(len(rows)) / batch.frequencies[rows]
        limit = np.partition(keys, most)[most]
        return UniformSample(((batch.take(rows[keys < limit]), keys[keys < limit]),), most, len(rows), limit)

    def _below(self, limit: float) -> Iterator[tuple[Batch, np.ndarray]]:
        for batch, drawn in self.parts:
            ends = np.minimum(1 / batch.frequencies, self.limit)
            keys = _generator(batch).random(len(batch)) * ends if drawn is None else drawn
            if limit < self.limit:
                batch, keys = batch.take(np.flatnonzero(keys < limit)), keys[keys < limit]
                categories = {at: _compact(own) for at, own in batch.categories.items()}
                batch = dataclasses.replace(batch, categories=categories)
            if len(keys):
                yield batch, keys

    def __add__(self, other: "UniformSample") -> "UniformSample":
        limit, most = min(self.limit, other.limit), min(self.most, other.most)
        parts = *self._below(limit), *other._below(limit)
        both = UniformSample(parts, most, self.n + other.n, limit)
        # Waiting until there are too many by half keeps the copying in proportion to the rows.
        if 2 * sum(len(keys) for _, keys in parts) <= 3 * most:
            return both
        limit = np.partition(np.concatenate([keys for _, keys in parts]), most)[most]
        return dataclasses.replace(both, parts=tuple(both._below(limit)), limit=limit)

    def rows(self, levels: Levels) -> tuple[np.ndarray | SparseRows, np.ndarray | None]:
        """As a model with these levels takes them; and the weight that each stands for, or None if they are equal."""
        batches = [own for own, _ in self.parts]
        parts = [
            dataclasses.replace(own, levels=own.levels or levels).rows if own.categories else own.numbers
            for own in batches
        ]
        if len(parts) == 1 and isinstance(parts[0], SparseRows | np.ndarray):
            x: Any = parts[0]
        elif all(isinstance(own, SparseRows) for own in parts):
            x = SparseRows(scipy.sparse.vstack([own.matrix for own in parts]))  # type: ignore[union-attr]
        else:
            x = np.concatenate([own[:] for own in parts])
        if all(own.weights is None for own in batches):
            return x, None
        return x, np.maximum(np.concatenate([own.frequencies for own in batches]), 1 / self.limit)


def spread_rows(count: int, most: int) -> tuple[np.ndarray, int]:
    """At most `most` rows, one from each run of some length; and that length."""
    stride = max(-(-count // most), 1)
    # Evenly spaced rows could fall in step with a period in the data.
    return np.arange(count) if stride == 1 else (_places()[: count // stride] * stride).astype(np.intp), stride


@functools.cache
def _places() -> np.ndarray:
    """Each run's number, plus a fraction that rounding cannot make 1."""
    return np.arange(_MOST_ROWS) + np.random.default_rng(0).random(_MOST_ROWS) * (1 - 1e-9)


def _most_rows(batch: Batch) -> int:
    rows = batch.numbers
    width = rows.matrix.nnz // max(len(rows), 1) if isinstance(rows, SparseRows) else rows.shape[1]
    width = max(width + len(batch.categories), 1)
    return min(max(_MOST_CELLS // width, _LEAST_ROWS), _MOST_ROWS, _MOST_WIDE_CELLS // width + 1)


def _on_host(batch: Batch) -> Batch:
    return batch if isinstance(batch.codes, np.ndarray) else dataclasses.replace(batch, codes=np.asarray(batch.codes))


def _generator(batch: Batch) -> np.random.Generator:
    """The same batch gets the same keys on any worker, and different batches get different ones."""
    some = batch.take(np.arange(0, len(batch), len(batch) // _SEEDING_ROWS + 1))
    numbers = some.numbers.matrix.indices if isinstance(some.numbers, SparseRows) else some.numbers
    arrays = numbers, *(codes for codes, _ in some.categories.values())
    return np.random.default_rng([zlib.crc32(np.ascontiguousarray(own).tobytes()) for own in arrays])


def _compact(coded: Coded) -> Coded:
    """With only the levels that are used, since each of many batches may have seen very many."""
    used, codes = np.unique(np.append(coded[0], np.int32(-1)), return_inverse=True)
    return codes[:-1].astype(np.int32) - 1, tuple(coded[1][at] for at in used[1:])
