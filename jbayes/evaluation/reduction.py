"""Sufficient statistics: a rule and its truth in as few features as give the same errors.

Low-rank classes never become (d, d) matrices.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes.arrays import AnyArray, lift, matmul
from jbayes.decision.classifier import Classifier
from jbayes.densities.family import Family
from jbayes.densities.gaussian import Gaussian
from jbayes.densities.general_mixture import Mixture
from jbayes.densities.low_rank import LowRankGaussian
from jbayes.densities.normal.factored import Factored
from jbayes.densities.transforms import Projection, Transform
from jbayes.evaluation.derivatives import no_derivative, no_second_derivative
from jbayes.evaluation.problem import (
    Mixing,
    NormalProblem,
    Normals,
    Rest,
    are_gaussian,
    loss_of,
    normal_problem,
    normals_in,
    priors_of,
)
from jbayes.pytree import is_traced
from jbayes.support.linalg import map_matrices

# Ratios of variances that differ by fewer roundings than this are equal.
_ROUNDINGS = 64
# A true mixture has at most 10,000 components, or fewer of more than 32 features.
_MOST_COMPONENT_NUMBERS, _LEAST_WIDTH = 10_000 * 32**2, 32


def reduced(model: Classifier, truth: Classifier | None = None) -> tuple[Classifier, Classifier | None]:
    """A model and a truth with the same confusion and separability in fewer features, or else the given ones."""
    rule = model.family.as_low_rank()
    if rule is None or model.outlier_level is not None or model.ignored or not 1 < rule.n_classes <= rule.n_features:
        return model, truth
    other = None if _is_own(model, truth) else truth and truth.family
    true_normals = other and _normal_components(other)
    if not rule.shared or (other is not None and true_normals is None):
        return model, truth
    own, true = _discriminant_axes(rule, true_normals)
    return _with_density(model, own), truth and _with_density(truth, _regrouped(other, true) if other else own)


def reduced_classes(model: Classifier) -> Classifier:
    """For what depends only on the classes and their priors."""
    model = as_seen(model if model.outlier_level is None else model.minimum_error())[0]
    return model if model.family.as_low_rank() is None else reduced(model.minimum_error())[0]


def as_seen(model: Classifier, truth: Classifier | None = None) -> tuple[Classifier, Classifier | None]:
    """Both in the variables that the rule sees: with no ignored feature, and transformed where the truth can follow."""
    if model.ignored and (truth or model).family.offers("marginal"):
        seen, used = model.without_ignored(), model.used
        true = truth and (seen.density if _is_own(model, truth) else truth.family.marginal(used))
        model, truth = seen, truth and _with_density(truth, true)
    while model.outlier_level is None and not model.ignored and (rule := model.family.as_transformed()) is not None:
        true = rule.inner if truth is None or _is_own(model, truth) else _transformed(truth.family, rule.transform)
        if true is None:
            break
        model, truth = _with_density(model, rule.inner), truth and _with_density(truth, true)
    return model, truth


def exact_problem(model: Classifier, truth: Classifier | None = None) -> NormalProblem | None:
    """For a normal rule and a truth of normals or their mixtures, in as few features as will do; else None."""
    model, truth = reduced(*as_seen(model, truth))
    rule, policy = model.family.as_low_rank(), (priors_of(model), loss_of(model))
    if rule is not None and _is_own(model, truth) and (spanned := _spanned(rule)):
        return NormalProblem(spanned[0], *policy, None, priors_of(truth or model), model.calibration, spanned[1])
    if are_gaussian(model, truth):
        return normal_problem(model, truth)
    mixture = truth and are_gaussian(model) and truth.family.as_mixture()
    if not (truth and mixture) or mixture.inner.as_gaussian() is None:
        return None
    if mixture.inner.n_classes * max(model.n_features, _LEAST_WIDTH) ** 2 > _MOST_COMPONENT_NUMBERS:
        return None
    xp, *weights = lift(*mixture.weights)
    owners = np.repeat(np.arange(len(weights), dtype=np.int32), list(map(len, weights)))
    problem = normal_problem(model, None)._replace(true_priors=priors_of(truth))
    return problem._replace(truth=normals_in(mixture.inner), mixing=Mixing(owners, xp.concatenate(weights)))


def _is_own(model: Classifier, truth: Classifier | None) -> bool:
    return truth is None or truth.density is model.density


def _with_density(model: Classifier, density: Any) -> Classifier:
    return model.replace(density=density, features=None, ignored=(), missing_shares=None)


def _normal_components(family: Family) -> Any:
    """The normal classes of a density, or the normal components of a mixture, in their most compact form; or None."""
    family = family if (mixture := family.as_mixture()) is None else mixture.inner
    return family.as_low_rank() or family.as_gaussian()


def _regrouped(family: Family, components: Gaussian) -> Family:
    """The density, with others in place of its `_normal_components`."""
    return components if (mixture := family.as_mixture()) is None else Mixture(mixture.weights, components)


def _transformed(family: Family, transform: Transform) -> Family | None:
    """The density of the transformed rows, if it is known."""
    if (own := family.as_transformed()) is not None:
        pairs = zip(jax.tree.leaves(own.transform), jax.tree.leaves(transform), strict=False)
        alike = len({jax.tree.structure(own.transform), jax.tree.structure(transform)}) == 1
        if alike and all(a is b or (not is_traced(a, b) and np.array_equal(a, b)) for a, b in pairs):
            return own.inner
    if not isinstance(transform, Projection) or (normals := _normal_components(family)) is None:
        return None
    return _regrouped(
        family, Gaussian(matmul(normals.means, transform.matrix), Factored.covariances(normals).along(transform.matrix))
    )


def _spanned(rule: LowRankGaussian) -> tuple[Normals, Rest] | None:
    """Two classes whose variances are in proportion, as a fit's are: in the span of their factors, and outside it."""
    if rule.traced or rule.shared or rule.n_classes != 2:
        return None
    rank, ratios = rule.factors.shape[2], rule.variances[1] / rule.variances[0]
    # A feature with the same independent law in both classes plays no part.
    used = rule.factors.any((0, 2)) | (rule.means[0] != rule.means[1]) | (ratios != 1)
    if used.sum() <= 2 * rank + 1 or np.ptp(ratios[used]) > _ROUNDINGS * np.finfo(float).eps * ratios[used].max():
        return None
    columns = np.column_stack([*rule.factors, rule.means[1] - rule.means[0]]) / np.sqrt(rule.variances[0, :, None])
    inside, variances = np.asarray(np.linalg.qr(columns, mode="r")), np.array([1, ratios[used].mean()])
    factors = np.stack([inside[:, :rank], inside[:, rank:-1]])
    cov = factors @ factors.mT + variances[:, None, None] * np.eye(len(inside))
    return Normals(np.outer([0, 1], inside[:, -1]), cov), Rest(variances, float(used.sum() - len(inside)))


def _discriminant_axes(rule: LowRankGaussian, truth: Any) -> tuple[Gaussian, Gaussian]:
    """With one covariance, the rule sees a row only through C - 1 linear functions: inv(cov) times the means' gaps."""
    gaps, precision = rule.means - rule.means[0], rule.precision()
    weights, scales, loadings = precision.split(gaps[None, 1:])[1][0].T, precision.scales[0].T, precision.loadings[0]
    if is_traced(weights):
        basis, inverse, dependent = map_matrices(
            lambda both: _white_basis(jnp, *jnp.split(both, [len(gaps) - 1], 1)), jnp.hstack([weights, loadings])
        )
        # The basis follows the weights, unless some of them add no direction. A rule's own error is stationary in it.
        basis += matmul(weights - lax.stop_gradient(weights), inverse) + no_second_derivative(weights, dependent)
        true_basis = basis + no_derivative(weights, dependent)
    else:
        basis = true_basis = _white_basis(np, weights, loadings)[0]

    def along(normals: Any, basis: AnyArray) -> Gaussian:
        return Gaussian(
            matmul(normals.means - rule.means[0], basis * scales), Factored.covariances(normals).along(basis * scales)
        )

    own = along(rule, basis)
    return own, own if truth is None else along(truth, true_basis)


def _white_basis(xp: Any, weights: AnyArray, loadings: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Axes that span the weights, and along which I + loadings loadings' is I; by QR, so that close means keep apart.

    Also the matrix that takes the weights to them, and whether it is 0 because the weights are linearly dependent.
    """
    plain, first = xp.linalg.qr(weights)
    identity = xp.eye(len(first), dtype=first.dtype)
    second = xp.linalg.qr(xp.vstack([identity, matmul(loadings.T, plain)]), "r")
    root = matmul(second, first)
    dependent = (root.diagonal() ** 2 <= xp.finfo(root.dtype).eps * (root**2).sum(0)).any()
    inverse = xp.where(dependent, 0, xp.linalg.inv(xp.where(dependent, identity, root)))
    return matmul(plain, xp.linalg.inv(second)), inverse, dependent
