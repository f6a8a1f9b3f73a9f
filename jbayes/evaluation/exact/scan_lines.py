"""Where a rule in two features changes its action along a line of constant x.

This is root finding by conservative advancement. Each step is so short that no rival action can win within it, so no
interval is passed over, however narrow.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jbayes.evaluation.exact.margins import Margins, ScanRule, Scores, Taylor

# In units of a margin's rounding noise: a rival takes over once it leads by 1, so that rounding cannot hand the action
# back. Steps aim for the first of these leads, and are taken back if they pass the second.
_AIM, _OVERSHOOT = 2, 16
# An interval is part of a pattern if it is this many times as wide as the noise in its end. Rounding can change the
# pattern at one of these widths, but not at both.
_WIDTHS = np.array([16, 128], np.uint8)
_HASH = np.uint32(2654435761)
_STEPS_PER_CUT = 200


class ScanLine(NamedTuple):
    """The rule along a line. `cuts` ascend, and are filled up with infinity; `actions[k]` is taken below `cuts[k]`.

    `pattern` holds two hashes of the sequence of actions. `clear` estimates how far behind and ahead in x no rival
    that comes close here can win.
    """

    cuts: Float[Array, " K"]
    actions: Int[Array, " K"]
    n_cuts: Int[Array, ""]
    pattern: UInt32[Array, " 2"]
    clear: Float[Array, " 2"]
    complete: Bool[Array, ""]


class _Scan(NamedTuple):
    y: Array
    state: Array
    # The last point at which no rival led, and the margins there.
    safe: Array
    earlier: Taylor
    # Where the state began, and the last state in each pattern.
    since: Array
    hashed: Int[Array, " 2"]
    found: ScanLine
    steps: Array


def _safe_step(margins: Margins, noise: Array) -> Array:
    """To where a rival may first lead, or to just past where one comes nearest."""
    (value, _, dy, dyy), bend = margins.taylor, margins.bend
    height = value + _AIM * noise
    root = jnp.sqrt(dy**2 - 2 * bend * height)
    lead = jnp.where(dy <= 0, 2 * height / (root - dy), (root + dy) / -bend)
    # Small terms or rounding may decide whether a low dip reaches 0, so it is approached before it is passed.
    doubtful = (dy**2 > 1e-3 * dyy) & (dy**2 > 2 * dyy * (value - 1 - _OVERSHOOT * noise))
    dip = jnp.where((dy < 0) & (dyy > 0), -dy / dyy * jnp.where(doubtful, 0.95, 1.01), jnp.inf)
    return jnp.minimum(jnp.minimum(jnp.where(lead > 0, lead, jnp.inf), dip), margins.trust).min()


def _clearance(earlier: Taylor, later: Taylor, step: Array, noise: Array) -> Float[Array, " 2"]:
    """Where a margin has turned round, its two tangent planes meet in a line. This is how far that stays above 0."""
    turned = (earlier.dy < 0) & (later.dy > 0)
    share = later.dy / (later.dy - earlier.dy)
    height = share * (earlier.value + earlier.dy * step) + (1 - share) * later.value
    slope = (share * earlier.dx + (1 - share) * later.dx) * np.array([[1], [-1]], np.int8)
    return jnp.where(turned & (height > _OVERSHOOT * noise) & (slope > 0), height / slope, jnp.inf).min(1)


def _with_interval(scan: _Scan, wide: Array) -> _Scan:
    new = wide & (scan.hashed != scan.state)
    pattern = jnp.where(new, (scan.found.pattern + scan.state.astype(np.uint32) + 1) * _HASH, scan.found.pattern)
    return scan._replace(hashed=jnp.where(new, scan.state, scan.hashed), found=scan.found._replace(pattern=pattern))


def scan_line(scores: Scores, rule: ScanRule, low: Array, high: Array, x: Array) -> ScanLine:
    """The rule from y = `low` to `high`."""
    places, eps = rule.most_cuts + 1, jnp.finfo(x.dtype).eps

    def advance(scan: _Scan) -> _Scan:
        y, found = scan.y, scan.found
        margins = rule.margins(scan.state, scores.at(x, y))
        noise, taylor, grain = margins.noise(y), margins.taylor, 2 * eps * abs(y) + eps**2
        leading = taylor.value < -noise
        rival = jnp.where(leading, taylor.value, jnp.inf).argmin().astype(np.int32)
        value, slope, own_noise = taylor.value[rival], taylor.dy[rival], noise[rival]
        overshot = (value < -_OVERSHOOT * own_noise) & (y - scan.safe > 2 * grain)
        yields = leading.any() & ~overshot

        back = y - (value + _AIM * own_noise) / slope
        back = jnp.where((back > scan.safe) & (back < y), back, (scan.safe + y) / 2)
        forward = jnp.minimum(y + jnp.maximum(_safe_step(margins, noise), grain), high)
        cut = jnp.where((slope < 0) & (value >= -_OVERSHOOT * own_noise), y - value / slope, y)
        cut = jnp.maximum(cut, scan.since)

        state = jnp.where(yields, rule.next_state(scan.state, rival), scan.state)
        recorded = yields & (y > low) & (rule.action(state) != rule.action(scan.state))
        count = found.n_cuts + recorded
        clear = _clearance(scan.earlier, taylor, y - scan.safe, noise)
        found = found._replace(
            cuts=found.cuts.at[found.n_cuts].set(jnp.where(recorded, cut, jnp.inf), mode="drop"),
            actions=found.actions.at[count].set(rule.action(state), mode="drop"),
            n_cuts=count,
            clear=jnp.where(overshot, found.clear, jnp.minimum(found.clear, clear)),
            complete=(y >= high) & ~leading.any(),
        )
        taylor = taylor._replace(dy=jnp.where(yields & (jnp.arange(len(noise)) == rival), 0, taylor.dy))
        wide = (cut - scan.since) * abs(slope) > _WIDTHS * own_noise
        return _with_interval(scan._replace(found=found), yields & wide)._replace(
            y=jnp.where(overshot, back, jnp.where(yields, y, forward)),
            state=state,
            safe=jnp.where(overshot, scan.safe, y),
            earlier=jax.tree.map(lambda old, new: jnp.where(overshot, old, new), scan.earlier, taylor),
            since=jnp.where(yields, cut, scan.since),
            steps=scan.steps + 1,
        )

    state, zero = rule.allowed.argmax().astype(np.int32), jnp.int32(0)
    shapes = jax.eval_shape(lambda: rule.margins(state, scores.at(x, low)).taylor)
    far = jnp.full(places, jnp.inf, x.dtype)
    empty = ScanLine(far, jnp.zeros(places, np.int32), zero, jnp.zeros(2, np.uint32), far[:2], jnp.array(False))
    first = _Scan(low, state, low, jax.tree.map(jnp.zeros_like, shapes), low, jnp.full(2, -1, np.int32), empty, zero)
    last = lax.while_loop(lambda scan: ~scan.found.complete & (scan.steps < _STEPS_PER_CUT * places), advance, first)
    found = _with_interval(last, jnp.array(True)).found
    return found._replace(complete=found.complete & (found.n_cuts < places))
