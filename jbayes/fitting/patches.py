"""Patches of labelled pixels. Neighbours are alike, so folds that split a patch give far too low an error."""

import numpy as np
import scipy

from jbayes.data.batch import Batch
from jbayes.data.columns import UNLABELLED
from jbayes.data.pixels import ROW_STEP

# Without a patch that is more than this share of its class, too little would be left to fit.
_GREATEST_SHARE, _STRIPS = 0.75, 5


def patches_of(batch: Batch) -> np.ndarray | None:
    """Each row's patch, numbered from 0 in the image's order; None unless some rows are neighbouring pixels.

    A patch is the pixels of one class that touch, by side or corner. One that is most of its class is cut into strips.
    """
    if batch.positions is None or not len(batch):
        return None
    order = np.argsort(batch.positions, kind="stable")
    positions, codes = batch.positions[order], np.where(batch.usable(), batch.codes, UNLABELLED)[order]
    patches = _connected(positions, codes)
    sizes = np.bincount(patches)
    if len(sizes) == len(patches):
        return None
    ruling = (sizes[patches] > _GREATEST_SHARE * np.bincount(codes + 1)[codes + 1]) & (codes != UNLABELLED)
    strips = np.zeros(len(patches), int)
    for (members,) in scipy.ndimage.value_indices(np.where(ruling, patches, -1), ignore_value=-1).values():
        along = max(np.divmod(positions[members], ROW_STEP), key=np.ptp)
        strips[members[np.argsort(along, kind="stable")]] = np.arange(len(along)) * _STRIPS // len(along)
    pieces = patches.astype(int) * _STRIPS + strips
    numbers = np.empty_like(pieces)
    numbers[order] = (np.bincount(pieces) > 0).cumsum()[pieces] - 1
    return numbers


def _connected(positions: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """From sorted positions, so that time and memory follow the labelled pixels and not the image."""
    firsts = np.flatnonzero(np.append(True, (np.diff(positions) != 1) | (np.diff(codes) != 0)))
    lengths = np.diff(firsts, append=len(positions))
    starts, ends = positions[firsts], positions[firsts] + lengths
    # Each run along a row touches a range of the runs in the next row.
    low = np.searchsorted(ends, starts + ROW_STEP)
    counts = np.searchsorted(starts, ends + ROW_STEP, "right") - low
    upper = np.arange(len(firsts)).repeat(counts)
    lower = np.arange(len(upper)) + (low + counts - counts.cumsum())[upper]
    alike = codes[firsts[upper]] == codes[firsts[lower]]
    links = scipy.sparse.coo_array((alike[alike], (upper[alike], lower[alike])), shape=(len(firsts),) * 2)
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1].repeat(lengths)
