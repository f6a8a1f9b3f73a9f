"""Calling NumPy code from a trace, so that intervals are computed in one way, and always in float64."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes.arrays import cast
from jbayes.evaluation.problem import working_dtype
from jbayes.pytree import is_traced
from jbayes.support.meshes import with_auto_axes


def call_numpy(function: Callable[..., Any], like: Any, *arguments: Any) -> Any:
    """`function` of the arguments as float64 NumPy.

    Under a trace its result has the shapes of `like`, the caller's precision, and no derivative.
    """

    def call(values: Any) -> Any:
        return function(*cast(values, np.dtype(np.float64)))

    if not is_traced(arguments):
        return call(arguments)
    dtype = working_dtype(arguments)
    given = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jnp.result_type(leaf)), arguments)
    wanted = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), dtype), like)

    # Values cross as raw words: the thread that calls back may not have float64 enabled, and would narrow them.
    def on_words(words: jax.Array) -> np.ndarray:
        result = call(_unflatten(np.asarray(words).view(dtype), given))
        with np.errstate(over="ignore"):
            return _flatten(np, result, dtype).view(np.uint32)

    def call_back(values: Any) -> jax.Array:
        words = _flatten(jnp, values, dtype).view(np.uint32)
        size = sum(leaf.size for leaf in jax.tree.leaves(wanted)) * dtype.itemsize // 4
        return jax.pure_callback(on_words, jax.ShapeDtypeStruct((size,), np.uint32), words, vmap_method="sequential")

    return _unflatten(with_auto_axes(call_back, lax.stop_gradient(arguments)).view(dtype), wanted)


def _flatten(xp: Any, tree: Any, dtype: np.dtype) -> Any:
    return xp.concatenate([xp.asarray(leaf, dtype).ravel() for leaf in jax.tree.leaves(tree)])


def _unflatten(flat: Any, like: Any) -> Any:
    leaves, structure = jax.tree.flatten(like)
    ends = np.cumsum([leaf.size for leaf in leaves])
    return jax.tree.unflatten(
        structure,
        [
            flat[end - leaf.size : end].reshape(leaf.shape).astype(leaf.dtype)
            for leaf, end in zip(leaves, ends, strict=True)
        ],
    )
