"""Patches of labelled pixels. Neighbours are alike, so folds that split a patch give far too low an error."""

from typing import NamedTuple

import numpy as np
import scipy

from jbayes.data.batch import Batch
from jbayes.data.columns import UNLABELLED
from jbayes.data.pixels import ROW_STEP

# Without a patch that is more than this share of its class, too little would be left to fit.
_GREATEST_SHARE, _STRIPS = 0.75, 5
# A sample is laid on a coarser grid, with about so many of its pixels in a cell. Then a whole patch stays connected.
_PIXELS_A_CELL = 1.5
# A corner joins the pieces of a slanting line, but not blocks of so many pixels, as on a chessboard.
_LEAST_BLOCK = 16


class Patches(NamedTuple):
    # Each row's patch, numbered from 0 in the image's order; None unless some rows are neighbouring pixels.
    numbers: np.ndarray | None = None
    # Most classes had to be cut into strips, which cannot show how patches differ.
    lone: bool = False


def numbered(groups: np.ndarray) -> np.ndarray:
    """From 0 in the order of their first rows, so that folds do not depend on their names."""
    _, firsts, codes = np.unique(groups, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[codes]


def patches_of(batch: Batch, class_totals: np.ndarray | None = None) -> Patches:
    """A patch is the pixels of one class that touch. One that is most of its class is cut into strips.

    If the batch is a sample, `class_totals` are the weights of all pixels, and patches reach across the gaps.
    """
    if batch.positions is None or not len(batch):
        return Patches()
    order = np.argsort(batch.positions, kind="stable")
    positions, codes = batch.positions[order], np.where(batch.usable(), batch.codes, UNLABELLED)[order]
    sides = np.ones(len(batch), int)
    if class_totals is not None:
        shares = np.bincount(codes, batch.frequencies[order])[codes] / class_totals[codes]
        sides = np.rint(np.sqrt(_PIXELS_A_CELL / shares)).clip(1, ROW_STEP).astype(int)
    rows, columns = np.divmod(positions, ROW_STEP) // sides
    # Each class gets an image of its own, below that of the last.
    cells, cell_of = np.unique(((codes + 1) * (rows.max() + 2) + rows) * ROW_STEP + columns, return_inverse=True)
    patches = numbered(_connected(cells)[cell_of])
    sizes = np.bincount(patches)
    if len(sizes) == len(patches):
        return Patches()
    ruling = (sizes[patches] > _GREATEST_SHARE * np.bincount(codes + 1)[codes + 1]) & (codes != UNLABELLED)
    strips = np.zeros(len(patches), int)
    for (members,) in scipy.ndimage.value_indices(np.where(ruling, patches, -1), ignore_value=-1).values():
        along = max(np.divmod(positions[members], ROW_STEP), key=np.ptp)
        strips[members[np.argsort(along, kind="stable")]] = np.arange(len(along)) * _STRIPS // len(along)
    pieces = patches.astype(int) * _STRIPS + strips
    numbers = np.empty_like(pieces)
    numbers[order] = (np.bincount(pieces) > 0).cumsum()[pieces] - 1
    return Patches(numbers, 2 * len(np.unique(codes[ruling])) > len(batch.classes))


def _connected(positions: np.ndarray) -> np.ndarray:
    """From sorted positions, so that time and memory follow the labelled pixels and not the image."""
    firsts = np.flatnonzero(np.append(True, np.diff(positions) != 1))
    lengths = np.diff(firsts, append=len(positions))
    starts, ends = positions[firsts], positions[firsts] + lengths
    # Each run along a row touches a range of the runs in the next row.
    low = np.searchsorted(ends, starts + ROW_STEP)
    counts = np.searchsorted(starts, ends + ROW_STEP, "right") - low
    upper = np.arange(len(firsts)).repeat(counts)
    lower = np.arange(len(upper)) + (low + counts - counts.cumsum())[upper]
    by_side = (starts[lower] < ends[upper] + ROW_STEP) & (starts[upper] + ROW_STEP < ends[lower])

    def components(used: np.ndarray) -> np.ndarray:
        links = scipy.sparse.coo_array((used[used], (upper[used], lower[used])), shape=(len(firsts),) * 2)
        return scipy.sparse.csgraph.connected_components(links, directed=False)[1]

    pieces = components(by_side)
    small = (np.bincount(pieces, lengths) < _LEAST_BLOCK)[pieces]
    return components(by_side | small[upper] | small[lower]).repeat(lengths)
