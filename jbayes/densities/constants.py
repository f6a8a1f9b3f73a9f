"""NumPy arrays that a formula closes over, which are read both in the caller's float32 and in the workers' float64.

JAX remembers the precision in which it first read a NumPy array, for as long as any compiled code holds that reading,
and fails on the same array in the other precision. So compiled code must hold only copies.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.pytree import is_traced


def holds_numpy(tree: Any) -> bool:
    return any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(tree))


def with_copied_arrays(tree: Any) -> Any:
    """The same tree with new NumPy leaves, which JAX has never read."""
    return jax.tree.map(lambda leaf: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)


def copying_constants(method: Callable[..., Any], leaves_only: bool) -> Any:
    """A density's method, of whose constants only copies outlive a trace.

    A user's may close over anything. With `leaves_only`, its only constants are those of the density's leaves.
    """

    @functools.wraps(method)
    def copying(density: Any, *arguments: Any, **named: Any) -> Any:
        if not is_traced(density, *arguments, *named.values()) or (leaves_only and not holds_numpy(density)):
            return method(density, *arguments, **named)
        traced = jax.make_jaxpr(lambda: jnp.asarray(method(density, *arguments, **named)))()
        return jax.core.eval_jaxpr(traced.jaxpr, with_copied_arrays(traced.consts))[0]

    return copying
