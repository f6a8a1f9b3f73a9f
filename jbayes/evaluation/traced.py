"""`evaluate` inside a trace. The values are JAX code, and NumPy is called back for standard errors and intervals."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jbayes.arrays import AnyArray, as_numbers, is_float, traced_dtype
from jbayes.data.batch import NO_LABELS, read_batch
from jbayes.data.columns import UNLABELLED, encode_labels
from jbayes.data.frame import check_feature_count, row_weights
from jbayes.data.missing import too_often_missing
from jbayes.data.pixels import is_pixel_array, traced_pixels
from jbayes.data.schema import Schema
from jbayes.data.traced import traced_codes
from jbayes.decision.classifier import Classifier
from jbayes.engine.sparse import SparseRows, is_jax_sparse, is_sparse
from jbayes.evaluation.callbacks import call_numpy
from jbayes.evaluation.counts import Counts
from jbayes.evaluation.derivatives import no_derivative
from jbayes.evaluation.measured_report import Evaluation, Tally, report_of, with_all_fields
from jbayes.evaluation.probabilities import BIN_ENDS, Reliability, score_figures
from jbayes.evaluation.ranking import area_estimate
from jbayes.evaluation.report import Estimate
from jbayes.evaluation.row_losses import LossTally
from jbayes.evaluation.traced_figures import Tallies, figure_values, posterior_sums, sums_by
from jbayes.pytree import is_traced
from jbayes.support.labels import level_values
from jbayes.support.meshes import with_auto_axes

_COUNTED = ("error", "risk", "action_rates", "confusion", "precision")


def any_traced(*values: Any) -> bool:
    """Whether any is a traced array. Long lists and dicts of columns would be slow to search, and never hold one."""
    return is_traced([value for value in values if isinstance(value, jax.Array) or is_jax_sparse(value)])


def evaluate_in_trace(
    model: Classifier, schema: Schema, data: Any, y: Any, weights: Any, priors: Any, probabilities: bool
) -> Evaluation:
    """The arguments are those of `evaluate`, of which any may be traced."""
    tallies = _tally_rows(model, schema, data, y, weights, probabilities)
    values, void = figure_values(model, tallies, priors)
    # The callbacks get harmless numbers in place of void ones, and must hold no tracer.
    safe, names = jax.tree.map(lambda leaf: jnp.where(void, 1, leaf), tallies), jax.tree.map(lambda _: None, model)

    def estimates(function: Any, figures: Sequence[str], *arguments: Any) -> dict[str, Any]:
        like = {name: Estimate(*[values[name]] * 4) for name in figures if values[name] is not None}
        found = call_numpy(function, like, *arguments)
        inputs = jnp.asarray(sum(leaf.sum() for leaf in jax.tree.leaves(arguments) if is_float(leaf)), float)
        unknown = no_derivative(inputs)
        return {
            name: Estimate(values[name], *(each + unknown.astype(each.dtype) for each in found[name][1:]))
            for name in like
        }

    values |= estimates(functools.partial(_counted_figures, names), _COUNTED, safe.counts, model.real_costs, priors)
    if tallies.area is not None:
        values |= estimates(_score_figures, ("log_loss", "brier", "observed"), safe.sums, safe.bins, priors)
        values |= estimates(lambda area: {"auc": area_estimate(*area)}, ["auc"], safe.area)
        n, predicted = values["reliability"]
        values["reliability"] = Reliability(*BIN_ENDS, n, predicted, values.pop("observed"))
    # A product makes the derivatives NaN too.
    factor = jnp.where(void, jnp.nan, 1.0)
    return jax.tree.map(lambda leaf: factor * leaf if is_float(leaf) else leaf, with_all_fields(values))


def _counted_figures(model: Classifier, table: np.ndarray, loss: np.ndarray, priors: Any) -> dict[str, Any]:
    with np.errstate(invalid="ignore"):
        found = report_of(model, loss, Tally(Counts.of_table(table), LossTally(*np.empty((4, 0))), None, False), priors)
    return {name: getattr(found, name) for name in _COUNTED}


def _score_figures(sums: np.ndarray, bins: np.ndarray, priors: np.ndarray | None) -> dict[str, Any]:
    found = score_figures(sums, bins, priors)
    return {"observed": found.pop("reliability").observed} | found


def _tally_rows(model: Classifier, schema: Schema, data: Any, y: Any, weights: Any, probabilities: bool) -> Tallies:
    if schema.policy_columns:
        raise ValueError("a policy that depends on columns does not trace: give model.risk the priors or loss by row")
    if is_pixel_array(data) and any_traced(data, y, weights):
        check_feature_count(data.shape, model.n_features)
        data = jnp.asarray(data if isinstance(data, jax.Array) else as_numbers(data, "x"))
        data, (_, y, weights) = data.reshape(-1, model.n_features), traced_pixels(data[..., model.used], y, weights)
    x, labels, weights = _read(schema, data, y, weights)
    check_feature_count(x.shape, model.n_features)
    if x.ndim != 2 or any(each.shape != x.shape[:1] for each in (labels, weights) if each is not None):
        raise ValueError(f"the rows have shape {x.shape}, but must be (n, d), with y and any weights of shape (n,)")
    sizes, coded = (len(model.actions) + 1, model.n_classes + 1), not any_traced(y)

    def tallies(decisions: Array, log_posterior: Any, absent: Any, labels: AnyArray, weights: Any) -> Tallies:
        weights = jnp.ones(decisions.shape, int) if weights is None else jnp.asarray(weights, traced_dtype(weights))
        codes = jnp.asarray(labels) if coded else traced_codes(labels, model.classes)
        stray = not coded and (codes == UNLABELLED) & (labels == labels) & (weights > 0)
        refused = (stray | ~jnp.isfinite(weights) | (weights < 0)).any()
        if absent is not None:
            # Rows of no weight are how a trace leaves rows out.
            counted = weights[:, None] > 0
            refused |= too_often_missing((absent & counted).sum(0), counted.sum(), schema).any()
        counts = sums_by((decisions % sizes[0]) * sizes[1] + codes % sizes[1], sizes, weights)
        return Tallies(
            counts, refused, *(() if log_posterior is None else posterior_sums(log_posterior, codes, weights))
        )

    return with_auto_axes(tallies, *_scores(model, x, probabilities), labels, weights)


def _read(schema: Schema, data: Any, y: Any, weights: Any) -> tuple[Any, AnyArray, AnyArray | None]:
    """Rows, class indices and weights. Traced ones stay as they are, and the rest are checked as always."""
    labels, shares = NO_LABELS if any_traced(y) else y, None if any_traced(weights) else weights
    if any_traced(data):
        x, codes = data, None if labels is NO_LABELS else encode_labels(y, schema.classes)[0]
        shares = None if shares is None else row_weights(None, shares, x.shape[0])
    else:
        batch = read_batch(data, schema, labels, shares)
        rows, codes, shares = batch.rows, batch.codes, batch.weights
        x = rows.matrix if isinstance(rows, SparseRows) and not rows.count_missing().any() else np.asarray(rows[:])
    return x, y if labels is NO_LABELS else codes, weights if any_traced(weights) else shares


def _scores(model: Classifier, x: Any, probabilities: bool) -> tuple[Any, Any, Array | None]:
    """Decisions and log posteriors, as `score` gives them, and any missing cells that are yet to be judged."""

    def outputs(observed: Any = None) -> tuple[Any, Any]:
        return model.decide(x, observed=observed), model.log_posterior(x, observed=observed) if probabilities else None

    if is_sparse(x):
        return *outputs(), None
    can_mask, used = model.family.offers("observed"), np.isin(np.arange(model.n_features), model.used)
    if not is_traced(x):
        return *outputs(x == x if can_mask and np.isnan(x[:, used]).any() else None), None
    absent = _absent(x, model) & used
    if not can_mask:
        return *outputs(), absent
    decisions, log_posterior = lax.cond(_in_any_map(absent.any()), lambda: outputs(~absent), outputs)
    return decisions, log_posterior, absent


def _absent(x: Array, model: Classifier) -> Array:
    """The cells that hold NaN, or a category that the model does not know."""
    levels = model.family.levels
    if not any(levels):
        return jnp.isnan(x)
    values = np.full((max(len(own or ()) for own in levels), 1, len(levels)), np.nan)
    for at, own in enumerate(levels):
        values[: len(own or ()), 0, at] = level_values(own or ())
    return jnp.where(np.array(list(map(bool, levels))), ~(x == values).any(0), jnp.isnan(x))


@custom_vmap
def _in_any_map(flag: Array) -> Array:
    """One flag for all of any `vmap`, which would otherwise run both branches of a condition."""
    return flag


_in_any_map.def_vmap(lambda size, batched, flags: (_in_any_map(flags.any()), False))
