"""A linear rule's regions in the plane: a power (Laguerre-Voronoi) diagram, in a square that holds all the mass.

Each region is found by itself: its lowest corner by the dual simplex method, and then a walk round it. So its outline
closes whatever the rounding, even where many regions meet in a point. A step costs C operations, and the regions
have about six edges on average, so all of them cost C². A region's rivals are the other classes and the square's sides.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jbayes.decision.rule import first_least

# "Down" is this far from the second axis, at an angle that no constellation favours.
TILT = 0.3819660112501051
_SIDES = TILT + math.pi / 4 * np.array([-3, -1, 1, 3])
_ROUNDINGS = 8
_REGIONS_AT_ONCE = 32


def _height(x: Array, y: Array) -> Array:
    return y * math.cos(TILT) - x * math.sin(TILT)


class Line(NamedTuple):
    """The half-plane x u[0] + y u[1] <= offset, for a unit (x, y), with u measured from the region's own mean.

    Its points are offset (x, y) + t (-y, x), so t rises anticlockwise round the region.
    """

    x: Array
    y: Array
    offset: Array

    def at(self, t: Array) -> tuple[Array, Array]:
        return self.offset * self.x - t * self.y, self.offset * self.y + t * self.x

    def along(self, x: Array, y: Array) -> Array:
        return y * self.x - x * self.y

    def across(self, x: Array, y: Array) -> Array:
        return x * self.x + y * self.y

    def rise(self) -> Array:
        """How fast it climbs as t rises."""
        return _height(-self.y, self.x)

    def meeting(self, other: "Line") -> tuple[Array, Array]:
        """The room that `other` leaves at t = 0, and the rate at which t uses it up."""
        return other.offset - self.offset * self.across(other.x, other.y), self.along(other.x, other.y)

    def pick(self, rivals: Int[Array, " B"]) -> "Line":
        return Line(*(jnp.take_along_axis(each, rivals[None], 0, mode="promise_in_bounds")[0] for each in self))


class Sites(NamedTuple):
    """Class c scores heights[c] - |u - means[c]|² / 2. Rivals C to C + 3 are the sides of the square."""

    means: Float[Array, "C 2"]
    heights: Float[Array, " C"]
    live: Bool[Array, " C"]
    half_side: Array

    def bisectors(self, regions: Int[Array, "..."], rivals: Int[Array, "..."]) -> tuple[Line, Array]:
        """Where regions end against rivals, and how fast their margins change there."""
        count, (xs, ys) = len(self.heights), self.means.T
        classes, sides = jnp.minimum(rivals, count - 1), jnp.maximum(rivals - count, 0)
        real = (rivals < count) & (rivals != regions) & self.live[classes] & self.live[regions]
        x, y = xs[classes] - xs[regions], ys[classes] - ys[regions]
        gap = jnp.sqrt(jnp.where(real, x**2 + y**2, 1))
        offset = gap / 2 + (self.heights[regions] - self.heights[classes]) / gap
        # A rival that never wins repeats a side.
        side_x, side_y = (jnp.asarray(turn(_SIDES), gap.dtype)[sides] for turn in (np.cos, np.sin))
        side = Line(side_x, side_y, self.half_side - side_x * xs[regions] - side_y * ys[regions])
        own = x / gap, y / gap, offset
        return Line(*(jnp.where(real, *pair) for pair in zip(own, side, strict=True))), gap


class Diagram(NamedTuple):
    """Edges of `region` against `rival`, from t = `start` to `stop`, where the rivals `before` and `after` cut them.

    Spare places have no length. If not `complete`, the search failed.
    """

    region: Int[Array, " E"]
    rival: Int[Array, " E"]
    before: Int[Array, " E"]
    after: Int[Array, " E"]
    start: Float[Array, " E"]
    stop: Float[Array, " E"]
    complete: Bool[Array, ""]


class _Corner(NamedTuple):
    """Where the edge against `rival` starts, and whether there is more to do."""

    before: Int[Array, " B"]
    rival: Int[Array, " B"]
    x: Float[Array, " B"]
    y: Float[Array, " B"]
    busy: Bool[Array, " B"]


def _lowest_corners(lines: Line, live: Bool[Array, " B"]) -> tuple[_Corner, Array]:
    """Each region's lowest corner, busy unless the region is empty, and whether all were found."""
    count, noise = len(lines.x), _ROUNDINGS * jnp.finfo(lines.x.dtype).eps

    def excess(lines: Line, x: Array, y: Array) -> Array:
        return lines.across(x, y) - lines.offset - noise * (abs(lines.offset) + abs(x) + abs(y))

    def cut(state: tuple[_Corner, Array, Array]) -> tuple[_Corner, Array, Array]:
        corner, filled, steps = state
        worst = first_least(-excess(lines, corner.x, corner.y))
        line, old = lines.pick(worst), (lines.pick(corner.before), lines.pick(corner.rival))
        busy = corner.busy & (excess(line, corner.x, corner.y) > 0)
        # Slide down the new line until one of the old two stops it.
        down = jnp.where(line.rise() > 0, -1, 1)
        slides = [jnp.where(down * rate > 0, room / abs(rate), jnp.inf) for room, rate in map(line.meeting, old)]
        x, y = line.at(down * jnp.minimum(*slides))
        kept = jnp.where(slides[0] < slides[1], corner.before, corner.rival)
        fits = jnp.where(slides[0] < slides[1], excess(old[1], x, y), excess(old[0], x, y)) <= 0
        moved = jnp.where(down < 0, kept, worst), jnp.where(down < 0, worst, kept), x, y
        before, rival, x, y = (jnp.where(busy & fits, *pair) for pair in zip(moved, corner, strict=False))
        return _Corner(before, rival, x, y, busy & fits), filled & (fits | ~busy), steps + 1

    before, rival = (jnp.full(live.shape, count - back, np.int32) for back in (4, 3))
    side = lines.pick(rival)
    first = _Corner(before, rival, *side.at(-lines.pick(before).offset), live)
    corner, filled, _ = lax.while_loop(
        lambda state: state[0].busy.any() & (state[2] < count + 64), cut, (first, live, jnp.int32(0))
    )
    return corner._replace(busy=filled), ~corner.busy.any()


def _next_corners(lines: Line, corner: _Corner, lowest: _Corner) -> tuple[_Corner, Array, Array]:
    """The corners at the other end of each edge, and the t of both ends."""
    line, noise = lines.pick(corner.rival), _ROUNDINGS * jnp.finfo(lines.x.dtype).eps
    room, rate = line.meeting(lines)
    # Harris's ratio test: of the rivals that are met at once but for rounding, the one that turns most.
    limit = jnp.where(rate > noise, (room + noise * (abs(lines.offset) + abs(line.offset))) / rate, jnp.inf).min(0)
    after = first_least(jnp.where((rate > noise) & (room / rate <= limit), line.across(lines.x, lines.y), jnp.inf))
    start, following = line.along(corner.x, corner.y), lines.pick(after)
    stop = jnp.maximum(jnp.divide(*line.meeting(following)), start)
    # The walk ends just where it began, since rounding could put a sliver's lowest corner anywhere along it.
    x, y = line.at(stop)
    closed = (line.rise() <= 0) & ((following.rise() > 0) | (_height(x - lowest.x, y - lowest.y) < 0))
    stop = jnp.where(closed, line.along(lowest.x, lowest.y), stop)
    return _Corner(corner.rival, after, *line.at(stop), corner.busy & ~closed), start, stop


def power_diagram(sites: Sites) -> Diagram:
    """All regions' edges. Nothing here has a derivative."""
    sites, count = lax.stop_gradient(sites), len(sites.heights)
    # Euler's formula allows 6 C edges, when each is counted from both sides.
    places, blocks = 6 * count + 16, -(-count // _REGIONS_AT_ONCE)
    size = -(-count // blocks)

    def add_block(state: tuple[Diagram, Array], first: Array) -> tuple[tuple[Diagram, Array], None]:
        regions = jnp.minimum(wanted := first + np.arange(size, dtype=np.int32), count - 1)
        lines = sites.bisectors(regions, jnp.arange(count + 4, dtype=np.int32)[:, None])[0]

        def walk(state: tuple[Diagram, Array, _Corner, Array]) -> tuple[Diagram, Array, _Corner, Array]:
            found, used, corner, steps = state
            following, start, stop = _next_corners(lines, corner, lowest)
            new = corner.busy & (stop > start)
            where = jnp.where(new, used + new.cumsum(dtype=np.int32) - 1, places)
            edges = regions, corner.rival, corner.before, following.rival, start, stop
            stored = (old.at[where].set(each, mode="drop") for old, each in zip(found, edges, strict=False))
            return Diagram._make([*stored, found.complete]), used + new.sum(dtype=np.int32), following, steps + 1

        lowest, settled = _lowest_corners(lines, sites.live[regions] & (wanted < count))
        found, used, corner, _ = lax.while_loop(
            lambda state: state[2].busy.any() & (state[3] < count + 8), walk, (*state, lowest, jnp.int32(0))
        )
        return (found._replace(complete=found.complete & settled & ~corner.busy.any()), used), None

    indices = (jnp.full(places, index, np.int32) for index in (0, count + 1, count, count + 2))
    empty = Diagram._make([*indices, *jnp.zeros((2, places), sites.means.dtype), jnp.array(True)])
    (found, used), _ = lax.scan(add_block, (empty, jnp.int32(0)), size * jnp.arange(blocks, dtype=np.int32))
    return found._replace(complete=found.complete & (used <= places))
