"""A random sample of labelled rows that stays bounded as batches are added, and keeps the small classes whole."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jbayes.data.batch import Batch, Coded, concatenate, sorted_labels
from jbayes.data.columns import UNLABELLED
from jbayes.support.labels import Label

_MOST_ROWS, _MOST_CELLS, _LEAST_ROWS = 200_000, 1 << 24, 1000
_LEAST_OF_A_CLASS = 5
_SEEDING_ROWS = 64

Renaming = Callable[[Sequence[Label]], Sequence[Label]]


def smallest_keys(classes: np.ndarray, keys: np.ndarray, most: int) -> np.ndarray:
    """The positions of about `most` rows: of each class those with the least keys, up to a cap that all share.

    More rows can only lower the cap, so samples of samples are samples of the whole.
    """
    if len(classes) <= most:
        return np.arange(len(classes))
    counts = np.bincount(classes)
    ascending = np.sort(counts)
    caps = (most - (ascending.cumsum() - ascending)) // np.arange(len(counts), 0, -1)
    cap, order = max(caps[ascending > caps][0], _LEAST_OF_A_CLASS), np.argsort(keys)
    order = order[np.argsort(classes[order], kind="stable")]
    return np.sort(order[np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts) < cap])


@dataclass(frozen=True)
class RowSample:
    """Batches of rows, each row with a random key. `most` is how many to keep, or None for all."""

    parts: tuple[tuple[Batch, np.ndarray], ...]
    most: int | None

    @staticmethod
    def of(batch: Batch, bounded: bool) -> "RowSample":
        width, usable = batch.numbers.shape[1] + len(batch.categories), np.flatnonzero(batch.usable())
        most = int(np.clip(_MOST_CELLS // width, _LEAST_ROWS, _MOST_ROWS)) if bounded else None
        # The same batch gets the same keys on any worker, and different batches get different ones.
        first = batch.take(usable[:_SEEDING_ROWS])
        arrays = np.asarray(first.numbers, float), first.codes, *(codes for codes, _ in first.categories.values())
        keys = np.random.default_rng([zlib.crc32(own.tobytes()) for own in arrays]).random(len(usable))
        chosen = smallest_keys(batch.codes[usable], keys, most or len(usable))
        kept = dataclasses.replace(batch.located().take(usable[chosen]), weights=batch.frequencies[usable[chosen]])
        return RowSample(((kept, keys[chosen]),), most)

    def _thinned(self) -> tuple[Batch, np.ndarray]:
        batches, keys = zip(*self.parts, strict=True)
        batch, joined = concatenate(batches) if len(batches) > 1 else batches[0], np.concatenate(keys)
        chosen = smallest_keys(batch.codes, joined, self.most or len(batch))
        return (batch, joined) if len(chosen) == len(batch) else (batch.take(chosen), joined[chosen])

    def rows(self, classes: Sequence[Label]) -> Batch:
        """The sample, coded by these classes."""
        batch, positions = self._thinned()[0], {label: index for index, label in enumerate(classes)}
        codes = np.array([positions.get(label, UNLABELLED) for label in batch.classes], np.int32)[batch.codes]
        return dataclasses.replace(batch, codes=codes, classes=tuple(classes))

    def renamed(self, rename: Renaming, rename_levels: Renaming) -> "RowSample":
        def recoded(coded: Coded, renaming: Renaming) -> Coded:
            labels, inverse = sorted_labels(renaming(coded[1]))
            return np.append(inverse, UNLABELLED).astype(np.int32)[coded[0]], labels

        batch, keys = self._thinned()
        codes, classes = recoded((batch.codes, batch.classes), rename)
        categories = {at: recoded(own, rename_levels) for at, own in batch.categories.items()}
        renamed = dataclasses.replace(batch, codes=codes, classes=classes, categories=categories)
        return RowSample(((renamed, keys),), self.most)

    def scaled(self, by: float) -> "RowSample":
        parts = ((dataclasses.replace(batch, weights=by * batch.frequencies), keys) for batch, keys in self.parts)
        return RowSample(tuple(parts), self.most)

    def __add__(self, other: "RowSample") -> "RowSample":
        both = RowSample(self.parts + other.parts, self.most)
        # Waiting until there are twice too many keeps the copying in proportion to the rows.
        if self.most is None or sum(len(keys) for _, keys in both.parts) < 2 * self.most:
            return both
        return RowSample((both._thinned(),), self.most)
