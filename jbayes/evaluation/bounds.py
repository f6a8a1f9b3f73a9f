"""How far apart Gaussian classes are, pair by pair, and the bounds on p(e) that follow."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray
from jbayes.decision.classifier import Classifier
from jbayes.evaluation.exact import pairs
from jbayes.evaluation.exact.batches import map_in_batches
from jbayes.evaluation.exact.logspace import safe_sqrt
from jbayes.evaluation.problem import Normals, are_gaussian, check_models, float64_or_traced, normals_of, priors_of
from jbayes.evaluation.reduction import reduced_classes
from jbayes.support.labels import listing
from jbayes.support.reprs import brief

# The pairs that are worked on at once hold about this many numbers in their covariances.
_BATCH_NUMBERS = 1 << 20


@brief
class ErrorBounds(NamedTuple):
    """Bounds on the Bayes error p(e), from `error_bounds`: `lower <= p(e) <= chernoff <= bhattacharyya`.

    Attributes:
        bhattacharyya: the Bhattacharyya upper bound.
        chernoff: the Chernoff upper bound.
        lower: the lower bound that follows from the Bhattacharyya coefficient.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]))
        >>> bounds = jb.error_bounds(model)
        >>> bool(bounds.lower <= jb.bayes_error(model) <= bounds.chernoff)
        True
    """

    bhattacharyya: AnyArray
    chernoff: AnyArray
    lower: AnyArray


def snr(model: Classifier) -> AnyArray:
    """The signal-to-noise ratio of two Gaussian classes: half the Mahalanobis distance between their means.

        snr = sqrt((m1 - m0)' inv(S) (m1 - m0)) / 2

    Unequal covariances are pooled by the priors. With one covariance and equal priors, p(e) = Q(snr).

    Args:
        model: a classifier of two Gaussian classes.

    Returns:
        A number, which is not in decibels.

    Raises:
        ValueError: when the classes are not Gaussian, or not two.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]))
        >>> float(jb.snr(model))
        1.5
    """
    normals = _checked_normals(model, "snr")
    if model.n_classes != 2:
        raise ValueError(
            f"snr needs two classes, and this model has {model.n_classes}: jb.separability(model) gives each pair's"
        )
    return float64_or_traced(_snr, *normals, priors_of(model))


_snr = jax.jit(pairs.snr)


def separability(model: Classifier, criterion: str = "snr") -> Float[AnyArray, "C C"]:
    """How far apart each pair of Gaussian classes is.

    With `B(s) = -log(integral of p(x|i)^(1 - s) p(x|j)^s)`, the criteria are:

        "mahalanobis"             the distance between the means, with the two covariances pooled by the priors
        "snr"                     half of that
        "bhattacharyya"           B(1/2)
        "chernoff"                the greatest B(s)
        "jeffries_matusita"       2 (1 - exp(-B(1/2))), from 0 to 2
        "kullback_leibler"        the mean of log p(x|i) - log p(x|j) in class i, the row's
        "divergence"              D, the sum of that in both directions
        "transformed_divergence"  2 (1 - exp(-D / 8)), from 0 to 2

    Args:
        model: a classifier of Gaussian classes.
        criterion: one of the names above.

    Returns:
        (C, C), with zeros on the diagonal. It is symmetric, except for "kullback_leibler".

    Raises:
        ValueError: when the classes are not Gaussian, or the criterion is unknown.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[0.0], [2.0], [6.0]], [[1.0]]))
        >>> jb.separability(model, "bhattacharyya").tolist()
        [[0.0, 0.5, 4.5], [0.5, 0.0, 2.0], [4.5, 2.0, 0.0]]
    """
    if not isinstance(criterion, str) or criterion not in pairs.SEPARABILITIES:
        raise ValueError(f"criterion is {criterion!r}, but must be one of {listing(list(pairs.SEPARABILITIES))}")
    normals = _checked_normals(model, "separability")
    return float64_or_traced(_separability, normals, priors_of(model), static=(criterion,))


def error_bounds(model: Classifier) -> ErrorBounds:
    """Bounds on the Bayes error of any number of Gaussian classes.

    For a pair of classes with priors P and Q,

        U(s)          = integral of (P p(x|i))^(1 - s) (Q p(x|j))^s
        bhattacharyya = U(1/2)
        chernoff      = the least U(s)
        lower         = (P + Q - sqrt((P + Q)² - 4 U(1/2)²)) / 2

    The upper bounds add those of all pairs, and stop at 1. The lower one is the greatest of any pair's, or 2 / C times
    their sum if that is more.

    Args:
        model: a classifier of Gaussian classes. Its loss plays no part.

    Returns:
        The three bounds, as `ErrorBounds`.

    Raises:
        ValueError: when the classes are not Gaussian.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]))
        >>> jb.error_bounds(model)
        ErrorBounds(bhattacharyya=0.1623, chernoff=0.1623, lower=0.02708)
    """
    return float64_or_traced(_error_bounds, _checked_normals(model, "error_bounds"), priors_of(model))


def _checked_normals(model: Classifier, name: str) -> Normals:
    check_models(model)
    if not are_gaussian(model := reduced_classes(model)):
        raise ValueError(
            f"{name} needs Gaussian classes, not {type(model.density).__name__}: jb.simulate gives the error of any"
        )
    return normals_of(model)


def _map_pairs(function: Callable[..., Any], normals: Normals, priors: Array, indices: np.ndarray) -> Any:
    def of_pair(pair: AnyArray) -> Any:
        return function(*normals.pick(pair), priors[pair])

    return map_in_batches(of_pair, jnp.asarray(indices), _BATCH_NUMBERS // normals.means.shape[1] ** 2)


@functools.partial(jax.jit, static_argnums=0)
def _separability(criterion: str, normals: Normals, priors: Array) -> Array:
    above = 1 - np.tri(len(priors))
    directed = criterion == "kullback_leibler"
    indices = np.argwhere(above + above.T if directed else above)
    values = _map_pairs(pairs.SEPARABILITIES[criterion], normals, priors, indices)
    table = jnp.zeros(above.shape, values.dtype).at[*indices.T].set(values)
    return table if directed else table + table.T


def _pair_bounds(means: Array, cov: Array, priors: Array) -> ErrorBounds:
    absent = (priors == 0).any()
    priors = jnp.where(absent, 1, priors)

    def bound(s: Array | float) -> Array:
        return jnp.exp((1 - s) * jnp.log(priors[0]) + s * jnp.log(priors[1]) - pairs.chernoff_exponent(means, cov, s))

    halfway, total = bound(0.5), priors.sum()
    best = bound(pairs.chernoff_s(means, cov, priors))
    lower = 2 * halfway**2 / (total + safe_sqrt(total**2 - 4 * halfway**2))
    return ErrorBounds(*(jnp.where(absent, 0, each) for each in (halfway, jnp.minimum(best, halfway), lower)))


@jax.jit
def _error_bounds(normals: Normals, priors: Array) -> ErrorBounds:
    each = _map_pairs(_pair_bounds, normals, priors, np.argwhere(1 - np.tri(len(priors))))
    # At any x a class is the lesser of at most C - 1 pairs, and the losers average C / 2 pairs or fewer.
    lower = jnp.maximum(each.lower.max(initial=0), each.lower.sum() * 2 / len(priors))
    return ErrorBounds(jnp.minimum(each.bhattacharyya.sum(), 1), jnp.minimum(each.chernoff.sum(), 1), lower)
