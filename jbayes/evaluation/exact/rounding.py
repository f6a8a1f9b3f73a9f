"""Guards against answers that rounding would spoil. Each is a term to add: 0, or NaN, which `refusing_nan` refuses."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, namespace
from jbayes.densities.discrete import NoExactFormError
from jbayes.pytree import is_traced
from jbayes.support.linalg import cholesky_and_inverse

# The most that rounding may change a variance by. Figures change by about a fifth of that share.
_MOST_VARIANCE_CHANGE = 1 / 256


def nan_if(spoilt: AnyArray, like: AnyArray) -> AnyArray:
    return namespace(spoilt).where(spoilt.any(), np.nan, 0).astype(like.dtype)


def nan_if_nearly_singular(cov: Float[AnyArray, "... d d"]) -> AnyArray:
    """A feature's variance, given the others, is rounded by epsilon times its variance inflation factor."""
    cov = lax.stop_gradient(cov) if is_traced(cov) else cov
    inflation = (cholesky_and_inverse(cov)[1] ** 2).sum(-2) * cov.diagonal(0, -2, -1)
    return nan_if(inflation * jnp.finfo(cov.dtype).eps > _MOST_VARIANCE_CHANGE, cov)


def nan_if_too_narrow(widths: Array, places: Array) -> Array:
    """Coordinates as large as `places` must resolve the `widths` to 5e-7 in float64, or 2e-3 in float32."""
    return nan_if(widths < jnp.finfo(widths.dtype).eps ** 0.6 * abs(places), widths)


def refusing_nan(result: Any) -> Any:
    """The result, unless it is concrete and holds NaN."""
    if not is_traced(result) and any(np.isnan(each).any() for each in jax.tree.leaves(result)):
        raise NoExactFormError(
            "there is no exact form for these classes, since float64 cannot resolve their boundaries: look for a class "
            "that is far narrower than the others, or a covariance that is nearly singular"
        )
    return result
