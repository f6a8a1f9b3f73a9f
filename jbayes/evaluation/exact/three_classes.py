"""Exact confusion of a linear rule for three classes, under any normal truth in any dimension.

A class is named where it beats both others, which is a wedge in the plane of those two margins: an orthant of a
bivariate normal law.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from jbayes.arrays import matmul
from jbayes.evaluation.exact.craig import Terms, edge_slopes, edge_terms, farthest, log_mass
from jbayes.evaluation.exact.logspace import safe_sqrt
from jbayes.evaluation.exact.plane import contenders
from jbayes.evaluation.problem import NormalProblem
from jbayes.support.linalg import cholesky_and_inverse


def _corner(h: Float[Array, "2 ..."], sine: Array, cosine: Array) -> Float[Array, "2 ..."]:
    """How far along each edge the two meet. Nearly parallel edges cancel alike, so that they still join."""
    ahead = jnp.where(sine < cosine, h[::-1] - h + 2 * sine**2 * h, h[::-1] + h - 2 * cosine**2 * h)
    far = farthest(h.dtype) ** 2
    return jnp.clip(ahead / jnp.maximum(2 * sine * cosine, jnp.finfo(h.dtype).eps ** 2), -far, far)


@custom_vmap
def _rays(h: Float[Array, "2 ..."], stop: Float[Array, "2 ..."]) -> Terms:
    """The terms of edges that come from infinity. The loop keeps XLA from fusing them with scalar code."""
    return lax.map(lambda ray: edge_terms(ray[0], jnp.full_like(ray[0], -(farthest(h.dtype) ** 2)), ray[1]), (h, stop))


@_rays.def_vmap
def _rays_of_batch(size: int, batched: list[bool], *arrays: Array) -> tuple[Terms, Terms]:
    """With the batch on the last axis it fills the vector units, and takes a third of the time."""
    last = (jnp.moveaxis(each, 0, -1) if own else each[..., None] for each, own in zip(arrays, batched, strict=True))
    terms = _rays(*jnp.broadcast_arrays(*last))
    return jax.tree.map(lambda each: jnp.moveaxis(each, -1, 0), terms), jax.tree.map(lambda _: True, terms)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def log_wedge(h: Float[Array, "2 ..."], sine: Array, cosine: Array, outside: bool) -> Array:
    """log P(both of two standard normal variables are below `h`), or its complement.

    `sine` and `cosine` are those of half the angle whose cosine is their correlation.
    """
    each = _rays(h, _corner(h, sine, cosine))
    nearest = jnp.minimum(*each.nearest)
    shadows = each.shadow * jnp.exp((nearest - each.nearest) / 2)
    plain = each.plain[0] + each.plain[1] + jnp.arctan2(cosine, sine) / math.pi
    return log_mass(Terms(plain, shadows[0] + shadows[1], nearest, each.near[0] | each.near[1]), outside)


@log_wedge.defjvp
def _log_wedge_jvp(outside: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (h, sine, cosine), value = primals, log_wedge(*primals, outside)
    by_h, by_angle = edge_slopes(h, jnp.full_like(h, -farthest(h.dtype)), _corner(*primals), value)
    change = (by_h * tangents[0]).sum(0) - by_angle.sum(0) * (cosine * tangents[1] - sine * tangents[2])
    return value, -change if outside else change


def _following(values: Array, step: int = 1) -> Array:
    return jnp.roll(values, -step, 0)


def _log_masses(problem: NormalProblem, errors: bool) -> Array:
    rule, truth, heights = problem.rule, problem.truth or problem.rule, problem.heights()
    whitening = cholesky_and_inverse(rule.cov)[1]
    live = contenders(matmul(rule.means - rule.means[0], whitening.T), heights)
    heights = jnp.where(live, heights, 0)
    # Margin a is that of class a over the next, and the second axis is for the true classes.
    gaps = matmul(_following(rule.means) - rule.means, whitening.T)
    weights, offsets = matmul(gaps, whitening), rule.means[:, None] - truth.means
    margins = (heights - _following(heights))[:, None] + ((offsets + _following(offsets)) * weights[:, None]).sum(2) / 2
    slopes = gaps if problem.truth is None else matmul(weights, cholesky_and_inverse(truth.cov)[0])
    slopes = slopes.reshape(-1, *gaps.shape).swapaxes(0, 1)
    squares = (slopes**2).sum(2)
    scales = lax.rsqrt(jnp.where(squares == 0, 1, squares))
    far = farthest(margins.dtype)
    h, normals = jnp.clip(margins * scales, -far, far), slopes * scales[..., None]
    # A rival that never wins gives way to the other, so that the wedge is a half-plane.
    ahead, behind = _following(live)[:, None], _following(live, 2)[:, None]
    h = jnp.stack([jnp.where(ahead, h, -_following(h, 2)), jnp.where(behind, -_following(h, 2), h)])
    sine, cosine = (safe_sqrt(((normals + sign * _following(normals, 2)) ** 2).sum(2)) / 2 for sign in (1, -1))
    sine, cosine = jnp.where(ahead & behind, sine, 0), jnp.where(ahead & behind, cosine, 1)
    everywhere, nowhere = live[:, None] & ~(ahead | behind), ~live[:, None]
    if errors:
        logs = log_wedge(jnp.diagonal(h, 0, 1, 2), sine[:, 0], cosine[:, 0], True)
        logs = jnp.where(nowhere[:, 0], 0, jnp.where(everywhere[:, 0], -jnp.inf, logs))
    else:
        logs = jnp.where(nowhere, -jnp.inf, jnp.where(everywhere, 0, log_wedge(h, sine, cosine, False)))
    return jnp.where(jnp.isnan(margins).any(), jnp.nan, logs)


def log_confusion(problem: NormalProblem) -> Float[Array, "3 J"]:
    return _log_masses(problem, False)


def log_class_errors(problem: NormalProblem) -> Float[Array, " 3"]:
    """log P(error | class), where the rule's own classes are true."""
    return _log_masses(problem, True)
