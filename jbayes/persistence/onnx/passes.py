"""What an exported graph computes for one row: a quick pass, and then careful ones for the rows that it doubts."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbayes.arrays import FLOAT32, FLOAT64, cast
from jbayes.decision.inference import Factors, Inference, factors_of
from jbayes.decision.model import Model
from jbayes.decision.policy import is_zero_one
from jbayes.decision.precision import orders_risks_in_float32
from jbayes.decision.rule import INVALID, reject_outliers
from jbayes.densities.kernel import CheckedKernel
from jbayes.persistence.onnx.tiles import Pass
from jbayes.support.labels import level_values, listing

OUTPUTS = ("posterior", "risk", "decision")
_DECIDING, _TYPICALITY = frozenset(OUTPUTS), frozenset(["typicality"])
# The fewer features a row may lack, the cheaper some kernels are.
_FEW_HOLES = (2, 8, 32)


def passes_of(model: Model, missing: bool) -> Iterator[Pass]:
    """For rows of all the model's features. With `missing`, NaN is integrated out."""
    used, scoring = model.used, model.without_ignored()
    rounded, errors = _rounded_levels(model)
    # A checked kernel gives no posterior for a row that is not finite, so the row itself needs no test.
    d, checked = len(used), isinstance(factors_of(scoring, _DECIDING, FLOAT64).kernel, CheckedKernel)

    def read(row: Float[Array, " d"]) -> Float[Array, "1 d"]:
        x = row.astype(FLOAT64)
        return (x + ((x[:, None] == rounded) * errors).sum(1) if errors.any() else x)[None]

    def make(formula: Callable[..., dict[str, Array]], holes: int | None = None) -> Pass:
        kinds = (_DECIDING, *[_TYPICALITY] * (model.outlier_level is not None))
        leaves, tree = jax.tree.flatten([factors_of(scoring, outputs, FLOAT64, holes or 0) for outputs in kinds])

        def function(*arguments: Array) -> tuple[Array, ...]:
            row = arguments[-1][used]
            results = formula(read(row), *jax.tree.unflatten(tree, arguments[:-1]))
            posterior, risk, decision = (results[name][0] for name in OUTPUTS)
            if model.outlier_level is not None:
                decision = reject_outliers(decision, results["typicality"][0], model.outlier_level, model.actions)
            again = results["unsettled"][0] if holes is None else jnp.isnan(row).sum() > holes
            if holes is None and not checked:
                again |= ~jnp.isfinite(row.sum())
            return posterior.astype(FLOAT32), risk.astype(FLOAT32), decision.astype(np.int64), again

        return Pass(function, leaves)

    def width(holes: int) -> int:
        return factors_of(scoring, _DECIDING, FLOAT64, holes).width

    quick = make(functools.partial(_quick, model))
    # A user's loop might never end on a row that is not finite.
    if "while[" not in str(jax.make_jaxpr(quick.function)(*quick.parameters, np.zeros(model.n_features, FLOAT32))):
        yield quick
    stages = [*(holes for holes in _FEW_HOLES if 2 * holes <= d and width(holes) != width(d)), d] if missing else []
    for holes in (0, *stages):
        yield make(functools.partial(_careful, holes), holes)


def _quick(model: Model, x: Float[Array, "1 d"], factors: Factors, distances: Factors | None = None) -> dict[str, Any]:
    """With no masks. Log odds are float64, since features may cancel in them, and what follows is float32 if it may."""
    dtype = FLOAT32 if orders_risks_in_float32(model) else FLOAT64
    posterior = factors._replace(rule=cast(factors.rule, dtype)).posterior(factors.kernel(x))
    best, peak = most_probable_class(posterior.joint[:, 0])
    posterior.log_odds = posterior.joint - peak
    posterior.odds, posterior.rechecked = jnp.exp(posterior.log_odds.astype(dtype)), True
    results = {name: getattr(posterior, name)().T for name in OUTPUTS}
    if distances is not None:
        results["typicality"] = distances.posterior(distances.kernel(x), distances.kernel.tails(x)).typicality()
    # Log odds are never above 0, so only NaN fails this.
    results["unsettled"] = ~(posterior.log_odds.sum(0) <= 0)
    if model.reject_cost is None and is_zero_one(model.loss):
        return results | {"decision": best[None]}
    return results | {"unsettled": results["unsettled"] | (results["decision"] == INVALID)}


@jax.jit
def most_probable_class(joint: Float[Array, " C"]) -> tuple[Array, Array]:
    """Its index and its value. The tracer knows this call by its name, and finds both in one pass that ignores NaN."""
    return joint.argmax(), joint.max()


def _careful(holes: int, x: Float[Array, "1 d"], factors: Factors, distances: Factors | None = None) -> dict[str, Any]:
    results = Inference(_DECIDING, missing=holes > 0)(factors, {"x": x})
    if distances is not None:
        results |= Inference(_TYPICALITY, missing=holes > 0)(distances, {"x": x})
    return results


def _rounded_levels(model: Model) -> tuple[Float[np.ndarray, "d k"], Float[np.ndarray, "d k"]]:
    """The levels that float32 cannot hold, such as 0.1, as they arrive in it; and what they lost."""
    found = {}
    for at, feature in enumerate(model.used):
        if own := model.family.levels[feature]:
            values = level_values(own)
            if len(set(rounded := values.astype(FLOAT32))) < len(values):
                name = listing([model.features[feature] if model.features else int(feature)])
                raise ValueError(
                    f"cannot export feature {name}: float32 cannot tell its levels apart, so make them text"
                )
            found[at] = np.stack([rounded, values - rounded])[:, values != rounded]
    table = np.zeros((2, len(model.used), max((own.shape[1] for own in found.values()), default=0)))
    for at, own in found.items():
        table[:, at, : own.shape[1]] = own
    return table[0], table[1]
