"""From posteriors and a loss matrix to decisions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, lift, matmul, module_of, namespace, safe_log
from jbayes.decision.policy import REJECT, is_large_zero_one, is_zero_one, read_outlier_level, with_reject_row
from jbayes.pytree import Pytree, Static, is_traced
from jbayes.support.labels import Label

INVALID = -1
"""The decision for a row that has no posterior: -1.

Such a row holds NaN or infinity, or is impossible under every class. Test for it before you index `actions`.
"""
_LEAST_REGRET = 1e-12
# Nearer to 1, a typicality that is computed in float32 is mostly rounding if there are many features.
_MOST_FLOAT32_LEVEL = 0.999


@jax.jit
def first_least(values: Float[Array, "A T"]) -> Int[Array, " T"]:
    """`argmin` over the first axis. Two plain reductions vectorise, where XLA's own does not.

    It is a call, which an export to ONNX knows by its name.
    """
    indices = lax.broadcasted_iota(np.int32, values.shape, 0)
    return jnp.where(values == values.min(0), indices, len(values) - 1).min(0)


def _inverse_power_of_two(values: AnyArray) -> AnyArray:
    """An exact factor that brings each value near 1: the inverse of what is left without its mantissa's bits."""
    xp, info = namespace(values), np.finfo(values.dtype)
    values = xp.asarray(xp.clip(values, info.tiny, 1 / info.tiny))
    return 1 / (values.view(f"i{values.itemsize}") >> info.nmant << info.nmant).view(values.dtype)


class Rule(Pytree):
    """A loss, ready to give risks and decisions."""

    @property
    def loss(self) -> Float[Array, "A C"]:
        raise NotImplementedError

    def risk(self, posterior: Float[Array, "C T"], log_odds: Float[Array, "C T"]) -> Float[Array, "A T"]:
        raise NotImplementedError

    def decide(
        self, odds: Float[Array, "C T"], log_odds: Float[Array, "C T"], rechecked: bool = False
    ) -> Int[Array, " T"]:
        """The action of least risk, from each class's odds against the most probable one.

        If rows are `rechecked`, those rare ones that only logarithms can settle may be left `INVALID`.
        """
        raise NotImplementedError

    def expected(self, weights: Float[Array, "C T"], log_odds: Float[Array, "C T"]) -> Float[Array, "A T"]:
        """`risk`, for weights that need not sum to 1."""
        return self.risk(weights, log_odds)

    def combined(self, factors: Float[Array, "A T"]) -> Float[Array, "C T"]:
        """The sum of the actions' finite losses, each times its factor."""
        raise NotImplementedError

    def for_rows(self, loss: Float[Array, "A C T"]) -> "Rule":
        """The rule with a loss for each row. If that has no reject action, this rule's is kept."""
        if len(loss) < len(self.loss):
            reject = self.loss[-1:, :, None].astype(loss.dtype)
            loss = jnp.concatenate([loss, jnp.broadcast_to(reject, (1, *loss.shape[1:]))])
        return MatrixRule(loss)

    def plus(self, terms: Float[Array, "k T"], places: Sequence[tuple[int, int]]) -> "Rule":
        """The rule with each row's terms added to these cells of the loss."""
        slots = np.zeros(self.loss.shape, np.int32)
        slots[tuple(zip(*places, strict=True))] = 1 + np.arange(len(places))
        terms = jnp.concatenate([jnp.zeros_like(terms[:1]), terms])
        return MatrixRule(self.loss[..., None] + jnp.take(terms, slots, 0, mode="clip"))


class ZeroOneRule(Rule):
    """0-1 loss and perhaps a reject action, in C steps for a row and not C²."""

    reject_cost: AnyArray | None
    n_classes: Static[int]

    @property
    def loss(self) -> Float[Array, "A C"]:
        loss = (jnp.arange(self.n_classes)[:, None] != jnp.arange(self.n_classes)).astype(np.float32)
        return jnp.asarray(with_reject_row(loss, self.reject_cost))

    def expected(self, weights: Float[Array, "C T"], log_odds: Float[Array, "C T"]) -> Float[Array, "A T"]:
        total = weights.sum(0, keepdims=True)
        rejecting = [] if self.reject_cost is None else [jnp.where(total > 0, total * self.reject_cost, 0)]
        return jnp.concatenate([total - weights, *rejecting])

    def combined(self, factors: Float[Array, "A T"]) -> Float[Array, "C T"]:
        own = factors[: self.n_classes]
        cost = self.reject_cost
        return own.sum(0) - own + (0 if cost is None else jnp.where(cost < jnp.inf, cost, 0) * factors[-1])

    @staticmethod
    def _others(weights: Float[Array, "C T"], log_odds: Float[Array, "C T"]) -> tuple[Array, Array]:
        """The most probable class, and the sum of the other classes' weights."""
        best = first_least(-log_odds)
        return best, jnp.where(np.arange(len(weights))[:, None] == best, 0, weights).sum(0)

    def risk(self, posterior: Float[Array, "C T"], log_odds: Float[Array, "C T"]) -> Float[Array, "A T"]:
        # Subtracting the top posterior from 1 would lose a small risk.
        risks = jnp.where(posterior > 0.5, self._others(posterior, log_odds)[1], 1 - posterior)
        return (
            risks if self.reject_cost is None else jnp.concatenate([risks, jnp.full_like(risks[:1], self.reject_cost)])
        )

    def decide(
        self, odds: Float[Array, "C T"], log_odds: Float[Array, "C T"], rechecked: bool = False
    ) -> Int[Array, " T"]:
        best, others = self._others(odds, log_odds)
        return (
            best if self.reject_cost is None else jnp.where(self.reject_cost * (1 + others) < others, len(odds), best)
        )


class MatrixRule(Rule):
    """A loss matrix, (A, C) or one for each row as (A, C, T).

    Decisions compare regrets, the losses less each class's least one. The order is the same, but no large
    shared term swamps the small ones that settle it.
    """

    finite_loss: AnyArray
    regret: AnyArray
    forbidden: AnyArray
    # The loss is 0-1, so the most probable class wins.
    zero_one: Static[bool]
    # All losses are finite, and each class has one clearly best action, so no two regrets underflow together.
    plain: Static[bool]

    def __init__(self, loss: AnyArray) -> None:
        xp = namespace(loss)
        forbidden = xp.isinf(loss)
        finite_loss = xp.where(forbidden, 0, loss)
        regret = xp.where(forbidden, 0, finite_loss - loss.min(0))
        regret = regret * _inverse_power_of_two(regret.max((0, 1)))
        self.finite_loss, self.regret, self.forbidden = finite_loss, regret, forbidden.astype(loss.dtype)
        self.zero_one = is_zero_one(loss)
        self.plain = not is_traced(loss) and bool(not forbidden.any() and ((regret < _LEAST_REGRET).sum(0) == 1).all())

    def decide(
        self, odds: Float[Array, "C T"], log_odds: Float[Array, "C T"], rechecked: bool = False
    ) -> Int[Array, " T"]:
        if self.zero_one:
            return first_least(-log_odds)
        regrets = self.forbid(expectation(self.regret, odds), log_odds)
        if self.plain:
            return first_least(regrets)
        underflows = regrets < np.finfo(odds.dtype).tiny / np.finfo(odds.dtype).eps
        if rechecked:
            return jnp.where(underflows.sum(0, dtype=np.int32) > 1, INVALID, first_least(regrets))
        log_regret = safe_log(jnp.asarray(self.regret)).reshape(*self.regret.shape[:2], -1)
        log_regrets = self.forbid(jax.nn.logsumexp(log_regret + log_odds, axis=1), log_odds)
        return first_least(jnp.where(underflows.any(0), log_regrets, regrets))

    @property
    def loss(self) -> Array:
        return jnp.where(self.forbidden > 0, jnp.inf, self.finite_loss)

    def risk(self, posterior: Float[Array, "C T"], log_odds: Float[Array, "C T"]) -> Float[Array, "A T"]:
        return self.forbid(expectation(self.finite_loss, posterior), log_odds)

    def combined(self, factors: Float[Array, "A T"]) -> Float[Array, "C T"]:
        return expectation(self.finite_loss.swapaxes(0, 1), factors)

    def forbid(self, values: Float[Array, "A T"], log_odds: Float[Array, "C T"]) -> Float[Array, "A T"]:
        """Infinity where an infinite loss meets a possible class, however small its posterior."""
        if self.plain:
            return values
        possible = (log_odds > -jnp.inf).astype(values.dtype)
        return jnp.where(expectation(self.forbidden, possible) > 0, jnp.inf, values)


def rule_of(loss: AnyArray, reject_cost: AnyArray | None) -> Rule:
    # Only logarithms can compare the errors with a cost that is nearly 0.
    if is_large_zero_one(loss) and not is_traced(reject_cost) and (reject_cost is None or reject_cost > _LEAST_REGRET):
        return ZeroOneRule(reject_cost, len(loss))
    return MatrixRule(lift(with_reject_row(loss, reject_cost))[1])


def expectation(loss: AnyArray, weights: Float[Array, "C T"]) -> Float[Array, "A T"]:
    return matmul(loss, weights) if loss.ndim == 2 else (loss * weights).sum(1)


def check_level_in(dtype: np.dtype, level: AnyArray | None) -> None:
    if dtype == np.float32 and level is not None and not is_traced(level) and level > _MOST_FLOAT32_LEVEL:
        raise ValueError(
            f"outlier_level is {float(level)!r}, but float32 cannot apply one above {_MOST_FLOAT32_LEVEL}: pass NumPy "
            "rows outside a trace, or work in float64 with jax.enable_x64"
        )


def reject_outliers(decision: AnyArray, typicality: AnyArray, level: float, actions: Sequence[Label]) -> AnyArray:
    check_level_in(typicality.dtype, read_outlier_level(level))
    if REJECT not in actions:
        raise ValueError("outlier_level needs the action 'reject': reject_cost=inf adds it for outliers alone")
    if typicality.dtype == np.float32 and is_traced(level):
        # Such a level cannot be refused, so the rows that it cannot judge get no decision.
        decision = jnp.where(jnp.minimum(level, typicality) > _MOST_FLOAT32_LEVEL, INVALID, decision)
    # A level may underflow in float32, and must still reject the rows whose typicality does.
    outliers = (typicality < level) | ((typicality == 0) & (level > 0))
    return module_of(decision).where(outliers & (decision != INVALID), actions.index(REJECT), decision)[()]
