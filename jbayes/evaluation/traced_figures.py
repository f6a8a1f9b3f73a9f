"""The value of each figure of `evaluate`, as differentiable JAX code on dense tables.

`probabilities`, `ranking` and `measured_report` give the same values in bounded memory, which a trace cannot.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbayes.arrays import AnyArray, divide
from jbayes.data.columns import UNLABELLED
from jbayes.data.scatter import is_modest
from jbayes.decision.classifier import Classifier
from jbayes.evaluation.probabilities import BINS
from jbayes.evaluation.report import named_classes, wrong_cells
from jbayes.evaluation.row_losses import worst_losses

# Sums are kept in several copies of about this many rows each, since a long running sum stalls in float32.
_RUN_ROWS, _MOST_SUMS = 1024, 1 << 18


class Tallies(NamedTuple):
    """As in `Tally` and `PosteriorTally`. The last three are None if the probabilities were not asked for."""

    counts: Array
    # Whether `evaluate` would have refused these rows, had it seen them.
    refused: Array
    sums: Array | None = None
    bins: Array | None = None
    # The AUC, its standard error, and the rows of the smaller set.
    area: Array | None = None


def sums_by(cells: Array, shape: tuple[int, ...], values: Array) -> Array:
    """`bincount` for each of the leading axes of `values`, as a table of this shape."""
    size, count = int(np.prod(shape)), cells.shape[0]
    copies = max(min(_MOST_SUMS // size, count // _RUN_ROWS if isinstance(count, int) else _RUN_ROWS), 1)
    sums = jnp.zeros((*values.shape[:-1], copies, size), values.dtype)
    return sums.at[..., jnp.arange(count) % copies, cells].add(values).sum(-2).reshape(*values.shape[:-1], *shape)


def posterior_sums(log_posterior: Array, codes: Array, weights: Array) -> tuple[Array, Array, Array]:
    n_classes = log_posterior.shape[1]
    members = codes[:, None] == np.arange(n_classes)
    own = jnp.where(members, log_posterior, 0).sum(1)
    # The derivative to a weight of 0 depends on its row too.
    kept = (codes != UNLABELLED) & ~jnp.isnan(log_posterior[:, 0]) & ((weights > 0) | is_modest(own))
    logs = jnp.where(kept[:, None], log_posterior, 0)
    own, codes, weights = (jnp.where(kept, each, 0) for each in (own, codes, weights.astype(logs.dtype)))
    brier = jnp.expm1(own) ** 2
    if n_classes == 2:
        claimed, true = jnp.exp(logs[:, 1]), codes == 1
        scores, positive = logs[:, 1:] - logs[:, :1], members[:, 1:]
    else:
        claimed, true, scores, positive = jnp.exp(logs.max(1)), logs.argmax(1) == codes, logs, members
        brier += jnp.where(members, 0, jnp.exp(2 * logs)).sum(1)
    ones, bins = jnp.ones_like(own), jnp.minimum(claimed * BINS, BINS - 1).astype(codes.dtype)
    return (
        sums_by(codes, (n_classes,), weights * jnp.stack([ones, -own, own**2, brier, brier**2])),
        sums_by(bins * n_classes + codes, (BINS, n_classes), weights * jnp.stack([ones, claimed, true])),
        _area_under_curve(lax.stop_gradient(scores).T, weights * ~positive.T, weights * positive.T),
    )


def _area_under_curve(scores: Array, lows: Array, highs: Array) -> Array:
    """As `ranking.area_under_curve`, for sets that are given by their weights, a pair in each row."""
    scores, lows, highs = lax.sort((scores, lows, highs), num_keys=1)
    places = lax.broadcasted_iota(np.int32, scores.shape, 1)
    starts = (scores != jnp.roll(scores, 1, 1)) | (places == 0)
    firsts = lax.cummax(jnp.where(starts, places, 0), 1)
    lasts = lax.cummin(jnp.where(jnp.roll(starts, -1, 1), places, scores.shape[1]), 1, reverse=True)
    totals, variances = (lows.sum(1), highs.sum(1)), 0
    for own, other, count, rest in (lows, highs, *totals), (highs, lows, *totals[::-1]):
        # The other set's weight below a run of equal scores, and to its end.
        sums = other.cumsum(1)
        below, through = jnp.take_along_axis(sums - other, firsts, 1), jnp.take_along_axis(sums, lasts, 1)
        shares = divide(below + through, 2 * rest[:, None])
        areas = divide((shares * own).sum(1), count)
        variances += divide(((shares - areas[:, None]) ** 2 * own).sum(1), count * jnp.maximum(count - 1, 1))
    judged = (fewest := jnp.minimum(*totals)) > 0
    return (jnp.stack([areas, jnp.sqrt(lax.stop_gradient(variances)), fewest]) * judged).sum(1) / judged.sum()


def _ratio(values: Array, by: Array) -> Array:
    """NaN where `by` is 0, which does not reach the gradient of the rest."""
    return jnp.where(by > 0, divide(values, by), jnp.nan)


def figure_values(model: Classifier, tallies: Tallies, priors: AnyArray | None) -> tuple[dict[str, Any], Array]:
    """The fields of `Evaluation`, with only the value of each `Estimate`; and whether they are void.

    "reliability" holds each bin's weight and predicted probability, and "observed" how often that came true.
    """
    table, wrong, loss = tallies.counts, wrong_cells(model), model.real_costs
    counts, judged, named = table[:-1, :-1], table[:, :-1], named_classes(model)
    void = tallies.refused | ~counts.any() | (False if priors is None else ((priors > 0) & ~counts.any(0)).any())

    def of_row(totals: Array) -> Array:
        """The share of the population that a row of each class stands for."""
        return divide(1, totals.sum()) if priors is None else divide(priors, totals)

    def mean(values: AnyArray, weights: Array, totals: Array) -> Array:
        shares = weights * of_row(totals)
        infinite = jnp.isinf(values)
        return jnp.where((infinite & (shares > 0)).any(), jnp.inf, (jnp.where(infinite, 0, values) * shares).sum())

    # An invalid row is an error at the greatest finite loss.
    loss = jnp.vstack([loss, worst_losses(loss)])
    wrong = None if wrong is None else np.vstack([wrong, np.full(model.n_classes, True)])
    shares, right = counts * of_row(counts.sum(0)), named[:, None] == np.arange(model.n_classes)
    naming = shares * (named >= 0)[:, None]
    taken, hits = naming.sum(1), (naming * right).sum(1)
    chance = divide((right * taken[:, None] * naming.sum(0)).sum(), taken.sum() ** 2)
    values = {
        "error": None if wrong is None else mean(wrong, judged, judged.sum(0)),
        "risk": mean(loss, judged, judged.sum(0)),
        "action_rates": shares.sum(1),
        "confusion": _ratio(counts, counts.sum(0)),
        "counts": counts,
        "n": judged.sum(),
        "n_errors": (judged * (0 if wrong is None else wrong)).sum(),
        "n_invalid": judged[-1].sum(),
        "n_unlabelled": table[:, -1].sum(),
        "precision": _ratio(hits, taken),
        "kappa": _ratio(_ratio(hits.sum(), taken.sum()) - chance, 1 - chance),
    } | dict.fromkeys(("log_loss", "brier", "auc", "reliability"))
    if tallies.sums is None or tallies.bins is None or tallies.area is None:
        return values, void
    totals, log_loss, _, brier, _ = tallies.sums
    weight, claimed, true = (tallies.bins * of_row(totals) * totals.sum()).sum(-1)
    return values | {
        "log_loss": mean(log_loss, totals > 0, totals),
        "brier": mean(brier, totals > 0, totals),
        "auc": tallies.area[0],
        "reliability": (weight, _ratio(claimed, weight)),
        "observed": _ratio(true, weight),
    }, void
