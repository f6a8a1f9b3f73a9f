"""Sends rows to `Inference`: host data through the streaming engine, JAX arrays through the caller's trace."""

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes import policy
from jbayes.arrays import AnyArray, as_numbers, cast, host_dtype, lift, traced_dtype
from jbayes.decisions import Rule
from jbayes.densities.base import CheckedKernel, check_feature_count, check_not_stacked, kernel_of
from jbayes.engine.rows import Rows, as_rows
from jbayes.engine.stream import Layout, Program
from jbayes.engine.tiles import map_tiles, may_be_sharded
from jbayes.engine.workers import map_units
from jbayes.inference import ABSOLUTE_OUTPUTS, LOSS_OUTPUTS, Factors, Inference, log_priors_of
from jbayes.pytree import is_traced
from jbayes.tables import is_frame

if TYPE_CHECKING:
    from jbayes.classifier import Classifier

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# float32 keeps the order of risks if every loss that is not 0 or infinite lies between these.
_FLOAT32_LOSSES = (1e-15, 1e15)


def compute(model: "Classifier", output: str, x: Any, priors: Any = None, loss: Any = None) -> AnyArray:
    """One output for x of shape (..., d), as the kind of array that x is."""
    if is_frame(x):
        raise ValueError("the array methods take arrays: use jb.score(model, frame), which matches columns by name")
    x = x if isinstance(x, jax.Array) else jnp.asarray(x) if _holds_tracer(x) else as_numbers(x, "x")
    check_feature_count(x.shape, model.n_features)
    batch = x.shape[:-1]
    model, extras = _overrides(model, batch, priors, loss)
    if isinstance(x, jax.Array) or model.traced or is_traced(extras):
        return _on_device(model, output, jnp.asarray(x), extras)
    inputs = {name: as_rows(array, len(batch)) for name, array in {"x": x, **extras}.items()}
    result = on_host(model, frozenset([output]), inputs)[output]
    return result.reshape((*batch, *result.shape[1:]))[()]


def _holds_tracer(x: Any) -> bool:
    while isinstance(x, list | tuple) and x and isinstance(x[0], list | tuple):
        x = x[0]
    return isinstance(x, list | tuple) and is_traced(x)


def _overrides(
    model: "Classifier", batch: tuple[int, ...], priors: Any, loss: Any
) -> tuple["Classifier", dict[str, AnyArray]]:
    """The model with any keyed override, and the other overrides with one entry for each row."""
    extras = {}
    for name, value in (("priors", priors), ("loss", loss)):
        if value is None:
            continue
        if name == "priors" and policy.is_keyed(value) and getattr(value, "ndim", 1) == 2:
            raise ValueError("per-row priors must be an array: pass frame[list(model.classes)].to_numpy()")
        if policy.is_keyed(value):
            named = {"actions": model.loss_actions} if name == "loss" else {}
            model = model.replace(**{name: value}, **named)
            continue
        value = jnp.asarray(value) if is_traced(value) else as_numbers(value, name)
        if name == "loss" and value.shape[-2:] == np.shape(model.loss):
            value = policy.with_reject_row(value, model.reject_cost)
        cell = (model.n_classes,) if name == "priors" else (len(model.actions), model.n_classes)
        leading = value.shape[: -len(cell)]
        fits = len(leading) <= len(batch) and all(a in (1, b) for a, b in zip(leading[::-1], batch[::-1], strict=False))
        if value.shape[-len(cell) :] != cell or not fits:
            raise ValueError(f"{name} has shape {value.shape}, but must be {cell}, or {batch + cell} for each row")
        if not is_traced(value):
            (policy.check_priors if name == "priors" else policy.check_loss)(value)
        extras[name] = (jnp if is_traced(value) else np).broadcast_to(value, batch + cell)
    return model, extras


def factors_of(model: "Classifier", outputs: frozenset[str], dtype: np.dtype) -> Factors:
    """What `Inference` needs of a model for these outputs, in `dtype`."""
    check_not_stacked(model.priors, 1, "priors")
    check_not_stacked(model.loss, 2, "loss")
    relative, decides = not outputs & ABSOLUTE_OUTPUTS, bool(outputs & LOSS_OUTPUTS)

    def derive() -> Factors:
        log_priors = log_priors_of(lift(model.priors)[1]).astype(dtype)
        rule = cast(Rule(lift(model.loss_matrix)[1]), dtype) if decides else None
        return Factors(kernel_of(model.density_tree, dtype, relative), log_priors, rule)

    return model.derived(("factors", relative, decides, dtype), derive)


def _on_device(model: "Classifier", output: str, x: jax.Array, extras: dict[str, AnyArray]) -> jax.Array:
    if jnp.iscomplexobj(x):
        raise ValueError(f"x must hold real numbers, not {x.dtype}")
    factors = factors_of(model, frozenset([output]), traced_dtype(x))
    return _tiled(output, not may_be_sharded(x), factors, x, extras)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tiled(output: str, tiled: bool, factors: Factors, x: jax.Array, extras: dict[str, jax.Array]) -> jax.Array:
    batch, dtype = x.shape[:-1], factors.log_priors.dtype
    rows = {name: a.reshape(math.prod(batch), *a.shape[len(batch) :]) for name, a in {"x": x, **extras}.items()}

    def infer(tile: dict[str, jax.Array]) -> jax.Array:
        return Inference(frozenset([output]))(factors, **{n: a.astype(dtype) for n, a in tile.items()})[output]

    result = map_tiles(infer, rows, factors.width) if tiled else infer(rows)
    return result.reshape((*batch, *result.shape[1:]))


def on_host(model: "Classifier", outputs: frozenset[str], inputs: Mapping[str, Rows]) -> dict[str, np.ndarray]:
    """Several outputs for host rows, in one pass over them.

    float32 rows take a hasty pass in float32, and the rows that it doubts are computed again in float64.
    """
    dtype = host_dtype(inputs["x"].dtype)
    hasty = dtype == FLOAT32 and _float32_will_do(model, outputs, inputs)
    first = _program(model, Inference(outputs, hasty), FLOAT32 if hasty else FLOAT64, inputs)
    count = inputs["x"].shape[0]
    results = {
        name: np.empty((count, *out.shape[1:]), dtype if out.dtype.kind == "f" else out.dtype)
        for name, out in first.outputs.items()
        if name in outputs
    }

    def store(where: Any, computed: dict[str, np.ndarray]) -> None:
        with np.errstate(over="ignore"):
            for name, result in results.items():
                result[where] = computed[name]

    def run_chunk(span: slice) -> None:
        computed = first(inputs, span)
        store(span, computed)
        if hasty and computed["doubtful"].any():
            doubtful = span.start + np.flatnonzero(computed["doubtful"])
            again = {name: np.ascontiguousarray(rows[doubtful]) for name, rows in inputs.items()}
            second = _program(model, Inference(outputs), FLOAT64, again)
            for part in second.spans(len(doubtful), cores=1):
                store(doubtful[part], second(again, part))

    for _ in map_units(run_chunk, first.spans(count)):
        pass
    return results


def _float32_will_do(model: "Classifier", outputs: frozenset[str], inputs: Mapping[str, Rows]) -> bool:
    def for_model() -> bool:
        losses = abs(np.asarray(model.loss_matrix))
        losses = losses[(losses > 0) & (losses < np.inf)]
        moderate = ((_FLOAT32_LOSSES[0] < losses) & (losses < _FLOAT32_LOSSES[1])).all()
        return bool(moderate) and isinstance(factors_of(model, outputs, FLOAT32).kernel, CheckedKernel)

    # Narrowing a row's float64 priors or losses could turn a small one into 0.
    return all(rows.dtype != FLOAT64 for rows in inputs.values()) and model.derived(("float32", outputs), for_model)


def _program(model: "Classifier", inference: Inference, dtype: np.dtype, inputs: Mapping[str, Rows]) -> Program:
    layouts = tuple(Layout.of(name, rows, dtype) for name, rows in inputs.items())

    def build() -> Program:
        factors = factors_of(model, inference.outputs, dtype)
        return Program(inference, factors, layouts, factors.width + sum(each.row_size for each in layouts[1:]))

    return model.derived((inference, layouts), build)
