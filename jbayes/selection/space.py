"""The subsets that the constraints allow."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jbayes.selection.counting import Combinations
from jbayes.selection.matrices import variances
from jbayes.selection.problem import Problem
from jbayes.support.labels import feature_indices, listing


def listed_groups(groups: Any) -> Iterable[Any]:
    groups = () if groups is None else groups.values() if isinstance(groups, Mapping) else groups
    if isinstance(groups, str) or not isinstance(groups, Iterable):
        raise ValueError(f"groups is {groups!r}, but must be a list of lists of features")
    return groups


class Space:
    """Every subset is `included` and some whole `blocks`. A block is a group, or a feature that is in none.

    The search works in *positions*, which number the blocks' features in a row.

    Attributes:
        features: the feature at each position.
        unusable: the features left out because no subset with them has a regular covariance.
    """

    def __init__(self, problem: Problem, include: Iterable[Any], exclude: Iterable[Any], groups: Any) -> None:
        self._names, self._count = problem.features, problem.n_features
        # A block goes by its first feature.
        firsts = self._first_of_block(groups)
        wanted, barred = (
            np.isin(firsts, firsts[self._indices(features, name)])
            for features, name in ((include, "include"), (exclude, "exclude"))
        )
        if (both := wanted & barred).any():
            block = np.flatnonzero(firsts == firsts[both.argmax()]).tolist()
            what = "feature {} is" if len(block) == 1 else "the features {} form a group, which is"
            raise ValueError(f"{what.format(self.describe(block))} both included and excluded: choose one")
        self.included, free = np.flatnonzero(wanted), ~(wanted | barred)
        usable = free if problem.traced else self._usable(problem, firsts, free)
        self.unusable: list[int] = np.flatnonzero(free & ~usable).tolist()
        self.features = np.flatnonzero(usable)[firsts[usable].argsort(kind="stable")]
        self.starts = firsts[self.features] == self.features
        self.block_of = self.starts.cumsum() - 1
        self.sizes = np.bincount(self.block_of)
        self.grouped = not self.starts.all()

    def describe(self, features: Iterable[Any]) -> str:
        return listing([int(i) if self._names is None else self._names[i] for i in features])

    def choices(self, k: int) -> Combinations:
        """The positions of every subset of k features."""
        return Combinations(self.starts, k - len(self.included), self.starts)

    def count(self, k: int) -> int:
        """How many subsets have k features. It is an error if none has."""
        if not 1 <= k <= self._count:
            raise ValueError(f"k is {k}, but there are {self._count} features: choose k from 1 to {self._count}")
        if k < len(self.included):
            raise ValueError(
                f"k is {k}, but {len(self.included)} features are included ({self.describe(self.included)}): "
                "raise k, or include fewer"
            )
        if k > (most := len(self.included) + len(self.features)):
            why = (
                f", since {self.describe(self.unusable)} cannot be used (constant in a class)" if self.unusable else ""
            )
            raise ValueError(f"k is {k}, but only {most} features are left to choose from{why}: lower k")
        if not (count := self.choices(k).count):
            raise ValueError(
                f"k is {k}, but no whole groups add up to that: k counts features, {len(self.included)} are included, "
                f"and the rest come in groups of {listing(sorted(set(self.sizes.tolist())))}"
            )
        return count

    def subsets(self, positions: np.ndarray) -> np.ndarray:
        """Rows of positions as rows of ascending features, the included ones too."""
        included = np.broadcast_to(self.included, (len(positions), len(self.included)))
        return np.sort(np.concatenate([included, self.features[positions]], 1), 1)

    def positions(self, subset: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self.features, subset))

    def members(self, marked: np.ndarray) -> np.ndarray:
        """For (..., n) marks on positions: how many are marked in each position's block."""
        return np.add.reduceat(marked, np.flatnonzero(self.starts), axis=-1, dtype=np.intp)[..., self.block_of]

    def is_whole(self, positions: np.ndarray) -> np.ndarray:
        """Whether each row of positions splits no group."""
        blocks = self.block_of[positions]
        return ((blocks[:, :, None] == blocks[:, None]).sum(2) == self.sizes[blocks]).all(1)

    @functools.cached_property
    def codes(self) -> np.ndarray:
        """Whole numbers that add up to 0 over whole blocks, and hardly ever otherwise: `is_whole` for kernels."""
        codes = np.random.default_rng(0).integers(1, 2**52 // len(self.features), len(self.features))
        codes[self.starts] -= np.add.reduceat(codes, np.flatnonzero(self.starts))
        return codes.astype(np.float64)

    def _indices(self, features: Iterable[Any], name: str) -> list[int]:
        try:
            return feature_indices(features, self._names, self._count)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    def _first_of_block(self, groups: Any) -> np.ndarray:
        firsts, seen = np.arange(self._count), set[int]()
        for group in listed_groups(groups):
            members = set(self._indices(group, "each of groups"))
            if twice := seen & members:
                raise ValueError(f"feature {self.describe(sorted(twice))} is in two groups: join them into one")
            seen |= members
            firsts[list(members)] = min(members, default=0)
        return firsts

    def _usable(self, problem: Problem, firsts: np.ndarray, free: np.ndarray) -> np.ndarray:
        def repaired(features: list[int]) -> bool:
            if problem.is_regular(features):
                return True
            problem.neutralise(features)
            return problem.is_regular(features)

        if len(self.included) and not repaired(self.included.tolist()):
            raise ValueError(
                f"the included features {self.describe(self.included)} have a singular covariance, as when one is "
                "constant in a class or there are too few rows: include fewer"
            )
        usable = free & (variances(problem.matrices) > 0).all(0)
        for first in np.flatnonzero(free & (np.bincount(firsts, minlength=len(free)) > 1)):
            group = np.flatnonzero(firsts == first)
            usable[group] = usable[group].any() and repaired(group.tolist())
        return usable
