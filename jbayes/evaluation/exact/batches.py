"""Mapping in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax


def map_in_batches(function: Callable[[Any], Any], items: Any, most: int) -> Any:
    """`vmap`, over at most so many items at once. The last batch is filled up, so the code is compiled only once."""
    count = len(jax.tree.leaves(items)[0])
    if (batches := -(-count // max(most, 1))) <= 1:
        return jax.vmap(function)(items)
    indices = np.minimum(np.arange(batches * -(-count // batches), dtype=np.int32), count - 1).reshape(batches, -1)
    results = lax.map(jax.vmap(function), jax.tree.map(lambda leaf: leaf[indices], items))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], results)
