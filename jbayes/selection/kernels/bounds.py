"""The branch-and-bound kernel: how much merit a node's subsets can have, and how to split it.

A node keeps some positions, leaves some free, and must drop all but m of those. With P the inverse covariance of
the kept and free positions and w = P gap, dropping a set D lowers a distance by w[D]' inverse(P[D, D]) w[D]. If
P <= c I and Q = c I - P, then for any u that loss is at least

    sum over D of (w + Q u)^2 / c - u' Q u,

whose least value over all D takes only a ranking. A few ascent steps choose u. This is the dual of the perspective
relaxation; it prunes far more than the usual bound, which counts no loss at all. The same code serves NumPy and JAX.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes.arrays import AnyArray, matmul, namespace
from jbayes.selection.problem import MOST_INFLATION
from jbayes.selection.screen import EPSILON, Screen
from jbayes.support.linalg import cholesky_and_inverse

OUT, FREE, IN = 0, 1, 2
_ASCENT_STEPS = 8


class Split(NamedTuple):
    """For each position of each node, (B, n): its place in the order of branching, and two bounds on the rating."""

    place: AnyArray
    # If the free positions before it are kept; and if it is then dropped.
    if_reached: AnyArray
    if_dropped: AnyArray


def _places(xp: Any, values: AnyArray) -> AnyArray:
    """Each value's place on the last axis, from the largest. Comparing all pairs beats XLA's sort here."""
    if xp is np:
        return (-values).argsort(kind="stable").argsort()
    index, own, other = jnp.arange(values.shape[-1]), values[..., None, :], values[..., :, None]
    ahead = jnp.where(index[:, None] < index, other >= own, (other > own) & (index[:, None] != index))
    return ahead.sum(-2, dtype=jnp.int32)


def _least_loss(xp: Any, weights: AnyArray, precision: AnyArray, free: AnyArray, wanted: AnyArray) -> Any:
    """The bound on each pair's loss, and what each position's drop adds to it, less the last one dropped."""
    square = matmul(precision, precision)
    # No eigenvalue is above this.
    ceiling = xp.maximum(abs(matmul(square, square)).sum(-1).max(-1) ** 0.25 * (1 + 1e-14), 1)[..., None, None]

    def ascend(step: Any, state: tuple[AnyArray, ...]) -> tuple[AnyArray, ...]:
        point, best, excess = state
        lift = ceiling * point - matmul(point, precision)
        pull = (weights + lift) / ceiling
        shares = ceiling * pull * pull
        dropped = free & (_places(xp, xp.where(free, shares, -1)) >= wanted)
        # In this form the bound holds for any cut, so rounding in the ranking cannot break it.
        cut = xp.where(dropped, shares, 0).max(-1, keepdims=True)
        loss = (xp.where(free, xp.minimum(shares, cut), 0) - point * lift).sum(-1, keepdims=True) - wanted * cut
        point = point + (xp.where(dropped, pull, 0) - point) * xp.minimum(2.5 / (step + 2), 1)
        return point, xp.maximum(loss, best), xp.where(loss > best, shares - cut, excess)

    start = (zeros := xp.zeros_like(weights)), zeros[..., :1], zeros
    if xp is np:
        return functools.reduce(lambda state, step: ascend(step, state), range(_ASCENT_STEPS), start)[1:]
    return lax.fori_loop(0, _ASCENT_STEPS, ascend, start)[1:]


def split_nodes(screen: Screen, nodes: AnyArray, wanted: AnyArray) -> Split:
    """Split (B, n) nodes, each of which wants so many of its free positions.

    Arrays are (M, B, ...), or (R, B, ...) once they are `by_pair`.
    """
    xp, criterion, (count, n) = namespace(nodes), screen.criterion, nodes.shape
    present, free, of_pairs = nodes != OUT, nodes == FREE, criterion.of_pairs
    matrices = xp.where(present[:, :, None] & present[:, None], screen.matrices[:, None], xp.eye(n))
    roots, whitening = cholesky_and_inverse(matrices)
    diagonal, whitening = (whitening * whitening).sum(2), whitening[of_pairs]
    inflation = xp.where(present, diagonal * screen.matrices.diagonal(0, 1, 2)[:, None], 0)
    most_inflation = inflation.sum(2, keepdims=True).max(0)

    def by_pair(values: AnyArray) -> AnyArray:
        return values.swapaxes(1, 2).reshape(len(screen.gaps), count, -1)

    white = matmul(xp.where(present[:, None], screen.gaps.reshape(len(whitening), 1, -1, n), 0), whitening.mT)
    rounding = 4 * n * EPSILON * xp.sqrt(most_inflation)
    distance = screen.distance[:, None, None] + by_pair((white * white).sum(-1)[..., None]) * (1 + rounding)
    scale = xp.where(free, diagonal[of_pairs] ** -0.5, 0)[:, :, None]
    weights, precision = matmul(white, whitening) * scale, matmul(whitening.mT, whitening) * scale * scale.mT
    loss, excess = map(by_pair, _least_loss(xp, weights, precision, free[:, None], wanted[:, None, None]))
    cost = by_pair(weights * weights)
    spread = spread_without = 0.0
    if not criterion.shared:
        spread = (screen.spread[:, None] + criterion.spread(xp, roots.diagonal(0, 2, 3) ** 2).sum(2))[..., None]
        spread_without = spread + criterion.spread(xp, diagonal)

    # Branch first on the position whose loss hurts most; in a singular node, on the most dependent.
    harm = -criterion.rating(xp, distance - cost, spread_without)
    # A failed factor bounds nothing, and a singular one has determinants that are only rounding.
    trusted = most_inflation < (np.inf if criterion.shared else MOST_INFLATION)
    urgency = xp.where(free, xp.nan_to_num(xp.where(trusted, harm, inflation.max(0))), -np.inf)
    place = xp.argsort(xp.argsort(-urgency, stable=True))
    before = (free[:, :, None] & (place[:, :, None] < place[:, None])).astype(loss.dtype)
    reached = loss + matmul(xp.maximum(-excess, 0).swapaxes(0, 1), before).swapaxes(0, 1)
    dropped = xp.maximum(cost, reached + xp.maximum(excess, 0))
    ratings = criterion.rating(xp, distance - reached, spread), criterion.rating(xp, distance - dropped, spread_without)
    return Split(place, *(xp.where(trusted, rating, np.inf) for rating in ratings))
