"""A loss as regrets, and the likelihood ratios at which the rule can turn from a class's best action.

The default loss of many classes is never written out.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbayes.arrays import AnyArray, cast, matmul, namespace, safe_log
from jbayes.decision.classifier import Classifier
from jbayes.decision.policy import is_zero_one
from jbayes.decision.thresholds import usable_costs
from jbayes.densities.family import check_not_stacked
from jbayes.evaluation.problem import loss_of, priors_of
from jbayes.evaluation.report import named_classes
from jbayes.pytree import Pytree, Static

# Regrets within this factor of a class's least one are of one kind.
_LIKE_REGRETS = 16


class Costs(Pytree):
    """Each class has a `best` of the `allowed` actions, with the `least` loss. A cell's regret is its loss above that.

    Importance sampling gives each of G kinds of regretted cell its own proposals, so that rare, costly cells are not
    hidden by common, cheap ones. Cells differ in kind by whether the action names a class, and by whether the regret
    is above the class's `middle` one; or else each action is a kind (`by_action`). Cells with no regret are kind G.
    """

    # None for 0-1 loss, which may have a `reject_cost`.
    loss: Float[AnyArray, "A C"] | None
    reject_cost: AnyArray | None
    named: Int[AnyArray, " A"]
    allowed: Bool[AnyArray, " A"]
    # The classes that have a prior in the model, and those for which every action is an error.
    possible: Bool[AnyArray, " C"]
    hopeless: Bool[AnyArray, " C"]
    best: Int[AnyArray, " C"]
    least: Float[AnyArray, " C"]
    middle: Float[AnyArray, " C"] | None
    # Some actions name a class, and some do not.
    mixed: Static[bool]
    by_action: Static[bool]

    def __init__(self, model: Classifier, dtype: np.dtype, full_support: bool, by_action: bool = False) -> None:
        """Under `full_support` every class is possible everywhere, so one infinite loss rules an action out."""
        named, classes = named_classes(model).astype(np.int32), np.arange(model.n_classes, dtype=np.int32)
        self.named, self.mixed, self.possible = named, bool(named.min() < 0 <= named.max()), priors_of(model) > 0
        self.hopeless, self.by_action = ~np.isin(classes, named) & (named.min() >= 0), by_action
        check_not_stacked(model.reject_cost, 0, "reject_cost")
        if not by_action and model.loss_actions == model.classes and is_zero_one(model.loss):
            self.loss, self.reject_cost, self.middle = None, cast(model.reject_cost, dtype), None
            cost = dtype.type(np.inf) if self.reject_cost is None else self.reject_cost
            xp = namespace(cost)
            self.allowed = (named >= 0) | (cost < np.inf)
            self.best = xp.where(cost < 0, len(classes), classes).astype(np.int32)
            self.least = xp.where(cost < 0, cost, np.zeros(len(classes), dtype))
            return
        self.loss, self.reject_cost = cast(loss_of(model), dtype), None
        xp = namespace(self.loss, self.possible)
        self.allowed = usable_costs(self.possible, self.loss)[1] | (not full_support)
        usable = xp.where(self.allowed[:, None], self.loss, np.inf)
        self.best, least = usable.argmin(0).astype(np.int32), usable.min(0)
        self.least = xp.where(xp.isinf(least), 0, least)
        regrets = xp.where(xp.isinf(usable), 0, usable - self.least)
        most = regrets.max(0)
        smallest = xp.where(regrets > 0, regrets, most).min(0)
        self.middle = xp.maximum(smallest**0.5 * most**0.5, _LIKE_REGRETS * smallest)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.named), len(self.least)

    @property
    def plain(self) -> bool:
        """Whether the risk is the error."""
        return self.loss is None and self.reject_cost is None

    @property
    def n_kinds(self) -> int:
        """G."""
        return len(self.named) if self.by_action else (1 + self.mixed) * (1 + (self.middle is not None))

    def at(self, actions: AnyArray, classes: AnyArray) -> AnyArray:
        xp = namespace(self, actions, classes)
        if self.loss is not None:
            return xp.asarray(self.loss)[actions, classes]
        wrong = (actions != classes).astype(self.least.dtype)
        return wrong if self.reject_cost is None else xp.where(actions < len(self.least), wrong, self.reject_cost)

    def regrets(self, actions: AnyArray, classes: AnyArray) -> AnyArray:
        """0 where the loss is infinite, which the caller deals with."""
        xp, loss = namespace(self, actions, classes), self.at(actions, classes)
        usable = (loss < np.inf) & xp.asarray(self.allowed)[actions]
        return xp.where(usable, loss - xp.asarray(self.least)[classes], 0)

    def errors(self, actions: AnyArray, classes: AnyArray) -> AnyArray:
        """Whether the action names a wrong class, where another action would not."""
        xp = namespace(self, actions, classes)
        named = xp.asarray(self.named)[actions]
        return (named >= 0) & (named != classes) & ~xp.asarray(self.hopeless)[classes]

    def kinds(self, actions: AnyArray, classes: AnyArray) -> AnyArray:
        xp, regrets = namespace(self, actions, classes), self.regrets(actions, classes)
        kinds = ((xp.asarray(self.named)[actions] < 0) & self.mixed).astype(np.int32)
        if self.middle is not None:
            kinds = 2 * kinds + (regrets > xp.asarray(self.middle)[classes])
        regretted = (regrets > 0) & xp.asarray(self.possible)[classes]
        return xp.where(regretted, actions if self.by_action else kinds, self.n_kinds)

    def forbids(self, actions: np.ndarray, marked: Bool[np.ndarray, " C"]) -> bool:
        """Whether one of these actions has an infinite loss for a marked class."""
        # Under 0-1 loss any class will tell.
        classes = np.flatnonzero(marked)[: 1 if self.loss is None else None]
        return bool(np.isinf(self.at(actions[:, None], classes)).any())

    def greatest_regret(self, marked: Bool[AnyArray, " C"]) -> AnyArray:
        """Among the marked classes."""
        actions, classes = np.indices(self.shape, np.int32, sparse=True)
        if self.loss is None:
            return self.regrets(actions, classes[:, :1]).max()
        return (self.regrets(actions, classes) * marked).max()

    def sizes(self, j: Array) -> Float[Array, "3 G+1"]:
        """Of each kind of class j's cells: if any is an error, their greatest regret, and if any is not best."""
        actions = jnp.arange(len(self.named))
        values = jnp.stack([self.errors(actions, j), self.regrets(actions, j), actions != self.best[j]])
        members = self.allowed & (self.kinds(actions, j) == jnp.arange(self.n_kinds + 1)[:, None])
        return jnp.where(members, values[:, None], 0).max(2)

    def levels(self, j: Array, nearness: Float[Array, " C"]) -> Float[Array, "G C"]:
        """t such that an action of kind g for class j implies log P(i|x) - log P(j|x) + t[g, i] >= 0 for some i.

        An action beats a better one for j only if its gains on other classes sum to its loss on j, and a sum reaches 1
        only if some term reaches its part of 1. The parts follow `nearness`, which is 0 for j and impossible classes.
        A `plain` loss needs none of this: its t is 0.
        """
        if self.loss is None:
            ratios = self._zero_one_ratios(self.reject_cost, nearness)
        else:
            ratios = self._ratios(self.loss, j, nearness)
        return jnp.where((nearness > 0) & self.possible[j], safe_log(ratios) - safe_log(nearness), -jnp.inf)

    @staticmethod
    def _zero_one_ratios(cost: Any, nearness: Array) -> Array:
        cost = jnp.clip(cost, 0, 1)
        rejecting = jnp.where(cost > 0, (1 - cost) / cost * nearness.sum(), 0)
        return jnp.stack([jnp.minimum(cost / (1 - cost), 1) * nearness, jnp.full_like(nearness, rejecting)])

    def _ratios(self, loss: Array, j: Array, nearness: Array) -> Array:
        loss, actions = jnp.where(jnp.isinf(loss), 0, loss), jnp.arange(len(self.named))

        def against(better: Array) -> tuple[Array, Array]:
            gains, cost = jnp.maximum(loss[better] - loss, 0), loss[:, j] - loss[better, j]
            beaten = (cost > 0) & self.allowed[better]
            parts = matmul((gains > 0).astype(loss.dtype), nearness) / jnp.where(beaten, cost, 1)
            return gains * parts[:, None], jnp.where(beaten, matmul(gains, nearness) / cost, jnp.inf)

        ratios, ease = against(self.best[j])
        if self.mixed:
            # A wrong name must also beat rejecting, which can be much harder.
            others, other_ease = against(jnp.where(self.allowed & (self.named < 0), loss[:, j], jnp.inf).argmin())
            ratios = jnp.where((other_ease < ease)[:, None], others, ratios)
        kinds = self.kinds(actions, j)[:, None]
        return jnp.stack([jnp.where(kinds == kind, ratios, 0).max(0) for kind in range(self.n_kinds)])
