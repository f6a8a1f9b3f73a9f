"""The proposal for many normal classes. A class's errors lie in the union of its pairwise errors with rival classes.

Each pairwise error has a bound on its chance, as in the union bound, and a law in `tail_laws` that draws rows there.

A row is drawn for one class j, from a mixture g of the class itself and of a law for each rival, whose share follows
its chance. Its weight p(x|j) / g(x) then takes one term for each rival, and has one bound past all their boundaries.
The class's own rows keep the estimate unbiased elsewhere, and the other rivals' chances bound what is there.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, safe_log
from jbayes.decision.classifier import Classifier
from jbayes.decision.policy import Calibration
from jbayes.densities import random_numbers
from jbayes.evaluation.exact.logspace import log_sum
from jbayes.evaluation.problem import float64_or_traced, priors_of
from jbayes.evaluation.simulation.regrets import Costs
from jbayes.evaluation.simulation.sources import Stream
from jbayes.evaluation.simulation.tail_laws import Boundaries, Laws
from jbayes.evaluation.simulation.tilting import normalised
from jbayes.pytree import is_traced

# Of all rows: for each of the error and the risk; evenly for each class's confusions; and evenly for its own rows.
_FIGURE_SHARE, _EVEN_SHARE, _LEAST_SHARE = 0.45, 0.09, 0.01
# Of the rows meant for some rivals, the class's own take this much, and more as the other rivals' chance grows.
_OWN_SHARE = (0.03, 0.5)
# A rival with less than this part of the chance is not drawn toward.
_NEGLIGIBLE = 1e-9
# More rivals are taken while those left out may hold this part of the error or the risk, over the root of the rows.
_MOST_LEFT_OUT = 0.05
_FIRST_RIVALS, _GROWTH = 32, 4
# Up to so many classes, ranking their rivals takes less time than compiling that well.
_MOST_LIGHT_CLASSES = 2048


class Bounds(NamedTuple):
    """For each class and kind of cell. All but `sizes`, which `Costs.sizes` gives, are logarithms.

    Weights are at most `weights`, except on rows that have a probability of at most `uncovered`. They are never more
    than in the last kind. The cells together have a probability of at most `chances`.
    """

    weights: Float[AnyArray, "C G+1"]
    uncovered: Float[AnyArray, "C G+1"]
    chances: Float[AnyArray, "C G+1"]
    sizes: Float[AnyArray, "C 3 G+1"]


class PairwiseProposal(NamedTuple):
    """A source for each class, with K rivals for each kind of cell. A rival that is not used has a level of -inf.

    Over p(x|j), g(x) is exp(terms[j, G]) + sum_gk exp(terms[j, g]) shape(slopes[j, g, k] e).
    """

    shares: Float[AnyArray, " C"]
    terms: Float[AnyArray, "C G+1"]
    boundaries: Boundaries
    rivals: Int[AnyArray, "C G K"]
    # In place of their chances, these have the running sums of their parts of the class's share.
    laws: Laws

    @property
    def n_features(self) -> int:
        return self.boundaries.truth.means.shape[1]

    @property
    def width(self) -> int:
        return self.boundaries.width + 2 * self.rivals[0].size

    def draw(self, stream: Stream, source: Array, rows: Int[Array, " T"]) -> Float[Array, "T d"]:
        noise = random_numbers.normals(stream.seed, rows, self.n_features, self.shares.dtype)
        # The low counters have shared the rows out among the classes.
        spots, spare = random_numbers.uniforms(stream.seed, ~rows.astype(np.uint32), noise.dtype)
        edges = self.laws.chances[source].ravel()
        picks = (edges[:, None] <= spots).sum(0, dtype=np.int32)
        where = source, *jnp.divmod(jnp.minimum(picks, len(edges) - 1), self.rivals.shape[2])
        rivals, laws = jax.tree.map(lambda table: table[where], (self.rivals, self.laws))
        tilted = (picks < len(edges)) & (laws.levels > -jnp.inf)
        spare = -jnp.log(jnp.clip(spare, 2.0**-64, 1))
        return self.boundaries.draw(source, noise, spare, rivals, laws, tilted).T

    def density(self, source: Array, scores: Float[Array, "C T"]) -> tuple[Float[Array, " T"], Float[Array, " T"]]:
        """g(x) / p(x|j) as a logarithm and a factor, from the rule's scores."""
        excess = scores[self.rivals[source]] - scores[source] + self.laws.levels[source][..., None]
        logs, factors = self.boundaries.shapes(self.laws.slopes[source][..., None] * excess)
        logs, own = logs + self.terms[source, :-1, None], self.terms[source, -1]
        top = jnp.maximum(logs.max(0), own)
        return top, (factors * jnp.exp(logs - top)).sum(0) + jnp.exp(own - top)


class _Problem(NamedTuple):
    boundaries: Boundaries
    costs: Costs
    priors: AnyArray
    true_priors: AnyArray
    calibration: Calibration | None


def pairwise_proposal(
    model: Classifier, truth: Classifier | None, boundaries: Boundaries, costs: Costs, n: int
) -> tuple[PairwiseProposal, Bounds]:
    """A trace takes as many rivals as there is room for. Otherwise their number follows what `n` rows can show."""
    problem = _Problem(boundaries, costs, priors_of(model), priors_of(truth or model), model.calibration)
    traced, n_classes = is_traced(problem), model.n_classes
    most = min(max(boundaries.most_pairs(traced) // (n_classes * costs.n_kinds), 1), n_classes - 1)
    count = most if traced or most <= 2 * max(_FIRST_RIVALS, model.n_features) else _FIRST_RIVALS
    while True:
        shares, terms, rivals, laws, bounds, left_out = float64_or_traced(
            _plan, problem, static=(count,), heavy=n_classes > _MOST_LIGHT_CLASSES
        )
        if count == most or not (left_out > np.log(_MOST_LEFT_OUT / n**0.5)).any():
            break
        count = min(_GROWTH * count, most)
    if not traced:
        # Few lengths are compiled.
        needed = np.flatnonzero((laws.levels > -np.inf).any((0, 1))).max(initial=0)
        rivals, laws = jax.tree.map(lambda table: table[:, :, : 1 << int(needed).bit_length()].copy(), (rivals, laws))
    return PairwiseProposal(shares, terms, boundaries, rivals, laws), bounds


def _nearest(problem: _Problem, log_priors: Array, count: int, j: Array) -> tuple[Array, Laws, Array, Array]:
    """Class j's `count` likeliest rivals of each kind, their laws, the chance of all others, and its `sizes`."""
    boundaries, costs, priors, _, calibration = problem
    rival_bounds, others = boundaries.rival_bounds(j), (jnp.arange(len(priors)) != j) & (priors > 0)

    def on_ratios(levels: Array) -> Array:
        levels = levels + log_priors - log_priors[j]
        if calibration is not None:
            levels = calibration.temperature * (levels + calibration.offsets - calibration.offsets[j])
        return jnp.where(jnp.isfinite(levels), levels, 0)

    def known(chances: Array, levels: Array) -> Array:
        return jnp.where(levels == -jnp.inf, -jnp.inf, jnp.where(jnp.isnan(chances) | jnp.isinf(levels), 0, chances))

    if costs.plain:
        levels = jnp.where(others & costs.possible[j], jnp.zeros_like(priors), -jnp.inf)[None]
    else:
        # Parts that follow this power of the chances give about their least sum.
        near = jnp.where(
            others, jnp.minimum(jnp.nan_to_num(rival_bounds(on_ratios(jnp.zeros_like(priors)))), 0), -jnp.inf
        )
        levels = costs.levels(j, others * (normalised(near[None] * (2 / 3))[0] + 0.1 / len(priors)))
    chances = known(rival_bounds(on_ratios(levels)), levels)
    rivals = lax.top_k(chances.astype(np.float32), count)[1]
    kinds = jnp.arange(len(rivals))[:, None]
    flat = boundaries.laws(j, rivals.ravel(), on_ratios(levels)[kinds, rivals].ravel())
    laws = jax.tree.map(lambda leaf: leaf.reshape(*rivals.shape, *leaf.shape[1:]), flat)
    laws = laws._replace(chances=jnp.minimum(known(laws.chances, levels[kinds, rivals]), 0))
    return rivals, laws, log_sum(jnp.minimum(chances.at[kinds, rivals].set(-jnp.inf), 0), 1), costs.sizes(j)


@functools.partial(jax.jit, static_argnums=0)
def _plan(count: int, problem: _Problem) -> tuple[Any, ...]:
    problem = lax.stop_gradient(problem)
    n_classes = len(problem.priors)
    classes = jnp.arange(n_classes, dtype=np.int32)
    rivals, laws, uncovered, sizes = lax.map(
        functools.partial(_nearest, problem, safe_log(problem.priors), count), classes
    )

    # Where the chances add up to 1, the class's own rows do better than the rivals' laws.
    whole = log_sum(laws.chances, 2)
    tilted = (whole < 0) & (whole > -jnp.inf)
    used = tilted[..., None] & (laws.chances >= whole[..., None] + np.log(_NEGLIGIBLE).item())
    uncovered = jnp.logaddexp(uncovered, log_sum(jnp.where(used, -jnp.inf, laws.chances), 2))
    total = log_sum(jnp.where(used, laws.chances, -jnp.inf), 2)

    def padded(table: Array, last: float) -> Array:
        return jnp.pad(table, ((0, 0), (0, 1)), constant_values=last)

    chances, needs = (padded(jnp.minimum(each, 0), 0) for each in (jnp.logaddexp(total, uncovered), whole))
    uncovered = padded(jnp.where(tilted, uncovered, -jnp.inf), -np.inf)
    stakes = jnp.moveaxis(safe_log(sizes[:, :2] * problem.true_priors[:, None, None]), 1, 0)
    left_out = log_sum((stakes + uncovered).reshape(2, -1), 1) - log_sum((stakes + needs).reshape(2, -1), 1)
    evenly = normalised(jnp.where(needs > -jnp.inf, safe_log(sizes[:, 2]), -jnp.inf))
    shares = _FIGURE_SHARE * normalised(stakes + needs).sum(0) + _EVEN_SHARE / n_classes * evenly
    kept = padded(jnp.where(tilted, jnp.clip(10 * jnp.exp(uncovered[:, :-1] / 2), *_OWN_SHARE), 1), 1)
    own = (shares * kept).sum(1) + _LEAST_SHARE / n_classes
    shares = jnp.column_stack([(shares * (1 - kept))[:, :-1], own]) / (shares.sum() + _LEAST_SHARE)

    total = jnp.where(tilted, total, 0)
    terms, class_shares = jnp.log(shares) - padded(total, 0), shares.sum(1)
    parts = jnp.where(used, jnp.exp(laws.chances - total[..., None]), 0) * (shares.T[:-1] / class_shares).T[..., None]
    edges = jnp.cumsum(parts.reshape(n_classes, -1), 1).reshape(parts.shape)
    laws = Laws(jnp.where(used, laws.levels, -jnp.inf), edges, jnp.where(used, laws.slopes, 1), laws.normals)
    bounds = Bounds(-jnp.maximum(terms, terms[:, -1:]), uncovered, chances, sizes)
    return class_shares, terms, rivals, laws, bounds, left_out
