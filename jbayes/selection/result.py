"""What a search returns."""

from typing import Any

import numpy as np

from jbayes.arrays import AnyArray
from jbayes.pytree import Pytree, Static
from jbayes.support.labels import Label


class _WhenRead:
    """A field that may be given as a function, which is called when the field is first read."""

    def __set_name__(self, kind: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: Any, kind: type) -> Any:
        if owner is None:
            raise AttributeError("it has no default")
        if callable(value := vars(owner)[self._name]):
            value = vars(owner)[self._name] = value()
        return value

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self._name] = value


class Selection(Pytree):
    """The best subsets of k features, best first.

    Attributes:
        subsets: (top, k), ascending indices. There are fewer rows if fewer subsets are allowed and regular.
        scores: (top,), the criterion.
        plugin_errors: (top,), p(e) if the classes' parameters were the truth. It is None for more than two
            classes, unless k is 1.
        optimal: whether the search is complete, which proves that no other subset is better.
        method: the one that was used.
        total: how many subsets the constraints allow.
        evaluated: how many were scored or bounded one by one.
        unusable: the features left out for being constant, or constant in a class that needs their variance.
        small_classes: those that took the pooled covariance for having few rows, or were left out for having none.
    """

    subsets: AnyArray
    scores: AnyArray
    plugin_errors: AnyArray | None = _WhenRead()  # type: ignore[assignment]
    criterion: Static[str]
    method: Static[str]
    optimal: Static[bool]
    total: Static[int]
    evaluated: Static[int]
    features: Static[tuple[str, ...] | None]
    unusable: Static[tuple[int, ...]]
    small_classes: Static[tuple[Label, ...]] = ()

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
