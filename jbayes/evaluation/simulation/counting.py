"""Plain Monte Carlo: draw labelled rows, sort each into a cell, and count."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jbayes.arrays import AnyArray, cast
from jbayes.decision.classifier import Classifier
from jbayes.decision.inference import Factors, factors_of
from jbayes.decision.outputs import Posterior
from jbayes.decision.policy import REJECT
from jbayes.decision.rule import INVALID, MatrixRule, check_level_in, reject_outliers
from jbayes.evaluation.counts import Counts
from jbayes.evaluation.problem import at_real_costs, loss_of, priors_of
from jbayes.evaluation.report import Estimate, action_rates, confusion, counted_mean, wrong_cells
from jbayes.evaluation.simulation import tallies
from jbayes.evaluation.simulation.sources import NormalSources, Sources, Stream, class_sources
from jbayes.pytree import Pytree, Static
from jbayes.support.labels import Label

# A loss that is traced, or has ties, may need a logarithm for each cell. Past so many classes, only such tiles take it.
_MOST_ALWAYS_IN_LOGS = 32
# On a CPU each class then has a program, which holds a copy of the model.
_MOST_FUSED_CLASSES = 32

# Gives each row's cell, from its posterior, its true class and the experiment's settings. Without one, the
# cell is the decision.
Sorter = Callable[[Posterior, Array, Any], Int[Array, " T"]]


def _decision(posterior: Posterior) -> Int[Array, " T"]:
    rule, odds = posterior.rule, lax.stop_gradient((posterior.odds, posterior.log_odds))
    if len(odds[0]) <= _MOST_ALWAYS_IN_LOGS or not isinstance(rule, MatrixRule) or rule.plain:
        return posterior.decision()
    quick = rule.decide(*odds, rechecked=True)
    return lax.cond((quick == INVALID).any(), lambda: lax.stop_gradient(rule).decide(*odds), lambda: quick)


class Deciding(Pytree):
    """A model's rule, for drawn rows. `needed` names outputs that the experiment wants besides the decision."""

    factors: Factors
    outlier_level: AnyArray | None
    actions: Static[tuple[Label, ...]]
    used: Static[tuple[int, ...] | None]

    def __init__(self, model: Classifier, dtype: np.dtype, *needed: str) -> None:
        self.used = tuple(model.used.tolist()) if model.ignored else None
        model = model.without_ignored() if self.used else model
        outputs = frozenset(["decision", *needed, *["typicality"] * (model.outlier_level is not None)])
        check_level_in(dtype, model.outlier_level)
        self.factors, self.outlier_level = factors_of(model, outputs, dtype), cast(model.outlier_level, dtype)
        # Names would cause recompilation, and only the reject action's place matters.
        self.actions = tuple(action if action == REJECT else "" for action in model.actions)

    def __call__(self, x: Float[Array, "T d"]) -> tuple[Posterior, Int[Array, " T"], Bool[Array, " T"]]:
        """The rows' posteriors and decisions, and which rows have one."""
        kernel, level = self.factors.kernel, self.outlier_level
        x = x[:, np.array(self.used)] if self.used else x
        posterior = self.factors.posterior(kernel(x), None if level is None else kernel.tails(x))
        decision, valid = _decision(posterior), jnp.isfinite(posterior.peak)
        if level is not None:
            decision = reject_outliers(decision, posterior.typicality(), level, self.actions)
            valid &= decision != INVALID
        return posterior, decision, valid


def check_all_valid(n_invalid: float) -> None:
    if n_invalid:
        raise ValueError(
            f"{n_invalid:,.0f} simulated row(s) are impossible under every class of the model, or not finite, so "
            "the rule takes no action on them: fit the model with smoothing, or correct the truth's sampler"
        )


class Counting(Pytree):
    """Its sums are the rows of each cell and true class, (n_cells, C) or `listed`, and those with no posterior."""

    sources: Sources
    rule: Deciding
    settings: Any
    sorter: Static[Sorter | None]
    n_cells: Static[int]
    listed: Static[bool]

    def __init__(
        self,
        model: Classifier,
        truth: Classifier | None,
        dtype: np.dtype,
        sorter: Sorter | None,
        n_cells: int,
        settings: Any = None,
        listed: bool = False,
    ) -> None:
        sources, settings = cast((class_sources(truth or model), settings), dtype)
        self.sources, self.rule, self.settings = sources, Deciding(model, dtype), settings
        self.sorter, self.n_cells, self.listed = sorter, n_cells, listed

    @property
    def width(self) -> int:
        return self.rule.factors.width + 2 * self.sources.n_features

    def no_sums(self) -> tuple[Any, Array]:
        shape, dtype = (self.n_cells, len(self.sources.shares)), self.sources.shares.dtype
        return tallies.no_rows(shape, dtype, True) if self.listed else jnp.zeros(shape, dtype), jnp.zeros((), dtype)

    def cells(self, x: Float[Array, "T d"], labels: Int[Array, " T"]) -> Int[Array, " T"]:
        """Each row's cell, or `n_cells` if it has no posterior."""
        posterior, decision, valid = self.rule(x)
        cells = decision if self.sorter is None else self.sorter(posterior, labels, self.settings)
        return jnp.where(valid, cells, self.n_cells)

    def drawn_cells(self, sources: Sources, seed: Any, source: Any, label: Array, rows: Array) -> Int[Array, " T"]:
        """`cells` of the normal rows with these numbers, from the `source` that is class `label`."""
        x = sources.draw(Stream(None, seed), source, rows)
        return self.cells(lax.optimization_barrier(x), jnp.full(rows.shape, label))

    def add(self, sums: tuple[Any, Array], x: Array, source: Array, live: Array) -> tuple[Any, Array]:
        cells = self.cells(x, jnp.broadcast_to(source[..., None], live.shape).ravel())
        return self.add_cells(sums, cells.reshape(live.shape), source, live)

    def add_cells(self, sums: tuple[Any, Array], cells: Array, source: Array, live: Array) -> tuple[Any, Array]:
        dtype = self.sources.shares.dtype
        if self.listed:
            invalid = live & (cells == self.n_cells)
            return sums[0].add(cells, source, jnp.ones_like(cells, dtype), live & ~invalid), sums[1] + invalid.sum()
        every = lax.broadcasted_iota(np.int32, (self.n_cells + 1, *live.shape), 0)
        counts = (jnp.where(live, cells, INVALID) == every).sum(-1, dtype=np.int32)
        return sums[0].at[:, source].add(counts[:-1].astype(dtype)), sums[1] + counts[-1].sum(dtype=np.int32)


def is_fusable(experiment: Any) -> bool:
    """Whether it counts the rows of a few normal classes, which one kernel can both draw and decide."""
    sources = experiment.sources
    return (
        isinstance(experiment, Counting)
        and not experiment.listed
        and isinstance(sources, NormalSources)
        and 1 < len(sources.shares) <= _MOST_FUSED_CLASSES
    )


def counted_rates(cells: Counts) -> dict[str, Any]:
    return {"action_rates": action_rates(cells, None), "confusion": functools.partial(confusion, cells)}


def logarithms(error: Estimate) -> Estimate:
    with np.errstate(divide="ignore", invalid="ignore"):
        return Estimate(*np.log(error))._replace(stderr=np.divide(error.stderr, error.value))


class Terms(NamedTuple):
    """The truth's priors, the loss, and the cells that are errors."""

    priors: Float[AnyArray, " C"]
    loss: Float[AnyArray, "A C"]
    wrong: Bool[AnyArray, "A C"]

    @staticmethod
    def of(model: Classifier, truth: Classifier | None, dtype: np.dtype) -> "Terms":
        wrong, loss = wrong_cells(model), loss_of(at_real_costs(model))
        wrong = np.zeros(loss.shape, bool) if wrong is None else wrong
        return cast(Terms(priors_of(truth or model), loss, wrong), dtype)


class CountReading(NamedTuple):
    terms: Terms

    def report(self, counts: Any, n: float, tiny: float) -> dict[str, Any]:
        """The intervals allow for classes that have a prior, and no rows."""
        cells = counts.first if isinstance(counts, tallies.Tally) else Counts.of_table(counts)
        priors, loss, wrong = self.terms
        error, risk = (counted_mean(values, cells, None, priors > 0) for values in (wrong, loss))
        return {"error": error, "log_error": logarithms(error), "risk": risk} | counted_rates(cells)

    def values(self, counts: Any, n: Array) -> dict[str, Array]:
        return {}


def prepare(
    model: Classifier, truth: Classifier | None, dtype: np.dtype, listed: bool
) -> tuple[Counting, CountReading]:
    experiment = Counting(model, truth, dtype, None, len(model.actions), listed=listed)
    return experiment, CountReading(Terms.of(model, truth, dtype))
