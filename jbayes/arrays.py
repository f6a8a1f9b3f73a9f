"""Array helpers that let one formula serve concrete values (NumPy, float64) and tracers (JAX)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.pytree import is_traced

# A NumPy array, a JAX array or a tracer.
AnyArray = Any
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def namespace(*values: Any) -> Any:
    """For parameters: `jax.numpy` if any is traced, else `numpy`, which works in float64 even on JAX's arrays."""
    return jnp if is_traced(*values) else np


def module_of(array: AnyArray) -> Any:
    """For rows and results: the array's own library, so that a JAX array stays one, traced or not."""
    return jnp if isinstance(array, jax.Array) else np


def lift(*values: Any) -> tuple[Any, ...]:
    """The namespace for these values, then each value as a floating-point array of that namespace."""
    if not is_traced(*values):
        return np, *[np.asarray(value, np.float64) for value in values]
    arrays = [jnp.asarray(value) for value in values]
    return jnp, *(array.astype(traced_dtype(*arrays)) for array in arrays)


def traced_dtype(*arrays: AnyArray) -> np.dtype:
    """The caller's precision, and never less than float32."""
    return np.dtype(jnp.promote_types(jnp.result_type(*arrays, float), jnp.float32))


def host_dtype(dtype: np.dtype) -> np.dtype:
    """The precision of results for NumPy input: float32 for floats of that size or less, else float64."""
    narrow = dtype is FLOAT32 or (dtype.itemsize <= 4 and jnp.issubdtype(dtype, jnp.floating))
    return FLOAT32 if narrow else FLOAT64


def as_numbers(value: Any, name: str) -> np.ndarray:
    """A NumPy array of real numbers, not copied if it is one already. Masked cells become NaN."""
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    return np.where(value.mask, np.nan, array) if np.ma.is_masked(value) else array


def parameter(value: Any, name: str, *, finite: bool = True) -> AnyArray:
    """A model's leaf: a traced value as it is, a concrete one as a read-only float64 copy."""
    if is_traced(value):
        return lift(value)[1]
    array = as_numbers(value, name)
    # What nobody can write to need not be copied again.
    safe = array.flags.owndata and not array.flags.writeable
    array = read_only(np.array(array, np.float64, order="C", copy=None if safe else True))
    if finite:
        require(np.isfinite(array), array, name, "it must be finite")
    return array


def read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def require(holds: AnyArray, values: AnyArray, name: str, remedy: str) -> None:
    """Raise for the first of the concrete `values` where `holds` is false."""
    if not np.asarray(holds).all():
        index = tuple(int(i) for i in np.unravel_index(np.argmin(holds), np.shape(holds)))
        raise ValueError(f"{name}{list(index) if index else ''} is {values[index]:g}: {remedy}")


def check_probabilities(values: np.ndarray, name: str) -> np.ndarray:
    """The sums over the last axis of concrete probabilities, which may have been rounded to two decimals."""
    if not values.min(initial=0) >= 0:
        require(values >= 0, values, name, "a probability must be a number from 0 to 1")
    totals = np.asarray(np.einsum("...i->...", values, dtype=np.result_type(values, np.float32)))
    slack = min(0.005 * values.shape[-1], 0.02) + 1e-9
    require(abs(totals - 1) <= slack, totals, f"the sum of {name}", "it must be 1, so divide them by their sum")
    return totals


def probabilities(values: AnyArray, name: str) -> AnyArray:
    """A `parameter` that sums to 1 over its last axis."""
    if is_traced(values):
        return values
    # What already sums to 1 keeps every bit, so that saving and loading changes nothing.
    if values.size and values.min() >= 0 and abs(values.sum(-1) - 1).max() < 1e-12:
        return values
    return parameter(values / check_probabilities(values, name)[..., None], name)


def matmul(a: AnyArray, b: AnyArray) -> AnyArray:
    """A product at full precision. GPUs would otherwise round float32 operands to TF32."""
    if isinstance(a, jax.Array) or isinstance(b, jax.Array):
        return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)
    return a @ b


def divide(values: AnyArray, by: AnyArray) -> AnyArray:
    """`values / by` where `by` is positive and else 0, with neither a warning nor a NaN gradient there."""
    xp = namespace(values, by)
    return xp.where(by > 0, values / xp.where(by > 0, by, 1), 0)


def safe_log(values: AnyArray) -> AnyArray:
    """The logarithm, with -inf at zero and neither a warning nor a NaN gradient there."""
    xp, zero = module_of(values), values == 0
    return xp.where(zero, -xp.inf, xp.log(xp.where(zero, 1, values)))


def cast(tree: Any, dtype: np.dtype) -> Any:
    """Every floating-point leaf as `dtype`: in NumPy, unless it is traced.

    What overflows becomes infinite, for the caller to find.
    """

    def of_leaf(leaf: Any) -> Any:
        # JAX remembers the precision in which a caller's trace read a NumPy array, but takes a view for a new one.
        return jnp.asarray(leaf, dtype) if namespace(leaf) is jnp else np.asarray(leaf, dtype).view()

    with np.errstate(over="ignore"):
        return jax.tree.map(lambda leaf: of_leaf(leaf) if is_float(leaf) else leaf, tree)


def is_float(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", type(leaf))
    return dtype is FLOAT64 or jnp.issubdtype(dtype, jnp.floating)
