"""What the estimators share: reading X and y by scikit-learn's conventions."""

import numbers
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data

from jbayes.arrays import as_numbers
from jbayes.data.frame import Frame, is_frame, row_weights
from jbayes.data.moments import Moments


class Estimator(BaseEstimator):
    """Reads X and y by scikit-learn's conventions. The cells are left for the core to check as it computes."""

    n_features_in_: int

    def _takes_text(self) -> bool:
        return False

    def _rows(self, X: Any, reset: bool = False) -> Any:
        # scikit-learn's own checks take as long as a small fit.
        plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.size and X.ndim == 2
        if plain and self._names() is None and (reset or X.shape[1] == self.n_features_in_):
            self.n_features_in_ = X.shape[1]
            return X
        if is_frame(X) and hasattr(X, "columns"):
            validate_data(self, X, reset=reset, skip_check_array=True)
            frame = Frame(X)
            frame.names = self._names() or [f"x{index}" for index in range(self.n_features_in_)]
            return frame
        # scikit-learn would read the values under a mask.
        X = as_numbers(X, "X") if np.ma.isMaskedArray(X) else X
        dtype = None if self._takes_text() and _holds_text(X) else "numeric"
        X = np.array(X, object) if dtype is None and isinstance(X, list) else X
        return validate_data(self, X, reset=reset, accept_sparse="csr", dtype=dtype, ensure_all_finite=False)

    def _names(self) -> list[str] | None:
        return list(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None

    def _batch(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> dict[str, Any]:
        """The arguments for `moments`."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        plain = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuU"
        rows, y = self._rows(X, reset), y if plain else column_or_1d(y, warn=True)
        if y.dtype.kind == "f":
            assert_all_finite(y, input_name="y")
            check_classification_targets(y)
        if sample_weight is not None:
            given = np.full(len(y), sample_weight) if isinstance(sample_weight, numbers.Real) else sample_weight
            sample_weight = row_weights(None, np.asarray(given), len(y))
        # Naming all columns keeps the core from leaving out any, so positions stay those of X.
        names = self._names() or (None if not isinstance(rows, Frame) else rows.names)
        return {"x": rows, "y": y, "weights": sample_weight, "features": names}

    def _forget(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "summary_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags


def _holds_text(X: Any) -> bool:
    cells = np.array(X, object) if isinstance(X, list) else X
    return isinstance(cells, np.ndarray) and cells.dtype.kind in "OU" and any(isinstance(c, str) for c in cells.flat)


def require_rows(summary: Moments) -> None:
    if not summary.classes:
        raise ValueError("there are no rows to fit: X is empty, or every sample weight is zero")
