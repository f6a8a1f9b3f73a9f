"""Random numbers that are addressed by row, and so do not depend on how the rows are tiled.

`jax.random.normal` would not do: in float32 it has no mass past 5.4 deviations, and in float64 it takes several
times as long as the rest of a simulation.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jbayes.engine.primitives import map_large, quick_log

# Normal pairs count up from 0.
_CHOICE_COUNTER = np.uint32(2**32 - 1)
_SINE_DEGREE = 15

# Two uint32 words, for all rows or for each.
Seed = Any


@jax.jit
def seed_of(key: Array) -> UInt32[Array, " 2"]:
    return jax.random.bits(key, (2,), np.uint32)


def threefry(seed: Seed, first: Array | np.uint32, second: Array) -> list[Array]:
    """64 random bits for each pair of counters, from JAX's own generator."""
    # It brings Pallas, which is slow to import.
    from jax.extend.random import threefry2x32_p

    # On a CPU the primitive fails if vmap batches only one counter. Mixed, they are still distinct pairs.
    return threefry2x32_p.bind(*jnp.broadcast_arrays(*seed, first ^ second, second))


def box_muller(first: UInt32[Array, "P T"], second: UInt32[Array, "P T"], dtype: np.dtype) -> Float[Array, "2 P T"]:
    """Two normals from 64 bits. The radius takes 40 of them, and so reaches a tail of 1e-12 in any precision."""
    uniform = (first.astype(dtype) + ((second & 255).astype(dtype) + 0.5) / 256) * 2.0**-32
    radius = jnp.sqrt(jnp.maximum(-2 * quick_log(uniform), 0))
    # The angle and a quarter turn on, wrapped round by the integers and folded into the sine's central half turn.
    turns = (second + (lax.broadcasted_iota(np.uint32, (2, *second.shape), 0) << 30)) >> 8
    angle = (abs(turns.astype(dtype) - 2**23 + 0.5) - 2**22) * (math.pi / 2**23)
    # XLA does not vectorise the sine in float64.
    sine = jnp.zeros_like(angle)
    for power in range(_SINE_DEGREE, 0, -2):
        sine = 1 / math.factorial(power) - angle**2 * sine
    return radius * (angle * sine)


def normals(seed: Seed, rows: Int[Array, " T"], d: int, dtype: np.dtype) -> Float[Array, "d T"]:
    """Standard normals for the rows with these numbers."""
    pairs = lax.broadcasted_iota(np.uint32, ((d + 1) // 2, len(rows)), 0)
    first, second = threefry(seed, pairs, rows.astype(np.uint32))
    return box_muller(first, second, dtype).reshape(2 * len(pairs), len(rows))[:d]


def uniforms(seed: Seed, rows: UInt32[Array, " T"], dtype: np.dtype) -> list[Float[Array, " T"]]:
    """Two numbers from 0 to 1 for each row, as fine near 0 as the precision allows."""
    # Each block of bits serves both. Their words swap places, and the low one only breaks ties.
    first, second = (word.astype(dtype) * 2.0**-32 for word in threefry(seed, _CHOICE_COUNTER, rows))
    return [first + second * 2.0**-32, second + first * 2.0**-32]


def ascending_edges(shares: Float[Array, " K"]) -> tuple[Int[Array, " K"], Float[Array, " K-1"]]:
    """The order of the shares, and the edges between them. Floats are finest near 0, so the smallest go there."""
    order = jnp.argsort(shares).astype(np.int32)
    return order, jnp.cumsum(shares[order])[:-1]


def multinomial(seed: Seed, shares: Float[Array, " K"], count: Array, most: int) -> Int[Array, " K"]:
    """How `count` rows, of at most `most`, fall to K sources."""
    first, second = uniforms(seed, lax.iota(np.uint32, (most + 1) // 2), shares.dtype)
    rows = 2 * lax.iota(np.int32, len(first))

    def rows_below(edge: Array) -> Array:
        even, odd = first < edge, second < edge
        return ((even & (rows < count)).astype(np.int32) + (odd & (rows + 1 < count))).sum(dtype=np.int32)

    order, edges = ascending_edges(shares)
    below = map_large(rows_below, edges)
    counts = jnp.diff(below, prepend=np.int32(0), append=jnp.asarray(count, np.int32))
    return jnp.zeros_like(counts).at[order].set(counts)
