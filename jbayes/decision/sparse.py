"""Outputs for sparse rows. The density reduces each to a few dense statistics, which are scored as any rows are."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.arrays import FLOAT64, AnyArray, host_dtype, module_of, traced_dtype
from jbayes.decision.model import Model
from jbayes.decision.outputs import UNROUNDED, any_needs
from jbayes.densities.reductions import LogLikelihoods, Reduction
from jbayes.engine.cells import Cells, HostCells, JaxCells, each_cell, row_sums
from jbayes.engine.rows import Combined, Rows
from jbayes.engine.sparse import SparseRows, is_jax_sparse, refuse_writing_out, spans_by_size
from jbayes.engine.workers import run_units

# Stored cells and statistics that are worked on at once: enough to repay the calls, and few enough for the cache.
_PIECE_NUMBERS = 1 << 19
_deriving = threading.RLock()

Results = dict[str, np.ndarray]


class _Reduced(NamedTuple):
    """A model's `reduction`, and the model of its statistics."""

    reduction: Reduction
    model: Model

    @staticmethod
    def of(model: Model, outputs: frozenset[str], dtype: np.dtype) -> "_Reduced | None":
        if any_needs(outputs, "evidence"):
            # The statistics no longer tell the features apart.
            return None
        relative = not any_needs(outputs, "likelihoods")

        def derive() -> _Reduced | None:
            if (reduction := _reduction_of(model, dtype, relative)) is None:
                return None
            stand_in = model.replace(
                density=reduction.family, features=None, ignored=(), missing_shares=None, profile=None
            )
            return _Reduced(reduction, stand_in)

        # Workers that start together must not each make a large table.
        with _deriving:
            return model.derived(("reduced", relative, dtype), derive)


def _reduction_of(model: Model, dtype: np.dtype, relative: bool) -> Reduction | None:
    reduction = model.without_ignored().family.reduction(dtype, relative)
    return reduction.of_columns(model.used, model.n_features) if reduction and model.ignored else reduction


def _statistics(reduction: Reduction, x: Cells, used: Any) -> AnyArray:
    """NaN for the rows with a cell that is not finite. `used` marks the features that count, or is None for all."""
    xp = module_of(x.values)
    finite = xp.isfinite(x.values)
    spoilt = row_sums(x, lambda _: ~finite if used is None else ~finite & xp.asarray(used)[x.columns]) > 0
    return xp.where(spoilt[:, None], np.nan, reduction.statistics(each_cell(x, lambda own: xp.where(finite, own, 0))))


def _used(model: Model) -> np.ndarray | None:
    if not model.ignored:
        return None
    return model.derived("is used", lambda: np.isin(np.arange(model.n_features), model.used))


def _host_statistics(reduction: Reduction, x: HostCells, used: np.ndarray | None) -> np.ndarray:
    least, most = x.values.min(initial=0), x.values.max(initial=0)
    with np.errstate(over="ignore", invalid="ignore"):
        x = x if reduction.additive and least >= 0 else x.merged()
        return reduction.statistics(x) if np.isfinite(most - least) else _statistics(reduction, x, used)


def sparse_log_likelihoods(model: Model, rows: SparseRows) -> np.ndarray | None:
    """(C, n), up to a term for each row, if they need no compiled code. A row that is not finite has NaN."""
    if (reduction := _reduction_of(model, FLOAT64, True)) is None or not isinstance(reduction.family, LogLikelihoods):
        return None
    logs = np.array(_host_statistics(reduction, HostCells.of(rows.matrix), _used(model)).T, order="C")
    logs[logs == np.finfo(FLOAT64).min] = -np.inf
    return logs


def compute_on_sparse(
    compute: Callable[..., Results],
    model: Model,
    outputs: frozenset[str],
    inputs: Mapping[str, Any],
    missing: bool,
) -> Results:
    """What `compute(model, inputs=, missing=)` gives for dense rows, when inputs["x"] are `SparseRows`."""
    rows: SparseRows = inputs["x"]
    if (reduced := _Reduced.of(model, outputs - {"n_missing"}, FLOAT64)) is None:
        return compute(model, inputs={**inputs, "x": _written_out(rows)}, missing=missing)
    (reduction, stand_in), used, count = reduced, _used(model), len(rows)
    spoilt, others = np.zeros(count, bool), {name: own for name, own in inputs.items() if name != "x"}

    def of_span(span: slice) -> Results:
        x = _host_statistics(reduction, HostCells.of(rows.matrix, span), used)
        spoilt[span] = np.isnan(x[:, 0])
        return compute(stand_in, inputs={"x": x} | {name: own[span] for name, own in others.items()}, missing=False)

    def store(where: slice | np.ndarray, computed: Results) -> None:
        with np.errstate(over="ignore"):
            for name, result in results.items():
                result[where] = computed[name]

    pieces = list(spans_by_size(np.diff(rows.matrix.indptr) + reduction.width, _PIECE_NUMBERS))
    # No rows show the shapes, and compile the code before the workers need it.
    first, dtype = of_span(span := pieces.pop() if len(pieces) == 1 else slice(0, 0)), host_dtype(rows.dtype)
    results = {
        name: np.empty((count, *own.shape[1:]), dtype if own.dtype == FLOAT64 and name != UNROUNDED else own.dtype)
        for name, own in first.items()
    }
    store(span, first)
    run_units(lambda span: store(span, of_span(span)), pieces)
    if missing and len(again := np.flatnonzero(spoilt)):
        # Only the kernels for dense rows integrate a feature out.
        holed = SparseRows(rows.matrix[again])
        try:
            holed.check_writable()
        except ValueError:
            raise ValueError(
                f"{len(again):,} sparse rows hold NaN, which is a missing value, or infinity. Such rows are written "
                f"out, and these are too many at {rows.shape[1]:,} features: store 0 there, or score fewer at a time"
            ) from None
        dense = {"x": _written_out(holed)}
        store(again, compute(model, inputs=dense | {name: own[again] for name, own in others.items()}, missing=True))
    return results


def _written_out(rows: SparseRows) -> Rows:
    return Combined(np.asarray, rows)


def dense_in_trace(model: Model, output: str, x: Any, masked: bool) -> tuple[Model, jax.Array]:
    """A model and a JAX array that give the output that `model` has for sparse x, in the caller's precision."""
    if not is_jax_sparse(x):
        from jax.experimental.sparse import BCOO

        x = BCOO.from_scipy_sparse(SparseRows(x).matrix)
    if x.dtype.kind == "c":
        raise ValueError(f"x must hold real numbers, not {x.dtype}")
    dtype = traced_dtype(x.data)
    if masked or (reduced := _Reduced.of(model, frozenset([output]), dtype)) is None:
        refuse_writing_out(x.size // model.n_features, model.n_features, x.data.size)
        return model, x.todense()
    statistics = _statistics(reduced.reduction, JaxCells.of(x, dtype, reduced.reduction.additive), _used(model))
    return reduced.model, jnp.reshape(statistics, (*x.shape[:-1], statistics.shape[1]))
