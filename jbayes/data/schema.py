"""`Schema`: what a job wants of the data."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jbayes.support.labels import Label, Levels, as_labels, as_list, as_names


@dataclass(frozen=True)
class Schema:
    """What a job wants of the data. What it leaves open is taken from them.

    Attributes:
        features, classes: their names, in order.
        levels: a model's, one entry for each feature; None if the model is yet to be fitted.
        categorical: if so, True for all features, False for none, or those to add to the ones that are not numbers.
        key, amounts, kept: the other columns to read: one of labels, some of numbers, and some as they are.
        grouped: whether the one kept column names each row's group, and so is read from a file as labels are.
        max_missing: the share of rows that may lack one of a model's features; None for the default rule.
        screened: whether codes for missing values have been looked for already.
        ignored: the indices of a model's features that any row may lack.
        missing_shares: the share of a model's training rows that lacked each feature, if it is known.
        codes: a model's number for each class in an image of labels, if it has them.
    """

    features: tuple[str, ...] | None = None
    classes: tuple[Label, ...] | None = None
    levels: Levels | None = None
    categorical: Iterable[Any] | bool = False
    key: str | None = None
    amounts: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    max_missing: float | None = None
    screened: bool = False
    ignored: tuple[int, ...] = ()
    missing_shares: np.ndarray | None = None
    codes: tuple[int, ...] | None = None
    grouped: bool = False

    def __post_init__(self) -> None:
        if (share := self.max_missing) is not None and not (isinstance(share, numbers.Real) and 0 <= share <= 1):
            raise ValueError(f"the allowed share of missing values is {share!r}, but must be from 0 to 1")

    @staticmethod
    def of(features: Any, classes: Any, categorical: Iterable[Any] | bool) -> "Schema":
        """For a fit, from its arguments."""
        names = None if features is None else as_names(features, "features")
        return Schema(names, None if classes is None else as_labels(classes, "classes"), categorical=categorical)

    @property
    def policy_columns(self) -> list[str]:
        return [*self.amounts, *as_list(self.key)]

    @property
    def feature_names(self) -> Sequence[str]:
        """A model's, or stand-ins if it has none."""
        return self.features or [f"x{index}" for index in range(len(self.levels or ()))]
