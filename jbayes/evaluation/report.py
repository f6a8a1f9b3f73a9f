"""The report that every way of judging a classifier gives, and estimates with their uncertainty."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from scipy import special

from jbayes.arrays import AnyArray, divide, safe_log
from jbayes.decision.classifier import Classifier
from jbayes.evaluation.counts import Counts
from jbayes.support.reprs import brief

_TAIL = 0.025
# With both parameters above this a beta law is normal, and its quantiles would be slow to find.
_NEARLY_NORMAL = 1e7
# Below this the squares of the draws may have underflowed, and the variance with them.
_LEAST_MEAN = 1e-15

Figure = TypeVar("Figure")


@dataclass(frozen=True)
class Report(Generic[Figure]):
    """How well a classifier decides: what `Analysis`, `Simulation` and `Evaluation` share.

    With A actions and C classes:

        risk  = sum_aj loss[a, j] P(a|j) P(j)
        error = sum of P(a|j) P(j) over the actions a that name a class other than j

    Each figure is a number or an array if it is exact, and else an `Estimate`.

    Attributes:
        error: the probability of naming a wrong class. A rejection is not an error. None if no action is a class.
        risk: the mean loss.
        action_rates: (A,), P(action).
        confusion: (A, C), `P(action | class)`. Each column sums to 1.

    Examples:
        >>> import jbayes as jb
        >>> report = jb.analyze(jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]])))
        >>> isinstance(report, jb.Report), report.confusion.round(3).tolist()
        (True, [[0.933, 0.067], [0.067, 0.933]])
    """

    error: Figure | None
    risk: Figure
    action_rates: Figure
    confusion: Figure

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Figure:
            # A report of many classes leaves `confusion` unset until it is read, and has `_tabulate` to compute it.
            if name != "confusion":
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)
            return vars(self).setdefault(name, self._tabulate())


def wrong_cells(model: Classifier) -> np.ndarray | None:
    """(A, C), true where the action names another class. None if no action is a class."""
    if not (naming := (named := named_classes(model)) >= 0).any():
        return None
    wrong = np.repeat(naming[:, None], model.n_classes, 1)
    wrong[naming, named[naming]] = False
    return wrong


def named_classes(model: Classifier) -> np.ndarray:
    """For each action, the index of the class that it names, or -1."""
    return np.array([-1 if index is None else index for index in model.action_classes])


def log_error_of(priors: AnyArray, log_rates: Float[Array, "A C"]) -> Array:
    """log sum_aj priors[j] exp(log_rates[a, j]). It has a derivative where a prior is 0 too."""
    log_joint = log_rates + safe_log(priors)
    top = lax.stop_gradient(log_joint.max())
    top, most = jnp.where(top == -jnp.inf, 0, top), 0.9 * jnp.log(jnp.finfo(top.dtype).max)
    absent = priors * jnp.exp(jnp.minimum(log_rates - top, most))
    return top + jnp.log(jnp.where(priors == 0, absent, jnp.exp(log_joint - top)).sum())


@brief
class Estimate(NamedTuple):
    """A figure from samples, with its uncertainty. All four fields have the figure's shape.

    A counted share has the exact (Clopper-Pearson) interval. Other intervals also leave room for events that the
    samples did not show, so they are not `value` ± 1.96 `stderr`.

    Attributes:
        value: the estimate.
        stderr: its standard error.
        low: the lower end of its 95% interval.
        high: the upper end.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]))
        >>> error = jb.evaluate(model, [[4.0], [7.0]] * 50, [0, 1] * 50).error
        >>> print(f"{error.value} {error.low} {error.high:.4f}")
        0.0 0.0 0.0362
    """

    value: AnyArray
    stderr: AnyArray
    low: AnyArray
    high: AnyArray


INFINITE = Estimate(np.inf, np.nan, np.inf, np.inf)


def proportion(share: AnyArray, count: AnyArray) -> Estimate:
    """A share of `count` independent trials, with its exact (Clopper-Pearson) interval."""
    with np.errstate(divide="ignore", invalid="ignore"):
        share = np.clip(share, 0, 1)
        hits, misses = share * count, (1 - share) * count
        places: Any = ()
        if np.ndim(hits):
            # A large confusion matrix has few different counts, and each quantile is an iteration.
            different, places = np.unique(hits + 1j * misses, return_inverse=True, equal_nan=False)
            hits, misses = different.real, different.imag
        low = np.where(hits > 0, special.betaincinv(hits, misses + 1, _TAIL), 0.0)[places]
        high = np.where(misses > 0, special.betaincinv(hits + 1, misses, 1 - _TAIL), 1.0)[places]
        return Estimate(share[()], np.sqrt(share * (1 - share) / count)[()], low, high)


def bounded_interval(mean: AnyArray, variance: AnyArray, count: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The 95% interval for the mean of a variable in [0, 1], from the mean and variance of `count` draws.

    Each end is a quantile of the draws' mean under random (Dirichlet) weights, after one more draw at that end of
    the range, which stands for what was not seen. This is Gaffke's bound, with a beta law of the same two moments
    for the weighted mean. It is exactly Clopper-Pearson for 0-1 draws, and tends to the normal interval.
    """
    mean = np.clip(mean, 0, 1)

    def end(extra: float, tail: float) -> AnyArray:
        centre = (count * mean + extra) / (count + 1)
        spread = count / (count + 1) * (np.maximum(variance, 0) + (mean - extra) ** 2 / (count + 1))
        with np.errstate(divide="ignore", invalid="ignore"):
            worth = np.maximum(centre * (1 - centre) * (count + 2) / spread - 1, count + 1)
            hits, misses = centre * worth, (1 - centre) * worth
            normal = centre + special.ndtri(tail) * np.sqrt(spread / (count + 2))
            skewed = np.minimum(hits, misses) < _NEARLY_NORMAL
            beta = special.betaincinv(np.where(skewed, hits, 1), np.where(skewed, misses, 1), tail)
        # A mean within rounding of 1 may still have a spread.
        return np.where((spread > 0) & (misses > 0), np.where(skewed, beta, normal), centre)

    return np.where(mean < _LEAST_MEAN, 0, np.minimum(end(0, _TAIL), mean)), np.maximum(end(1, 1 - _TAIL), mean)


def confusion(counts: Counts, worth: float = 1) -> Estimate:
    """P(action | class), with the intervals of `worth` times as many rows. All of a class's empty cells share one."""
    totals = counts.totals
    with np.errstate(invalid="ignore"):
        empty = proportion(0 / totals, worth * totals)
    filled = proportion(counts.weights / totals[counts.classes], worth * totals[counts.classes])
    tables = [np.tile(own, (counts.shape[0], 1)) for own in empty]
    for table, own in zip(tables, filled, strict=True):
        table[counts.actions, counts.classes] = own
    return Estimate(*tables)


class _Mix(NamedTuple):
    """Each class's share of the population, and the share that one of its rows stands for."""

    shares: np.ndarray
    of_row: np.ndarray
    reweighted: bool

    @staticmethod
    def of(counts: Counts, priors: np.ndarray | None) -> "_Mix":
        totals = counts.totals
        shares = totals / totals.sum() if priors is None else priors
        return _Mix(shares, divide(shares, totals), priors is not None)

    def interval(self, share: AnyArray, variance: AnyArray) -> tuple[AnyArray, AnyArray]:
        """That of a proportion, for a mean in [0, 1] with this variance."""
        # Reweighted, the sample is worth the fewer of Kish's effective rows and those that its variance implies.
        worth = 1 / (self.shares @ self.of_row)
        if self.reweighted:
            worth = np.where(variance > 0, np.minimum(worth, divide(share * (1 - share), variance)), worth)
        return proportion(share, worth)[2:]


def action_rates(counts: Counts, priors: np.ndarray | None) -> Estimate:
    """P(action), as `counted_mean` would give it for each action's indicator."""
    if counts.shape[0] == 1:
        return Estimate(*np.array([[1.0], [0.0], [1.0], [1.0]]))
    mix, totals = _Mix.of(counts, priors), counts.totals
    if mix.reweighted:
        shares = counts.weights / totals[counts.classes]
        rates = np.minimum(counts.by_action(shares * mix.shares[counts.classes]), 1)
        variances = counts.by_action(shares * (1 - shares) * (mix.shares * mix.of_row)[counts.classes])
    else:
        taken = counts.by_action(counts.weights)
        rates = taken / taken.sum()
        variances = rates * (1 - rates) / taken.sum()
    return Estimate(rates, np.sqrt(variances), *mix.interval(rates, variances))


def counted_mean(
    values: np.ndarray, counts: Counts, priors: np.ndarray | None, possible: np.ndarray | bool = True
) -> Estimate:
    """The mean of a quantity that has one value for each action and class.

    Its interval is that of a proportion stretched over the quantity's range. That is exact for a quantity
    with two values, errs wide for others, and never has zero width for an event that was not seen.
    """
    mix, classes = _Mix.of(counts, priors), counts.classes
    own = np.where(mix.shares[classes] > 0, values[counts.actions, classes], 0.0)
    if np.isinf(own).any():
        return INFINITE
    unseen = possible & (mix.shares == 0) & (priors is None)
    lows, highs, unbounded = values.min(0), values.max(0), False
    if np.isinf([lows, highs]).any():
        finite = np.isfinite(values)
        lows, highs = values.min(0, where=finite, initial=np.inf), values.max(0, where=finite, initial=-np.inf)
        # An action that was taken may be forbidden for a class that was not seen.
        unbounded = not finite[np.unique(counts.actions)][:, unseen].all()
    allowed = (mix.shares > 0) | unseen
    least, most = float(lows[allowed].min()), float(highs[allowed].max())
    shares = counts.weights / counts.totals[classes]
    class_means = counts.by_class(own * shares)
    mean = class_means @ mix.shares
    # Reweighting fixes the class mix, so only the spread within each class counts.
    spread = counts.by_class((own - (class_means[classes] if mix.reweighted else mean)) ** 2 * shares)
    variance = (mix.shares * mix.of_row) @ spread
    if least == most:
        return Estimate(mean, 0.0, mean, np.inf if unbounded else mean)
    extent = most - least
    low, high = (least + extent * end for end in mix.interval((mean - least) / extent, variance / extent**2))
    return Estimate(mean, np.sqrt(variance), low, np.inf if unbounded else high)
