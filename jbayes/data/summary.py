"""What a fit needs of the rows, in a form that merges over batches."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from jbayes.data.batch import Batch, Job
from jbayes.data.batch_moments import batch_moments
from jbayes.data.columns import UNLABELLED, CellError, cross_table
from jbayes.data.condensed import condense
from jbayes.data.indicators import Variables
from jbayes.data.moments import KeptRows, Moments, read_factor
from jbayes.data.resident import resident_batch
from jbayes.data.sample import Renaming, RowSample
from jbayes.data.scatter import class_members
from jbayes.data.schema import Schema
from jbayes.data.uniform import UniformSample
from jbayes.engine.rows import take_rows
from jbayes.engine.sparse import SparseRows
from jbayes.engine.workers import map_units, spans
from jbayes.pytree import is_traced
from jbayes.support import limits
from jbayes.support.labels import Label

# Incomplete rows are condensed once there are this many.
_LEAST_CONDENSED = 1 << 14
_CHUNK_NUMBERS = 1 << 19
# Up to so many numbers, a summary for LDA keeps each class's scatter, and so serves QDA too.
_MOST_UNPOOLED = 1 << 18


class ClassRows(NamedTuple):
    """Rows of one class that are kept whole."""

    label: Label
    x: np.ndarray
    weights: np.ndarray


class Needs(NamedTuple):
    """What a fit needs of the rows, besides each class's counts, means and variances.

    Attributes:
        products: the sums of products of different features too.
        rows: the rows to keep: "none", "incomplete" or "all" of the numbers; or with their categories too, a bounded
            "sample" or the whole "table".
        categorical: True for all features, False for none, or those to add to the ones that are not numbers.
        support: a test that every cell must pass, and what to say of one that fails.
        indicators: the categories become 0/1 numbers.
        counting: summarises sparse rows in its own way, or declines a batch by giving None.
        pooled: only the sum of the `products` over the classes. Each class's are kept while that costs little.
    """

    products: bool = False
    rows: str = "none"
    categorical: Iterable[Any] | bool = False
    support: tuple[Callable[[np.ndarray], np.ndarray], str] | None = None
    indicators: bool = False
    counting: Callable[[Batch], Any] | None = None
    pooled: bool = False


@dataclass(frozen=True)
class Summary:
    """All that `fit` needs of some rows. `summarize` and `summarize_files` make one.

    `a + b` summarises both sets of rows, so data can be fitted a batch at a time. `0.9 * a` multiplies the rows'
    weights, so that old batches fade. A summary holds only what the density that it was made for needs: sums for most,
    a bounded sample for "auto", and all rows for a density such as "mixture".

    Attributes:
        moments: the `Moments` of the features that are numbers.
        features: the features' names, or None.
        level_counts: by a categorical feature's position, the weight of each (class, level).
        fitter: the `Fitter` that it was made for, which `fit` uses unless it is given another.

    Raises:
        ValueError: when two summaries are added whose features, categories or kept rows differ.

    Examples:
        >>> import jbayes as jb
        >>> monday = jb.summarize([[3.0], [5.0]], ["salmon", "salmon"], "lda")
        >>> tuesday = jb.summarize([[6.0], [8.0]], ["bass", "bass"], "lda")
        >>> jb.fit(monday + tuesday).density.means
        array([[7.],
               [4.]])
        >>> (0.5 * monday + tuesday).moments.counts
        array([2., 1.])
    """

    moments: Moments
    features: tuple[str, ...] | None
    level_counts: dict[int, Counter[tuple[Label, Label]]] = dataclasses.field(default_factory=dict, repr=False)
    # The rows that are kept whole, and which those are, as `Needs.rows` says.
    held: tuple[ClassRows, ...] = dataclasses.field(default=(), repr=False)
    holds: str = "none"
    # How many of the held rows were left by the last condensing.
    n_condensed: int = 0
    fitter: Any = None
    sample: RowSample | None = dataclasses.field(default=None, repr=False)
    # If the moments and held rows are those of indicators, what they stand for.
    variables: Variables | None = None
    # Whether its fit needs only the pooled scatter.
    may_pool: bool = False
    # The rows from which a model's profile is made. Only a fit's own summary has them.
    profiled: UniformSample | None = dataclasses.field(default=None, repr=False)

    @property
    def n_held(self) -> int:
        return sum(len(part.x) for part in self.held)

    def _condensed(self) -> "Summary":
        """With fewer incomplete rows that give the same fit. Waiting until they have doubled keeps this cheap."""
        if self.holds != "incomplete" or self.n_held < max(2 * self.n_condensed, _LEAST_CONDENSED):
            return self
        rows = zip(self.moments.classes, self.class_rows(), strict=True)
        held = tuple(ClassRows(label, *condense(x, weights)) for label, (x, weights) in rows)
        return dataclasses.replace(self, held=held, n_condensed=sum(len(part.x) for part in held))

    @property
    def n_features(self) -> int:
        """The number of features, of both numbers and categories."""
        if self.variables is not None:
            return len(self.variables.levels)
        return self.moments.means.shape[1] + len(self.level_counts)

    @cached_property
    def marginals(self) -> Moments:
        """Diagonal moments of all measured cells, those of the incomplete rows included."""
        total = self.moments.diagonals()
        if self.moments.diagonal or self.holds == "none" or not total.n_incomplete:
            return total
        x, weights, codes = self.incomplete_rows()
        total += batch_moments(Batch(x, codes, total.classes, weights, total.features), diagonal=True)
        return total.replace(n_incomplete=0, resolution=self.moments.resolution)

    def incomplete_rows(self) -> KeptRows:
        """A copy of the held rows that lack a feature."""
        places = {label: index for index, label in enumerate(self.moments.classes)}
        parts = [KeptRows(np.empty((0, self.moments.means.shape[1])), np.empty(0), np.empty(0, int))]
        for label, x, weights in self.held:
            holes = np.isnan(x).any(1) if self.holds == "all" else slice(None)
            parts.append(KeptRows(x[holes], weights[holes], np.full(len(x), places[label])[holes]))
        return KeptRows(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def holds_rows(self) -> bool:
        """Whether some rows could be read from it."""
        return bool(self.held or self.sample or self.moments.rows or self.profiled)

    def missing_shares(self) -> np.ndarray | None:
        """For each feature, the share of new rows that may be expected to lack it or to hold an unseen level."""
        marginals = self.marginals
        if marginals.traced or marginals.n_incomplete:
            return None
        total, measured = marginals.counts.sum(), marginals.feature_counts.sum(0)
        if self.variables is None and not self.level_counts and (measured == total).all():
            return np.zeros(len(measured))
        if self.variables is not None:
            sources = np.array([at for at, _ in self.variables.listed()])
            totals = (marginals.feature_counts * marginals.means).sum(0)
            level_totals = {at: totals[sources == at] for at in self._indicated}
            measured = measured[~np.isin(sources, self._indicated)]
        else:
            level_totals = {at: _level_totals(counts) for at, counts in self.level_counts.items()}
        # By Good and Turing, new levels are as common as those that were seen once.
        known = {at: own[own > 1.5 * marginals.row_weights.max()].sum() for at, own in level_totals.items()}
        present = np.empty(self.n_features)
        present[list(known)], present[np.delete(np.arange(len(present)), list(known))] = list(known.values()), measured
        return (1 - present / total).round(12).clip(0, 1)

    def meets(self, needs: Needs) -> bool:
        """Whether it holds all that a fit needs."""
        lacks = (needs.rows == "all" and self.holds != "all") or (needs.products and self.moments.diagonal)
        lacks |= needs.products and self.moments.pooled and not needs.pooled
        if needs.rows in ("sample", "table"):
            return self.holds in (needs.rows, "table")
        if needs.indicators:
            return not (lacks or self.level_counts)
        if self.variables is not None and any(self.variables.levels):
            return False
        if needs.categorical is True:
            return not (lacks or self.moments.means.shape[1])
        return not (lacks or (needs.categorical is False and self.level_counts))

    def class_rows(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The rows that the fitter's `needs` asked to keep.

        Returns:
            For each class, its (n, d) rows and their (n,) weights.
        """
        nothing = np.empty((0, self.moments.means.shape[1])), np.empty(0)
        parts = {label: [nothing] for label in self.moments.classes}
        for label, x, weights in self.held:
            parts[label].append((x, weights))
        return [(np.concatenate([x for x, _ in own]), np.concatenate([w for _, w in own])) for own in parts.values()]

    def with_variables(self, new: Variables) -> "Summary":
        """The same rows, as these indicators."""
        assert self.variables is not None
        if self.variables == new:
            return self
        conversion = self.variables.conversion(new)
        held = tuple(part._replace(x=conversion.rows(part.x)) for part in self.held)
        return dataclasses.replace(self, moments=conversion.moments(self.moments), held=held, variables=new)

    def renamed(self, rename: Renaming, rename_levels: Renaming) -> "Summary":
        """With new names for the classes, and for each feature's levels. The classes are sorted again."""
        classes = dict(zip(self.moments.classes, rename(self.moments.classes), strict=True))
        level_counts = {}
        for position, counts in self.level_counts.items():
            old = list({level for _, level in counts})
            levels = dict(zip(old, rename_levels(old), strict=True))
            level_counts[position] = Counter[tuple[Label, Label]]()
            for (label, level), count in counts.items():
                level_counts[position][classes[label], levels[level]] += count
        moments = self.moments.relabelled(list(classes.values()))
        held = tuple(part._replace(label=classes[part.label]) for part in self.held)
        sample = self.sample and self.sample.renamed(rename, rename_levels)
        variables = self.variables and self.variables.renamed(rename_levels)
        renamed = dataclasses.replace(
            self,
            moments=moments,
            level_counts=level_counts,
            held=held,
            n_condensed=0,
            sample=sample,
            variables=variables,
        )
        return renamed if variables is None else renamed.with_variables(variables.joined(variables))

    def scaled(self, by: float) -> Self:
        """Multiply the rows' weights, as `by * summary` also does.

        Args:
            by: a finite number above 0.

        Returns:
            The summary of the same rows with `by` times their weights.

        Raises:
            ValueError: when `by` is not such a number, or is traced.
        """
        if is_traced(by) or not (by := read_factor(by)):
            raise ValueError("a summary's factor must be above 0, and not traced: jb.moments takes those too")
        counts = {at: Counter({key: by * n for key, n in own.items()}) for at, own in self.level_counts.items()}
        # A row whose weight underflows is gone.
        held = (ClassRows(label, x[by * w > 0], by * w[by * w > 0]) for label, x, w in self.held)
        return dataclasses.replace(
            self,
            moments=by * self.moments,
            level_counts=counts,
            held=tuple(part for part in held if len(part.x)),
            sample=self.sample and self.sample.scaled(by),
        )

    def __mul__(self, by: float) -> Self:
        return self.scaled(by)

    # A NumPy number on the left gives way.
    __rmul__, __array_ufunc__ = __mul__, None

    def __add__(self, other: "Summary") -> "Summary":
        if not isinstance(other, Summary):
            return NotImplemented
        kinds = [(each.features, list(each.level_counts), each.holds, each._indicated) for each in (self, other)]
        if kinds[0] != kinds[1]:
            raise ValueError(f"cannot merge summaries whose features, categories or kept rows differ: {kinds}")
        if self.variables and other.variables and self.variables != other.variables:
            variables = self.variables.joined(other.variables)
            return self.with_variables(variables) + other.with_variables(variables)
        counts = {position: own + other.level_counts[position] for position, own in self.level_counts.items()}
        for position, own in counts.items():
            name = position if self.features is None else repr(self.features[position])
            limits.LEVELS.check(len({level for _, level in own}), f"feature {name} has at least")
        may_pool, n_classes = self.may_pool and other.may_pool, len({*self.moments.classes, *other.moments.classes})
        pools = may_pool and _worth_pooling(n_classes, self.moments.means.shape[1])
        moments, held = (self.moments.pool() if pools else self.moments) + other.moments, self.held + other.held
        n_condensed = max(self.n_condensed, other.n_condensed)
        merged = dataclasses.replace(self, moments=moments, level_counts=counts, held=held, n_condensed=n_condensed)
        return dataclasses.replace(merged, may_pool=may_pool, **self._shared(other))._condensed()

    def _shared(self, other: "Summary") -> dict[str, Any]:
        """The fields that a sum of summaries has only if both do."""
        return {
            # An option may be an array, which == would not reduce to one answer.
            "fitter": self.fitter if repr(self.fitter) == repr(other.fitter) else None,
            "sample": self.sample and other.sample and self.sample + other.sample,
            "profiled": self.profiled and other.profiled and self.profiled + other.profiled,
        }

    @property
    def _indicated(self) -> list[int]:
        return [at for at, own in enumerate(self.variables.levels if self.variables else ()) if own is not None]

    def __radd__(self, other: Any) -> "Summary":
        # sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented


class Summarizing(Job[Summary]):
    def __init__(self, needs: Needs, features: Any = None, classes: Any = None, profiles: bool = False) -> None:
        self.needs, self.schema, self._profiles = needs, Schema.of(features, classes, needs.categorical), profiles

    def on(self, data: Any, y: Any, weights: Any = None) -> Summary:
        on_host = self.needs.categorical or self.needs.rows in ("sample", "table")
        resident = None if on_host else resident_batch(data, self.schema, y, weights)
        return super().on(data, y, weights) if resident is None else self.run(resident)

    def run(self, batch: Batch) -> Summary:
        summary = self._summary(batch)
        if self._profiles:
            # Nobody else has it yet, and copying it would slow a small fit.
            object.__setattr__(summary, "profiled", UniformSample.of(batch))
        return summary

    def _summary(self, batch: Batch) -> Summary:
        if self.needs.counting and (counted := self.needs.counting(batch)):
            return counted
        if isinstance(batch.numbers, SparseRows):
            batch.numbers.check_writable()
        if self.needs.indicators and batch.categories:
            return self._of_indicators(batch)
        holds, support, numbers, held = self.needs.rows, self.needs.support, batch.numbers, []
        chunks = list(spans(len(batch), _CHUNK_NUMBERS // max(numbers.shape[1], 1) + 1))
        if support is not None:
            allowed, remedy = support
            list(map_units(lambda span: batch.require(allowed(x := numbers[span]) | (x != x), span, remedy), chunks))
        pools = self.needs.pooled and self.needs.products and _worth_pooling(len(batch.classes), numbers.shape[1])
        moments = batch_moments(batch, not self.needs.products, pools)
        if holds == "all" or (holds == "incomplete" and moments.n_incomplete):
            kept, weights = batch.usable(), batch.frequencies
            if holds == "incomplete":
                kept &= np.concatenate([np.isnan(numbers[span]).any(1) for span in chunks])
            for index, own in class_members(np.asarray(batch.codes), kept, len(batch.classes)):
                x = take_rows(numbers, own).astype(np.float64, copy=False)
                held.append(ClassRows(batch.classes[index], x, weights[own]))
        counted = map_units(functools.partial(_count_levels, batch), batch.categories) if batch.categories else ()
        level_counts = dict(zip(batch.categories, counted, strict=True))
        sample = RowSample.of(batch, holds == "sample") if holds in ("sample", "table") else None
        return Summary(
            moments, batch.features, level_counts, tuple(held), holds, sample=sample, may_pool=self.needs.pooled
        )._condensed()

    def _of_indicators(self, batch: Batch) -> Summary:
        # Without the products, two levels that turn out to be one could not be merged.
        variables, job, parts = Variables.of(batch), Summarizing(self.needs._replace(products=True)), []
        for start, chunk in variables.expand(batch):
            try:
                parts.append(job.run(chunk))
            except CellError as error:
                raise CellError(error.problem, start + error.row, error.remedy) from None
        total = functools.reduce(Summary.__add__, parts)
        return dataclasses.replace(total, features=batch.features, variables=variables)


def _worth_pooling(n_classes: int, d: int) -> bool:
    return n_classes * d * d > _MOST_UNPOOLED


def _count_levels(batch: Batch, position: int) -> Counter[tuple[Label, Label]]:
    codes, levels = batch.categories[position]
    sizes = len(batch.classes), len(levels)
    table = cross_table(batch.codes, codes, batch.weights, sizes)[:UNLABELLED, :UNLABELLED]
    return Counter({(batch.classes[a], levels[b]): table[a, b] for a, b in np.argwhere(table)})


def _level_totals(counts: Counter[tuple[Label, Label]]) -> np.ndarray:
    totals = Counter[Label]()
    for (_, level), count in counts.items():
        totals[level] += count
    return np.array(list(totals.values()), float)
