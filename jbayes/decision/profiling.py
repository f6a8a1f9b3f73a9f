"""Makes a model's profile from a sample of its training rows."""

from typing import Any

import jax
import numpy as np

from jbayes.data.histograms import LEAST_ROWS, Histograms, effective_count
from jbayes.data.uniform import UniformSample, spread_rows
from jbayes.decision.classifier import Classifier
from jbayes.decision.host import compute_on_host
from jbayes.decision.model import Model
from jbayes.decision.policy import incomplete_share, is_zero_one
from jbayes.decision.profile import Profile, ScoreGroups
from jbayes.decision.sparse import sparse_log_likelihoods
from jbayes.engine.sparse import SparseRows

FEWEST_ROWS = 20
# Past these sizes a profile would not be small.
MOST_FEATURES, MOST_CLASSES = 5000, 256
# A model of many parameters scores fewer of the rows, or else that would take longer than its fit.
_MOST_PRODUCTS, _FEWEST_SCORED = 1 << 29, 128
_GROUPS_A_CLASS, _MOST_GROUPED_NUMBERS = 100, 1 << 14
_ENOUGH_SCORES, _ENOUGH_ROWS, _ROWS_A_CLASS = 1 << 14, 1200, 24
_NEGLIGIBLE_SHARE, _MOST_UNGROUPED_SHARE = 0.01, 0.05
# With fewer training rows for each parameter, new rows are scored quite unlike them.
_ROWS_A_PARAMETER = 2
_LEAST_LOG, _LEAST_LEAD = -1e9, 1e-3
# Below these log odds a rival adds nothing, and its odds would be slow subnormal numbers.
_NEGLIGIBLE_LOG = -40


def profiled(model: Classifier, sample: UniformSample) -> Classifier:
    """The model with a profile of these rows; as it is if they are too few."""
    if sample.n < FEWEST_ROWS:
        return model
    rows, weights = sample.rows(model.family.levels)
    profile = Profile(_histograms(model, rows, weights), _score_groups(model, rows, weights, sample.n))
    return model.replace(profile=profile)


def _histograms(model: Model, x: np.ndarray | SparseRows, weights: np.ndarray | None) -> Histograms | None:
    if isinstance(x, SparseRows) or model.n_features > MOST_FEATURES:
        return None
    if not model.ignored:
        return Histograms.of(x, weights, model.family.levels, model.missing_shares)
    # An ignored column may hold identifiers, and changes no result.
    ignored = np.isin(np.arange(model.n_features), model.ignored)
    found = Histograms.of(np.where(ignored, np.nan, x), weights, model.family.levels, model.missing_shares)
    found.shares[ignored] = 0
    return found


def _score_groups(model: Classifier, x: Any, weights: np.ndarray | None, n_rows: int) -> ScoreGroups | None:
    n_parameters = sum(map(np.size, jax.tree.leaves(model.family)))
    most = len(x) if isinstance(x, SparseRows) else _MOST_PRODUCTS // max(n_parameters, 1)
    if not 1 < model.n_classes <= MOST_CLASSES or most < min(_FEWEST_SCORED, len(x)):
        return None
    # Work grows with the classes. A few rows for each will do, unless many are rare.
    enough = max(_ENOUGH_SCORES // model.n_classes, _ENOUGH_ROWS, _ROWS_A_CLASS * model.n_classes)
    reliable = n_rows >= _ROWS_A_PARAMETER * n_parameters
    quick = 2.5 * enough < min(most, len(x)) and _grouped(model, x, weights, enough, _NEGLIGIBLE_SHARE)
    found = quick or _grouped(model, x, weights, most, _MOST_UNGROUPED_SHARE)
    return found and found._replace(n=found.n * reliable)


def _grouped(model: Classifier, x: Any, weights: np.ndarray | None, most: int, ungrouped: float) -> ScoreGroups | None:
    """Of at `most` so many of the rows. None if more than the share `ungrouped` of those fall in no group."""
    if len(x) > most:
        x, weights = x[kept := spread_rows(len(x), most)[0]], weights if weights is None else weights[kept]
    logs, incomplete = _scores(model, x)
    if np.isnan(logs[0].max()):
        valid = ~np.isnan(logs[0])
        logs, incomplete, weights = logs[:, valid], incomplete[valid], weights if weights is None else weights[valid]
    if (count := len(incomplete)) < LEAST_ROWS:
        return None
    joint = _joint(model, logs := np.maximum(logs, _LEAST_LOG), incomplete)
    by_row = joint.T.copy()
    ranked = np.sort(by_row)
    actions = None if is_zero_one(model.loss_matrix) else _actions(model, logs, joint)
    margins = _margins(ranked)
    rows, sizes = _groups(actions, by_row, ranked, margins, incomplete)
    starts = (ends := sizes.cumsum()) - sizes
    totals = sizes if weights is None else np.add.reduceat(weights[rows], starts)
    if (total := totals.sum()) <= (1 - ungrouped) * (count if weights is None else weights.sum()):
        return None
    lacking = 2 * np.add.reduceat(incomplete[rows], starts) > sizes
    # A far or a heavy row could be read from a mean that it ruled. So the means leave out weights, and a group's ends.
    by_row, ranked, margins = (own.take(rows, 0) for own in (by_row, ranked, margins))
    for own in by_row, ranked, margins:
        own[starts] = own[ends - 1] = 0
    # Rows doubt between different classes, so the means are taken rank by rank.
    typical, (scale, shift) = np.empty((model.n_classes, len(sizes))), _terms(model, lacking)
    means = np.add.reduceat(ranked, starts) / (sizes[:, None] - 2)
    if model.n_classes > 2:
        # The mean of logs would understate the doubt, on which rejection depends.
        wanted = np.add.reduceat(margins, starts) / (sizes - 2)
        means[:, -1] = np.maximum(means[:, -1] + wanted - _margins(means), means[:, -2] + _LEAST_LEAD)
    typical[np.add.reduceat(by_row, starts).argsort(), np.arange(len(sizes))[:, None]] = means
    n = effective_count(weights, count)
    return ScoreGroups(((typical - shift) / scale).T.copy(), totals / total, lacking.astype(np.float64), n)


@np.errstate(all="ignore")
def _scores(model: Classifier, x: Any) -> tuple[np.ndarray, np.ndarray]:
    """(C, n) log-likelihoods less about each row's greatest, or NaN if it is invalid; and which rows lack a feature."""
    if sparse := isinstance(x, SparseRows):
        if (logs := sparse_log_likelihoods(model, x)) is not None:
            return logs - logs.max(0), np.zeros(len(x), bool)
    else:
        family, used = (model.without_ignored().family, x[:, model.used]) if model.ignored else (model.family, x)
        if (logs := family.log_prob_on_host(used := np.asarray(used, np.float64, order="F"))) is not None:
            return logs - logs.max(0), np.isnan(used).any(1)
    # A sparse row that lacks a value is left out, since it would have to be written out.
    plain = model.replace(priors=None, calibration=None, profile=None)
    found = compute_on_host(plain, frozenset(["log_posterior", "n_missing"]), {"x": x}, missing=not sparse)
    return found["log_posterior"].T.astype(np.float64, order="C"), found["n_missing"] > 0


def _margins(ranked: np.ndarray) -> np.ndarray:
    """The log odds of the likeliest class against all others, from sorted rows of log joint probabilities."""
    margins = ranked[:, -1] - ranked[:, -2]
    if ranked.shape[1] == 2:
        return margins
    others = np.subtract(ranked[:, :-1].T, ranked[:, -2], order="C").astype(np.float32)
    return margins - np.log(np.exp(np.maximum(others, _NEGLIGIBLE_LOG, out=others), out=others).sum(0))


def _groups(
    actions: np.ndarray | None, joint: np.ndarray, ranked: np.ndarray, margins: np.ndarray, incomplete: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rows that share an action and the likeliest class, and if there are enough the next; by their margins.

    `ranked` is the (n, C) `joint`, sorted. `actions` is None if they are the likeliest classes. Returns the rows of one
    group after another, and the groups' sizes.
    """
    (count, n_classes), first = joint.shape, joint.argmax(1)
    size = max(LEAST_ROWS, count // min(_GROUPS_A_CLASS * n_classes, _MOST_GROUPED_NUMBERS // n_classes))

    def split(strata: np.ndarray, finer: np.ndarray, least: int) -> np.ndarray:
        """Only into parts that are large enough, and the rest of each stratum."""
        counts = np.bincount(parts := strata * (n_classes + 1) + finer + 1)
        names = np.arange(len(counts))
        names -= (counts < least) * (names % (n_classes + 1))
        return (np.bincount(names, counts) > 0).cumsum()[names][parts]

    strata = first if actions is None else split(actions, first, LEAST_ROWS)
    if incomplete.any():
        strata = split(strata, incomplete, LEAST_ROWS)
    if n_classes > 2:
        strata = split(strata, (joint == ranked[:, -2:-1]).argmax(1), 4 * size)
    rows, counts = (strata - 0.5 / (margins - margins.min() + 1)).argsort(), np.bincount(strata)
    rows, counts = rows[(counts >= LEAST_ROWS).repeat(counts)], counts[counts >= LEAST_ROWS]
    pieces = np.maximum(counts // size, 1)
    places = np.arange(pieces.sum()) - (pieces.cumsum() - pieces).repeat(pieces)
    return rows, (counts.repeat(pieces) + places) // pieces.repeat(pieces)


def _terms(model: Model, incomplete: np.ndarray) -> tuple[Any, np.ndarray]:
    """The factor and the term that make (C, n) log-likelihoods the log joint probabilities, as calibrated."""
    log_priors = np.log(np.maximum(np.asarray(model.priors, np.float64), 1e-300))[:, None]
    if model.calibration is None:
        return 1.0, log_priors
    temperature, offsets = map(np.asarray, model.calibration)
    share = np.where(incomplete, incomplete_share(temperature), 1)
    return share / temperature, share * offsets[:, None] + log_priors


def _joint(model: Model, logs: np.ndarray, incomplete: np.ndarray) -> np.ndarray:
    scale, shift = _terms(model, incomplete)
    return logs * scale + shift


def _actions(model: Model, logs: np.ndarray, joint: np.ndarray) -> np.ndarray:
    loss = np.asarray(model.loss_matrix, np.float64)
    risks = np.exp(joint - joint.max(0)).T @ np.where(forbidden := np.isinf(loss), 0, loss).T
    if forbidden.any():
        risks[(logs > _LEAST_LOG / 2).T @ forbidden.T] = np.inf
    return risks.argmin(1)


def action_shares(model: Model, groups: ScoreGroups) -> np.ndarray:
    """Those of the training rows. Compiling the model's own rule would cost a short job a tenth more."""
    actions = _actions(model, groups.logs.T, _joint(model, groups.logs.T, groups.incomplete > 0))
    return np.bincount(actions, groups.shares, len(model.actions))
