"""p(e) of pairs of classes that share a covariance, from their squared distances, (R, ...), and priors, (2, R)."""

import functools
import math
from typing import Any

import jax.scipy.special
import numpy as np
import scipy.special

from jbayes.arrays import AnyArray, namespace

# Stands for 0, where the threshold between two classes would be 0 / 0.
_LEAST_DISTANCE = 1e-30
_DEGREE = 8
# Q(x) exp(x^2 / 2) is close to a polynomial in 1 / (1 + _RATE x), for all x from 0.
_RATE = 0.3


def special(xp: Any) -> Any:
    return scipy.special if xp is np else jax.scipy.special


def log_pair_errors(distance: AnyArray, priors: AnyArray) -> AnyArray:
    """The logarithms of each pair's two terms of p(e), (2R, ...)."""
    xp = namespace(distance, priors)
    precise = {} if xp is np else {"series_order": 8}
    terms = [xp.log(prior) + special(xp).log_ndtr(-cut, **precise) for prior, cut in _cuts(xp, distance, priors)]
    return xp.concatenate(terms)


def least_pair_error(xp: Any, distance: AnyArray, priors: AnyArray) -> AnyArray:
    """No more than each pair's p(e), and within about 1e-5 of it, at half the cost of two error functions.

    At the Bayes threshold the two weighted densities are equal, so one exponential serves both tails.
    """
    (_, far), (prior, near) = _cuts(xp, distance, priors)
    coefficients, error = _scaled_tail()
    first, second = 1 + _RATE * far, 1 + _RATE * abs(near)
    inverse = 1 / (first * second)
    far_tail, near_tail = (
        functools.reduce(lambda total, coefficient: total * t + coefficient, coefficients) * t
        for t in (second * inverse, first * inverse)
    )
    tails = xp.exp(-0.5 * near * near) * (far_tail + xp.where(near < 0, -near_tail, near_tail))
    return prior * (1 - 4 * error) * xp.where(near < 0, 1 + tails, tails)


def _cuts(xp: Any, distance: AnyArray, priors: AnyArray) -> list[tuple[AnyArray, AnyArray]]:
    """For the likelier class and then the other: its prior, and the deviations from its mean to the threshold."""
    first, second = priors.reshape(2, -1, *[1] * (distance.ndim - 1))
    first, second = xp.maximum(first, second), xp.minimum(first, second)
    distance = distance + _LEAST_DISTANCE
    odds, inverse = xp.log(first / second), 1 / xp.sqrt(distance)
    return [(first, (0.5 * distance + odds) * inverse), (second, (0.5 * distance - odds) * inverse)]


@functools.cache
def _scaled_tail() -> tuple[list[float], float]:
    """The polynomial's coefficients, highest first, and its greatest relative error."""

    def exact(t: np.ndarray) -> np.ndarray:
        return scipy.special.erfcx((1 / t - 1) / _RATE / math.sqrt(2)) / (2 * t)

    fitted = np.polynomial.Chebyshev.interpolate(exact, _DEGREE, domain=[0, 1]).convert(kind=np.polynomial.Polynomial)
    grid = np.linspace(1e-9, 1, 2000)
    return fitted.coef[::-1].tolist(), float(abs(fitted(grid) / exact(grid) - 1).max())
