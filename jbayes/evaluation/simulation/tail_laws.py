"""The tail of a normal class past its boundary with another: a bound on its chance, and a law that draws rows there.

With L = log p(x|i) - log p(x|j) under the rule, a row of class j passes where its excess, e = L + level, is 0 or more.
Each law has the density p(x|j) shape(slope e) / chance, whose shape is at least 1 where e >= 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jbayes.arrays import AnyArray, matmul
from jbayes.decision.classifier import Classifier
from jbayes.densities.normal.marginals import HALF_LOG_2PI
from jbayes.engine.primitives import quick_log
from jbayes.evaluation.exact import quadratic_forms
from jbayes.evaluation.exact.two_classes import rule_form
from jbayes.pytree import is_traced
from jbayes.support.linalg import log_volume, map_matrices

# A tilt may move L this many deviations. Further out the weights would be rounding noise.
_MOST_DEVIATIONS = 1e3
# A half-space is widened by this many epsilons of the scores, so that rounding leaves no error outside it.
_MARGIN = 4
# Up to this many features, eliminating for all pairs at once is quicker than a call to LAPACK for each.
_MOST_ELIMINATED = 12


class Classes(NamedTuple):
    """Normal classes, with Cholesky factors and their inverses, or only the diagonals. A lone one is shared."""

    means: Float[AnyArray, "C d"]
    roots: Float[AnyArray, "#C d ..."]
    whitening: Float[AnyArray, "#C d ..."]

    @staticmethod
    def of(model: Classifier) -> "Classes":
        gaussian = model.family.as_gaussian()
        roots = gaussian.roots()
        whitening = 1 / roots if roots.ndim == 2 else gaussian.factors()[1].reshape(roots.shape)
        count = 1 if not is_traced(roots) and (roots == roots[0]).all() else len(roots)
        return Classes(gaussian.means, roots[:count], whitening[:count])

    @property
    def diagonal(self) -> bool:
        return self.roots.ndim == 2

    @property
    def shared(self) -> bool:
        return len(self.roots) == 1

    def written_out(self) -> "Classes":
        if not self.diagonal:
            return self
        identity = np.eye(self.means.shape[1], dtype=self.roots.dtype)
        return Classes(self.means, self.roots[..., None] * identity, self.whitening[..., None] * identity)

    def at(self, j: Any) -> tuple[AnyArray, AnyArray, AnyArray]:
        own = 0 if self.shared else j
        return self.means[j], self.roots[own], self.whitening[own]

    def place(self, j: Array, noise: Float[Array, "d T"]) -> Float[Array, "d T"]:
        mean, root, _ = self.at(j)
        return _times(root, noise) + mean[:, None]

    def log_prob(self, j: Array, x: Float[Array, "d T"]) -> Float[Array, " T"]:
        """Up to a constant."""
        mean, _, whitening = self.at(j)
        return _volumes(whitening[None])[0] - (_times(whitening, x - mean[:, None]) ** 2).sum(0) / 2


def _times(factor: AnyArray, columns: AnyArray) -> AnyArray:
    return matmul(factor, columns) if factor.ndim == 2 else factor[:, None] * columns


def _each_times(factors: Array, vectors: Float[Array, "K d"]) -> Float[Array, "K d"]:
    return (factors * vectors[:, None]).sum(2) if factors.ndim == 3 else factors * vectors


def _volumes(whitening: Array) -> Array:
    return log_volume(whitening) if whitening.ndim == 3 else jnp.log(whitening).sum(1)


class Laws(NamedTuple):
    """For each of some rivals, with a chance that is a logarithm. `normals` are means and roots, or None."""

    levels: Array
    chances: Array
    slopes: Array
    normals: Any


class HalfSpaces(NamedTuple):
    """For a rule with one covariance. A row is put past the boundary along the ray that is normal to it.

    If that lies z deviations out, the row's distance t has Rayleigh's density t exp((z² - t²) / 2) from z on. So the
    shape is t / z, the chance is Mills's bound phi(z) / z, and the weights are nearly constant.
    """

    truth: Classes
    # The means of the rule and of the truth, as the rule whitens them, and the gradients of its scores.
    white: Float[AnyArray, "C d"]
    true_white: Float[AnyArray, "C d"]
    weights: Float[AnyArray, "C d"]
    # The gradients with respect to the truth's noise, if it has one covariance.
    loads: Float[AnyArray, "C d"] | None

    @staticmethod
    def of(rule: Classes, truth: Classes) -> "HalfSpaces":
        centre, whitening = rule.means.mean(0), rule.whitening[0]
        white, true_white = (_times(whitening, (each.means - centre).T) for each in (rule, truth))
        weights = _times(whitening.T, white)
        loads = _times(truth.roots[0].T, weights).T if truth.shared else None
        return HalfSpaces(truth, white.T, true_white.T, weights.T, loads)

    @property
    def width(self) -> int:
        return 3 * self.white.shape[1]

    def most_pairs(self, traced: bool) -> int:
        return 1 << (20 if traced else 22)

    def _normals(self, j: Array, rivals: Any) -> Float[Array, "d K"]:
        if self.loads is not None:
            return (self.loads[rivals] - self.loads[j]).T
        return _times(self.truth.roots[j].T, (self.weights[rivals] - self.weights[j]).T)

    def laws(self, j: Array, rivals: Any, levels: Float[Array, "... K"]) -> Laws:
        ours, theirs, centre = self.white[j], self.white[rivals], self.true_white[j]
        mean = ((theirs - ours) * (centre - (theirs + ours) / 2)).sum(1)
        spread = jnp.sqrt((self._normals(j, rivals) ** 2).sum(0))
        size = (theirs**2).sum(1) + (ours**2 + centre**2).sum() + abs(levels) + 100
        levels += _MARGIN * jnp.finfo(levels.dtype).eps * size
        z = -(mean + levels) / spread
        chances = -(z**2) / 2 - quick_log(jnp.clip(z, 1e-30, 1e30)) - HALF_LOG_2PI
        return Laws(levels, jnp.where(z > 0, chances, 0), 1 / (spread * z), None)

    def rival_bounds(self, j: Array) -> Callable[[Array], Array]:
        """Gives the chances of all rivals at any levels."""
        return lambda levels: self.laws(j, slice(None), levels).chances

    def draw(
        self, j: Array, noise: Float[Array, "d T"], spare: Array, rivals: Array, laws: Laws, tilted: Bool[Array, " T"]
    ) -> Float[Array, "d T"]:
        """Rows of class j, or where `tilted` from their own `laws`. `spare` is exponential."""
        normals = self._normals(j, rivals)
        spread = jnp.sqrt((normals**2).sum(0))
        step = jnp.sqrt((laws.slopes * spread) ** -2 + 2 * spare) - (normals * noise).sum(0) / spread
        return self.truth.place(j, noise + normals * jnp.where(tilted, step / spread, 0))

    @staticmethod
    def shapes(scaled: Float[Array, "G K T"]) -> tuple[Float[Array, "G T"], Float[Array, "G T"]]:
        """The sums of the shapes, as a logarithm and a factor."""
        sums = jnp.where(scaled >= 0, 1 + scaled, 0).sum(1)
        return jnp.where(sums > 0, 0, -jnp.inf).astype(sums.dtype), sums


class Quadrics(NamedTuple):
    """For a rule with unequal covariances. The shape is exp(s e), which leaves a normal law, and Chernoff's bound."""

    truth: Classes
    rule: Classes
    precisions: Float[AnyArray, "C d ..."]

    @staticmethod
    def of(rule: Classes, truth: Classes) -> "Quadrics":
        if rule.diagonal and truth.diagonal:
            return Quadrics(truth, rule, rule.whitening**2)
        rule = rule.written_out()
        return Quadrics(truth.written_out(), rule, matmul(rule.whitening.mT, rule.whitening))

    @property
    def width(self) -> int:
        return self.precisions[0].size + 2 * self.precisions.shape[1]

    def most_pairs(self, traced: bool) -> int:
        return min((1 << 24) // self.width, 1 << (18 if self.rule.diagonal else 16))

    def rival_bounds(self, j: Array) -> Callable[[Array], Array]:
        """Chernoff's bound at one s for all rivals, which needs no eigenvectors. With no other truth s is 1/2."""
        (mean, root, whitening), rule = self.truth.at(j), self.rule
        if rule.diagonal:
            excesses, precision = (rule.whitening[j] * root) ** 2, whitening**2
        else:
            ratio, precision = matmul(rule.whitening[j], root), matmul(whitening.T, whitening)
            excesses = map_matrices(jnp.linalg.eigvalsh, matmul(ratio, ratio.T))
        s = jnp.minimum(0.5 / excesses.mean(), 0.9 / excesses.max())
        gaps = mean - rule.means
        pulls = _each_times(self.precisions, gaps)
        scores = _volumes(rule.whitening) - (pulls * gaps).sum(1) / 2
        rest = _gaussian_integrals(precision + s * (self.precisions - self.precisions[j]), s * (pulls - pulls[j]))
        masses = s * (scores - scores[j]) + rest + _volumes(whitening[None])
        return lambda levels: masses + s * levels

    def laws(self, j: Array, rivals: Int[Array, " K"], levels: Float[Array, " K"]) -> Laws:
        both, (mean, root, _) = jnp.stack([rivals, jnp.full_like(rivals, j)], 1), self.truth.at(j)
        tilts = jax.vmap(chernoff_tilts, (0, 0, None, None, 0), 1)
        s, means, roots, masses = (
            each[0] for each in tilts(self.rule.means[both], self.rule.whitening[both], mean, root, levels[:, None])
        )
        return Laws(levels, masses + s * levels, s, (means, roots))

    def draw(self, j: Array, noise: Array, spare: Array, rivals: Array, laws: Laws, tilted: Array) -> Array:
        means, roots = laws.normals
        return jnp.where(tilted, (means + _each_times(roots, noise.T)).T, self.truth.place(j, noise))

    @staticmethod
    def shapes(scaled: Array) -> tuple[Array, Array]:
        top = scaled.max(1)
        return top, jnp.exp(scaled - jnp.where(top > -jnp.inf, top, 0)[:, None]).sum(1)


Boundaries = HalfSpaces | Quadrics


def boundaries_of(rule: Classes, truth: Classes) -> Boundaries:
    if is_traced(rule, truth):
        rule, truth = lax.stop_gradient(jax.tree.map(jnp.asarray, (rule, truth)))
    return (HalfSpaces if rule.shared else Quadrics).of(rule, truth)


def _gaussian_integrals(matrices: Float[Array, "C d ..."], vectors: Float[Array, "C d"]) -> Float[Array, " C"]:
    """(v' inv(M) v - log det M) / 2 for each matrix or diagonal M."""
    if matrices.ndim == 2:
        return (vectors**2 / matrices - jnp.log(matrices)).sum(1) / 2
    if vectors.shape[1] > _MOST_ELIMINATED:
        # The last row of the bordered matrix's factor is the whitened vector.
        corner = jnp.full_like(vectors[:, :1], jnp.finfo(vectors.dtype).max / 4)
        bordered = jnp.block([[matrices, vectors[..., None]], [vectors[:, None], corner[..., None]]])
        roots = map_matrices(lambda each: lax.linalg.cholesky(each, symmetrize_input=False), bordered)
        return (roots[:, -1, :-1] ** 2).sum(1) / 2 - log_volume(roots[:, :-1, :-1])
    matrices, vectors, total = jnp.moveaxis(matrices, 0, -1), vectors.T, jnp.zeros_like(vectors[:, 0])
    while len(vectors):
        pivot, column = matrices[0, 0], matrices[1:, 0] / matrices[0, 0]
        total += (vectors[0] ** 2 / pivot - jnp.log(pivot)) / 2
        matrices, vectors = matrices[1:, 1:] - column[:, None] * matrices[0, 1:], vectors[1:] - column * vectors[0]
    return total


def _spectrum(means: Array, whitening: Array, mean: Array, root: Array) -> tuple[quadratic_forms.Spectrum, Array]:
    """L for x = mean + axes z, in which its terms are independent, and the axes."""
    if root.ndim == 2:
        form = rule_form(means, whitening, mean, root)
        return form.spectrum(), matmul(root, form.basis)
    scales, gaps = whitening * root, whitening * (mean - means)
    terms = scales**2, -scales * gaps, _volumes(whitening) - (gaps**2).sum(1) / 2
    slopes, vector, drift = (each[0] - each[1] for each in terms)
    return quadratic_forms.Spectrum(slopes, vector, drift, jnp.zeros_like(drift), jnp.ones_like(slopes)), root


def chernoff_tilts(means: Array, whitening: Array, mean: Array, root: Array, levels: Array) -> tuple[Array, ...]:
    """For each level: s, the mean and the root of N(mean, root root') times exp(sL), and the log of its mass.

    `means` and `whitening` are the rule's, for the rival and then for the class.
    """
    spectrum, axes = _spectrum(means, whitening, mean, root)
    most = jnp.clip(_MOST_DEVIATIONS / jnp.sqrt(spectrum.variance(spectrum.origin())), 4, _MOST_DEVIATIONS)

    def tilt(level: Array) -> tuple[Array, ...]:
        at, _ = quadratic_forms.saddle(spectrum._replace(drift=spectrum.drift + level), poles=0, most=most)
        centre = at.s * spectrum.vector / at.diagonal
        shift = _times(axes, centre[:, None])[:, 0]
        # The mass is read off the densities at the tilt's mean, where no large terms cancel.
        scores = _volumes(whitening) - (_each_times(whitening, mean - means + shift) ** 2).sum(1) / 2
        log_mass = at.s * (scores[0] - scores[1]) - (centre**2 + jnp.log(at.diagonal)).sum() / 2
        return at.s, mean + shift, axes * lax.rsqrt(at.diagonal), log_mass

    return jax.vmap(tilt)(levels)
