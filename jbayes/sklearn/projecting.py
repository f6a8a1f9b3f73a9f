"""What makes a classifier of Gaussian classes a transformer too, as scikit-learn's LDA is."""

import dataclasses
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.metaestimators import available_if

from jbayes.data.batch import read_batch
from jbayes.decision.axes import Axes
from jbayes.fitting.projection import project

_GAUSSIAN = ("lda", "qda")


class Projecting(ClassNamePrefixFeaturesOutMixin, TransformerMixin):
    """Its methods exist only if the `density` is Gaussian."""

    density: Any
    n_components: int | None
    projection: str
    max_missing: float | None

    def _axes(self) -> Axes:
        model, k, criterion = self.model_, self.n_components, self.projection

        def find() -> Axes:
            every = Axes.of(model) if k is None else None
            if every and criterion == "fisher":
                return every
            return Axes.of(project(model, len(every.projected.axis_names) if every else k, criterion))  # type: ignore[arg-type]

        return model.derived(("projected", k, criterion), find)

    def transform(self, X: Any) -> np.ndarray:
        """Each row's place along the axes that `jb.project` finds. With NaN it is the expected place.

        Args:
            X: rows with the columns of those in `fit`.

        Returns:
            (n, `n_components`).

        Raises:
            ValueError: when a row holds infinity, or there are fewer axes than `n_components`.
        """
        axes, schema = self._axes(), dataclasses.replace(self.model_.schema, max_missing=self.max_missing)
        places = axes.of_batch(read_batch(self._rows(X), schema))
        if (invalid := np.isnan(places[:, 0])).any():
            raise ValueError(f"row {invalid.argmax()} of X holds infinity: correct it, or mark it as missing with NaN")
        return places

    def fit_transform(self, X: Any, y: Any = None, **arguments: Any) -> np.ndarray:
        """`fit`, and then `transform`.

        Args:
            X: as for `fit`.
            y: as for `fit`.
            **arguments: the others of `fit`.

        Returns:
            (n, `n_components`).
        """
        return super().fit_transform(X, y, **arguments)

    @property
    def _n_features_out(self) -> int:
        return len(self._axes().projected.axis_names)

    def _is_gaussian(self) -> bool:
        return str(getattr(self.density, "name", self.density)) in _GAUSSIAN


# Here and not as decorators, which scikit-learn's wrapping for `set_output` would undo.
for _name in "transform", "fit_transform", "get_feature_names_out":
    setattr(Projecting, _name, available_if(Projecting._is_gaussian)(getattr(Projecting, _name)))
