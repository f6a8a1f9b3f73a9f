"""Reports of a confusion matrix that is too large to show whole."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jbayes.cli.terminal import print_table

# With more classes than this, a report lists only the worst.
MOST_TABULATED = 30
_LISTED = 10


def with_sparse_cells(report: Any, tables: dict[str, Any], most: int) -> dict[str, Any]:
    """A report's fields for JSON. Past `most` cells, `cells` lists those of the `tables` where the first is not 0."""
    names, first = [field.name for field in dataclasses.fields(report)], next(iter(tables.values()))
    if first.size <= most:
        return {name: getattr(report, name) for name in names}
    actions, classes = (first > 0).nonzero()
    cells = {"action": actions, "class": classes} | {name: table[actions, classes] for name, table in tables.items()}
    return {name: getattr(report, name) for name in names if name not in ("counts", "confusion")} | {"cells": cells}


class Worst:
    """The classes and cells with the most errors, in a table of actions by classes whose columns have some weights.

    Attributes:
        errors: for each class, the sum of its cells whose action names another class.
    """

    def __init__(self, model: Any, table: Any, weights: Any) -> None:
        import numpy as np

        from jbayes.evaluation.report import named_classes

        self._model, self._weights, self._named = model, weights, named_classes(model)
        # A class that was never drawn has a column of NaN.
        actions, classes = self._cells = np.nonzero(table > 0)
        self._wrong = table[actions, classes] * ((self._named[actions] >= 0) & (self._named[actions] != classes))
        self.errors = np.bincount(classes, self._wrong, model.n_classes)

    def print_errors(self, title: str, header: Sequence[str], cells: Callable[[int], Iterable[Any]], unit: str) -> None:
        """`cells` gives those under the `header` for a class's index. `unit` says what the table holds."""
        model, (actions, classes) = self._model, self._cells
        if worst := _greatest(self.errors * self._weights):
            print_table(f"{title} (--json has all)", ["", *header], ((model.classes[j], *cells(j)) for j in worst))
            pairs = (
                (model.classes[classes[at]], str(model.actions[actions[at]]), self._wrong[at])
                for at in _greatest(self._wrong * self._weights[classes])
            )
            print_table("Commonest confusions", ["true class", "action", unit], pairs)

    def print_actions(self, rates: Any, header: Sequence[str], cells: Callable[[int], Iterable[Any]]) -> None:
        # An action such as reject is shown however rare it is.
        shown = dict.fromkeys([*_greatest(rates), *_greatest((1 + rates) * (self._named < 0))])
        print_table("Commonest actions", ["", *header], ((self._model.actions[at], *cells(at)) for at in shown))


def _greatest(values: Any) -> list[int]:
    return [at for at in (-values).argsort(kind="stable")[:_LISTED] if values[at] > 0]
