"""Labelled rows that lie on a GPU, read without bringing them to the host."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.data.batch import Batch, read_batch
from jbayes.data.schema import Schema
from jbayes.engine import plan

_WIDEST_LABELS, _BITS = 1 << 12, 32


def resident_batch(x: Any, schema: Schema, y: Any, weights: Any) -> Batch | None:
    """`read_batch`, with x left where it is. None if it is not a matrix of floats on one GPU."""
    if not (isinstance(x, jax.Array) and x.ndim == 2 and x.size and len(x.devices()) == 1):
        return None
    with jax.default_device(next(iter(x.devices()))):
        if not (plan.for_gpu() and jnp.issubdtype(x.dtype, jnp.floating)):
            return None

    rows: Any = x

    def labelled(labels: Any, count: int) -> Batch:
        return read_batch(np.broadcast_to(0.0, (count, x.shape[1])), schema, labels, weights)

    beside = isinstance(y, jax.Array) and y.dtype == np.int32 and y.shape == x.shape[:1] and y.devices() == x.devices()
    if beside and weights is None:
        low, high, bits = np.asarray(_range_and_bits(y)).tolist()
        if high - low < _WIDEST_LABELS:
            # Only the distinct labels go to the host.
            few = [bits >> label % _BITS & 1 for label in range(low, min(high + 1, low + _BITS))]
            present = np.flatnonzero(few if high - low < _BITS else _present(y, low))
            batch, table = labelled(present + low, len(present)), np.zeros(_WIDEST_LABELS, np.int32)
            table[present] = batch.codes
            codes: Any = y if np.array_equal(batch.codes, present + low) else _look_up(table, y, low)
            return dataclasses.replace(batch, numbers=rows, codes=codes)
    return dataclasses.replace(labelled(y, len(x)), numbers=rows)


@jax.jit
def _range_and_bits(y: jax.Array) -> jax.Array:
    """The least and greatest label, and a bit for each remainder that occurs, which lists a few labels in one pass."""
    return jnp.stack([y.min(), y.max(), jnp.bitwise_or.reduce(1 << (y & _BITS - 1))])


_present = jax.jit(lambda y, low: jnp.zeros(_WIDEST_LABELS, np.int32).at[y - low].set(1))
_look_up = jax.jit(lambda table, y, low: table[y - low])
