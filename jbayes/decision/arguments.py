"""Checks the arguments of an array method, and chooses the host or the trace."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.arrays import AnyArray, as_numbers, check_probabilities, module_of, namespace
from jbayes.data.frame import check_feature_count, is_frame, refuse_named
from jbayes.decision import policy
from jbayes.decision.budget import OTHER_LOSS
from jbayes.decision.host import compute_on_host
from jbayes.decision.model import Model
from jbayes.decision.sparse import dense_in_trace
from jbayes.decision.traced import compute_in_trace
from jbayes.engine.devices import use_device
from jbayes.engine.plan import for_gpu, forced
from jbayes.engine.rows import Combined, as_rows
from jbayes.engine.sparse import SparseRows, is_jax_sparse, is_sparse
from jbayes.pytree import is_traced

_FEWEST_STREAMED_CELLS = 1 << 18
_CHECKS = {"priors": check_probabilities, "loss": policy.check_loss, "log_priors": policy.check_log_priors}


def compute(
    model: Model,
    output: str,
    x: Any,
    observed: Any = None,
    priors: Any = None,
    loss: Any = None,
    log_priors: Any = None,
) -> AnyArray:
    """One output for x of shape (..., d), as the kind of array that x is."""
    if type(x) is not np.ndarray and (is_frame(x) or hasattr(x, "iloc")):
        raise ValueError("the array methods take arrays: use jb.score(model, frame), which matches columns by name")
    if not (isinstance(x, jax.Array) or is_sparse(x)):
        x = jnp.asarray(x) if _holds_tracer(x) else as_numbers(x, "x")
    check_feature_count(x.shape, model.n_features)
    missing = observed is not None
    observed = _mask(model, observed, x.shape) if missing else None
    model, extras = _overrides(model, x.shape[:-1], priors, loss, log_priors)
    traced = model.traced or ((bool(extras) or missing) and is_traced(extras, observed))
    if not (traced or isinstance(x, jax.Array) or is_jax_sparse(x)):
        return _on_host(model, output, x, observed, extras)
    if is_sparse(x):
        if x.ndim == 2 and not (traced or is_traced(x) or for_gpu()):
            return jnp.asarray(_on_host(model, output, SparseRows(x).matrix, observed, extras))
        model, x = dense_in_trace(model, output, x, missing)
    if not traced and _is_large_and_on_host(x):
        with use_device(x.device):
            result = _on_host(model, output, np.asarray(x), observed, extras)
        return jax.device_put(result, x.device if x.committed else None)
    x = _mark_unobserved(jnp.asarray(x), observed) if missing else jnp.asarray(x)
    return compute_in_trace(model, output, missing, x, extras)


def _on_host(model: Model, output: str, x: Any, observed: Any, extras: dict[str, np.ndarray]) -> np.ndarray:
    batch = x.shape[:-1]
    inputs = {name: as_rows(array, len(batch)) for name, array in {"x": x, **extras}.items()}
    if observed is not None:
        inputs["x"] = Combined(_mark_unobserved, inputs["x"], as_rows(observed, len(batch)))
    result = compute_on_host(model, frozenset([output]), inputs, observed is not None)[output]
    return result.reshape((*batch, *result.shape[1:]))[()]


def _is_large_and_on_host(x: Any) -> bool:
    """Whether x is a JAX array that the host engine reads in place, and on all cores where a trace would use one."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer) or x.size < _FEWEST_STREAMED_CELLS:
        return False
    plain = isinstance(x.device, jax.Device) and x.dtype in (np.float32, np.float64)
    return plain and next(iter(x.devices())).platform == "cpu" and not forced.value


def _mask(model: Model, observed: Any, shape: tuple[int, ...]) -> AnyArray:
    if not model.family.offers("observed"):
        raise ValueError("observed= needs a density that can leave features out: give its log_prob that parameter")
    refuse_named(observed, "observed", "features")
    xp = namespace(observed)
    observed = xp.asarray(observed)
    if observed.dtype != bool or observed.shape[-1:] != shape[-1:] or not _broadcasts(observed.shape, shape):
        raise ValueError(f"observed is {observed.dtype} of shape {observed.shape}, but must be bool of shape {shape}")
    return _broadcast(observed, shape)


def _broadcast(value: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    """NumPy knows no symbolic sizes, such as an export's."""
    return (jnp if any(map(jax.export.is_symbolic_dim, shape)) else namespace(value)).broadcast_to(value, shape)


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


def _mark_unobserved(x: AnyArray, observed: AnyArray) -> AnyArray:
    """NaN where x is not observed. A NaN that is said to be observed is as bad as infinity."""
    xp = module_of(x)
    return xp.where(observed, xp.where(x != x, np.inf, x), np.nan)


def _holds_tracer(x: Any) -> bool:
    while isinstance(x, list | tuple) and x and isinstance(x[0], list | tuple):
        x = x[0]
    return isinstance(x, list | tuple) and is_traced(x)


def _overrides(
    model: Model, batch: tuple[int, ...], priors: Any, loss: Any, log_priors: Any
) -> tuple[Model, dict[str, AnyArray]]:
    """The model with any keyed override, and the other overrides with one entry for each row."""
    extras = {}
    if loss is not None and model.budget is not None:
        raise ValueError(OTHER_LOSS)
    if log_priors is not None:
        if priors is not None:
            raise ValueError("give `priors=` or `log_priors=`, not both")
        if policy.is_keyed(log_priors) and getattr(log_priors, "ndim", 1) == 1:
            log_priors = policy.in_order(log_priors, model.classes, "log_priors", "classes")
    for name, value in (("priors", priors), ("loss", loss), ("log_priors", log_priors)):
        if value is None:
            continue
        if policy.is_keyed(value) and not (name != "loss" and getattr(value, "ndim", 1) == 2):
            named = {"actions": model.loss_actions} if name == "loss" else {}
            model = model.replace(**{name: value}, **named)
            continue
        refuse_named(value, name, "classes")
        value = jnp.asarray(value) if is_traced(value) else as_numbers(value, name)
        cell = (model.n_classes,) if name != "loss" else (len(model.actions), model.n_classes)
        if name == "loss" and value.shape[-2:] == np.shape(model.loss):
            cell = np.shape(model.loss)
        if value.shape[-len(cell) :] != cell or not _broadcasts(value.shape, batch + cell):
            raise ValueError(f"{name} has shape {value.shape}, but must be {cell}, or {batch + cell} for each row")
        if not is_traced(value):
            _CHECKS[name](np.asarray(value), name)
        extras[name] = _broadcast(value, batch + cell)
    return model, extras
