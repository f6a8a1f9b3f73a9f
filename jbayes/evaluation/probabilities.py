"""How good the posteriors are on labelled rows: log loss, Brier score, AUC and reliability."""

import operator
from typing import Any, NamedTuple

import numpy as np
import scipy

from jbayes.data.columns import UNLABELLED
from jbayes.engine.workers import spans
from jbayes.evaluation.ranking import BLOCK_NUMBERS, GREATEST_SCORE, Ranked, area_under_curve
from jbayes.evaluation.report import INFINITE, Estimate, bounded_interval, proportion
from jbayes.support.reprs import brief

BINS = 10
BIN_ENDS = np.arange(BINS) / BINS, np.arange(1, BINS + 1) / BINS
# Rankings hold about this many scores in all. Up to that, the AUC is exact.
_MOST_RANKED, _FEWEST_RANKED = 1 << 17, 256


@brief
class Reliability(NamedTuple):
    """A reliability diagram: how often events of each predicted probability came true, in ten bins.

    The probability is that of class 1, or past two classes that of the most probable class.

    Attributes:
        low: (10,), where each bin starts.
        high: where it ends.
        n: its rows, or their weight.
        predicted: their mean probability; NaN in an empty bin.
        observed: an `Estimate` of how often the event came true; NaN in an empty bin.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Posteriors([0.5, 0.5]))
        >>> bins = jb.evaluate(model, [[0.15, 0.85]] * 4, [1, 1, 1, 0]).reliability
        >>> print(bins.low[8], bins.n[8], bins.predicted[8].round(2), bins.observed.value[8])
        0.8 4.0 0.85 0.75
    """

    low: np.ndarray
    high: np.ndarray
    n: np.ndarray
    predicted: np.ndarray
    observed: Estimate


class PosteriorTally(NamedTuple):
    """Tallies add. The arrays have the true class on their last axis."""

    # (5, C): the weight, and the sums of the log loss, its square, the Brier score and its square.
    sums: np.ndarray
    # (3, bins, C): the weight, and the sums of the probability and of whether it came true.
    bins: np.ndarray
    # For each class, or for class 1 of two: its scores in the other classes' rows, and in its own.
    negatives: Ranked
    positives: Ranked

    def __add__(self, other: Any) -> "PosteriorTally":
        return PosteriorTally(*map(operator.add, self, other))


def tally_posteriors(log_posterior: np.ndarray, codes: np.ndarray, weights: np.ndarray | None) -> PosteriorTally:
    """Rows with no label, no weight or no posterior are left out."""
    kept = (codes != UNLABELLED) & ~np.isnan(log_posterior[:, 0]) & (True if weights is None else weights > 0)
    if not kept.all():
        log_posterior, codes, weights = log_posterior[kept], codes[kept], None if weights is None else weights[kept]
    (count, n_classes), codes = log_posterior.shape, codes.astype(np.intp)
    own = log_posterior.ravel()[np.arange(0, count * n_classes, n_classes) + codes]
    losses = np.negative(own, dtype=np.float64)
    brier = np.expm1(own, dtype=np.float64) ** 2
    if n_classes == 2:
        # Two classes' terms of the Brier score are equal, and by custom only one is counted.
        claimed, true, rankings = np.exp(log_posterior[:, 1]), codes, _rank_odds(log_posterior, codes, weights)
    else:
        runner_up, squares, rankings = _each_against_the_rest(log_posterior, own, codes, weights)
        claimed, true, tied = np.exp(np.maximum(own, runner_up)), own > runner_up, np.flatnonzero(own == runner_up)
        true[tied] = log_posterior[tied].argmax(1) == codes[tied]
        brier += squares

    def by(cells: np.ndarray, size: int, values: Any = None) -> np.ndarray:
        return np.bincount(cells, values if weights is None else weights * (1 if values is None else values), size)

    cells = np.minimum(claimed * BINS, BINS - 1).astype(np.intp) * n_classes + codes
    misses, hits = by(2 * cells + true, 2 * BINS * n_classes).reshape(-1, 2).T
    bins = np.array([misses + hits, by(cells, BINS * n_classes, claimed), hits], float).reshape(3, BINS, n_classes)
    sums = [by(codes, n_classes, values) for values in (losses, losses**2, brier, brier**2)]
    return PosteriorTally(np.array([bins[0].sum(0), *sums]), bins, *rankings)


def _rank_odds(log_posterior: np.ndarray, codes: np.ndarray, weights: np.ndarray | None) -> list[Ranked]:
    """Log odds keep the order of posteriors that round to 1."""
    odds = np.clip(log_posterior[:, 1] - log_posterior[:, 0], -GREATEST_SCORE, GREATEST_SCORE)
    return [
        Ranked.of(odds[members][None], None if weights is None else weights[members], _MOST_RANKED // 2)
        for members in map(np.flatnonzero, (codes == 0, codes == 1))
    ]


def _each_against_the_rest(
    log_posterior: np.ndarray, own: np.ndarray, codes: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, list[Ranked]]:
    """Of each row's wrong classes, the greatest log posterior and the sum of squared posteriors; and the rankings.

    It takes a few classes at a time, with the rows on the last axis.
    """
    count, n_classes = log_posterior.shape
    most, squares, negatives, positives = max(_MOST_RANKED // (2 * n_classes), _FEWEST_RANKED), np.zeros(count), [], []
    runner_up = np.full(count, -np.inf, own.dtype)
    # NumPy sorts small integers in linear time.
    order = np.argsort(codes.astype(np.min_scalar_type(n_classes)), kind="stable")
    starts = np.append(0, np.bincount(codes, minlength=n_classes).cumsum())
    for span in spans(n_classes, BLOCK_NUMBERS // (count + 1) + 1):
        rows = order[starts[span.start] : starts[span.stop]]
        classes = codes[rows] - span.start
        logs = np.maximum(log_posterior[:, span].T, -GREATEST_SCORE, order="C")
        logs.ravel()[cells := classes * count + rows] = -np.inf
        chances, runner_up = np.exp(logs), np.maximum(runner_up, logs.max(0))
        logs.ravel()[cells] = np.inf
        squares += np.einsum("ji,ji->i", chances, chances)
        negatives.append(Ranked.of(logs, weights, most))
        places = np.arange(starts[span.start], starts[span.stop]) - starts[codes[rows]]
        scores = np.full((len(logs), places.max(initial=-1) + 1), np.inf, logs.dtype)
        scores[classes, places], shares = np.maximum(own[rows], -GREATEST_SCORE), None
        if weights is not None:
            shares = np.zeros(scores.shape)
            shares[classes, places] = weights[rows]
        positives.append(Ranked.of(scores, shares, most))
    return runner_up, squares, [Ranked.stacked(negatives), Ranked.stacked(positives)]


def posterior_figures(tally: PosteriorTally, priors: np.ndarray | None) -> dict[str, Any]:
    """The fields of `Evaluation` that judge the posteriors. `priors` reweight the classes, but not in the AUC."""
    return score_figures(tally.sums, tally.bins, priors) | {"auc": area_under_curve(tally.negatives, tally.positives)}


def score_figures(class_sums: np.ndarray, bins: np.ndarray, priors: np.ndarray | None) -> dict[str, Any]:
    """Those that need no ranking, from the `sums` and `bins` of a `PosteriorTally`."""
    present = class_sums[0] > 0 if priors is None else priors > 0
    counts, *sums = class_sums[:, present]
    mix = counts / counts.sum() if priors is None else priors[present]

    def mean_and_error(total: np.ndarray, squares: np.ndarray) -> tuple[float, float]:
        mean = mix @ (total / counts)
        # Reweighting fixes the class mix, so only the spread within each class counts.
        centres = mean if priors is None else total / counts
        with np.errstate(invalid="ignore"):
            spread = np.maximum((squares - 2 * centres * total) / counts + centres**2, 0)
        return mean, np.sqrt((mix**2 / counts) @ spread)

    worth, most = 1 / (mix**2 / counts).sum(), 1 if len(present) == 2 else 2
    brier, brier_error = mean_and_error(*sums[2:])
    ends = bounded_interval(brier / most, worth * (brier_error / most) ** 2, worth)
    weight, claimed, true = bins[..., present] @ (scale := mix * counts.sum() / counts)
    with np.errstate(invalid="ignore", divide="ignore"):
        observed = proportion(true / weight, weight**2 / (bins[0][:, present] @ scale**2))
        low, high = np.array(BIN_ENDS)
        reliability = Reliability(low, high, weight, claimed / weight, observed)
    return {
        "log_loss": _skewed_mean(*mean_and_error(*sums[:2]), worth),
        "brier": Estimate(brier, brier_error, *(most * float(end) for end in ends)),
        "reliability": reliability,
    }


def _skewed_mean(mean: float, stderr: float, count: float) -> Estimate:
    """The interval of a gamma law with these moments. Its upper end allows for one more row with a loss of log n."""
    if not np.isfinite(mean):
        return INFINITE

    def end(extra: float, tail: float) -> float:
        centre, variance = mean + extra, stderr**2 + extra**2
        return (
            scipy.special.gammaincinv(centre**2 / variance, tail) * variance / centre if variance * centre else centre
        )

    return Estimate(mean, stderr, min(end(0, 0.025), mean), end(np.log(count + 1) / count, 0.975))
