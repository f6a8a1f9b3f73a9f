"""A two-class rule as thresholds on the likelihood ratio: the lower envelope of the actions' risks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Float

from jbayes.arrays import AnyArray, namespace
from jbayes.decision.policy import Calibration
from jbayes.support.labels import Label
from jbayes.support.reprs import brief


@brief
class Thresholds(NamedTuple):
    """A two-class rule in terms of the likelihood ratio `p(x|0) / p(x|1)`, as `Classifier.thresholds` gives it.

    Attributes:
        cuts: the ratios at which the action changes, in ascending order.
        actions: one more than the cuts. `actions[i]` is taken between `cuts[i - 1]` and `cuts[i]`.
        decisions: the indices of those actions among the model's.

    Examples:
        >>> import jbayes as jb
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], reject_cost=0.2)
        >>> fish.thresholds()
        Thresholds(cuts=[0.25, 4], actions=['bass', 'reject', 'salmon'], decisions=[1, 2, 0])
    """

    cuts: np.ndarray
    actions: tuple[Label, ...]
    decisions: np.ndarray


def usable_costs(priors: Float[AnyArray, " C"], loss: Float[AnyArray, "A C"]) -> tuple[AnyArray, AnyArray]:
    """The finite losses, and which actions may be taken when every class with a prior is possible everywhere."""
    xp = namespace(priors, loss)
    infinite = xp.isinf(loss)
    allowed = ~(infinite & (priors > 0)).any(1)
    return xp.where(infinite, 0, loss), allowed | (~allowed.any() & (np.arange(len(loss)) == 0))


def envelope(priors: Float[AnyArray, " 2"], loss: Float[AnyArray, "A 2"]) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The actions by rising ratio, with those never taken last; which are taken; and the loss gaps between neighbours.

    Each risk is a line in the ratio, and neighbours cross at gaps[:, 1] priors[1] / (gaps[:, 0] priors[0]).
    """
    xp, (loss, allowed) = namespace(priors, loss), usable_costs(priors, loss)
    # Action a is no worse than b where excess[a, b, 0] * odds + excess[a, b, 1] <= 0.
    excess = xp.where(priors > 0, loss[:, None] - loss, 0)
    slope, crossing = excess[..., 0], xp.sign(excess).prod(-1) < 0
    gaps = xp.where(crossing[..., None], abs(excess), 1)
    # One division keeps lines that meet in a point from leaving a sliver, and logarithms serve where it overflows.
    with np.errstate(over="ignore", divide="ignore"):
        cuts = xp.log(gaps[..., 1] / gaps[..., 0])
    cuts = xp.where(xp.isinf(cuts), xp.log(gaps[..., 1]) - xp.log(gaps[..., 0]), cuts)
    low = xp.where(crossing & allowed & (slope < 0), cuts, -xp.inf).max(1)
    high = xp.where(crossing & allowed & (slope > 0), cuts, xp.inf).min(1)
    beaten = (allowed & (excess >= 0).all(-1) & ((excess > 0).any(-1) | np.tri(len(loss), k=-1, dtype=bool))).any(1)
    unused = beaten | ~allowed | (low >= high)
    order = xp.lexsort((high if xp is np else lax.stop_gradient(high), unused))
    return order, ~unused[order], gaps[order[:-1], order[1:]]


def find_thresholds(priors: np.ndarray, loss: np.ndarray, actions: Sequence[Label]) -> Thresholds:
    order, taken, gaps = envelope(priors, loss)
    decisions, sides = order[taken].astype(np.int32), gaps[taken[1:]] * priors
    return Thresholds(sides[:, 1] / sides[:, 0], tuple(actions[index] for index in decisions), decisions)


def raw_log_ratio(calibrated: AnyArray, calibration: Calibration | None) -> AnyArray:
    """The log p(x|0) - log p(x|1) that a calibration turns into this one."""
    if calibration is None:
        return calibrated
    return calibration.temperature * (calibrated - (calibration.offsets[0] - calibration.offsets[1]))
