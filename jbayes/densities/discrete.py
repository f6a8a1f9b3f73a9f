"""Drawing categories, and listing every row of a discrete density."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray
from jbayes.support.labels import Levels, level_values

MOST_ENUMERATED_ROWS = 1 << 21
# Up to this many levels, comparing with each beats a binary search.
MOST_COMPARED_LEVELS = 32


class NoExactFormError(ValueError):
    """A figure has no exact form for this model, and can only be simulated. It is a `ValueError`.

    Examples:
        >>> import jbayes as jb
        >>> heavy = jb.Classifier(jb.StudentT([[0, 0, 0], [1, 1, 1]], [[1, 0, 0], [0, 1, 0], [0, 0, 1]], df=[3, 5]))
        >>> try:
        ...     jb.analyze(heavy)
        ... except jb.NoExactFormError:
        ...     print("use jb.simulate")
        use jb.simulate
    """


def draw_categories(key: Array, table: Float[AnyArray, "C L"], y: Int[Array, " n"]) -> Int[Array, " n"]:
    """For each class index in `y`, a category drawn from that class's row of probabilities."""
    totals = jnp.asarray(table).cumsum(1)
    spots = (1 - jax.random.uniform(key, y.shape, totals.dtype)) * totals[y, -1]
    if (n_levels := totals.shape[1]) <= MOST_COMPARED_LEVELS:
        return (totals[y] < spots[:, None]).sum(1, dtype=np.int32)
    # jnp.searchsorted would first copy its class's totals for each row.
    found = jnp.zeros(y.shape, np.int32)
    for power in reversed(range((n_levels - 1).bit_length())):
        probed = jnp.minimum(found + (1 << power), n_levels - 1)
        found = jnp.where(totals[y, probed - 1] < spots, probed, found)
    return found


def gather(table: AnyArray, indices: AnyArray) -> Array:
    """`table[indices]`, for indices that are known to be in range. Checking them would take longer than reading."""
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def check_support_size(size: float) -> None:
    if size > MOST_ENUMERATED_ROWS:
        raise NoExactFormError(f"the classes have over {MOST_ENUMERATED_ROWS:,} possible rows: use jb.simulate")


def grid(parts: Sequence[Float[np.ndarray, "n k"]]) -> Float[np.ndarray, "N d"]:
    """Every way to take one row from each part, side by side."""
    sizes = [len(part) for part in parts]
    check_support_size(math.prod(sizes))
    repeats = np.cumprod([1, *sizes[:-1]])
    rows = np.arange(math.prod(sizes))
    return np.concatenate([part[rows // each % len(part)] for part, each in zip(parts, repeats, strict=True)], axis=1)


def level_grid(levels: Levels) -> Float[np.ndarray, "N d"]:
    """Every row of categories with these levels."""
    return grid([level_values(own or ())[:, None] for own in levels])
