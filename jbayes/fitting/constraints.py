"""Free parameters for a model, of which every value gives a valid one.

They are changes from the given model in its own units, so all start at 0, one learning rate suits them all, and
weight decay pulls back toward that model.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jbayes.arrays import AnyArray, lift, matmul
from jbayes.decision.classifier import Classifier
from jbayes.densities.adapter import Distribution, constructor_arguments
from jbayes.densities.family import Family, check_not_stacked, holds_densities, map_inner
from jbayes.densities.user import as_family
from jbayes.support.linalg import cholesky_and_inverse

# The most that a logarithm may change, so that no step can underflow a probability or a variance.
_MOST_LOG_CHANGE = 15.0
# Correlations stay this far from 1, in the starting covariance's whitened units.
_JITTER = 1e-4

Build = Callable[[Any], Any]


def _bounded(xp: Any, change: AnyArray, most: float = _MOST_LOG_CHANGE) -> AnyArray:
    return most * xp.tanh(change / most)


def _positive(start: AnyArray, change: AnyArray) -> AnyArray:
    xp, start, change = lift(start, change)
    return start * xp.exp(_bounded(xp, change))


def _simplex(start: AnyArray, change: AnyArray) -> AnyArray:
    odds = _positive(start, change)
    return odds / odds.sum(-1, keepdims=True)


def _probability(start: AnyArray, change: AnyArray) -> AnyArray:
    odds = _positive(start, change)
    return odds / (odds + (1 - start))


def _covariance(start: AnyArray, change: AnyArray) -> AnyArray:
    xp, root, change = lift(cholesky_and_inverse(lift(start)[1])[0], change)
    eye = xp.eye(root.shape[-1], dtype=root.dtype)
    scales = xp.exp(_bounded(xp, xp.diagonal(change, axis1=-2, axis2=-1), _MOST_LOG_CHANGE / 5))
    factor = scales[..., None] * (eye + xp.tril(_bounded(xp, change), -1))
    inner = matmul(factor, factor.mT)
    inner = (inner + _JITTER * inner * eye) / (1 + _JITTER)
    return matmul(matmul(root, inner), root.mT)


TRANSFORMS = {"positive": _positive, "simplex": _simplex, "probability": _probability, "covariance": _covariance}
# What NumPyro and distrax call their parameters. Any other is held fixed.
_MARKS = {
    **dict.fromkeys(["loc", "logits"], "location"),
    **dict.fromkeys(["scale", "scale_diag", "rate", "df", "alpha", "beta"], "positive"),
    **dict.fromkeys(["concentration", "concentration0", "concentration1"], "positive"),
    "probs": "probability",
}


def _free_distribution(part: Any) -> tuple[Any, Build]:
    """A distribution is built again by its constructor, since its leaves may hold values derived from each other."""
    start = constructor_arguments(part)
    inner = {name: _free_distribution(value) for name, value in start.items() if holds_densities(value)}
    kinds = {name: _MARKS[name] for name in start if name in _MARKS}
    if "probs" in kinds and any(word in type(part).__name__ for word in ("Categorical", "Multinomial")):
        kinds["probs"] = "simplex"

    def moved(name: str, change: AnyArray) -> AnyArray:
        if kinds[name] != "location":
            return TRANSFORMS[kinds[name]](start[name], change)
        scale = jnp.asarray(start.get("scale", 1))
        fits = jnp.broadcast_shapes(scale.shape, change.shape) == change.shape
        return start[name] + (scale if fits else scale.mean()) * change

    def build(new: dict[str, Any]) -> Any:
        parts = {name: build_inner(new[name]) for name, (_, build_inner) in inner.items()}
        return type(part)(**start | {name: moved(name, new[name]) for name in kinds} | parts)

    changes = {name: own for name, (own, _) in inner.items()}
    return changes | {name: jnp.zeros(jnp.shape(start[name])) for name in kinds}, build


def _free_adapted(density: Distribution) -> tuple[Any, Build]:
    parts, structure = jax.tree.flatten(density.distribution, is_leaf=lambda part: hasattr(part, "log_prob"))
    changes, builds = zip(*map(_free_distribution, parts), strict=True)
    return list(changes), lambda new: Distribution(jax.tree.unflatten(structure, map(operator.call, builds, new)))


def _free_density(density: Any) -> tuple[Any, Build]:
    if not isinstance(density, Family):
        # Nothing is known of a user's leaves, so they are taken to be free already.
        return as_family(density), lambda new: new.unwrapped
    if isinstance(density, Distribution):
        return _free_adapted(density)
    start, kinds = density.arguments(), density.constraints
    inner = {name: value for name, value in start.items() if holds_densities(value)}

    def transform(kind: str) -> Callable[[AnyArray, AnyArray], AnyArray]:
        scales: Any = getattr(density, "deviations", lambda: 1)
        return TRANSFORMS[kind] if kind != "location" else lambda start, change: start + scales() * change

    def build(new: dict[str, Any]) -> Family:
        moved = {name: jax.tree.map(transform(kind), start[name], new[name]) for name, kind in kinds.items()}
        parts = {name: map_inner(lambda old, own: _free_density(old)[1](own), inner[name], new[name]) for name in inner}
        return type(density)(**start | moved | parts)

    changes = {name: map_inner(lambda part: _free_density(part)[0], value) for name, value in inner.items()}
    return changes | {name: jax.tree.map(jnp.zeros_like, start[name]) for name in kinds}, build


def unconstrain(model: Classifier) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Classifier]]:
    """Free parameters for a model, for a training loop of your own. Every value of them gives a valid model.

    Covariances stay positive definite and probabilities stay probabilities, with zeros still zero. The loss is held
    fixed. A built-in density's parameters are changes from the given model, so all start at 0.

    Args:
        model: the start.

    Returns:
        `params, build`: a pytree for any optax optimiser, and the differentiable function from it to a `Classifier`.

    Raises:
        ValueError: when the model is a stack of models.

    Examples:
        >>> import jbayes as jb
        >>> params, build = jb.unconstrain(jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), priors=[0.4, 0.6]))
        >>> build(params).priors
        array([0.4, 0.6])
    """
    check_not_stacked(model.priors, 1, "priors")
    density, build_density = _free_density(model.density)

    def build(params: dict[str, Any]) -> Classifier:
        return model.replace(density=build_density(params["density"]), priors=_simplex(model.priors, params["priors"]))

    return {"density": density, "priors": jnp.zeros_like(model.priors)}, build
