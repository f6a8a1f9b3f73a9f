"""Maps from a row's features to the variables that a density describes, one to a file."""

import inspect
from collections.abc import Mapping
from typing import Any

from jbayes.densities.transforms.base import Transform
from jbayes.densities.transforms.bins import Bins
from jbayes.densities.transforms.indicators import Indicators
from jbayes.densities.transforms.piecewise_linear import PiecewiseLinear
from jbayes.densities.transforms.projection import Projection
from jbayes.support.labels import listing

__all__ = ["Bins", "Indicators", "PiecewiseLinear", "Projection", "Transform", "as_transform"]


def as_transform(given: Any) -> Transform:
    """A transform, or the one that a model file describes."""
    if isinstance(given, Transform):
        return given
    kinds: dict[str, Any] = {each.kind: each for each in (PiecewiseLinear, Projection, Bins, Indicators)}
    if not isinstance(given, Mapping) or not isinstance(kind := given.get("kind"), str) or kind not in kinds:
        raise ValueError(
            "transform must be a jb.PiecewiseLinear, jb.Projection, jb.Bins or jb.Indicators; in a file, a table whose "
            f"kind is one of {listing(list(kinds))}"
        )
    arguments = {name: given[name] for name in given if name != "kind"}
    taken = inspect.signature(kinds[kind]).parameters
    if arguments.keys() != taken.keys():
        raise ValueError(f"a {kind} transform takes {listing(list(taken))}, not {listing(list(arguments))}")
    return kinds[kind](**arguments)
