"""Several outputs for host rows, with those that float32 or a missing feature would spoil computed again."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jbayes.arrays import FLOAT32, FLOAT64, host_dtype
from jbayes.decision.inference import Inference, factors_of, width_of
from jbayes.decision.model import Model
from jbayes.decision.outputs import any_needs
from jbayes.decision.precision import orders_risks_in_float32, scores_in_float32, weighs_in_float32
from jbayes.decision.sparse import compute_on_sparse
from jbayes.densities.kernel import CheckedKernel
from jbayes.engine import plan
from jbayes.engine.backends.backend import Program
from jbayes.engine.backends.choice import first_compiled
from jbayes.engine.plan import for_gpu, tile_for
from jbayes.engine.rows import Layout, Rows, aligned_empty, put_rows, take_columns, take_rows
from jbayes.engine.sparse import SparseRows
from jbayes.engine.workers import run_units


def compute_on_host(
    model: Model,
    outputs: frozenset[str],
    inputs: Mapping[str, Rows],
    missing: bool = False,
    dtype: np.dtype | None = None,
    **options: Any,
) -> dict[str, np.ndarray]:
    """Several outputs for host rows, in one pass over them.

    All rows first take the kernel for complete rows, in float32 if they are float32. Those that this pass doubts
    are computed again in float64. With `missing`, NaN is a feature that was not measured, and is integrated
    out; the output "n_missing" counts them. The `options` are those of `Inference`. `dtype` is that of
    the results for dense rows, if it is not to follow from theirs.
    """
    if isinstance(inputs["x"], SparseRows):
        return compute_on_sparse(
            functools.partial(compute_on_host, outputs=outputs, **options), model, outputs, inputs, missing
        )
    if model.ignored:
        model, inputs = model.without_ignored(), {**inputs, "x": take_columns(inputs["x"], model.used)}
    counted, outputs = "n_missing" in outputs, outputs - {"n_missing"}
    integrate = missing and model.derived("integrates", lambda: model.family.offers("observed"))
    dtype = dtype or host_dtype(inputs["x"].dtype)
    # Narrowing a row's float64 priors or losses could turn a small one into 0.
    may_narrow = dtype == FLOAT32 and all(rows.dtype != FLOAT64 for rows in inputs.values())
    working, unmasked = model.derived(("first", outputs, may_narrow), lambda: _first_pass(model, outputs, may_narrow))
    first = _program(model, Inference(outputs, unmasked, unmasked, dtype=dtype, **options), working, inputs)
    count = inputs["x"].shape[0]
    results = {
        name: aligned_empty((count, *out.shape[1:]), out.dtype, first.order)
        for name, out in first.outputs.items()
        if name in outputs
    }
    n_missing = np.zeros(count if counted else 0, np.int32)

    def run_chunk(span: slice) -> None:
        computed = first(inputs, span, results)
        if not (unmasked or missing) or not np.count_nonzero(computed["doubtful"]):
            return
        doubtful = span.start + np.flatnonzero(computed["doubtful"])
        picked = {name: take_rows(rows, doubtful) for name, rows in inputs.items()}
        holes = np.einsum("ij->i", np.isnan(picked["x"]), dtype=np.int32)
        if counted:
            n_missing[doubtful] = holes
        for most, members in _by_holes(holes * integrate, model.n_features):
            again = {name: rows.take(members, axis=0) for name, rows in picked.items()}
            second = _program(model, Inference(outputs, missing=most > 0, dtype=dtype, **options), FLOAT64, again, most)
            for part in second.spans(len(members), cores=1):
                computed, where = second(again, part), doubtful[members[part]]
                for name, result in results.items():
                    put_rows(result, where, computed[name])

    run_units(run_chunk, list(first.spans(count)))
    return results | {"n_missing": n_missing} if counted else results


def _by_holes(holes: np.ndarray, n_features: int) -> Iterator[tuple[int, np.ndarray]]:
    """The rows that lack at most 0, 1, 2, 4, ... features. The fewer they lack, the cheaper their kernel."""
    fewer, most = -1, 0
    while fewer < holes.max():
        if len(members := np.flatnonzero((fewer < holes) & (holes <= most))):
            yield most, members
        fewer, most = most, 2 * most or 1
        most = most if 2 * most <= n_features else n_features


def _first_pass(model: Model, outputs: frozenset[str], may_narrow: bool) -> tuple[np.dtype, bool]:
    """The type that it computes in, and whether it can do without masks."""
    if any_needs(outputs, "tails"):
        return FLOAT64, False
    if may_narrow and _float32_will_do(model, outputs):
        return FLOAT32, True
    return FLOAT64, isinstance(factors_of(model, outputs, FLOAT64).kernel, CheckedKernel)


def _float32_will_do(model: Model, outputs: frozenset[str]) -> bool:
    kernel, *_, evidence = factors_of(model, outputs, FLOAT32)
    # Of all evidence, only a contrast of two classes knows its rounding.
    wider = "feature_evidence" in outputs or ("action_reasons" in outputs and model.n_classes > 2)
    if evidence is not None and (wider or not weighs_in_float32(evidence, model.n_features)):
        return False
    return isinstance(kernel, CheckedKernel) and scores_in_float32(kernel) and orders_risks_in_float32(model)


def _program(
    model: Model, inference: Inference, dtype: np.dtype, inputs: Mapping[str, Rows], missing: int = 0
) -> Program:
    layouts, count = tuple(Layout.of(name, rows, dtype) for name, rows in inputs.items()), inputs["x"].shape[0]
    key = inference, layouts, missing, (gpu := for_gpu()), plan.backend.value

    def find() -> Program:
        factors = factors_of(model, inference.outputs, dtype, missing)
        own_losses = len(model.actions) * model.n_classes * bool(inference.places)
        tile = tile_for(
            layouts, width_of(model, factors) + sum(each.row_size for each in layouts[1:]) + own_losses, count
        )
        packed = dtype == FLOAT64 or factors.kernel.untransposed
        arguments = inference, factors, layouts, tile, packed
        return model.derived((key, tile), lambda: first_compiled(lambda backend: backend.for_host(*arguments)))

    # A CPU's tiles do not depend on the number of rows.
    return find() if gpu else model.derived(key, find)
