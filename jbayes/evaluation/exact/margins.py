"""By how much a rule in two features prefers its action to each rival action, and how far along y that holds.

A margin is log(what the action saves over the rival) - log(what it loses), so each is a difference of two
log-sums of quadratics.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jbayes.arrays import safe_log

_ROUNDINGS = 4


class Taylor(NamedTuple):
    """Functions' values at a point, their slopes along x and y, and their curvatures along y."""

    value: Array
    dx: Array
    dy: Array
    dyy: Array


class Scores(NamedTuple):
    """Class c scores heights[c] - |whitening[c] (u - means[c])|² / 2, which is its log posterior but for a constant."""

    heights: Float[Array, " C"]
    means: Float[Array, "C 2"]
    whitening: Float[Array, "C 2 2"]

    def at(self, x: Array, y: Array) -> Taylor:
        (a, _), (b, c) = self.whitening.transpose(1, 2, 0)
        x, y = x - self.means[:, 0], y - self.means[:, 1]
        first, second = a * x, b * x + c * y
        return Taylor(self.heights - (first**2 + second**2) / 2, -a * first - b * second, -c * second, -(c**2))


class Margins(NamedTuple):
    """For each rival: the margin, which is infinite if it cannot win, and the size of the terms that cancel in it.

    For a step of up to `trust` the margin stays above its tangent plus `bend` step² / 2.
    """

    taylor: Taylor
    size: Array
    bend: Array
    trust: Array

    def noise(self, y: Array) -> Array:
        return _ROUNDINGS * jnp.finfo(y.dtype).eps * (self.size + abs(self.taylor.dy * y))

    def only(self, wanted: Array) -> "Margins":
        """ScanRule that are not `wanted` cannot win. Infinite margins get finite slopes."""
        value = jnp.where(wanted, self.taylor.value, jnp.inf)
        finite = jnp.isfinite(value)
        *slopes, size, bend = (jnp.where(finite, each, 0) for each in (*self.taylor[1:], self.size, self.bend))
        return Margins(Taylor(value, *slopes), size, bend, jnp.where(finite, self.trust, jnp.inf))


def _log_sum(logs: Float[Array, "R C"], scores: Taylor) -> tuple[Taylor, Array]:
    """log sum exp(logs) of each row, with the mean of its terms' curvatures, and the variance of their slopes."""
    peak = logs.max(1)
    terms = jnp.exp(logs - jnp.where(peak > -jnp.inf, peak, 0)[:, None])
    total = jnp.maximum(terms.sum(1), 1)
    dx, dy, dyy = ((terms * each).sum(1) / total for each in scores[1:])
    return Taylor(peak + jnp.log(total), dx, dy, dyy), (terms * (scores.dy - dy[:, None]) ** 2).sum(1) / total


def _weighed(scores: Taylor, excess: Float[Array, "R C"], log_excess: Float[Array, "R C"], wanted: Array) -> Margins:
    """For rivals whose losses exceed the action's by `excess`."""
    logs = log_excess + scores.value
    saved, saved_spread = _log_sum(jnp.where(excess > 0, logs, -jnp.inf), scores)
    lost, lost_spread = _log_sum(losing := jnp.where(excess < 0, logs, -jnp.inf), scores)
    value, dx, dy, dyy = (first - second for first, second in zip(saved, lost, strict=True))
    # Jensen's inequality bounds what is saved. What is lost is near its expansion until a small term outgrows it.
    room = 1 + (lost.value[:, None] - losing) / 2
    rise, curl = (((own - mean[:, None]) / room).max(1) for own, mean in zip(scores[2:], lost[2:], strict=True))
    trust = 1 / (jnp.maximum(rise, 0) + jnp.sqrt(jnp.maximum(curl, 0)))
    taylor = Taylor(value, dx, dy, dyy + saved_spread - lost_spread)
    margins = Margins(taylor, 1 + abs(saved.value) + abs(lost.value), dyy - 2 * lost_spread, trust)
    return margins.only(wanted & (lost.value > -jnp.inf))


class LossMatrixRule(NamedTuple):
    """Any loss. The state is the action, and a point costs A C operations."""

    excess: Float[Array, "A A C"]
    log_excess: Float[Array, "A A C"]
    allowed: Bool[Array, " A"]

    @staticmethod
    def of(loss: Float[Array, "A C"], allowed: Bool[Array, " A"]) -> "LossMatrixRule":
        excess = loss - loss[:, None]
        return LossMatrixRule(excess, safe_log(abs(excess)), allowed)

    @property
    def most_cuts(self) -> int:
        return 2 * len(self.allowed) + 4 * self.excess.shape[2]

    def margins(self, state: Int[Array, ""], scores: Taylor) -> Margins:
        return _weighed(scores, self.excess[state], self.log_excess[state], self.allowed)

    def next_state(self, state: Array, rival: Array) -> Array:
        return rival

    def action(self, state: Array) -> Array:
        return state


class ChowRule(NamedTuple):
    """0-1 loss and perhaps a reject `cost`, in C operations. The state is the likeliest class, plus C if rejected.

    The rivals are the other classes, and then the other answer to whether to reject.
    """

    allowed: Bool[Array, " C"]
    cost: Array | None

    @property
    def most_cuts(self) -> int:
        return len(self.allowed) * (2 if self.cost is None else 6)

    def margins(self, state: Int[Array, ""], scores: Taylor) -> Margins:
        count = len(self.allowed)
        rejected, top = jnp.divmod(state, count)
        own, gaps = jnp.arange(count) == top, Taylor(*(each[top] - each for each in scores))
        size = 1 + abs(scores.value[top]) + abs(scores.value)
        pairs = Margins(gaps, size, gaps.dyy, jnp.full_like(size, jnp.inf)).only(self.allowed & ~own)
        if self.cost is None:
            return pairs
        cost = jnp.minimum(self.cost, 1)
        excess = jnp.where(own, cost, cost - 1) * (1 - 2 * rejected)
        log_excess = jnp.where(own, safe_log(abs(cost)), jnp.log1p(-cost))
        doubt = _weighed(scores, excess[None], log_excess[None], jnp.array(True))
        return jax.tree.map(jnp.append, pairs, doubt)

    def next_state(self, state: Array, rival: Array) -> Array:
        count = len(self.allowed)
        return jnp.where(rival == count, (state + count) % (2 * count), state - state % count + rival)

    def action(self, state: Array) -> Array:
        return jnp.minimum(state, len(self.allowed))


ScanRule = LossMatrixRule | ChowRule
