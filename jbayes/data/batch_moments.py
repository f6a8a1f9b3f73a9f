"""Computes the `Moments` of a batch, a chunk at a time, on the host's cores or on a GPU."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from jbayes.arrays import FLOAT32, FLOAT64, host_dtype
from jbayes.data.batch import Batch
from jbayes.data.columns import UNLABELLED
from jbayes.data.gpu_scatter import gpu_sums
from jbayes.data.moments import KeptRows, Moments, check_size, epsilon, is_wide, moments_of_rows
from jbayes.data.scatter import ClassSums, numpy_sums
from jbayes.engine import plan
from jbayes.engine.blas import map_numpy, one_blas_thread
from jbayes.engine.devices import use_device
from jbayes.engine.rows import take_rows
from jbayes.engine.workers import core_count, map_units, spans

_CHUNK_NUMBERS, _MOST_CHUNK_NUMBERS = 1 << 20, 1 << 24
# The host is done with fewer before a GPU has compiled.
_FEWEST_GPU_NUMBERS = 1 << 20
_GPU_COPIES = 4
_RESOLUTION_ROWS = 64
# Larger numbers that fit float32 may well be exact counts or dates.
_LARGEST_WIDENED = 1 << 16


def batch_moments(batch: Batch, diagonal: bool, pooled: bool = False) -> Moments:
    """With only the squares of the features if `diagonal`, and one scatter for all classes if `pooled`."""
    (count, d), n_classes = batch.numbers.shape, len(batch.classes)
    wide = not diagonal and is_wide(count, d)
    check_size(n_classes, d, 0 if diagonal else count if wide else d if pooled else n_classes * d)
    if wide:
        return _of_few_rows(batch, pooled)
    if isinstance(batch.numbers, jax.Array) and d and n_classes:
        with use_device(list(batch.numbers.devices())):
            return _on_gpu(batch, diagonal, pooled)
    gpu = plan.for_gpu() and n_classes and count * d >= max(_FEWEST_GPU_NUMBERS, 1)
    return (_on_gpu if gpu else _on_host)(batch, diagonal, pooled)


def _on_host(batch: Batch, diagonal: bool, pooled: bool) -> Moments:
    (count, d), n_classes = batch.numbers.shape, len(batch.classes)

    def of_chunk(span: slice) -> ClassSums:
        # A cell that is not finite shows in the means, so clean rows need no pass to look for one.
        with np.errstate(invalid="ignore", over="ignore"):
            rows = _columns(batch, span)
            if np.isfinite(rows[0][:1]).all():
                sums = numpy_sums(*rows, n_classes, diagonal, holes=False, pooled=pooled)
                if np.isfinite(sums.means).all():
                    return sums
            _refuse_infinite(batch, span)
            return numpy_sums(*rows, n_classes, diagonal, holes=True, pooled=pooled)

    # Enough rows of each class that merging the chunks costs less than computing them.
    step = max(_CHUNK_NUMBERS // max(d, 1), min(256 * n_classes, _MOST_CHUNK_NUMBERS // max(d, 1) + 1))
    if pooled and count * d > _CHUNK_NUMBERS:
        return _merged(batch, _in_rounds(of_chunk, count, step))
    if count <= step:
        # Handing one chunk to a worker takes longer than summing a few rows.
        return _merged(batch, [of_chunk(slice(0, count))])
    with one_blas_thread():
        return _merged(batch, map_units(of_chunk, spans(count, step)))


def _in_rounds(task: Callable[[slice], ClassSums], count: int, step: int) -> Iterator[ClassSums]:
    """`task` of equal spans of at most `step` rows, one for each core at a time, since they are few and long."""
    n_rounds = -(-count // (step * core_count()))
    for whole in spans(count, -(-count // n_rounds)):
        size = -(-(whole.stop - whole.start) // core_count())
        parts = [slice(start, min(start + size, whole.stop)) for start in range(whole.start, whole.stop, size)]
        yield from map_numpy(task, parts, _CHUNK_NUMBERS)


def _on_gpu(batch: Batch, diagonal: bool, pooled: bool) -> Moments:
    (count, d), n_classes, resident = batch.numbers.shape, len(batch.classes), isinstance(batch.numbers, jax.Array)
    # Small chunks are all sent at once, which hides the host's part in sending them.
    large = resident or n_classes * max(n_classes, d if diagonal or pooled else d * d) > _CHUNK_NUMBERS
    if resident:
        step = plan.tile_rows(d, FLOAT64)
    else:
        step = plan.sent_rows(count, _GPU_COPIES * d, d * host_dtype(batch.numbers.dtype).itemsize, FLOAT64)

    def of_chunk(span: slice) -> ClassSums:
        # Every chunk that is sent has one shape, so that one compilation serves all.
        filler = 0 if resident else step - (span.stop - span.start)
        with plan.turn() if large else nullcontext():
            rows = _columns(batch, span) if resident else _padded(*_columns(batch, span), filler)
            sums = jax.device_get(gpu_sums(*rows, n_classes, diagonal, pooled))
        if not np.isfinite(sums.means).all():
            _refuse_infinite(batch, span)
        return sums._replace(n_incomplete=int(sums.n_incomplete), n_unlabelled=int(sums.n_unlabelled) - filler)

    return _merged(batch, map_units(of_chunk, spans(count, step)))


def _padded(x: np.ndarray, codes: np.ndarray, weights: np.ndarray | None, count: int) -> tuple[Any, Any, Any]:
    """With `count` more rows, which have no label."""

    def longer(rows: np.ndarray, value: int) -> np.ndarray:
        return np.pad(rows, [(0, count), (0, 0)][: rows.ndim], constant_values=value) if count else rows

    x = x.astype(host_dtype(x.dtype), copy=False)
    return longer(x, 0), longer(codes, UNLABELLED), None if weights is None else longer(weights, 1)


def _columns(batch: Batch, span: slice) -> tuple[Any, Any, Any]:
    if isinstance(batch.numbers, jax.Array) and span == slice(0, len(batch)):
        # A slice would be a copy.
        return batch.numbers, batch.codes, batch.weights
    return batch.numbers[span], batch.codes[span], None if batch.weights is None else batch.weights[span]


def _refuse_infinite(batch: Batch, span: slice) -> None:
    if (infinite := np.isinf(batch.numbers[span])).any():
        batch.require(~infinite, span, "correct it, or mark it as missing")


def _merged(batch: Batch, chunks: Iterable[ClassSums]) -> Moments:
    classes, names, resolution = batch.classes, batch.number_names, resolution_of(batch.numbers)
    parts = (Moments(classes=classes, features=names, resolution=resolution, **own._asdict()) for own in chunks)
    return functools.reduce(operator.add, parts)


def _of_few_rows(batch: Batch, pooled: bool) -> Moments:
    x, codes = np.asarray(batch.numbers[:]), np.asarray(batch.codes)
    usable, complete = np.asarray(batch.usable()), np.isfinite(x).all(1)
    if not complete.all():
        _refuse_infinite(batch, slice(0, len(batch)))
    kept = np.flatnonzero(usable & complete)
    rows = KeptRows(take_rows(x, kept).astype(np.float64, copy=False), batch.frequencies[kept], codes[kept])
    unlabelled = (codes == UNLABELLED) & (batch.frequencies > 0)
    return moments_of_rows(rows, batch.classes, pooled).replace(
        features=batch.number_names,
        resolution=resolution_of(batch.numbers),
        n_incomplete=int((usable & ~complete).sum()),
        n_unlabelled=int(unlabelled.sum()),
    )


def resolution_of(numbers: Any) -> np.ndarray:
    """Each feature's machine epsilon. Some rows show which ones were float32 before a table or a file widened them."""
    count, d = numbers.shape
    if isinstance(numbers, jax.Array) or host_dtype(numbers.dtype) == FLOAT32:
        return np.full(d, epsilon(numbers.dtype))
    cells = take_rows(numbers, np.arange(0, count, count // _RESOLUTION_ROWS + 1)).astype(np.float64, copy=False)
    widened = ((cells.clip(-_LARGEST_WIDENED, _LARGEST_WIDENED).astype(FLOAT32) == cells) | np.isnan(cells)).all(0)
    return np.where(widened, epsilon(FLOAT32), epsilon(FLOAT64))
