"""Categories as 0/1 variables, one for each level, so that they have moments with the numbers.

A missing category is missing in all its variables. Batches that saw different levels are brought to the same variables
before they are added: a level that a batch never saw is a variable that was always 0.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy

from jbayes.data.batch import Batch, sorted_labels
from jbayes.data.columns import UNLABELLED
from jbayes.data.moments import Moments
from jbayes.data.sample import Renaming
from jbayes.engine.workers import spans
from jbayes.support.labels import Label, Levels

_MOST_INDICATORS = 1000
_CHUNK_CELLS = 1 << 23


class Variables(NamedTuple):
    """For each feature its levels, or None if it is a number; and the features' names."""

    levels: Levels
    features: tuple[str, ...] | None

    @staticmethod
    def of(batch: Batch) -> "Variables":
        found = {at: seen for at, (_, seen) in batch.categories.items()}
        count = batch.numbers.shape[1] + len(batch.categories)
        return Variables(tuple(map(found.get, range(count))), batch.features).checked()

    def checked(self) -> "Variables":
        sizes = [len(own or ()) for own in self.levels]
        if sum(sizes) > _MOST_INDICATORS:
            raise ValueError(
                f"feature {self.name(int(np.argmax(sizes)))!r} has at least {max(sizes):,} levels, and this density "
                f"takes {_MOST_INDICATORS:,} in all: leave it out, or fit 'auto' or 'naive'"
            )
        return self

    def name(self, feature: int) -> str | int:
        return feature if self.features is None else self.features[feature]

    def listed(self) -> list[tuple[int, Label | None]]:
        """Each variable's feature and level. A number has one variable, and so has a category that is never seen."""
        return [(at, level) for at, own in enumerate(self.levels) for level in own or [None]]

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.features and tuple(
            f"{self.name(at)}{'' if level is None else f' = {level}'}" for at, level in self.listed()
        )

    def expand(self, batch: Batch) -> Iterator[tuple[int, Batch]]:
        """Chunks of the batch with these variables as its numbers, and the first row of each."""
        step = _CHUNK_CELLS // len(self.listed()) + 1
        for span in spans(len(batch), step) if len(batch) else [slice(0, 0)]:
            chunk = batch.take(np.arange(span.start, span.stop))
            numbers, columns = iter(chunk.numbers[:].T), []
            for at, own in enumerate(self.levels):
                if own is None:
                    columns.append(next(numbers))
                    continue
                marks = np.eye(len(own) + 1, max(len(own), 1), dtype=np.float32)
                marks[UNLABELLED] = np.nan
                columns.append(marks[chunk.categories[at][0]])
            expanded = np.column_stack(columns)
            yield span.start, dataclasses.replace(chunk, numbers=expanded, categories={}, features=self.names)

    def joined(self, other: "Variables") -> "Variables":
        pairs = zip(self.levels, other.levels, strict=True)
        return self._replace(
            levels=tuple(None if a is None or b is None else sorted_labels(a + b)[0] for a, b in pairs)
        ).checked()

    def renamed(self, rename: Renaming) -> "Variables":
        """With the same order of variables, some of which may now have the same level."""
        return self._replace(levels=tuple(own and tuple(rename(own)) for own in self.levels))

    def conversion(self, new: "Variables") -> "Conversion":
        old, places = self.listed(), {each: index for index, each in enumerate(new.listed())}
        cells = np.array([(row, places[each]) for row, each in enumerate(old) if each in places], int).reshape(-1, 2)
        matrix = scipy.sparse.csr_array((np.ones(len(cells)), cells.T), shape=(len(old), len(places)))
        return Conversion(matrix, np.searchsorted([at for at, _ in old], [at for at, _ in places]), new.names)


class Conversion(NamedTuple):
    """The new variables are the old ones times `matrix`. Each is missing where its old variable `sources` is."""

    matrix: Any
    sources: np.ndarray
    names: tuple[str, ...] | None

    def moments(self, old: Moments) -> Moments:
        def both_sides(scatter: np.ndarray) -> np.ndarray:
            return (scatter @ self.matrix).T @ self.matrix

        means = old.means @ self.matrix
        if old.class_sums.ndim == 3:
            sums = np.array(list(map(both_sides, old.class_sums))).reshape(*means.shape, means.shape[1])
        else:
            # Merged levels are a 0/1 variable again, so their squares follow from their mean.
            merged = old.counts[:, None] * means * (1 - means)
            sums = np.where(self.matrix.sum(0) > 1, merged, old.class_sums @ self.matrix)
        total = None if old.total is None else both_sides(old.total)
        rows = old.rows and old.rows._replace(x=old.rows.x @ self.matrix)
        others = old.diagonals().subset(self.sources)
        return others.replace(
            means=means, class_sums=sums, total=total, rows=rows, pooled=old.pooled, features=self.names
        ).compact()

    def rows(self, x: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(x[:, self.sources]), np.nan, np.nan_to_num(x) @ self.matrix)
