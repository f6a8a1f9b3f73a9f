"""What a search returns."""

from typing import Any

import numpy as np

from jbayes.arrays import AnyArray
from jbayes.pytree import Pytree, Static
from jbayes.support.labels import Label


class Selection(Pytree):
    """The result of `select_features`: the best subsets of k features, best first.

    Attributes:
        subsets: (top, k), ascending indices. There are fewer rows if fewer subsets are allowed and regular.
        scores: (top,), the criterion of each.
        plugin_errors: (top,), p(e) of the minimum-error rule on each, if the classes' parameters were the truth.
            Moments are pooled here if the criterion pools them. It is None for more than two classes, unless k is 1.
        criterion: the name of the criterion that was used.
        method: the method that was used.
        optimal: whether the search is complete, which proves that no other subset is better.
        total: how many subsets the constraints allow.
        evaluated: how many were scored or bounded one by one.
        features: the names of all features, or None.
        unusable: the features left out for being constant, or constant in a class that needs their variance.
        small_classes: those that took the pooled covariance for having few rows, or were left out for having none.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.DiagonalGaussian([[0, 0, 0], [3, 1, 4]], [[1, 1, 1]] * 2), features=list("abc"))
        >>> best = jb.select_features(model, 2, top=2)
        >>> best.names, best.scores.round(2).tolist(), best.plugin_errors.round(4).tolist()
        ([['a', 'c'], ['b', 'c']], [2.5, 2.06], [0.0062, 0.0196])
    """

    subsets: AnyArray
    scores: AnyArray
    plugin_errors: AnyArray | None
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
        """The number of features in each subset."""
        return self.subsets.shape[-1]

    @property
    def names(self) -> list[Any] | None:
        """`subsets` by name, or None if the features have no names."""
        return None if self.features is None else np.array(self.features, object)[np.asarray(self.subsets)].tolist()

    def __repr__(self) -> str:
        best = ""
        if isinstance(self.scores, np.ndarray) and self.scores.ndim == 1:
            best = f"best={(self.names or self.subsets.tolist())[0]}, {self.criterion}={self.scores[0]:.6g}, "
        return f"Selection({best}method={self.method!r}, optimal={self.optimal})"


def _plugin_errors(selection: Selection) -> AnyArray | None:
    """The search may give a function in their place, which is called when they are first read."""
    if callable(errors := vars(selection)["plugin_errors"]):
        errors = vars(selection)["plugin_errors"] = errors()
    return errors


Selection.plugin_errors = property(_plugin_errors)
