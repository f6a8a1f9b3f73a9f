"""A scikit-learn feature selector over `select_features`."""

import functools
import numbers
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jbayes.data.frame import Frame
from jbayes.data.moments import Moments
from jbayes.data.screening import FitWarning
from jbayes.fitting.summarize import moments
from jbayes.selection.criteria import UNPOOLED
from jbayes.selection.holes import excluding_scarce, moments_without
from jbayes.selection.options import HEURISTICS
from jbayes.selection.result import Selection
from jbayes.selection.search import select_features
from jbayes.sklearn.base import Estimator, require_rows


class SNRSelector(SelectorMixin, Estimator):
    """Keeps the k features that together separate the classes best.

    Features that most rows lack are left out of the search, and then rows with NaN. Those pass through `transform`.

    Args:
        k: how many features to keep.
        criterion: as for `jb.select_features`.
        include: as for `jb.select_features`.
        exclude: as for `jb.select_features`.
        groups: as for `jb.select_features`.
        method: as for `jb.select_features`.
        time_limit: as for `jb.select_features`. A search that it stops gives a `ConvergenceWarning`.

    Attributes:
        selection_: the search's result, with the score and whether it is proven best.

    Examples:
        >>> from jbayes.sklearn import SNRSelector
        >>> x = [[0, 0, 0], [1, 1.1, 3], [2, 1.9, 1], [1, 0, 2], [2, 1.2, 4], [3, 1.9, 3]]
        >>> SNRSelector(k=2).fit(x, [0, 0, 0, 1, 1, 1]).get_support(indices=True).tolist()
        [0, 1]
    """

    summary_: Any
    _search: Callable[[Moments], Selection]

    def __init__(
        self,
        k: int = 2,
        *,
        criterion: str = "auto",
        include: Any = (),
        exclude: Any = (),
        groups: Any = None,
        method: str = "auto",
        time_limit: float | None = None,
    ) -> None:
        self.k = k
        self.criterion = criterion
        self.include = include
        self.exclude = exclude
        self.groups = groups
        self.method = method
        self.time_limit = time_limit

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Search on these rows alone.

        Args:
            X: an array, a sparse matrix or a table, of which every column is a feature.
            y: a label for each row.
            sample_weight: frequencies: 2 repeats a row, and 0 deletes it.

        Returns:
            The selector.

        Raises:
            ValueError: when k is more than the features, y has one class, or as for `jb.select_features`.
        """
        self._forget()
        self.partial_fit(X, y, sample_weight)
        try:
            self.selection_ = self._search(self.summary_)
        except ValueError:
            self._forget()
            raise
        self._finished = True
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add a batch. The search runs on all batches, when its result is next used.

        Args:
            X: as for `fit`.
            y: as for `fit`.
            sample_weight: as for `fit`.

        Returns:
            The selector.

        Raises:
            ValueError: when k is more than the features, or the selector was pickled after a `fit` that needs rows.
        """
        first = not self.__sklearn_is_fitted__()
        if not first and self.summary_ is None:
            raise ValueError(
                "this selector was pickled after fit, without rows that it needs to go on: use partial_fit"
            )
        batch = self._batch(X, y, sample_weight, reset=first)
        if not (isinstance(self.k, numbers.Integral) and 1 <= self.k <= self.n_features_in_):
            raise ValueError(
                f"k is {self.k!r}, but must be a whole number from 1 to X's {self.n_features_in_} feature(s)"
            )
        pooled = self.criterion not in UNPOOLED
        summary = moments(**batch, pooled=pooled)
        if isinstance(batch["x"], Frame) and batch["x"].lists:
            raise ValueError("X has a column of lists, but a selector keeps whole columns: pass an array")
        if first:
            self._left_out = self._excluded(batch) if summary.n_incomplete else []
        summary = moments_without(
            summary, self._left_out, lambda kept: moments(**_of_features(batch, kept), pooled=pooled)
        )
        self.summary_ = summary if first else self.summary_ + summary
        self._search = functools.partial(_search, **self.get_params() | {"exclude": self._left_out or self.exclude})
        self.__dict__.pop("selection_", None)
        self._finished = False
        return self

    def _excluded(self, batch: dict[str, Any]) -> list[int]:
        """The features of `exclude`, and those that most rows lack."""
        found = excluding_scarce(moments(**batch, diagonal=True), self.include, self.exclude, self.groups)
        if found.notice:
            warnings.warn(found.notice, FitWarning, stacklevel=3)
        return found.exclude

    @functools.cached_property
    def selection_(self) -> Selection:
        check_is_fitted(self)
        return self._search(self.summary_)

    def _get_support_mask(self) -> np.ndarray:
        chosen = self.selection_.subsets[0]
        return np.isin(np.arange(self.n_features_in_), chosen)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        # Moments of more features than rows hold those rows, which a finished selector must not give away.
        return state | {"summary_": None} if state.get("_finished") and self.summary_ and self.summary_.rows else state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _of_features(batch: dict[str, Any], indices: np.ndarray) -> dict[str, Any]:
    names = batch["features"] and [batch["features"][at] for at in indices]
    return batch | {"x": batch["x"] if isinstance(batch["x"], Frame) else batch["x"][:, indices], "features": names}


def _search(summary: Moments, k: int, **options: Any) -> Selection:
    require_rows(summary)
    if len(summary.classes) == 1:
        raise ValueError(
            f"y has one class, {summary.classes[0]!r}, so there is nothing to separate: add another's rows"
        )
    selection = select_features(summary, k, **options)
    if summary.n_incomplete:
        warnings.warn(f"left out {summary.n_incomplete:,} row(s) with a missing feature", FitWarning, stacklevel=3)
    if not selection.optimal and options["method"] not in HEURISTICS:
        if options["time_limit"] is None:
            # The search takes Ctrl-C as a request for the best so far, but a grid search around it must stop too.
            raise KeyboardInterrupt
        warnings.warn(
            "the search stopped at time_limit, so a better subset may exist", ConvergenceWarning, stacklevel=3
        )
    return selection
