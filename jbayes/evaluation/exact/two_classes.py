"""Exact confusion for two normal classes. Each action takes one interval of log p(x|0) - log p(x|1)."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jbayes.arrays import matmul
from jbayes.decision.thresholds import envelope, raw_log_ratio, usable_costs
from jbayes.evaluation.exact import pairs, quadratic_forms
from jbayes.evaluation.exact.logspace import log_masses, normal_tails, safe_sqrt
from jbayes.evaluation.exact.quadratic_forms import QuadraticForm
from jbayes.evaluation.problem import NormalProblem, Normals, Rest
from jbayes.support.linalg import as_eigensystem, cholesky_and_inverse, log_volume, map_matrices


def rule_form(means: Float[Array, "2 d"], whitening: Float[Array, "2 d d"], mean: Array, root: Array) -> QuadraticForm:
    """log p(x|0) - log p(x|1) for x = mean + root z, as a form in z."""
    stacked = jnp.concatenate([jnp.broadcast_to(root, whitening.shape), (mean - means)[..., None]], axis=2)
    white = matmul(whitening, stacked)
    # A difference of squares as a product, so that equal terms cancel exactly.
    product = matmul((white[0] - white[1]).T, white[0] + white[1])
    gram = (product + product.T) / 2
    volumes = log_volume(whitening)
    drift = volumes[0] - volumes[1] - gram[-1, -1] / 2
    matrix = gram[:-1, :-1]
    slopes, basis = as_eigensystem(matrix, *map_matrices(jnp.linalg.eigh, matrix))
    return QuadraticForm(matrix, -gram[:-1, -1], drift, jnp.zeros_like(drift), slopes, basis)


def _is_blind(rule: Normals) -> Bool[Array, ""]:
    """Whether the classes are identical, so that the log-likelihood ratio is 0 everywhere."""
    same_means = (rule.means[0] == rule.means[1]).all()
    return same_means if rule.cov.ndim == 2 else same_means & (rule.cov[0] == rule.cov[1]).all()


class RatioLaw:
    """The law of a rule's log p(x|0) - log p(x|1) in each true normal."""

    def __init__(self, rule: Normals, truth: Normals | None, rest: Rest | None) -> None:
        self.blind = _is_blind(rule) & (rest is None or rest.variances[0] == rest.variances[1])
        self.forms: QuadraticForm | None = None
        if rule.cov.ndim == 2:
            self.mean, self.deviation = _linear_moments(rule, truth or rule)
            return
        roots, whitening = rule.factors()
        if truth is None:
            forms = jax.vmap(pairs.ratio_form)(
                *(jnp.stack([each, each[::-1]]) for each in (rule.means, roots, whitening))
            )
            if rest is not None:
                ratios = rest.variances / rest.variances[::-1]
                forms = jax.vmap(QuadraticForm.with_rest, (0, 0, None))(forms, ratios, rest.copies)
            self.forms = jax.vmap(QuadraticForm.times)(forms, jnp.array([-1, 1], roots.dtype))
        else:
            self.forms = jax.vmap(rule_form, (None, None, 0, 0))(rule.means, whitening, truth.means, truth.roots())
        self.mean, self.deviation = jax.vmap(_moments)(lax.stop_gradient(self.forms))

    def log_tails(self, cuts: Float[Array, "K #J"]) -> tuple[Float[Array, "K J"], Float[Array, "K J"]]:
        """For each cut and true normal, the log probabilities of a ratio below the cut and of one that is not."""
        settled = jnp.isinf(cuts) | self.blind
        finite = jnp.broadcast_to(jnp.where(settled, 0, cuts), (len(cuts), len(self.mean)))
        if self.forms is None:
            below, above = normal_tails((finite - self.mean) / jnp.where(self.blind, 1, self.deviation))
        else:
            for_classes = jax.vmap(lambda form, cut: quadratic_forms.log_tails(form.plus(-cut)))
            below, above = jax.vmap(for_classes, (None, 0))(self.forms, finite)
        return (
            jnp.where(settled, jnp.where(cuts > 0, 0, -jnp.inf), below),
            jnp.where(settled, jnp.where(cuts > 0, -jnp.inf, 0), above),
        )


def _moments(form: QuadraticForm) -> tuple[Array, Array]:
    spectrum = form.spectrum()
    return spectrum.mean(spectrum.origin()), jnp.sqrt(spectrum.variance(spectrum.origin()))


def _linear_moments(rule: Normals, truth: Normals) -> tuple[Array, Array]:
    whitening = cholesky_and_inverse(rule.cov)[1]
    white_gap = matmul(whitening, rule.means[0] - rule.means[1])
    if truth is rule:
        squared = (white_gap**2).sum()
        return jnp.stack([squared, -squared]) / 2, jnp.full(2, safe_sqrt(squared))
    weights = matmul(white_gap, whitening)
    offsets = ((truth.means - rule.means[0]) + (truth.means - rule.means[1])) / 2
    return matmul(offsets, weights), safe_sqrt((matmul(weights, truth.roots()) ** 2).sum(-1))


def log_confusion(problem: NormalProblem) -> Float[Array, "A J"]:
    actions, taken, gaps = envelope(problem.priors, problem.loss)
    sides = jnp.log(gaps) + jnp.log(jnp.where(problem.priors > 0, problem.priors, 1))
    cuts = jnp.where(taken[1:], raw_log_ratio(sides[:, 1] - sides[:, 0], problem.calibration), jnp.inf)
    law = RatioLaw(problem.rule, problem.truth, problem.rest)
    masses = log_masses(*law.log_tails(cuts[:, None]))[jnp.argsort(actions)]
    # Identical classes may sit exactly on a cut, where the tie goes to the first action.
    loss, allowed = usable_costs(problem.priors, problem.loss)
    odds = problem.priors * (1 if problem.calibration is None else jax.nn.softmax(problem.calibration.offsets))
    chosen = jnp.arange(len(loss)) == jnp.where(allowed, (loss * odds).sum(1), jnp.inf).argmin()
    return jnp.where(law.blind, jnp.where(chosen[:, None], 0, -jnp.inf), masses)
