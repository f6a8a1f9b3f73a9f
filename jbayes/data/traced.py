"""Moments and labels of rows inside a trace."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.arrays import AnyArray, traced_dtype
from jbayes.data import scatter
from jbayes.data.batch_moments import resolution_of
from jbayes.data.columns import UNLABELLED, encode_labels
from jbayes.data.moments import KeptRows, Moments
from jbayes.data.pixels import traced_pixels
from jbayes.pytree import is_traced
from jbayes.support.labels import Label, as_labels, as_names
from jbayes.support.meshes import with_auto_axes


def traced_moments(
    x: Any,
    y: Any,
    weights: Any,
    classes: Any,
    features: Any,
    diagonal: bool,
    pooled: bool = False,
    keep_rows: bool = False,
) -> Moments:
    if classes is None and is_traced(y):
        raise ValueError("traced labels do not tell how many classes there are: pass classes=range(C)")
    if (x := jnp.asarray(x)).ndim > 2:
        x, y, weights = traced_pixels(x, y, weights)
    if x.ndim != 2 or any(np.shape(each) != x.shape[:1] for each in (y, weights) if each is not None):
        raise ValueError(f"x has shape {x.shape} and y {np.shape(y)}, but must be (n, d) and (n,), as must weights")
    classes = None if classes is None else as_labels(classes, "classes")
    if is_traced(y):
        codes: AnyArray = traced_codes(y, classes)
    else:
        codes, classes = encode_labels(y, classes)
    names = None if features is None else as_names(features, "features", x.shape[1])

    def of_rows(rows: jax.Array, codes: AnyArray, weights: AnyArray) -> Moments:
        weights = jnp.where(weights < 0, jnp.nan, weights)
        members = jnp.asarray(codes == np.arange(len(classes))[:, None])
        sums = scatter.traced_sums(rows, members, weights, diagonal, pooled)
        found = Moments(classes=classes, features=names, resolution=resolution_of(x), **sums._asdict())
        if not keep_rows:
            return found
        # A row that is left out has no weight, and no cell that could spoil a sum.
        shares, codes = (members.any(0) & ~jnp.isnan(rows).any(1)) * weights, members.argmax(0)
        kept = (shares[:, None] > 0) | scatter.is_modest(rows)
        return found.replace(rows=KeptRows(jnp.where(kept, rows, found.means[codes]), shares, codes))

    dtype = traced_dtype(x)
    return with_auto_axes(of_rows, x.astype(dtype), codes, jnp.asarray(1 if weights is None else weights, dtype))


def traced_codes(y: jax.Array, classes: Sequence[Label]) -> jax.Array:
    """Each label's index, or UNLABELLED. Labels are the classes if those are integers, and else index them."""
    values = np.array(classes) if all(isinstance(label, int) for label in classes) else np.arange(len(classes))
    return jnp.where(y[:, None] == values, np.arange(len(classes), dtype=np.int32), UNLABELLED).max(1)
