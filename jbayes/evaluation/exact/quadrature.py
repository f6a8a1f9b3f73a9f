"""The mass of each action in the plane: exact along y, and by adaptive Gauss-Legendre quadrature along x.

The integrand is smooth except where the pattern, the sequence of actions along y, changes.
Each such x is located, and ends a panel. Nodes crowd to a panel's ends as sin² does, which smooths the square root
where a boundary turns round.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jbayes.evaluation.exact.margins import ScanRule, Scores
from jbayes.evaluation.exact.scan_lines import ScanLine, scan_line

# The first node has no weight. It looks for a change just after the one at which the panel starts.
NODES = 25
_ROOTS, _WEIGHTS = (np.insert(each, 0, 0) for each in np.polynomial.legendre.leggauss(NODES - 1))
_PLACES, _WIDTHS = np.sin(np.pi / 4 * (_ROOTS + 1)) ** 2, np.pi / 4 * _WEIGHTS * np.cos(np.pi / 2 * _ROOTS)
# These give the integrand's last two Legendre coefficients, which are far above the error of its integral.
_LAST_TERMS = (np.polynomial.legendre.legvander(_ROOTS, NODES - 2) * (2 * np.arange(NODES - 1) + 1)).T[-2:]
# In deviations of a true class: the longest panel, the narrowest island that is sought, and the most that a cut may
# move between nodes.
_LONGEST, _LEAST_ISLAND, _LONGEST_JUMP = 5, 1e-4, 3
# The share of the least mass of interest that may lie out of reach.
_NEGLECTED = 1e-8
# An overlap of two classes gets panels of its own if it is narrower than this share of the true one.
_NARROW_OVERLAP = 0.03


class TrueNormals(NamedTuple):
    """Normal classes, with lower triangular roots of their covariances."""

    means: Float[Array, "J 2"]
    roots: Float[Array, "J 2 2"]

    def first(self, x: Array) -> Array:
        return (x[..., None] - self.means[:, 0]) / self.roots[:, 0, 0]

    def second(self, x: Array, y: Array) -> Array:
        return (y[..., None] - self.means[:, 1] - self.roots[:, 1, 0] * self.first(x)) / self.roots[:, 1, 1]


class Boundary(NamedTuple):
    """Rows of points where the action `below` gives way to the one `above`. Each stands for a `width` in x."""

    x: Float[Array, "P N"]
    y: Float[Array, "P N"]
    width: Float[Array, "P N"]
    below: Int[Array, "P N"]
    above: Int[Array, "P N"]


class Quadrature(NamedTuple):
    """The loop's state. `masses` are summed up to x = `start`, and the next panel ends at `stop`.

    While `seeking`, the nodes instead narrow a `bracket` round a change of pattern, which is then kept as `change`.
    `used` counts the rows of the `boundary`, which is recorded only for derivatives.
    """

    start: Array
    stop: Array
    seeking: Bool[Array, ""]
    bracket: Float[Array, " 2"]
    change: Array
    masses: Float[Array, "A J"]
    boundary: Boundary | None
    used: Array
    steps: Array
    valid: Bool[Array, ""]


def _conditional_masses(
    found: ScanLine, x: Array, truths: TrueNormals, shape: tuple[int, int], cuts: Array
) -> tuple[Array, ...]:
    """P(action | x, class), and how far the first so many `cuts` jump between nodes, in each class's deviations."""
    alike = (found.n_cuts[1:] == found.n_cuts[:-1])[:, None]

    def add(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        masses, jumps, whole_before, tail_before = state
        # Only lesser tails keep their digits when they are subtracted.
        z = truths.second(x, found.cuts[:, k])
        whole, tail = (z > 0).astype(z.dtype), jnp.where(z > 0, -0.5, 0.5) * lax.erfc(abs(z) * 0.5**0.5)
        masses = masses.at[np.arange(NODES), found.actions[:, k]].add((whole - whole_before) + (tail - tail_before))
        jump = jnp.where(alike, abs(jnp.diff(jnp.clip(z, -4, 4), axis=0)), 0).max(0)
        return masses, jnp.maximum(jumps, jump), whole, tail

    zeros = jnp.zeros((NODES, shape[1]), x.dtype)
    return lax.fori_loop(np.int32(0), cuts, add, (jnp.zeros((NODES, *shape), x.dtype), zeros[0], zeros, zeros))[:2]


def _with_points(boundary: Boundary, row: Array, found: ScanLine, x: Array, widths: Array) -> Boundary:
    real = jnp.isfinite(y := found.cuts[:, :-1].T)
    new = x + jnp.zeros_like(y), jnp.where(real, y, 0), real * widths, found.actions[:, :-1].T, found.actions[:, 1:].T
    return Boundary(*(lax.dynamic_update_slice_in_dim(*pair, row, 0) for pair in zip(boundary, new, strict=True)))


def _overlaps(scores: Scores, truths: TrueNormals) -> tuple[Float[Array, "C J"], ...]:
    """For each class of the rule and of the truth: the centre in x, the deviation and the log mass of sqrt(p q).

    That is Bhattacharyya's bound on the density of their confusion. Where thin classes cross it is far narrower than
    either, and no node would fall in it.
    """
    (a, _), (b, c) = scores.whitening.transpose(1, 2, 0)[..., None]
    (p, _), (q, r) = truths.roots.transpose(1, 2, 0)
    gap_x, gap_y = (scores.means[:, None] - truths.means).transpose(2, 0, 1)
    # About the true mean, both classes' whitened coordinates are `along_x` x + `along_y` y - `at`. Gram-Schmidt.
    along_x, along_y, at = (
        jnp.stack(jnp.broadcast_arrays(*column, gap_x)[:4])
        for column in ((a, b, 1 / p, -q / p / r), (0, c, 0, 1 / r), (a * gap_x, b * gap_x + c * gap_y, 0, 0))
    )
    size_y = (along_y**2).sum(0)
    along_x, at = (each - along_y * (each * along_y).sum(0) / size_y for each in (along_x, at))
    size_x = (along_x**2).sum(0)
    shift = (along_x * at).sum(0) / size_x
    log_volumes = jnp.log(4 * a / p / size_x * c / r / size_y) / 2
    return truths.means[:, 0] + shift, jnp.sqrt(2 / size_x), log_volumes - ((at - along_x * shift) ** 2).sum(0) / 4


def _bumps(scores: Scores, truths: TrueNormals, log_least: Array) -> tuple[Array, Array, Array]:
    """The left and right ends in x, and the deviations, of the true classes and of their narrow overlaps."""
    centres, widths, log_masses = _overlaps(scores, truths)
    deviations = truths.roots[:, 0, 0]
    narrow = (widths < _NARROW_OVERLAP * deviations) & (log_masses > log_least)
    # The other overlaps repeat their true class.
    own = truths.means[:, 0], deviations, jnp.zeros_like(deviations)
    centres, widths, log_masses = (
        jnp.append(plain, jnp.where(narrow, each, plain))
        for plain, each in zip(own, (centres, widths, log_masses), strict=True)
    )
    reach = jnp.sqrt(2 * (log_masses - log_least)) * widths
    return centres - reach, centres + reach, widths


def integrate(
    scores: Scores, rule: ScanRule, truths: TrueNormals, n_actions: int, floor: Array, rows: int
) -> Quadrature:
    """Masses that are accurate relative to themselves or to `floor`, and up to so many `rows` of the boundary."""
    dtype, shape = floor.dtype, (n_actions, len(truths.means))
    eps, tolerance = jnp.finfo(dtype).eps, 1e-6 if dtype.itemsize == 8 else 1e-4
    log_least = jnp.log(floor * _NEGLECTED)
    lefts, rights, deviations = _bumps(scores, truths, log_least)
    reach = jnp.sqrt(-2 * log_least * (truths.roots[:, 1] ** 2).sum(1))
    lows, highs = truths.means[:, 1] - reach, truths.means[:, 1] + reach
    scan_lines = jax.vmap(functools.partial(scan_line, scores, rule, lows.min(), highs.max()))

    def longest(start: Array) -> Array:
        stops = jnp.where(start < rights, jnp.maximum(lefts, start) + _LONGEST * deviations, jnp.inf)
        # A panel from afar has no nodes in a narrow class, so it ends before it.
        stops = jnp.where(start < lefts - _LONGEST * deviations, lefts, stops)
        return jnp.minimum(stops.min(), rights.max())

    def advance(now: Quadrature) -> Quadrature:
        # Beside a turning boundary, a misplaced end costs a mass its power 3/2, and a derivative its square root.
        grain = jnp.maximum((1e-12 if rows else 1e-7) * deviations.min(), 8 * eps * (abs(now.start) + abs(now.stop)))
        length, (low, high) = now.stop - now.start, now.bracket
        places = length * _PLACES.astype(dtype)
        places = places.at[0].set(jnp.minimum(2 * grain, places[1]) if rows else places[1])
        x = jnp.where(now.seeking, jnp.linspace(low, high, NODES), now.start + places)
        found, gaps = scan_lines(x), jnp.diff(x)
        inner = now.seeking | ((x[1:] - now.start > 2 * grain) & (now.stop - x[:-1] > 2 * grain))
        changes = inner & (found.pattern[1:] != found.pattern[:-1]).all(1)
        unclear = found.clear[:-1, 1] + found.clear[1:, 0] < gaps
        flagged = jnp.where(changes.any(), changes, inner & unclear & (gaps > _LEAST_ISLAND * deviations.min()))
        bracket = jnp.where(flagged.any(), lax.dynamic_slice_in_dim(x, flagged.argmax(), 2), now.bracket)
        seeking, summing = flagged.any() & (bracket[1] - bracket[0] > grain), ~flagged.any() & ~now.seeking

        widths, count = length * _WIDTHS.astype(dtype), found.n_cuts.max()
        conditional, jumps = _conditional_masses(found, x, truths, shape, jnp.where(summing, count + 1, 0))
        weights = (
            widths[:, None] * jnp.exp(-(truths.first(x) ** 2) / 2) / (math.sqrt(2 * math.pi) * truths.roots[:, 0, 0])
        )
        terms = conditional * weights[:, None]
        masses, rest = now.masses + terms.sum(0), abs((_LAST_TERMS.astype(dtype)[..., None, None] * terms).sum(1))
        smooth = (rest <= tolerance * jnp.maximum(masses, floor)).all()
        resolved = ((jumps < _LONGEST_JUMP) | (weights.sum(0) < floor * _NEGLECTED)).all()
        done = summing & ((smooth & resolved) | (length < 8 * grain))

        change = jnp.where(summing | seeking, now.change, bracket.mean())
        following = jnp.minimum(longest(now.stop), jnp.where(change > now.stop, change, jnp.inf))
        stop = jnp.where(summing, jnp.where(done, following, now.start + length / 2), now.stop)
        return Quadrature(
            start=jnp.where(done, now.stop, now.start),
            stop=jnp.where(summing | seeking, stop, change),
            seeking=seeking,
            bracket=bracket,
            change=change,
            masses=jnp.where(done, masses, now.masses),
            boundary=now.boundary and _with_points(now.boundary, now.used, found, x, done * widths),
            used=now.used + done * count,
            steps=now.steps + 1,
            valid=found.complete.all() & (now.steps < 2000 + 400 * n_actions + 20 * shape[1]),
        )

    # Under `vmap` a problem that is not wanted has a `floor` of 1, and costs nothing.
    start, zero = jnp.where(floor < 1, lefts.min(), jnp.inf), jnp.int32(0)
    points = (jnp.zeros((rows + rule.most_cuts, NODES), kind) for kind in (dtype, dtype, dtype, np.int32, np.int32))
    boundary, masses, no = Boundary(*points) if rows else None, jnp.zeros(shape, dtype), jnp.array(False)
    first = Quadrature(start, longest(start), no, jnp.zeros(2, dtype), start, masses, boundary, zero, zero, ~no)
    return lax.while_loop(lambda now: now.valid & (now.start < rights.max()), advance, first)
