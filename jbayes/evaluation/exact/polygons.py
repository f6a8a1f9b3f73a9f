"""Exact confusion of a linear rule whose means span a plane, where each decision region is a convex polygon."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ops import segment_min, segment_sum
from jaxtyping import Array, Bool, Float, Int

from jbayes.arrays import matmul
from jbayes.evaluation.exact.batches import map_in_batches
from jbayes.evaluation.exact.craig import Terms, edge_slopes, edge_terms, log_mass
from jbayes.evaluation.exact.plane import REACH, Plane, contenders, plane_of
from jbayes.evaluation.exact.power_diagram import Diagram, Line, Sites, power_diagram
from jbayes.evaluation.problem import NormalProblem

# True classes are batched only up to so many pairs of an edge and a class. Long lists of edges are quicker alone.
_PAIRS_AT_ONCE = 512


class _Edges(NamedTuple):
    """Edges as a true class sees them, in its whitened coordinates. Those on the square are not `real`."""

    line: Line
    start: Float[Array, " E"]
    stop: Float[Array, " E"]
    region: Int[Array, " E"]
    real: Bool[Array, " E"]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _log_polygons(edges: _Edges, count: int, outside: bool) -> Float[Array, " C"]:
    each = edge_terms(edges.line.offset, edges.start, edges.stop)
    # The square casts no shadow, so a region that reaches it goes on without end.
    distances = jnp.where(edges.real, each.nearest, most := jnp.finfo(each.nearest.dtype).max)
    nearest = jnp.minimum(segment_min(distances, edges.region, count), most)
    shadows = jnp.where(edges.real, each.shadow * jnp.exp((nearest[edges.region] - distances) / 2), 0)
    plain, shadow, near = (
        segment_sum(terms, edges.region, count) for terms in (each.plain, shadows, each.near.astype(shadows.dtype))
    )
    return log_mass(Terms(plain, shadow, nearest, near > 0), outside)


@_log_polygons.defjvp
def _log_polygons_jvp(
    count: int, outside: bool, primals: tuple[_Edges], tangents: tuple[_Edges]
) -> tuple[Array, Array]:
    (edges,), moved, value = primals, tangents[0].line, _log_polygons(*primals, count, outside)
    by_offset, by_angle = (
        jnp.where(edges.real, slope, 0)
        for slope in edge_slopes(edges.line.offset, edges.start, edges.stop, value[edges.region])
    )
    change = segment_sum(by_offset * moved.offset + by_angle * edges.line.along(moved.x, moved.y), edges.region, count)
    return value, -change if outside else change


class _Regions(NamedTuple):
    """The rule's edges, with the derivatives of their lines and of their ends."""

    plane: Plane
    found: Diagram
    edges: _Edges
    gaps: Float[Array, " E"]
    nan_if_invalid: Array

    @staticmethod
    def of(problem: NormalProblem) -> "_Regions":
        plane, heights = plane_of(problem), problem.heights()
        means, live = plane.rule.means, contenders(plane.rule.means, heights)
        roots, whitening = lax.stop_gradient(plane.truth).factors()
        span = lax.stop_gradient(abs(jnp.concatenate([means, plane.truth.means])).sum(1).max())
        half_side = span + 2 * abs(roots).max() * (REACH + 2 * span * abs(whitening).max())
        sites = Sites(means, jnp.where(live, heights, 0), live, half_side)
        found = power_diagram(sites)
        line, gaps = sites.bisectors(found.region, found.rival)

        def end(value: Array, rival: Array) -> Array:
            room, rate = line.meeting(sites.bisectors(found.region, rival)[0])
            moving = room / jnp.where(rate == 0, 1, rate)
            return value + (moving - lax.stop_gradient(moving))

        ends = end(found.start, found.before), end(found.stop, found.after)
        valid = found.complete & ~jnp.isnan(half_side) & ~jnp.isnan(heights).any()
        edges = _Edges(line, *ends, found.region, found.rival < len(means))
        return _Regions(plane, found, edges, gaps, plane.nan_if_invalid + jnp.where(valid, 0, jnp.nan))

    def seen_from(self, mean: Float[Array, " 2"], root: Float[Array, "2 2"], regression: Array | None) -> _Edges:
        line, origins = self.edges.line, self.plane.rule.means[self.found.region]
        if regression is not None:
            off_plane = matmul(self.plane.off_plane, regression)
            x, y, constant = (
                off_plane.at[self.found.rival].get(mode="clip") - off_plane[self.found.region]
            ).T / self.gaps
            line = Line(line.x + x, line.y + y, line.offset - constant - x * origins[:, 0] - y * origins[:, 1])
        shift, normal = (origins - mean).T, (line.x * root[0, 0] + line.y * root[1, 0], line.y * root[1, 1])
        scale = lax.rsqrt(normal[0] ** 2 + normal[1] ** 2)
        white = Line(normal[0] * scale, normal[1] * scale, (line.offset + line.across(*shift)) * scale)

        def end(t: Array) -> Array:
            x, y = self.edges.line.at(t)
            first = (x + shift[0]) / root[0, 0]
            return white.along(first, (y + shift[1] - root[1, 0] * first) / root[1, 1])

        start, stop = end(self.edges.start), end(self.edges.stop)
        return self.edges._replace(line=white, start=start, stop=jnp.where(stop > start, stop, start))


def log_confusion(problem: NormalProblem) -> Float[Array, "C J"]:
    regions, count = _Regions.of(problem), len(problem.priors)

    @jax.checkpoint
    def column(true: tuple[Array, Array, Array | None]) -> Array:
        return _log_polygons(regions.seen_from(*true), count, False)

    classes = regions.plane.truth.means, regions.plane.truth.roots(), regions.plane.regressions
    return map_in_batches(column, classes, _PAIRS_AT_ONCE // len(regions.gaps)).T + regions.nan_if_invalid


def log_class_errors(problem: NormalProblem) -> Float[Array, " C"]:
    """log P(error | class), where the rule's own classes are true. Each needs only its own region."""
    regions = _Regions.of(problem)
    return _log_polygons(regions.edges, len(problem.priors), True) + regions.nan_if_invalid
