"""A model and the truth that it is judged against, as bare arrays, so that names cause no recompilation."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jbayes.arrays import AnyArray, cast, is_float, safe_log, traced_dtype
from jbayes.decision.classifier import Classifier
from jbayes.decision.policy import Calibration
from jbayes.densities.family import Family, check_not_stacked
from jbayes.engine.compilation import compiler_options, quick_compilation
from jbayes.engine.plan import use_cpu
from jbayes.engine.workers import in_float64
from jbayes.pytree import is_traced
from jbayes.support.labels import listing
from jbayes.support.linalg import cholesky_and_inverse
from jbayes.support.meshes import with_auto_axes


class Normals(NamedTuple):
    """Normal classes. `cov` is (d, d) and shared, or (C, d, d)."""

    means: Float[AnyArray, "C d"]
    cov: Float[AnyArray, "... d d"]

    def factors(self) -> tuple[Float[jax.Array, "C d d"], ...]:
        """Each class's Cholesky factor, and its inverse."""
        return tuple(
            jnp.broadcast_to(each, (*self.means.shape, self.means.shape[1])) for each in cholesky_and_inverse(self.cov)
        )

    def roots(self) -> Float[jax.Array, "C d d"]:
        return self.factors()[0]

    def compact(self) -> "Normals":
        """With one covariance, if those of the classes are known to be equal."""
        equal = self.cov.ndim == 3 and not is_traced(self.cov) and (self.cov == self.cov[0]).all()
        return Normals(self.means, self.cov[0]) if equal else self

    def pick(self, classes: AnyArray) -> "Normals":
        return Normals(self.means[classes], self.cov if self.cov.ndim == 2 else self.cov[classes])


class Rest(NamedTuple):
    """`copies` more features outside a low-rank problem's span: independent, of mean 0 and one variance in a class."""

    variances: Float[AnyArray, " C"]
    copies: AnyArray


class Mixing(NamedTuple):
    """True classes that are mixtures of normal components, which are listed class by class."""

    owners: Int[AnyArray, " J"]
    weights: Float[AnyArray, " J"]

    def log_mean(self, logs: Float[jax.Array, "... J"], n_classes: int) -> Float[jax.Array, "... C"]:
        """Each class's log probability, from those of its components. A weight of 0 keeps its derivative."""
        present = jax.lax.stop_gradient(jnp.where(self.weights > 0, logs, -jnp.inf))
        peaks = jax.ops.segment_max(present.T, self.owners, n_classes).T
        peaks = jnp.where(peaks == -jnp.inf, 0, peaks)
        scaled = jnp.exp(jnp.minimum(logs - peaks[..., self.owners], 0.9 * math.log(jnp.finfo(logs.dtype).max)))
        return safe_log(jax.ops.segment_sum((self.weights * scaled).T, self.owners, n_classes).T) + peaks


class NormalProblem(NamedTuple):
    """The rule's classes, priors and loss, and the truth's. `truth` is None if the rule's own classes are true."""

    rule: Normals
    priors: Float[AnyArray, " C"]
    loss: Float[AnyArray, "A C"]
    truth: Normals | None
    true_priors: Float[AnyArray, " C"]
    calibration: Calibration | None
    # Only for two classes with no other `truth`.
    rest: Rest | None = None
    # If given, `truth` holds the components.
    mixing: Mixing | None = None

    def shares(self) -> Float[jax.Array, " J"]:
        """Each true normal's share of all rows."""
        return self.true_priors if self.mixing is None else self.true_priors[self.mixing.owners] * self.mixing.weights

    def by_class(self, logs: Float[jax.Array, "... J"]) -> Float[jax.Array, "... C"]:
        """Log probabilities in each true class, from those in each true normal."""
        return logs if self.mixing is None else self.mixing.log_mean(logs, len(self.true_priors))

    def heights(self) -> Float[jax.Array, " C"]:
        """What the rule adds to each log density before it takes the greatest, under 0-1 loss."""
        temperature, offsets = self.calibration or (1, 0)
        return jnp.where(
            self.priors == 0, -jnp.inf, temperature * (jnp.log(self.priors + (self.priors == 0)) + offsets)
        )


def are_gaussian(model: Classifier, truth: Classifier | None = None) -> bool:
    return all(each.family.as_gaussian() is not None for each in (model, truth or model))


def normals_of(model: Classifier) -> Normals:
    return normals_in(model.family)


def normals_in(family: Family) -> Normals:
    density = family.as_gaussian().to_gaussian()
    check_not_stacked(density.means, 2, "means")
    check_not_stacked(density.cov, 2 if density.shared else 3, "cov")
    return Normals(density.means, density.cov)


def priors_of(model: Classifier) -> Float[AnyArray, " C"]:
    check_not_stacked(model.priors, 1, "priors")
    priors = model.priors if is_traced(model.priors) else np.asarray(model.priors, np.float64)
    return priors / priors.sum()


def loss_of(model: Classifier) -> Float[AnyArray, "A C"]:
    check_not_stacked(model.loss, 2, "loss")
    check_not_stacked(model.reject_cost, 0, "reject_cost")
    return model.loss_matrix


def at_real_costs(model: Classifier) -> Classifier:
    """The model whose loss a report counts. A budget's rule decides by a higher one."""
    if model.budget is None or model.budget.cost is None:
        return model
    model._require_fixed_policy()
    return model.replace(budget=None)


def normal_problem(model: Classifier, truth: Classifier | None) -> NormalProblem:
    true_normals = None if truth is None or truth.density is model.density else normals_of(truth)
    rule = normals_of(model), priors_of(model), loss_of(model)
    return NormalProblem(*rule, true_normals, priors_of(truth or model), model.calibration)


def check_models(model: Classifier, truth: Classifier | None = None) -> None:
    for name, value in (("model", model), ("truth", model if truth is None else truth)):
        if not isinstance(value, Classifier):
            raise ValueError(f"{name} is a {type(value).__name__}, but must be a Classifier: jb.Classifier(density)")
    if truth is None:
        return
    if truth.classes != model.classes:
        raise ValueError(
            f"truth has the classes {listing(truth.classes)} and the model {listing(model.classes)}: they must "
            "match, in order. Pass classes= when fitting, or rename them with replace(classes=...)"
        )
    named = truth.features is not None and model.features is not None
    if truth.n_features != model.n_features or (named and truth.features != model.features):
        theirs, ours = (listing(each.features) if named else each.n_features for each in (truth, model))  # type: ignore[arg-type]
        raise ValueError(
            f"truth and the model have different features ({theirs} against {ours}): "
            "they must match, in order. Pick the model's with truth.subset(...)"
        )
    for index, pair in enumerate(zip(truth.family.levels, model.family.levels, strict=True)):
        # Arrays hold a text level's index, which means another level in a different list.
        if pair[0] != pair[1] and any(isinstance(level, str) for levels in pair for level in levels or ()):
            raise ValueError(f"feature {index} has levels {pair[0]} in truth, and must not have {pair[1]} in the model")


def working_dtype(*trees: Any) -> np.dtype:
    """float64 for concrete values, else the caller's precision."""
    return traced_dtype(*filter(is_float, jax.tree.leaves(trees))) if is_traced(trees) else np.dtype(np.float64)


def float64_or_traced(
    function: Callable[..., Any], *arguments: Any, static: tuple[Any, ...] = (), heavy: bool = False
) -> Any:
    """`function(*static, *arguments)`: in float64 and as NumPy if they are concrete, else in the caller's trace.

    Unless the work is `heavy`, it is compiled quickly rather than well.
    """
    arguments = cast(arguments, working_dtype(arguments))
    if is_traced(arguments):
        return with_auto_axes(functools.partial(function, *static), *arguments)
    with use_cpu():
        options = compiler_options() if heavy else quick_compilation()
        compiled = _compiled(function, static, tuple(options.items()))
        return in_float64(lambda: jax.tree.map(lambda leaf: np.array(leaf)[()], compiled(*arguments)))


@functools.cache
def _compiled(function: Callable[..., Any], static: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    return jax.jit(functools.partial(function, *static), compiler_options=dict(options))
