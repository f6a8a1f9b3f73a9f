"""A cap on how often an action is taken, which ties a model to the loss that the cap was set for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jbayes.arrays import AnyArray, namespace, parameter
from jbayes.pytree import Pytree, Static
from jbayes.support.labels import Label

OTHER_LOSS = (
    "this model's budget was set for its own loss, and would not hold under another: "
    "set it again with operating_point and the new `policy=`, or use the model without the budget"
)
NEEDS_COLUMNS = (
    "this model's budget was set for priors or losses that depend on columns, so it decides only for the rows of a "
    "table: use score or evaluate, or the model without the budget"
)


class Budget(Pytree):
    """What `operating_point` leaves in a model whose cost of one action it has raised.

    Attributes:
        action: the index of that action.
        cost: what it really costs: its row of `loss`, or the `reject_cost`. None if the model had no such cost.
        cells: the fields of each `LossCell` of the policy that the budget was set for.
        priors: those of its `KeyedPriors`, if it has any.
    """

    action: Static[int]
    cost: AnyArray | None
    cells: Static[tuple[tuple[Any, ...], ...]] = ()
    priors: Static[tuple[Any, ...] | None] = None

    @property
    def needs_columns(self) -> bool:
        return bool(self.cells or self.priors)

    def description(self) -> dict[str, Any]:
        return self.__getstate__()

    def real_costs(self, loss: AnyArray) -> AnyArray:
        """A loss matrix with the action at its real cost."""
        if self.cost is None:
            return loss
        return namespace(loss, self.cost).where(np.arange(len(loss))[:, None] == self.action, self.cost, loss)

    def removal(self, loss: AnyArray) -> dict[str, Any]:
        """The changes to a model with this `loss` that take the budget out."""
        restored = {"reject_cost": self.cost} if self.action == len(loss) else {"loss": self.real_costs(loss)}
        return restored | {"budget": None}

    def revise(self, loss: AnyArray, changes: dict[str, Any]) -> dict[str, Any]:
        """The changes to a model with this `loss`, and what they do to the budget."""
        if changes.get("budget") is not None:
            return changes
        # A new reject cost overwrites a threshold that is one, and with a new loss it overwrites any.
        if "budget" in changes or ("reject_cost" in changes and ("loss" in changes or self.action == len(loss))):
            if self.cells and "loss" not in changes:
                raise ValueError("this model's loss depends on columns, and goes with its budget: give a `loss=` too")
            return self.removal(loss) | changes
        if "loss" in changes:
            raise ValueError(OTHER_LOSS)
        if "priors" in changes and self.priors:
            return changes | {"budget": Budget(self.action, self.cost, self.cells)}
        return changes


def read_budget(given: Any, classes: Sequence[Label], actions: Sequence[Label]) -> Budget | None:
    if isinstance(given, Mapping) and set(given) == {"action", "cost", "cells", "priors"}:
        cost = None if given["cost"] is None else parameter(given["cost"], "budget.cost", finite=False)
        given = Budget(given["action"], cost, _tuples(given["cells"]), _tuples(given["priors"]))
    if given is None:
        return None
    if not (
        isinstance(given, Budget)
        and getattr(given.cost, "shape", ()) in ((), (len(classes),))
        and given.action in range(len(actions))
        and all(action in range(len(actions)) and j in range(len(classes)) for action, j, *_ in given.cells)
    ):
        raise ValueError("budget does not match this model's actions and classes: only operating_point sets one")
    return given


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value
