"""Error and risk, exactly."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jbayes.arrays import AnyArray, matmul, safe_log
from jbayes.decision.classifier import Classifier
from jbayes.densities.discrete import NoExactFormError
from jbayes.evaluation.exact import enumerated, pairs
from jbayes.evaluation.exact.methods import Method, Solver, choose
from jbayes.evaluation.exact.rounding import nan_if, nan_if_nearly_singular, refusing_nan
from jbayes.evaluation.problem import NormalProblem, at_real_costs, check_models, float64_or_traced, loss_of, priors_of
from jbayes.evaluation.reduction import as_seen, exact_problem
from jbayes.evaluation.report import Report, log_error_of, wrong_cells
from jbayes.pytree import is_traced
from jbayes.support.linalg import cholesky_and_inverse
from jbayes.support.reprs import brief


@brief
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Analysis(Report[AnyArray]):
    """A `Report` of exact numbers, from `analyze`.

    Attributes:
        log_error: the natural logarithm of `error`, which goes on where that underflows. For a rule that needs
            quadrature in a plane it is NaN from there on.

    Examples:
        >>> import jbayes as jb
        >>> report = jb.analyze(jb.Classifier(jb.Gaussian([[0.0], [200.0]], [[1.0]])))
        >>> print(report.error, round(report.log_error, 2))
        0.0 -5005.52
    """

    log_error: AnyArray | None


def analyze(model: Classifier, truth: Classifier | None = None) -> Analysis:
    """The exact error, risk and confusion of a model's rule, on its own classes or on those of `truth`.

        P(a|j) = the integral of the true p(x|j) over the region where the rule takes action a

    The other figures follow as in `Report`. Concrete values are worked on in float64. Under `jit`, `vmap` or `grad`
    the precision is the caller's, and what would be refused for its values is NaN.

    Args:
        model: any rule if the true classes are discrete and few enough to enumerate. Else a Gaussian one, perhaps of
            transformed features: with two classes, with one or two features, or with one covariance and means that
            span a plane.
        truth: the model that the rows come from, with the same classes and features. Its densities and priors count,
            and its loss does not. Its classes may also be mixtures of Gaussians.

    Returns:
        An `Analysis`.

    Raises:
        NoExactFormError: for any other problem, for one past the limits of its method, or when rounding would
            spoil the answer.
        ValueError: when the classes or features of `truth` are not the model's.

    Examples:
        >>> import jbayes as jb
        >>> report = jb.analyze(jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), reject_cost=0.2))
        >>> print(f"{report.error:.4f} {report.action_rates[-1]:.4f} {report.risk:.4f}")
        0.0249 0.1248 0.0498
    """
    check_models(model, truth)
    figures = priors_of(truth or model), loss_of(at_real_costs(model)), wrong_cells(model)
    model, truth = as_seen(model, truth)
    if (truth or model).family.offers("support"):
        return float64_or_traced(_analysis, enumerated.log_confusion(model, truth or model), *figures, static=(False,))
    if model.outlier_level is not None:
        raise NoExactFormError(
            "there is no exact form for a rule that rejects outliers: use jb.simulate(key, model, n)"
        )
    method = method_for(model, truth)
    return float64_or_traced(_analysis, method.run(_solved), *figures, static=(method.underflows,))


def method_for(model: Classifier, truth: Classifier | None) -> Method:
    """The exact method for classes that are not discrete."""
    if (problem := exact_problem(model, truth)) is None:
        kinds = " and ".join(sorted({type(each.density).__name__ for each in (model, truth or model)}))
        raise NoExactFormError(f"there is no exact form for {kinds} classes: use jb.simulate(key, model, n)")
    return choose(problem, model.loss)


@functools.partial(jax.jit, static_argnums=0)
def _solved(solve: Solver, problem: NormalProblem) -> Array:
    return problem.by_class(solve(problem))


@functools.partial(jax.jit, static_argnums=0)
def _analysis(
    underflows: bool, log_confusion: Array, priors: Array, loss: Array, wrong: Bool[Array, "A C"] | None
) -> Analysis:
    confusion, log_joint = jnp.exp(log_confusion), log_confusion + safe_log(priors)
    infinite = jnp.isinf(loss)
    risk = (jnp.where(infinite, 0, loss) * priors * confusion).sum()
    log_error = None if wrong is None else log_error_of(priors, jnp.where(wrong, log_confusion, -jnp.inf))
    if underflows and log_error is not None:
        log_error += nan_if(log_error == -jnp.inf, log_error)
    return Analysis(
        error=None if wrong is None else (wrong * priors * confusion).sum(),
        risk=jnp.where((infinite & (log_joint > -jnp.inf)).any(), jnp.inf, risk),
        action_rates=matmul(confusion, priors),
        confusion=confusion,
        log_error=log_error,
    )


def bayes_error(model: Classifier) -> AnyArray:
    """The Bayes error p(e): the least that any classifier can reach on the model's classes.

        p(e) = 1 - integral of max_j P(j) p(x|j)

    For many classes with one covariance it is far quicker than `analyze`, since it needs no confusion matrix.

    Args:
        model: a classifier whose minimum-error rule `analyze` can take. Its loss and calibration play no part.

    Returns:
        A number, which keeps its relative accuracy however small it is, until it underflows.

    Raises:
        NoExactFormError: as for `analyze`.

    Examples:
        >>> import jbayes as jb
        >>> print(f"{jb.bayes_error(jb.Classifier(jb.Gaussian([[0.0], [20.0]], [[1.0]]))):.6e}")
        7.619853e-24
    """
    check_models(model)
    model = model if model.n_classes == 2 and model.outlier_level is None else model.minimum_error()
    if (problem := exact_problem(model)) is None or problem.rest is not None:
        return analyze(model.minimum_error()).error
    if model.n_classes != 2:
        return choose(problem, model.loss, errors_only=True).run(_error)
    (means, cov), priors = problem.rule.compact(), problem.priors
    if cov.ndim == 2 and not is_traced(means, cov, priors) and priors.all():
        # A closed form, for which nothing need be compiled.
        squared = pairs.squared_distance(means, cholesky_and_inverse(cov)[1])
        return refusing_nan(np.exp(pairs.log_linear_error(squared, priors) + nan_if_nearly_singular(cov)))
    return refusing_nan(float64_or_traced(_pair_error, means, cov, priors))


@functools.partial(jax.jit, static_argnums=0)
def _error(solve: Solver, problem: NormalProblem) -> Array:
    chances = jnp.exp(solve(problem))
    if chances.ndim == 2:
        chances = jnp.where(np.eye(len(chances), dtype=bool), 0, chances).sum(0)
    return (problem.true_priors * chances).sum()


@jax.jit
def _pair_error(means: Array, cov: Array, priors: Array) -> Array:
    return jnp.exp(pairs.log_bayes_error(means, cov, priors) + nan_if_nearly_singular(cov))
