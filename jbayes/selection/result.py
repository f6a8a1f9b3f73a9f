"""What a search returns."""

from typing import Any

import numpy as np

from jbayes.arrays import AnyArray
from jbayes.pytree import Pytree


class Selection(Pytree):
    """The best subsets of k features, best first.

    Attributes:
        subsets: (top, k), ascending indices. There are fewer rows if fewer subsets are allowed and regular.
        scores: (top,), the criterion.
        plugin_errors: (top,), p(e) if the classes' parameters were the truth; None for more than two classes.
        optimal: whether the search is complete, which proves that no other subset is better.
        method: the one that was used.
        total: how many subsets the constraints allow.
        evaluated: how many were scored or bounded one by one.
        unusable: the features left out for being constant, or constant in a class that needs their variance.
    """

    leaf_names = ("subsets", "scores", "plugin_errors")
    static_names = ("criterion", "method", "optimal", "total", "evaluated", "features", "unusable")
    subsets: AnyArray
    scores: AnyArray
    plugin_errors: AnyArray | None
    criterion: str
    method: str
    optimal: bool
    total: int
    evaluated: int
    features: tuple[str, ...] | None
    unusable: tuple[int, ...]

    def __init__(self, **fields: Any) -> None:
        self._set(**{name: fields[name] for name in self.leaf_names + self.static_names})

    @property
    def k(self) -> int:
        return self.subsets.shape[-1]

    @property
    def names(self) -> list[Any] | None:
        """`subsets` by name, if the features have names."""
        return None if self.features is None else np.array(self.features, object)[np.asarray(self.subsets)].tolist()

    def __repr__(self) -> str:
        best = ""
        if isinstance(self.scores, np.ndarray) and self.scores.ndim == 1:
            best = f"best={(self.names or self.subsets.tolist())[0]}, {self.criterion}={self.scores[0]:.6g}, "
        return f"Selection({best}method={self.method!r}, optimal={self.optimal})"
