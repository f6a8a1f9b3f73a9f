"""Categories that depend on each other along a tree, as in tree-augmented naive Bayes."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, lift, matmul, parameter, probabilities, safe_log, traced_dtype
from jbayes.densities.categorical import LevelCodes
from jbayes.densities.discrete import draw_categories, gather, level_grid
from jbayes.densities.evidence import Evidence, EvidenceKernel, Groups, by_group, where_observed
from jbayes.densities.family import Family, ParameterTable, by_feature, check_not_stacked, concrete_indices
from jbayes.densities.kernel import Kernel, Observed
from jbayes.densities.marginal import Marginal
from jbayes.densities.registry import register
from jbayes.pytree import Static
from jbayes.support.labels import Label, as_labels, level_values


class Forest(NamedTuple):
    """Each feature's parent, or -1, and the row of its table that each level of the parent selects."""

    parents: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]

    def order(self) -> list[int]:
        """The features that lead back to a root, with parents before their children."""
        children: dict[int, list[int]] = {}
        for feature, parent in enumerate(self.parents):
            children.setdefault(parent, []).append(feature)
        found = [-1]
        for feature in found:
            found += children.get(feature, [])
        return found[1:]

    def linked(self) -> list[int]:
        """Those of `order` that have a parent or a child."""
        parents = set(self.parents)
        return [i for i in self.order() if self.parents[i] >= 0 or i in parents]

    def sum_out(
        self, tables: Sequence[AnyArray] | Mapping[int, AnyArray], evidence: dict[int, Float[AnyArray, "#C L T"]]
    ) -> tuple[Float[AnyArray, "C T"], dict[int, Float[AnyArray, "#C L T"]]]:
        """The upward pass of belief propagation over whole trees, whose features key `evidence` in `order`.

        It gives the log of the sum, over all levels, of the product of tables and evidence. It also gives that sum
        over each feature's descendants, for each of its levels and up to a factor.
        """
        below, total = dict(evidence), 0.0
        for i in reversed(evidence):
            message, parent = matmul(tables[i], below[i]), self.parents[i]
            if parent < 0:
                total += safe_log(message[:, 0])
                continue
            product = below[parent] * message[:, np.array(self.groups[i])]
            # A long product would underflow.
            size = product.sum(1, keepdims=True)
            below[parent] = product / (size + (size == 0))
            total += safe_log(size[:, 0])
        return total, below

    def given_others(
        self, tables: Mapping[int, AnyArray], evidence: dict[int, Float[Array, "#C L T"]]
    ) -> tuple[Float[Array, "C T"], dict[int, Float[Array, "C T"]]]:
        """The total of `sum_out`; and by the downward pass, the chance of each feature's evidence given all the rest.

        The tables must hold no 0.
        """
        total, below = self.sum_out(tables, evidence)
        messages = {i: matmul(tables[i], below[i]) for i in evidence}
        beliefs, chances = dict[int, Array](), {}
        for i, own in evidence.items():
            belief = tables[i].mT
            if (parent := self.parents[i]) >= 0:
                # The parent's belief holds this feature's message, which must not come back to it.
                above = by_group(beliefs[parent], self.groups[i]) / messages[i]
                belief = matmul(belief, above)
            for child in (each for each in evidence if self.parents[each] == i):
                belief = belief / belief.sum(1, keepdims=True) * messages[child][:, np.array(self.groups[child])]
            beliefs[i] = belief * own / belief.sum(1, keepdims=True)
            chances[i] = beliefs[i].sum(1)
        return total, chances


class CategoricalTree(Family):
    """Categories that each depend on the class and on at most one other feature, their parent.

        p(x|j) = prod_i tables[i][j, g_i, x_i]
        g_i = groups[i][x_parents[i]], or 0 with no parent

    This is tree-augmented naive Bayes. Missing features are summed out exactly, by belief propagation.

    Args:
        tables: for each feature, the (C, G, L) probabilities of its L levels in each class and group.
        parents: each feature's parent, or -1 for none.
        levels: as for `Categorical`.
        groups: for each feature, the group of each of its parent's levels. By default each level is a group.

    Raises:
        ValueError: when the tables are not probabilities, the parents form a cycle, or `levels` or `groups` does not
            match the tables.

    Examples:
        >>> import jbayes as jb
        >>> rain, wet = [[[0.8, 0.2]], [[0.5, 0.5]]], [[[0.9, 0.1], [0.0, 1.0]]] * 2
        >>> seasons = jb.Classifier(jb.CategoricalTree([rain, wet], parents=[-1, 0]))
        >>> seasons.posterior([0, 1], observed=[False, True]).round(3)
        array([0.337, 0.663])
    """

    name = "categorical_tree"
    tables: Annotated[tuple[AnyArray, ...], "simplex"]
    parents: Static[tuple[int, ...]]
    levels: Static[tuple[tuple[Label, ...], ...]]
    groups: Static[tuple[tuple[int, ...], ...]]

    def __init__(
        self,
        tables: Iterable[Any],
        parents: Iterable[int],
        levels: Iterable[Iterable[Any]] | None = None,
        groups: Iterable[Iterable[int]] | None = None,
    ) -> None:
        tables = [parameter(table, f"tables[{i}]") for i, table in enumerate(tables)]
        shapes = [table.shape for table in tables]
        if len({shape[:1] for shape in shapes}) != 1 or not all(len(shape) == 3 and all(shape) for shape in shapes):
            raise ValueError(f"tables have shapes {shapes}, but each must be (classes, groups, levels of its feature)")
        parents = tuple(map(int, parents))
        if len(parents) != len(tables) or len(Forest(parents, ()).order()) != len(tables):
            raise ValueError(
                f"parents are {list(parents)}, but each of {len(tables)} features needs another or -1, in no cycle"
            )
        sizes = [0 if parent < 0 else shapes[parent][2] for parent in parents]
        rows = tuple(tuple(map(int, own)) for own in (map(range, sizes) if groups is None else groups))
        names = [range(shape[2]) for shape in shapes] if levels is None else list(levels)
        if not len(names) == len(rows) == len(tables):
            raise ValueError(f"levels and groups must each have a list for each of the {len(tables)} tables")
        for i, (own, size, shape) in enumerate(zip(rows, sizes, shapes, strict=True)):
            if len(own) != size or set(own or [0]) != set(range(shape[1])):
                raise ValueError(
                    f"tables[{i}] has {shape[1]} group(s), so groups[{i}] must share out the {size} levels of the "
                    f"feature's parent among 0 to {shape[1] - 1}, but it is {list(own)}"
                )
        self.tables = tuple(probabilities(table, f"tables[{i}]") for i, table in enumerate(tables))
        self.levels = tuple(as_labels(own, f"levels[{i}]", shapes[i][2]) for i, own in enumerate(names))
        self.parents, self.groups = parents, rows

    @property
    def n_classes(self) -> int:
        return self.tables[0].shape[-3]

    @property
    def n_features(self) -> int:
        return len(self.tables)

    @property
    def forest(self) -> Forest:
        return Forest(self.parents, self.groups)

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        seen, evidence = jnp.broadcast_to(observed, x.shape), {}
        for i in self.forest.order():
            evidence[i] = ((level_values(self.levels[i]) == x[i]) | ~seen[i])[None, :, None].astype(traced_dtype(x))
        return self.forest.sum_out(self.tables, evidence)[0][:, 0]

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        check_not_stacked(self.tables[0], 3, "tables[0]")
        return _TreeKernel(self, missing > 0)

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> EvidenceKernel | None:
        # The closed form divides by the probability of the row.
        if groups or not (self.traced or all(np.all(table) for table in self.tables)):
            return None
        return _TreeEvidence(self.kernel(dtype, False, self.n_features))

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        keys, codes = jax.random.split(key, self.n_features), dict[int, Array]()
        for i in self.forest.order():
            table, parent = self.tables[i], self.parents[i]
            group = 0 if parent < 0 else jnp.array(self.groups[i])[codes[parent]]
            codes[i] = draw_categories(keys[i], table.reshape(-1, table.shape[2]), y * table.shape[1] + group)
        dtype = traced_dtype(self.tables[0])
        return jnp.stack([jnp.asarray(level_values(own), dtype)[codes[i]] for i, own in enumerate(self.levels)], 1)

    def marginal(self, indices: Int[AnyArray, " k"]) -> Marginal:
        return Marginal(self, concrete_indices(indices, self))

    def support(self) -> Float[np.ndarray, "n d"]:
        return level_grid(self.levels)

    def parameter_tables(self, names: Sequence[Any]) -> Iterator[ParameterTable]:
        def rows(i: int) -> Iterator[Sequence[Any]]:
            parent = self.parents[i]
            for group in range(self.tables[i].shape[1]):
                given = [self.levels[parent][at] for at, own in enumerate(self.groups[i]) if own == group]
                suffix = f" | {names[parent]} = {', '.join(map(str, given))}" if given else ""
                yield from by_feature(
                    [f"{names[i]} = {own}{suffix}" for own in self.levels[i]], self.tables[i][:, group]
                )

        yield "CategoricalTree: probabilities", itertools.chain.from_iterable(map(rows, self.forest.order()))

    def _details(self) -> tuple[str, ...]:
        return (f"{sum(parent >= 0 for parent in self.parents)} with a parent",)


class _TreeKernel(Kernel):
    coder: LevelCodes
    # (cells, C): all tables, one after another, and then a row of zeros.
    log_table: AnyArray
    # Where in `log_table` a feature's probabilities start, for each level of its parent; one feature after another.
    starts: AnyArray
    # For rows with missing features.
    linked_tables: dict[int, AnyArray]
    forest: Static[Forest]

    def __init__(self, tree: CategoricalTree, missing: bool) -> None:
        xp, *tables = lift(*tree.tables)
        firsts = np.cumsum([0, *(table[0].size for table in tables)])
        starts = [firsts[i] + table.shape[2] * np.array(tree.groups[i] or [0]) for i, table in enumerate(tables)]
        self.coder, self.forest = LevelCodes(tree.levels), tree.forest
        self.log_table = safe_log(
            xp.concatenate([*(own.reshape(len(own), -1).T for own in tables), np.ones((1, tree.n_classes))])
        )
        self.starts = np.concatenate(starts).astype(np.int32)
        self.linked_tables = {i: tables[i] for i in tree.forest.linked() if missing}

    @property
    def width(self) -> int:
        n_classes, levels = self.log_table.shape[1], sum(table.shape[2] for table in self.linked_tables.values())
        return 3 * len(self.forest.parents) + n_classes * (1 + levels)

    def _sum(self, cells: Int[Array, "d T"]) -> Float[Array, "C T"]:
        # In a loop over the features the terms never leave the cache, which is several times as fast.
        start = jnp.zeros((cells.shape[1], self.log_table.shape[1]), self.log_table.dtype)
        return lax.scan(lambda total, own: (total + gather(self.log_table, own), None), start, cells)[0].T

    def look_up(self, x: Float[Array, "T d"]) -> tuple[Array, Array, Array]:
        """(d, T) each: the index of each cell's level, whether it has one, and its row of `log_table`."""
        codes, known = (each.T for each in self.coder(x))
        codes, forest, parents = jnp.where(known, codes, 0), self.forest, np.array(self.forest.parents)
        firsts = np.cumsum([0, *(len(own) or 1 for own in forest.groups[:-1])], dtype=np.int32)[:, None]
        cells = gather(self.starts, firsts + jnp.where(parents[:, None] >= 0, codes[parents], 0)) + codes
        return codes, known, cells

    def possible_levels(self, codes: Int[Array, "d T"], seen: Array) -> dict[int, Float[Array, "1 L T"]]:
        """For each linked feature, 1 at the levels that it may have."""
        marks = {i: codes[i] == np.arange(self.linked_tables[i].shape[2])[:, None] for i in self.forest.linked()}
        return {i: (own | ~seen[i])[None].astype(self.log_table.dtype) for i, own in marks.items()}

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Float[Array, "C T"]:
        (codes, known, cells), forest = self.look_up(x), self.forest
        if observed is None:
            return jnp.where(known.all(0), self._sum(cells), -jnp.inf)
        evidence = self.possible_levels(codes, seen := observed.T)
        alone = ~np.isin(np.arange(len(codes)), forest.linked())[:, None]
        scores = (
            self._sum(jnp.where(seen & alone, cells, len(self.log_table) - 1))
            + forest.sum_out(self.linked_tables, evidence)[0]
        )
        return jnp.where((known | ~seen).all(0), scores, -jnp.inf)


class _TreeEvidence(EvidenceKernel):
    kernel: Any

    def __call__(self, x: Float[Array, "T d"], observed: Observed = None) -> Evidence:
        kernel, linked = self.kernel, self.kernel.forest.linked()
        codes, known, cells = kernel.look_up(x)
        terms = jnp.moveaxis(gather(kernel.log_table, cells), 2, 0)
        alone = ~np.isin(np.arange(len(codes)), linked)[:, None]
        terms = where_observed(jnp.where(known, jnp.where(alone, terms, 0), -jnp.inf), observed)
        if not linked:
            return Evidence.of_terms(terms)
        # A value that is no level has its term already.
        possible = kernel.possible_levels(codes, known if observed is None else known & observed.T)
        whole, chances = kernel.forest.given_others(kernel.linked_tables, possible)
        given = [jnp.log(chances[i]) if i in chances else jnp.zeros_like(whole) for i in range(len(codes))]
        of_trees = Evidence.of_given(where_observed(jnp.stack(given, 1), observed), whole)
        return Evidence(*map(jnp.add, of_trees, Evidence.of_terms(terms)))


register(CategoricalTree)
