"""The measured risk under losses that differ from row to row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jbayes.arrays import AnyArray, namespace
from jbayes.data.columns import UNLABELLED
from jbayes.decision.row_policy import LossCell
from jbayes.decision.rule import INVALID
from jbayes.evaluation.counts import Counts
from jbayes.evaluation.report import Estimate, bounded_interval, counted_mean


@dataclass(frozen=True)
class LossTally:
    """For each loss cell that depends on a column, what that column added to it. Tallies add.

    Attributes:
        sums, squares: over the rows that fell in the cell, weighted.
        least, most: over all rows that count, since any of them might have.
    """

    sums: np.ndarray
    squares: np.ndarray
    least: np.ndarray
    most: np.ndarray

    def __add__(self, other: "LossTally") -> "LossTally":
        extremes = np.minimum(self.least, other.least), np.maximum(self.most, other.most)
        return LossTally(self.sums + other.sums, self.squares + other.squares, *extremes)


def tally_losses(
    cells: Sequence[LossCell],
    terms: Sequence[np.ndarray],
    decisions: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray | None,
) -> LossTally:
    figures = np.empty((4, len(cells)))
    for index, (cell, term) in enumerate(zip(cells, terms, strict=True)):
        shares = ((decisions != INVALID) & (codes != UNLABELLED)) * (1.0 if weights is None else weights)
        weighted = term * shares * ((decisions == cell.action) & (codes == cell.true_class))
        counted = term[shares > 0]
        figures[:, index] = weighted.sum(), weighted @ term, counted.min(initial=np.inf), counted.max(initial=-np.inf)
    return LossTally(*figures)


def with_greatest_terms(loss: np.ndarray, cells: Sequence[LossCell], tally: LossTally) -> np.ndarray:
    """The loss, with the most that any row added to each cell."""
    loss = loss.copy()
    for cell, most in zip(cells, tally.most, strict=True):
        loss[cell.action, cell.true_class] += most
    return loss


def worst_losses(loss: AnyArray) -> AnyArray:
    """For each class, the greatest finite loss that an action has."""
    xp = namespace(loss)
    return xp.where(finite := xp.isfinite(loss), loss, xp.where(finite, loss, 0).min(initial=0)).max(0)


def measured_risk(
    loss: np.ndarray, cells: Sequence[LossCell], tally: LossTally, counts: np.ndarray, priors: np.ndarray | None
) -> Estimate:
    """The mean loss, for (A, C) `counts` of rows.

    A cell's rows are shared between its least, mean and greatest loss so that they keep their mean and variance.
    That leaves a table of counts of fixed losses, whose mean and standard error are the usual ones. The usual interval
    would be far too wide for losses with a long tail.
    """
    losses = np.stack([loss] * 3)
    shares = np.zeros(losses.shape)
    shares[1] = 1
    for cell, total, squares, least, most in zip(cells, *vars(tally).values(), strict=True):
        count = counts[cell.action, cell.true_class]
        mean = np.clip(total / count, least, most) if count else least
        losses[:, cell.action, cell.true_class] += least, mean, most
        if least < mean < most:
            spread = np.clip((squares / count - mean**2) / ((mean - least) * (most - mean)), 0, 1)
            high = spread * (mean - least) / (most - least)
            shares[:, cell.action, cell.true_class] = spread - high, 1 - spread, high
    risk = counted_mean(np.concatenate(losses), Counts.of_table(np.concatenate(shares * counts)), priors)
    totals = counts.sum(0)
    mix = totals / totals.sum() if priors is None else priors
    possible = losses[np.isfinite(losses) & ((mix > 0) | (priors is None))]
    if not np.isfinite(risk.value) or not (extent := np.ptp(possible)):
        return risk
    worth, floor = 1 / (mix[mix > 0] ** 2 / totals[mix > 0]).sum(), possible.min()
    low, high = bounded_interval((risk.value - floor) / extent, worth * (risk.stderr / extent) ** 2, worth)
    return risk._replace(low=floor + extent * low, high=floor + extent * high if risk.high < np.inf else np.inf)
