"""Craig's form: the standard normal mass of a polygon, as a sum over its edges.

An edge lies on the line at distance h from the mean, from `start` to `stop` along it. With r² = h² + t², the mass
behind it (its shadow) and that of the triangle between it and the mean are

    1/(2 pi) * integral of h exp(-r² / 2) / r² dt,     1/(2 pi) * integral of h (1 - exp(-r² / 2)) / r² dt.

Shadows keep their digits however far out they are, but have a pole at the mean, where triangles are smooth. So the
part of an edge within a disc about the mean gives a triangle, and the rest gives its angle less its shadow.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jbayes.evaluation.exact.logspace import log_difference, normal_tails

_SQUARED_RADIUS = 4.0
# By the bytes of a float, the Gauss-Legendre nodes of a shadow and of a triangle.
_SHADOW_NODES, _TRIANGLE_NODES = {4: 12, 8: 22}, {4: 7, 8: 13}


class Terms(NamedTuple):
    """What edges add to a polygon's mass: `plain` - `shadow` exp(-`nearest` / 2). `near` ones meet the disc."""

    plain: Array
    shadow: Array
    nearest: Array
    near: Array


def farthest(dtype: np.dtype) -> float:
    """A distance that stands for infinity, and whose fourth power is finite."""
    return float(jnp.finfo(dtype).max) ** 0.25 / 4


def _gauss_legendre(count: int) -> list[tuple[float, float]]:
    """Nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return list(zip(((nodes + 1) / 2).tolist(), (weights / 2).tolist(), strict=True))


class _Piece(NamedTuple):
    """The integral of exp(-r² / 2) / r² over that exponential's greatest value, and the angle that is subtended."""

    shadow: Array
    cosine: Array
    sine: Array


def _outer_piece(h: Array, low: Array, length: Array) -> _Piece:
    # The integral stops where the density has fallen to rounding.
    fall = -2 * math.log(8 * jnp.finfo(h.dtype).eps)
    span, nearest, total = jnp.minimum(length, fall / (low + jnp.sqrt(low**2 + fall))), h**2 + low**2, 0 * h
    for node, weight in _gauss_legendre(_SHADOW_NODES[h.dtype.itemsize]):
        rise = node * span * (low + node / 2 * span)
        total += weight * jnp.exp(-rise) / (nearest + 2 * rise)
    cosine, sine = nearest + low * length, abs(h) * length
    return _Piece(span * total, cosine / (cosine + sine), sine / (cosine + sine))


def edge_terms(h: Array, start: Array, stop: Array) -> Terms:
    """For edges whose `h` is positive where the mean is on the polygon's side."""
    precision, squared = jnp.finfo(h.dtype), h**2
    rim = jnp.sqrt(jnp.maximum(_SQUARED_RADIUS - squared, 0))
    entry = jnp.clip(start, -rim, rim)
    chord, triangle = jnp.clip(stop, -rim, rim) - entry, 0 * h
    for node, weight in _gauss_legendre(_TRIANGLE_NODES[h.dtype.itemsize]):
        half = jnp.maximum(squared + (entry + node * chord) ** 2, precision.eps**2) / 2
        triangle -= weight / 2 * jnp.expm1(-half) / half
    # Outside the disc an edge has up to two pieces, which run outward from the same distance.
    low = jnp.maximum(rim, jnp.maximum(start, -stop))
    lengths = [jnp.maximum(end - low, 0) for end in (-start, stop)]
    first, second = (_outer_piece(h, low, length) for length in lengths)
    # The pieces' angles add when they are multiplied as complex numbers.
    cosine = first.cosine * second.cosine - first.sine * second.sine
    angle = jnp.arctan2(first.sine * second.cosine + first.cosine * second.sine, cosine)
    return Terms(
        plain=(jnp.sign(h) * angle + h * chord * triangle) / (2 * math.pi),
        shadow=h * (first.shadow + second.shadow) / (2 * math.pi),
        nearest=jnp.where(lengths[0] + lengths[1] > 0, squared + low**2, precision.max),
        near=chord > 0,
    )


def log_mass(total: Terms, outside: bool) -> Array:
    """The log probability of a polygon, or of all that is `outside` it, from the total of its edges' terms."""
    # Away from the disc, the angles add up to a whole turn or to none.
    plain = jnp.where(total.near, total.plain, jnp.round(total.plain))
    plain, shadow = (1 - plain, total.shadow) if outside else (plain, -total.shadow)
    tail = ~total.near & (plain == 0)
    mass = plain + shadow * jnp.where(tail, 1, jnp.exp(-total.nearest / 2))
    return jnp.minimum(jnp.log(jnp.maximum(mass, 0)) - jnp.where(tail, total.nearest / 2, 0), 0)


def edge_slopes(h: Array, start: Array, stop: Array, log_total: Array) -> tuple[Array, Array]:
    """The derivatives of a polygon's mass, over exp(`log_total`), by an edge's `h` and by its normal's angle.

    They are integrals of the density along the edge, so one of no length adds nothing, however many meet there.
    """
    far = farthest(h.dtype)
    start, stop = jnp.clip(start, -far, far), jnp.clip(stop, -far, far)
    mirrored = start + stop > 0
    below = normal_tails(jnp.where(mirrored, jnp.stack([-start, -stop]), jnp.stack([stop, start])))[0]
    possible = log_total > -jnp.inf
    level = -(h**2 + math.log(2 * math.pi)) / 2 - jnp.where(possible, log_total, 0)

    def share(log_factor: Array) -> Array:
        # Only rounding passes the bound, in a logarithm so large that the mass is 0.
        return jnp.where(possible, jnp.exp(jnp.minimum(level + log_factor, math.log(far))), 0)

    ends = (share(-(stop**2) / 2) - share(-(start**2) / 2)) / math.sqrt(2 * math.pi)
    return share(log_difference(below[0], below[1])), ends
