"""What a model remembers of its training rows."""

from typing import Any, NamedTuple

import numpy as np

from jbayes.data.histograms import N_MARKS, Histograms


class ScoreGroups(NamedTuple):
    """Groups of training rows that the densities score alike, from which any policy's shares of actions follow.

    Attributes:
        logs: (G, C), the mean log-likelihoods of a group without its two extreme rows, up to a constant.
        shares: (G,), of the rows.
        incomplete: (G,), 1 where the rows lack a feature.
        n: how many rows of equal weight would give shares as precise. It is 0 if they say little of new rows, because
            the model has so many parameters that it scores its own rows far better than others.
    """

    logs: np.ndarray
    shares: np.ndarray
    incomplete: np.ndarray
    n: float


class Profile(NamedTuple):
    """What `drift` compares new rows with: coarse shares of the training rows, none of which can be read from it.

    Attributes:
        histograms: of the features; None for sparse or very wide rows.
        scores: by which the shares of the actions are found; None if the densities are no longer the fitted ones.
    """

    histograms: Histograms | None
    scores: ScoreGroups | None = None

    def subset(self, indices: list[int], same_scores: bool) -> "Profile":
        """For some of the features."""
        kept = (own := self.histograms) and Histograms(own.marks[indices], own.shares[indices], own.n)
        return Profile(kept, self.scores if same_scores else None)

    def description(self) -> dict[str, Any]:
        """What `read_profile` takes to build it again."""
        return {name: part._asdict() for name, part in self._asdict().items() if part is not None}

    def __repr__(self) -> str:
        return f"Profile({', '.join(self.description())})"


_PARTS = {"histograms": Histograms, "scores": ScoreGroups}


def read_profile(given: Any, n_classes: int, n_features: int) -> Profile | None:
    """From a `Profile`, or its description."""
    if given is None or isinstance(given, Profile):
        return given
    try:
        profile = Profile(**{"histograms": None} | {name: _read(_PARTS[name], part) for name, part in given.items()})
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError("profile must be that of a fitted model, or of one from jb.add_profile") from None
    check_sizes(*profile, n_classes, n_features)
    return profile


def _read(kind: Any, fields: Any) -> Any:
    *arrays, n = kind(**fields)
    return kind(*(np.array(each, np.float64) for each in arrays), float(n))


def check_sizes(histograms: Histograms | None, scores: ScoreGroups | None, n_classes: int, n_features: int) -> None:
    found: list[tuple[int, ...]] = []
    wanted: list[tuple[int, ...]] = []
    if histograms is not None:
        found += [histograms.marks.shape, histograms.shares.shape]
        wanted += [(n_features, N_MARKS), (n_features, N_MARKS + 2)]
    if scores is not None:
        found += [scores.logs.shape, scores.shares.shape, scores.incomplete.shape]
        wanted += [(count := scores.shares.size, n_classes), (count,), (count,)]
    if found != wanted:
        raise ValueError(f"the profile is not that of a model with {n_classes} classes and {n_features} features")
