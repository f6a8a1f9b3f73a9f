"""Classes of independent features that each take one of a few levels."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jbayes.arrays import AnyArray, lift, parameter, probabilities, safe_log, traced_dtype
from jbayes.data.summary import Needs, Summary
from jbayes.densities.discrete import MOST_COMPARED_LEVELS, draw_categories, level_grid
from jbayes.densities.evidence import Evidence, EvidenceKernel, Groups
from jbayes.densities.family import (
    Family,
    ParameterTable,
    by_feature,
    check_not_stacked,
    concrete_indices,
    sum_observed,
)
from jbayes.densities.fitter import SMOOTHING, SMOOTHING_GRID, Fitter
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.registry import register
from jbayes.pytree import Pytree, Static
from jbayes.support.labels import Label, as_labels, level_values


class Categorical(Family):
    """Independent features that each take one of a few levels.

        p(x|j) = prod_i tables[i][j, level of x_i]

    Args:
        tables: for each feature, the (C, L) probabilities of its L levels.
        levels: for each feature, the names of its levels; by default 0, 1, 2 and so on. Frames hold the names. Arrays
            hold the names too if those are numbers, and else their indices.

    Raises:
        ValueError: when the tables differ in their classes or are not probabilities, or `levels` does not match them.

    Examples:
        >>> import jbayes as jb
        >>> colour = jb.Categorical([[[0.9, 0.1], [0.2, 0.8]]], levels=[["pink", "grey"]])
        >>> jb.score(jb.Classifier(colour, features=["colour"]), {"colour": ["grey"]}).posterior.round(3)
        array([[0.111, 0.889]])
    """

    name = "categorical"
    tables: Annotated[tuple[AnyArray, ...], "simplex"]
    levels: Static[tuple[tuple[Label, ...], ...]]

    def __init__(self, tables: Iterable[Any], levels: Iterable[Iterable[Any]] | None = None) -> None:
        tables = [parameter(table, f"tables[{index}]") for index, table in enumerate(tables)]
        shapes = [table.shape for table in tables]
        if len({shape[:1] for shape in shapes}) != 1 or not all(len(shape) == 2 and all(shape) for shape in shapes):
            raise ValueError(f"tables have shapes {shapes}, but each must be (classes, levels of its feature)")
        names = [range(shape[1]) for shape in shapes] if levels is None else list(levels)
        if len(names) != len(tables):
            raise ValueError(f"levels has {len(names)} lists, but must have one for each of {len(tables)} tables")
        self.tables = tuple(probabilities(table, f"tables[{index}]") for index, table in enumerate(tables))
        self.levels = tuple(as_labels(own, f"levels[{index}]", shapes[index][1]) for index, own in enumerate(names))

    @property
    def n_classes(self) -> int:
        return self.tables[0].shape[-2]

    @property
    def n_features(self) -> int:
        return len(self.tables)

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        features = zip(x, self.tables, self.levels, strict=True)
        chances = [jnp.where(level_values(own) == cell, table, 0).sum(1) for cell, table, own in features]
        return sum_observed(safe_log(jnp.stack(chances, 1)), observed)

    def log_prob_on_host(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "C n"]:
        total = np.zeros((self.n_classes, len(x)))
        for cells, table, own in zip(x.T, self.tables, self.levels, strict=True):
            order = (values := level_values(own)).argsort()
            at = order[np.searchsorted(values[order], cells).clip(0, len(order) - 1)]
            total += np.where(np.isnan(cells), 0, safe_log(np.asarray(table)[:, at] * (values[at] == cells)))
        return total

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        check_not_stacked(self.tables[0], 2, "tables[0]")
        return _CategoricalKernel(self.tables, self.levels)

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> EvidenceKernel | None:
        return None if groups else _CategoricalEvidence(self.kernel(dtype, False, missing))

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        dtype, keys = traced_dtype(self.tables[0]), jax.random.split(key, self.n_features)
        features = zip(keys, self.tables, self.levels, strict=True)
        return jnp.stack([jnp.asarray(level_values(own), dtype)[draw_categories(k, p, y)] for k, p, own in features], 1)

    def marginal(self, indices: Int[AnyArray, " k"]) -> "Categorical":
        kept = concrete_indices(indices, self)
        return Categorical([self.tables[index] for index in kept], [self.levels[index] for index in kept])

    def support(self) -> Float[np.ndarray, "n d"]:
        return level_grid(self.levels)

    def parameter_tables(self, names: Sequence[Any]) -> Iterator[ParameterTable]:
        features = zip(names, self.tables, self.levels, strict=True)
        rows = (by_feature([f"{name} = {level}" for level in own], table) for name, table, own in features)
        yield "Categorical: probabilities", itertools.chain.from_iterable(rows)


class LevelCodes(Pytree):
    """Finds each cell's index among its feature's levels."""

    sizes: AnyArray
    # Each feature's values in order, padded with infinity, and their indices. None if they are all 0, 1, 2 and so on.
    values: Any
    ranks: Any

    def __init__(self, levels: Iterable[tuple[Label, ...]]) -> None:
        values = [level_values(own) for own in levels]
        self.sizes = sizes = np.array([len(own) for own in values], np.int32)
        if all(np.array_equal(own, np.arange(len(own))) for own in values):
            self.values = self.ranks = None
            return
        padded = np.stack([np.append(own, np.full(sizes.max() - len(own), np.inf)) for own in values])
        self.values, self.ranks = np.sort(padded), np.argsort(padded).astype(np.int32)

    def __call__(self, x: Float[Array, "T d"]) -> tuple[Int[Array, "T d"], Bool[Array, "T d"]]:
        """The indices, and which cells hold a level at all."""
        if self.values is None:
            codes = x.astype(np.int32)
            return codes, (codes == x) & (codes >= 0) & (codes < self.sizes)
        method = "compare_all" if self.values.shape[1] <= MOST_COMPARED_LEVELS else "scan"
        places = jax.vmap(lambda own, cells: jnp.searchsorted(own, cells, method=method), (0, 1), 1)(self.values, x)
        codes, found = (jnp.take_along_axis(each.T, places, 0, mode="clip") for each in (self.ranks, self.values))
        return codes, found == x


class _CategoricalKernel(Kernel):
    coder: LevelCodes
    # A row for each level of each feature, then one for impossible values and one for unobserved features.
    log_table: AnyArray
    starts: AnyArray

    def __init__(self, tables: tuple[AnyArray, ...], levels: tuple[tuple[Label, ...], ...]) -> None:
        xp, *lifted = lift(*tables)
        extra = np.broadcast_to([[-np.inf], [0.0]], (2, len(tables[0])))
        self.coder, self.log_table = LevelCodes(levels), xp.concatenate([*(safe_log(own.T) for own in lifted), extra])
        self.starts = np.cumsum(self.coder.sizes, dtype=np.int32) - self.coder.sizes

    @property
    def width(self) -> int:
        return len(self.starts) * (2 + self.log_table.shape[1])

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        return self.terms(x, observed).sum(1).T

    def terms(self, x: Float[Array, "T d"], observed: Observed) -> Float[Array, "T d C"]:
        codes, known = self.coder(x)
        rows = jnp.where(known, self.starts + codes, len(self.log_table) - 2)
        rows = rows if observed is None else jnp.where(observed, rows, len(self.log_table) - 1)
        return jnp.take(self.log_table, rows, axis=0, mode="clip")


class _CategoricalEvidence(EvidenceKernel):
    kernel: Any

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Evidence:
        return Evidence.of_terms(self.kernel.terms(x, observed).T)


class CategoricalFitter(Fitter):
    """Each level's count plus `smoothing`, normalised."""

    name, grid = "categorical", SMOOTHING_GRID
    smoothing: float = SMOOTHING

    @property
    def needs(self) -> Needs:
        return Needs(categorical=True)

    def fit(self, summary: Summary) -> Categorical:
        rows = {label: index for index, label in enumerate(summary.moments.classes)}
        tables, names = [], []
        for position, counts in summary.level_counts.items():
            seen = {level for _, level in counts}
            if len({isinstance(level, str) for level in seen}) != 1:
                name = position if summary.features is None else repr(summary.features[position])
                raise ValueError(f"feature {name} has {'both text and numbers' if seen else 'no values'}: leave it out")
            columns = {level: index for index, level in enumerate(sorted(seen))}
            table = np.zeros((len(rows), len(columns)))
            for (label, level), count in counts.items():
                table[rows[label], columns[level]] = count
            table = np.where(table.any(1, keepdims=True), table, table.sum(0)) + self.smoothing
            tables.append(table / table.sum(1, keepdims=True))
            names.append(list(columns))
        return Categorical(tables, names)


register(Categorical, CategoricalFitter)
