"""The derivatives of simulated figures. Each is right or NaN."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jbayes.decision.classifier import Classifier
from jbayes.evaluation.derivatives import no_derivative, no_second_derivative
from jbayes.evaluation.problem import are_gaussian, at_real_costs, loss_of
from jbayes.evaluation.report import Estimate, wrong_cells
from jbayes.evaluation.simulation import discontinuities
from jbayes.pytree import is_traced


def with_derivatives(
    report: dict[str, Estimate], values: dict[str, Array], method: str, model: Classifier, truth: Classifier | None
) -> dict[str, Estimate]:
    """Give each figure the derivative of its entry in `values`, or NaN where that needs mass which no row shows.

    That is the mass which a moving boundary sweeps over. At the rule's boundaries it drops out of the first derivative
    of what the rule minimises, on the rule's own classes. At those of the truth's support it never does.
    """
    zero, weighed = jnp.zeros_like(report["risk"].value), method != "count"

    def total(leaves: Any) -> Array:
        return sum((leaf.sum().astype(zero.dtype) for leaf in leaves), zero)

    own, true = total(_parameters(model)), total(_parameters(truth) if truth else [])
    moving = _moving_support(truth or model, truth is None) if method == "conditional" else []
    unseen = total(no_derivative(leaf, marked) for leaf, marked in moving) + no_second_derivative(own)
    optimal = weighed and truth is None and model.calibration is None and model.outlier_level is None
    optimal = optimal and at_real_costs(model) is model
    minimises_error = optimal and (wrong := wrong_cells(model)) is not None and (loss_of(model) == wrong).all()
    known = {"risk": optimal, "error": minimises_error, "log_error": minimises_error}
    # A run that met no error has learnt nothing of how the error changes, nor the risk where that is all it holds.
    met = report["log_error"].value > -jnp.inf
    informed = {"error": met, "risk": met | (report["risk"].stderr != 0)}

    def changing(name: str, estimate: Estimate) -> Estimate:
        value = values.get(name, zero)
        finite = jnp.isfinite(estimate.value + value).any()
        change = jnp.where(jnp.isfinite(value), value - lax.stop_gradient(value), 0)
        change += no_derivative(own, ~jnp.asarray(known.get(name, False)))
        change += no_derivative(own + true, ~(weighed & finite & informed.get(name, True)))
        # The standard error and the interval come from NumPy.
        spread = (each + no_derivative(own + true) for each in estimate[1:])
        return Estimate(estimate.value + change + unseen, *spread)

    return {name: changing(name, estimate) for name, estimate in report.items()}


def _parameters(model: Classifier) -> list[Array]:
    read = [] if are_gaussian(model) else discontinuities.traced_parameters(model.family)
    return [leaf for leaf in jax.tree.leaves(model) if is_traced(leaf)] + [leaf for leaf, _ in read]


def _moving_support(truth: Classifier, is_model: bool) -> list[tuple[Array, Any]]:
    """Traced parameters, and which of their entries move mass to where the truth's own rows do not show it."""
    found = [(truth.priors, truth.priors == 0)]
    if not are_gaussian(truth):
        found += [each for each in discontinuities.traced_parameters(truth.family) if each[1]]
        found += discontinuities.at_edges(truth, projections=not is_model)
    return [each for each in found if is_traced(each[0])]
