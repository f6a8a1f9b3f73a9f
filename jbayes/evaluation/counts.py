"""Rows counted by action and class. Only the cells that have rows are kept, since with many classes few do."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Counts:
    """The action, the class and the rows (or their weight) of each cell of a table that has any. Counts add."""

    shape: tuple[int, int]
    actions: np.ndarray
    classes: np.ndarray
    weights: np.ndarray

    @staticmethod
    def of(shape: tuple[int, int], actions: np.ndarray, classes: np.ndarray, weights: np.ndarray | None) -> "Counts":
        """From each row's action and class, where -1 is the last."""
        places, cells = np.ravel_multi_index((actions, classes), shape, mode="wrap"), None
        if shape[0] * shape[1] > 8 * len(places):
            cells, places = np.unique(places, return_inverse=True)
        sums = np.bincount(places, weights).astype(np.int64 if weights is None else weights.dtype, copy=False)
        filled = np.flatnonzero(sums)
        actions, classes = np.divmod(filled if cells is None else cells[filled], shape[1])
        return Counts(shape, actions, classes, sums[filled])

    @staticmethod
    def of_table(table: np.ndarray) -> "Counts":
        actions, classes = np.nonzero(table)
        return Counts((len(table), table.shape[1]), actions, classes, table[actions, classes])

    def __add__(self, other: "Counts") -> "Counts":
        fields = (np.append(getattr(self, name), getattr(other, name)) for name in ("actions", "classes", "weights"))
        return Counts.of(self.shape, *fields)

    def first(self, n_actions: int, n_classes: int) -> "Counts":
        """The top left of the table."""
        kept = (self.actions < n_actions) & (self.classes < n_classes)
        return Counts((n_actions, n_classes), self.actions[kept], self.classes[kept], self.weights[kept])

    def by_action(self, values: np.ndarray) -> np.ndarray:
        """The sums of one value for each cell."""
        return np.bincount(self.actions, values, self.shape[0])

    def by_class(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.classes, values, self.shape[1])

    @cached_property
    def totals(self) -> np.ndarray:
        """The rows of each class."""
        return self.by_class(self.weights)

    def table(self) -> np.ndarray:
        table = np.zeros(self.shape, self.weights.dtype)
        table[self.actions, self.classes] = self.weights
        return table
