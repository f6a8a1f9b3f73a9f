"""Estimates with their uncertainty."""

from typing import NamedTuple

import numpy as np
from scipy import special

from jbayes.arrays import AnyArray

_TAIL = 0.025


class Estimate(NamedTuple):
    """A `value`, its standard error, and the 95% interval from `low` to `high`."""

    value: AnyArray
    stderr: AnyArray
    low: AnyArray
    high: AnyArray


def proportion(share: AnyArray, count: AnyArray) -> Estimate:
    """A share of `count` independent trials, with its exact (Clopper-Pearson) interval."""
    with np.errstate(divide="ignore", invalid="ignore"):
        share = np.clip(share, 0, 1)
        hits, misses = share * count, (1 - share) * count
        low = np.where(hits > 0, special.betaincinv(hits, misses + 1, _TAIL), 0.0)
        high = np.where(misses > 0, special.betaincinv(hits + 1, misses, 1 - _TAIL), 1.0)
        return Estimate(share[()], np.sqrt(share * (1 - share) / count)[()], low[()], high[()])
