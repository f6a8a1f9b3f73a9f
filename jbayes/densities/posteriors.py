"""Another model's probabilities as a density, which gives that model losses, rejection and prior shift."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, parameter, probabilities, require, safe_log
from jbayes.data.frame import refuse_named
from jbayes.data.summary import Needs, Summary
from jbayes.densities.family import Family, ParameterTable, Simplex
from jbayes.densities.fitter import Fitter
from jbayes.densities.registry import register
from jbayes.pytree import is_traced
from jbayes.support.labels import listing

# Another order of the columns must raise the classes' mean probabilities by this much in all to count as meant.
_CLEAR_GAIN = 0.1


class Posteriors(Family):
    """Another model's probabilities as a density, which gives that model losses, rejection and prior shift.

    The C features are its `P(j|x)`, in the order of the classes:

        p(x|j) is proportional to x[j] / training_priors[j]

    Likelihoods are known only up to a factor that the classes share, so there is no sampler. A row with a missing
    cell, or one outside 0 to 1, is invalid.

    Args:
        training_priors: (C,), the class frequencies that the other model was trained on.

    Raises:
        ValueError: when they are not all positive, or do not sum to 1.

    Examples:
        >>> import jbayes as jb
        >>> shifted = jb.Classifier(jb.Posteriors([0.5, 0.5]), priors=[0.9, 0.1])
        >>> shifted.posterior([0.1, 0.9]).round(6)
        array([0.5, 0.5])
    """

    name = "posteriors"
    training_priors: Simplex

    def __init__(self, training_priors: Any) -> None:
        refuse_named(training_priors, "training_priors", "classes")
        priors = parameter(training_priors, "training_priors")
        if priors.ndim != 1 or not priors.size:
            raise ValueError(f"training_priors has shape {priors.shape}, but must have one entry for each class")
        if not is_traced(priors):
            require(priors > 0, priors, "training_priors", "a class that the model has not seen has no probability")
        self.training_priors = probabilities(priors, "training_priors")

    @property
    def n_classes(self) -> int:
        return self.training_priors.shape[-1]

    @property
    def n_features(self) -> int:
        return self.n_classes

    def log_prob(self, x: Float[Array, " C"]) -> Float[Array, " C"]:  # type: ignore[override]
        possible = _is_probability(x).all()
        return jnp.where(possible, safe_log(jnp.where(possible, x, 1)) - jnp.log(self.training_priors), -jnp.inf)

    def parameter_tables(self, names: Sequence[Any]) -> Iterator[ParameterTable]:
        yield "Posteriors", [("column", *map(str, names)), ("training prior", *self.training_priors)]


def _is_probability(x: AnyArray) -> AnyArray:
    # A sum of probabilities may pass 1 by rounding.
    return (x >= 0) & (x <= 1 + 1e-5)


class PosteriorsFitter(Fitter):
    """The training priors are taken to be the class frequencies of these rows."""

    name = "posteriors"

    @property
    def needs(self) -> Needs:
        return Needs(support=(_is_probability, "a probability must be from 0 to 1"))

    def fit(self, summary: Summary) -> Posteriors:
        marginals = summary.marginals
        means, classes, names = marginals.means, marginals.classes, summary.features or range(summary.n_features)
        if len(names) != len(classes):
            raise ValueError(f"there are {len(names)} features, but each of the classes {listing(classes)} needs one")
        # Columns in another order would give confident and wrong decisions.
        order = scipy.optimize.linear_sum_assignment(means, maximize=True)[1]
        if means[np.arange(len(order)), order].sum() > np.trace(means) + _CLEAR_GAIN:
            raise ValueError(
                f"the columns must be in the order of the classes {listing(classes)}, and they seem to be those of "
                f"{listing([names[at] for at in order])}: list the features in that order"
            )
        return Posteriors(marginals.counts / marginals.counts.sum())


register(Posteriors, PosteriorsFitter)
