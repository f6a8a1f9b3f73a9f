"""One output for JAX arrays, in the caller's precision."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jbayes.arrays import AnyArray, matmul, traced_dtype
from jbayes.decision.inference import Factors, Inference, factors_of, width_of
from jbayes.decision.model import Model
from jbayes.decision.outputs import OUTPUTS, Posterior, any_needs
from jbayes.densities.kernel import CheckedKernel
from jbayes.densities.normal.kernels import Linear
from jbayes.engine.devices import replicated
from jbayes.engine.plan import for_gpu
from jbayes.engine.traced import over_rows

# On a CPU, a linear model with more classes or weights than these is quicker without tiles.
_MOST_TILED_CLASSES, _MOST_TILED_WEIGHTS = 4, 64
# So is its gradient, with more features than this.
_MOST_TILED_DERIVATIVES = 8
# Rows need no centring if that would save the log odds fewer machine epsilons than this.
_NEGLIGIBLE_ROUNDING = 16


def compute_in_trace(model: Model, output: str, missing: bool, x: jax.Array, extras: dict[str, AnyArray]) -> jax.Array:
    if jnp.iscomplexobj(x):
        raise ValueError(f"x must hold real numbers, not {x.dtype}")
    if model.ignored:
        model, x = model.without_ignored(), x[..., model.used]
    dtype = traced_dtype(x)
    factors = factors_of(model, frozenset([output]), dtype, model.n_features * missing)
    kept = model.derived(("kept", output, dtype, missing), lambda: replicated(factors))
    masked, inputs, kernel = OneOutput(output, False, missing), {"x": x, **extras}, factors.kernel
    quick = OneOutput(output, True, False) if any_needs([output], "posterior") and not missing else masked
    plain = output in ("posterior", "log_posterior") and not (extras or for_gpu()) and factors.calibration is None
    if plain and isinstance(kernel, Linear):
        centres = model.traced or model.derived(("centres", dtype), lambda: _needs_centring(kernel))
        whole = _LinearBatch(output, centres, model.traced)
        if model.n_classes > _MOST_TILED_CLASSES or model.n_classes * model.n_features > _MOST_TILED_WEIGHTS:
            return over_rows(whole, _LinearBatch(output, centres, False), factors, kept, inputs, 0)
        if model.n_features > _MOST_TILED_DERIVATIVES and not model.traced:
            return over_rows(whole, quick, factors, kept, inputs, factors.width)
    # Other kernels may hold a user's density, with tracers of its own.
    own = isinstance(kernel, CheckedKernel) and factors.evidence is None
    return over_rows(masked, quick if own else None, factors, kept, inputs, width_of(model, factors))


def _needs_centring(kernel: Linear) -> bool:
    return not (abs(kernel.weights) * abs(kernel.centre)).sum(1).max() < _NEGLIGIBLE_ROUNDING


@dataclass(frozen=True)
class OneOutput:
    """`Inference` of one output, in the precision of the factors."""

    name: str
    unmasked: bool
    missing: bool

    def __call__(self, factors: Factors, tile: dict[str, jax.Array]) -> jax.Array:
        inference = Inference(frozenset([self.name]), self.unmasked, missing=self.missing)
        results = inference(factors, {name: x.astype(factors.log_priors.dtype) for name, x in tile.items()})
        result = results[self.name]
        return jnp.where(results["doubtful"], OUTPUTS[self.name].unknown, result.T).T if self.unmasked else result


@dataclass(frozen=True)
class _LinearBatch:
    """A linear model's posteriors of all rows at once, which XLA spreads over all of a CPU's cores.

    A bad row gives NaN by itself, and gets the gradient 0. It would still spoil the gradients of parameters, unless
    it is replaced before the product, as `replaces_bad_rows` asks.
    """

    name: str
    centres: bool
    replaces_bad_rows: bool
    takes_tiles = False

    def __call__(self, factors: Factors, rows: dict[str, jax.Array]) -> jax.Array:
        kernel, log_priors, *_ = factors
        assert isinstance(kernel, Linear)
        x, constants = rows["x"].astype(log_priors.dtype), kernel.constants + log_priors
        # Two classes share one vector, with either sign.
        weights = jnp.concatenate([-kernel.weights, kernel.weights]) if len(constants) == 2 else kernel.weights
        if self.centres:
            x -= kernel.centre
        else:
            constants -= matmul(weights, kernel.centre)

        def joint(x: jax.Array) -> jax.Array:
            return matmul(x, weights.T) + constants

        if self.replaces_bad_rows:
            # Within these bounds no product overflows.
            bounds = jnp.finfo(x.dtype).max / (4 * x.shape[1] * abs(lax.stop_gradient(weights)).max(0))
            valid = (abs(x) < bounds).all(1, keepdims=True)
            return jnp.where(valid, _of_joint(self.name, joint(jnp.where(valid, x, 0))), jnp.nan)
        if x.shape[1] > len(constants):
            return _skipping_bad_rows(self.name, joint(x))
        # The narrower array is the cheaper one to mask.
        return _of_joint(self.name, joint(jnp.where(jnp.isfinite(x).all(1, keepdims=True), x, lax.stop_gradient(x))))


def _of_joint(name: str, joint: jax.Array) -> jax.Array:
    """The output `name` from (n, C) log joint probabilities."""
    return jax.vmap(lambda row: getattr(Posterior(row, row, None), name)())(joint)


_skipping_bad_rows = jax.custom_jvp(_of_joint, nondiff_argnums=(0,))


@_skipping_bad_rows.defjvp
def _derivative(name: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
    result = _skipping_bad_rows(name, *primals)
    posterior = result if name == "posterior" else jnp.exp(result)
    tangent = jnp.where(jnp.isnan(result[:, :1]), 0, *tangents)
    change = tangent - (posterior * tangent).sum(1, keepdims=True)
    return result, posterior * change if name == "posterior" else change
