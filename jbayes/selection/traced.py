"""A search inside the caller's trace, which scores every subset."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbayes.selection.leaders import rounded
from jbayes.selection.problem import Problem
from jbayes.selection.space import Space

# It holds the list of subsets, and a merit for each in every member of the caller's batch.
MOST_SUBSETS = 200_000
_BATCH = 128


def best_subsets(problem: Problem, space: Space, k: int, top: int) -> tuple[Array, Array]:
    """The best subsets and their merits, which are NaN where the regular subsets run out."""
    subsets = space.subsets(space.choices(k).rows(range(total := space.count(k))))
    subsets = subsets[np.lexsort(subsets.T[::-1])].astype(np.int32)
    batches = np.resize(subsets, (-(-total // _BATCH), min(total, _BATCH), k))
    keys = rounded(lax.stop_gradient(lax.map(problem.batch_merits, batches))).ravel()[:total]
    keys = jnp.where(jnp.isnan(keys), -jnp.inf, keys)
    best = keys.argmax()[None] if top == 1 else lax.top_k(keys, min(top, total))[1]
    chosen = jnp.asarray(subsets)[best]
    return chosen, jnp.where(keys[best] > -jnp.inf, problem.batch_merits(chosen), jnp.nan)
