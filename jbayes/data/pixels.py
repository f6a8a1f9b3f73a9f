"""The pixels of an (H, W, bands) array as rows, and each row's place in the image."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.arrays import as_numbers, is_float
from jbayes.data.frame import is_frame
from jbayes.engine.sparse import is_sparse
from jbayes.pytree import is_traced

ROW_STEP = 1 << 32
_BANDS_LAST = "; if the bands come first, as rasterio reads them, pass np.moveaxis(x, 0, -1)"


class Placement(NamedTuple):
    """Which pixels of an image, or of a window of one, the rows of a batch are.

    Attributes:
        present: for each pixel in row order, whether it is among the rows; None if all are.
        corner: the row and column of a window's first pixel.
    """

    shape: tuple[int, ...]
    present: np.ndarray | None = None
    corner: tuple[int, int] = (0, 0)

    def pick(self, values: Any, name: str) -> np.ndarray:
        """From a value for each pixel, one for each row."""
        values = np.asanyarray(values)
        if values.shape != self.shape:
            raise ValueError(f"{name} has shape {values.shape}, but must be {self.shape}: one value for each pixel")
        return values.reshape(-1) if self.present is None else values.reshape(-1)[self.present]

    def positions(self) -> np.ndarray:
        """For each of the rows, its row in the image times `ROW_STEP`, plus its column."""
        flat = np.arange(math.prod(self.shape)) if self.present is None else np.flatnonzero(self.present)
        rows, columns = np.divmod(flat, self.shape[-1])
        # Stacked images lie a row apart, so that they do not touch.
        return (rows + rows // self.shape[-2] + self.corner[0]) * ROW_STEP + columns + self.corner[1]

    def spread(self, rows: np.ndarray, fill: Any) -> np.ndarray:
        """From the results for the rows, those for all pixels, with `fill` for the pixels that have none."""
        if self.present is not None:
            whole = np.full_like(rows, fill, shape=(len(self.present), *rows.shape[1:]))
            # NumPy scatters one axis several times as fast as two.
            for target, column in zip(np.atleast_2d(whole.T), np.atleast_2d(rows.T), strict=True):
                target[self.present] = column
            rows = whole
        return rows.reshape(*self.shape, *rows.shape[1:])


def is_pixel_array(data: Any) -> bool:
    return not is_frame(data) and not is_sparse(data) and getattr(data, "ndim", 0) > 2


def pixel_rows(x: Any, y: Any, n_features: int | None, ignored: Sequence[int]) -> tuple[np.ndarray, Placement]:
    """The pixels that have data in a band that is not `ignored`, and a label unless `y` is None."""
    cells, shape, d = as_numbers(np.ma.getdata(x), "x"), tuple(x.shape[:-1]), x.shape[-1]
    if n_features not in (None, d) or not d:
        hint = _BANDS_LAST * (shape[0] == n_features)
        raise ValueError(f"x has shape {x.shape}, but its last axis must hold the {n_features or 'image'} bands{hint}")
    if y is not None and np.shape(y) != shape:
        hint = _BANDS_LAST * (np.shape(y) == x.shape[1:])
        raise ValueError(f"x has shape {x.shape}, so y must have shape {shape}, and not {np.shape(y)}{hint}")
    rows, used = cells.reshape(math.prod(shape), d), np.setdiff1d(np.arange(d), ignored)
    masked = np.ma.getmaskarray(x).reshape(rows.shape) if np.ma.is_masked(x) else None

    def lacking(where: Any) -> np.ndarray:
        holes = np.isnan(rows[where]) if is_float(rows) else np.zeros(rows[where].shape, bool)
        return holes if masked is None else holes | masked[where]

    present = np.ones(len(rows), bool) if y is None else _labelled(np.asanyarray(y)).reshape(-1)
    # Only a pixel that lacks one band can lack them all.
    suspects = np.flatnonzero(present & lacking(np.s_[:, used[0]]))
    present[suspects] = ~lacking(suspects)[:, used].all(1)
    placement = Placement(shape, None if present.all() else present)
    kept = slice(None) if placement.present is None else present
    return rows[kept] if masked is None else np.ma.masked_array(rows[kept], masked[kept]), placement


def _labelled(y: np.ndarray) -> np.ndarray:
    values = np.ma.getdata(y)
    return ~np.ma.getmaskarray(y) & (values == values)


def with_observed(x: Any, observed: Any) -> Any:
    """x with the cells missing where `observed` is false. For an image it may hold one value for each pixel."""
    if observed is None:
        return x
    if is_frame(x) or is_sparse(x):
        raise ValueError("`observed=` is for dense arrays: in a table or a sparse matrix, make those cells NaN")
    traced = is_traced([each for each in (x, observed) if isinstance(each, jax.Array)])
    xp: Any = jnp if traced else np
    x, given = jnp.asarray(x) if traced else np.asanyarray(x), xp.asarray(observed)
    mask = given[..., None] if x.ndim > 2 and given.shape == x.shape[:-1] else given
    fits = 0 < mask.ndim <= x.ndim and all(a in (1, b) for a, b in zip(mask.shape[::-1], x.shape[::-1], strict=False))
    if mask.dtype != bool or not fits or (mask is given and mask.shape[-1] != x.shape[-1]):
        shapes = f"{x.shape} or {x.shape[:-1]}" if x.ndim > 2 else str(x.shape)
        raise ValueError(f"observed is {given.dtype} of shape {given.shape}, but must be bool of shape {shapes}")
    return jnp.where(mask, x, jnp.nan) if traced else np.ma.masked_array(x, np.broadcast_to(~mask, x.shape))


def traced_pixels(x: jax.Array, y: Any, weights: Any) -> tuple[jax.Array, Any, jax.Array]:
    """An image in a trace as rows. Shapes are fixed there, so a pixel with no data stays, with weight 0."""
    if any(np.shape(each) != x.shape[:-1] for each in (y, weights) if each is not None):
        raise ValueError(f"x has shape {x.shape}, so y and weights must have shape {x.shape[:-1]}")
    weights = jnp.where(jnp.isnan(x).all(-1), 0, 1 if weights is None else jnp.asarray(weights))
    return x.reshape(-1, x.shape[-1]), (y if hasattr(y, "ravel") else np.asarray(y)).ravel(), weights.ravel()
