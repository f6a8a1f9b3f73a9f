"""Priors and losses that depend on a row's columns: a region's base rate, a loan's amount."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jbayes.data.columns import CellError, encode_labels, number_column
from jbayes.data.schema import Schema
from jbayes.decision.budget import OTHER_LOSS, Budget
from jbayes.decision.classifier import Classifier
from jbayes.decision.policy import DEPENDS_ON_COLUMN, priors_need_a_column, read_priors
from jbayes.engine.rows import Columns, Rows
from jbayes.pytree import is_traced
from jbayes.support.labels import Label, as_labels, find_labels, listing

_KEYS = ("priors", "loss", "actions", "reject_cost")


class LossCell(NamedTuple):
    """loss[action, true_class] = times * column + plus. The model's own loss holds `plus`."""

    action: int
    true_class: int
    column: str
    times: float


class KeyedPriors(NamedTuple):
    column: str
    keys: tuple[Label, ...]
    # (keys, C)
    table: np.ndarray


@dataclass(frozen=True)
class RowPolicy:
    priors: KeyedPriors | None = None
    cells: tuple[LossCell, ...] = ()

    @property
    def is_fixed(self) -> bool:
        """Whether nothing depends on a column."""
        return self.priors is None and not self.cells

    @property
    def amount_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(cell.column for cell in self.cells))

    @property
    def places(self) -> tuple[tuple[int, int], ...]:
        """The action and the true class of each of `cells`."""
        return tuple((cell.action, cell.true_class) for cell in self.cells)

    def budget(self, action: int, cost: Any) -> Budget:
        """A budget that holds this policy."""
        keyed = self.priors and (self.priors.column, self.priors.keys, tuple(map(tuple, self.priors.table.tolist())))
        return Budget(action, cost, tuple(map(tuple, self.cells)), keyed)

    @classmethod
    def held_by(cls, budget: Budget) -> "RowPolicy":
        keyed = KeyedPriors(budget.priors[0], budget.priors[1], np.array(budget.priors[2])) if budget.priors else None
        return cls(keyed, tuple(LossCell(*cell) for cell in budget.cells))

    def width(self, model: Classifier) -> int:
        """The numbers that the overrides of one row hold."""
        return model.n_classes * (self.priors is not None) + len(self.cells)

    def terms(self, amounts: Mapping[str, Any]) -> list[np.ndarray]:
        """times * column, for each of `cells`."""
        columns = {name: number_column(amounts[name], f"column {name!r}") for name in self.amount_columns}
        with np.errstate(over="ignore", invalid="ignore"):
            terms = [cell.times * columns[cell.column].astype(np.float64) for cell in self.cells]
        for cell, term in zip(self.cells, terms, strict=True):
            if not (finite := np.isfinite(term)).all():
                value = columns[cell.column][row := int(finite.argmin())]
                problem = f"column {cell.column!r} is {'missing' if value != value else value}"
                raise CellError(problem, row, "the policy's loss needs it, so fill it in or leave the row out")
        return terms

    def overrides(self, keys: Any, amounts: Mapping[str, Any]) -> dict[str, Rows]:
        """`priors` (n, C) and the `terms` to add to the loss, from the priors' column and the `amount_columns`."""
        overrides: dict[str, Rows] = {}
        if self.priors is not None:
            overrides["priors"] = self.priors.table[_key_indices(self.priors, keys)]
        if terms := self.terms(amounts):
            overrides["terms"] = Columns(terms)
        return overrides


def _key_indices(priors: KeyedPriors, keys: Any) -> np.ndarray:
    codes, seen = encode_labels(keys, None, f"column {priors.column!r}")
    indices = np.array([-1 if at is None else at for at in (*find_labels(seen, priors.keys, loose=True), None)])[codes]
    if (indices < 0).any():
        code = codes[row := int(indices.argmin())]
        problem = f"column {priors.column!r} is {'missing' if code < 0 else repr(seen[code])}"
        raise CellError(problem, row, f"the policy has priors only for {listing(priors.keys)}")
    return indices


def apply_policy(model: Classifier, policy: Mapping[str, Any] | None) -> tuple[Classifier, RowPolicy]:
    """The model with the parts of a policy that hold for all rows, and the parts that depend on columns.

    A model with a budget brings the policy that it was set for, and takes no other loss.
    """
    changes = _checked(model, policy)
    if (budget := model.budget) is None:
        return _apply(model, changes, RowPolicy())
    held = RowPolicy.held_by(budget)
    if costs := {name: changes.pop(name) for name in _KEYS[1:] if name in changes}:
        (own, _), (asked, by_row) = without_budget(model, None), without_budget(model, costs)
        same = own.actions == asked.actions and set(held.cells) == set(by_row.cells)
        # Alone, this asks for no rejections.
        lifts = costs.keys() == {"reject_cost"} and budget.cost is None
        if lifts or not (same and np.array_equal(own.loss_matrix, asked.loss_matrix)):
            raise ValueError(OTHER_LOSS)
    return _apply(_fixed_part(model), changes, held)


def without_budget(model: Classifier, policy: Mapping[str, Any] | None) -> tuple[Classifier, RowPolicy]:
    """`apply_policy`, with any budgeted action back at its real cost."""
    changes = _checked(model, policy)
    if model.budget is None:
        return _apply(model, changes, RowPolicy())
    return _apply(_fixed_part(model).replace(budget=None), changes, RowPolicy.held_by(model.budget))


def _fixed_part(model: Classifier) -> Classifier:
    if (budget := model.budget) is None or not budget.needs_columns:
        return model
    return model.derived("fixed part", lambda: model.replace(budget=Budget(budget.action, budget.cost)))


def _checked(model: Classifier, policy: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(model, Classifier):
        raise ValueError(f"the model is a {type(model).__name__}, but must be a Classifier: jb.load reads a saved one")
    if not is_traced(model.priors) and not (least := np.asarray(model.priors).min()) >= 0:
        raise ValueError(
            f"the model has a prior of {least:.3g}, as when an optimiser has stepped the model itself: "
            "train the parameters from jb.unconstrain, which keep it valid"
        )
    if policy is not None and not (isinstance(policy, Mapping) and set(policy) <= set(_KEYS)):
        raise ValueError(f"policy must be a dict with some of the keys {listing(_KEYS)}, as jb.load_policy gives")
    return dict(policy or {})


def _apply(model: Classifier, changes: dict[str, Any], held: RowPolicy) -> tuple[Classifier, RowPolicy]:
    """What the `changes` do not name stays as in `held`."""
    by_row = RowPolicy(None if "priors" in changes else held.priors, () if "loss" in changes else held.cells)
    if priors_need_a_column(changes.get("priors")):
        by_row = dataclasses.replace(by_row, priors=_read_keyed_priors(changes.pop("priors"), model))
    if rules := _loss_rules(changes.get("loss")):
        # Numbered marks go through the model's own ordering of actions and classes, and show where each rule lands.
        numbers = iter(range(1, len(rules) + 1))
        marks = _map_cells(changes["loss"], lambda cell: next(numbers) if isinstance(cell, Mapping) else 0)
        places = np.asarray(model.replace(**changes | {"loss": marks}).loss)
        cells = []
        for number, rule in enumerate(map(_checked_rule, rules), 1):
            action, true_class = np.argwhere(places == number)[0].tolist()
            cells.append(LossCell(action, true_class, str(rule["column"]), float(rule.get("times", 1))))
        by_row = dataclasses.replace(by_row, cells=tuple(cells))
        changes["loss"] = _map_cells(changes["loss"], lambda c: c.get("plus", 0) if isinstance(c, Mapping) else c)
    return model.replace(**changes) if changes else model, by_row


def with_policy_columns(schema: Schema, policy: Any) -> Schema:
    """A schema that also reads the columns on which a policy depends. `apply_policy` checks the policy itself."""
    given = policy if isinstance(policy, Mapping) else {}
    key = given["priors"].get("column") if priors_need_a_column(given.get("priors")) else None
    amounts = dict.fromkeys(str(_checked_rule(rule)["column"]) for rule in _loss_rules(given.get("loss")))
    return dataclasses.replace(schema, key=None if key is None else str(key), amounts=tuple(amounts))


def refuse_columns(policy: Mapping[str, Any]) -> None:
    if priors_need_a_column(policy.get("priors")) or _loss_rules(policy.get("loss")):
        raise ValueError(DEPENDS_ON_COLUMN)


def _read_keyed_priors(priors: Mapping[str, Any], model: Classifier) -> KeyedPriors:
    values = priors.get("values")
    if set(priors) != {"column", "values"} or not isinstance(values, Mapping) or not values:
        raise ValueError(
            f"priors has the keys {listing(list(priors))}, but priors by column need 'column', and 'values' with "
            "the priors for each value of that column"
        )
    rows = []
    for key, own in values.items():
        try:
            rows.append(read_priors(own, model.classes))
        except ValueError as error:
            raise ValueError(f"priors.values.{key}: {error}") from None
    return KeyedPriors(str(priors["column"]), as_labels(values, "priors.values"), np.array(rows))


def _map_cells(loss: Any, function: Callable[[Any], Any], depth: int = 2) -> Any:
    if not depth:
        return function(loss)
    if isinstance(loss, Mapping):
        return {key: _map_cells(value, function, depth - 1) for key, value in loss.items()}
    is_list = isinstance(loss, list | tuple) or (depth == 1 and isinstance(loss, np.ndarray) and loss.ndim == 1)
    return [_map_cells(value, function, depth - 1) for value in loss] if is_list else loss


def _loss_rules(loss: Any) -> list[Mapping[str, Any]]:
    cells: list[Any] = []
    _map_cells(loss, cells.append)
    return [cell for cell in cells if isinstance(cell, Mapping)]


def _checked_rule(rule: Mapping[str, Any]) -> Mapping[str, Any]:
    factors = [rule.get("times", 1), rule.get("plus", 0)]
    if not (
        set(rule) <= {"column", "times", "plus"}
        and type(rule.get("column")) in (str, int)
        and all(isinstance(factor, int | float) and math.isfinite(factor) for factor in factors)
    ):
        raise ValueError(
            f"the loss {dict(rule)} must be a number, or have a 'column' and optionally finite 'times' and 'plus'"
        )
    return rule
