"""A row's place along a model's axes.

That is a log odds between two made-up classes. So any rows that can be scored can be projected, and a row with
missing features gets its expected place.
"""

from typing import Any, NamedTuple

import numpy as np

from jbayes.arrays import AnyArray
from jbayes.data.batch import Batch
from jbayes.decision.arguments import compute
from jbayes.decision.host import compute_on_host
from jbayes.decision.model import Model
from jbayes.densities.fisher import Sphered, map_projected, project_family
from jbayes.densities.projected import Projected


class Axes(NamedTuple):
    """A model's `projected` classes, and the model `odds` of their `axis_classes`."""

    projected: Projected
    odds: Model

    @staticmethod
    def of(model: Model) -> "Axes":
        """Its own if it is projected, and else all of Fisher's."""
        return model.derived("axes", lambda: _axes(model))

    def of_array(self, x: Any, observed: Any = None) -> AnyArray:
        return compute(self.odds, "places", x, observed)

    def of_batch(self, batch: Batch) -> np.ndarray:
        """NaN is a feature that was not measured."""
        return compute_on_host(self.odds, frozenset(["places"]), {"x": batch.rows}, missing=True)["places"]


def _axes(model: Model) -> Axes:
    found: list[Projected] = []

    def classes_of(projected: Projected) -> Projected:
        found.append(projected)
        return projected.axis_classes()

    if (family := map_projected(model.family, classes_of)) is None:
        if model.traced or model.n_classes < 2:
            raise ValueError("Fisher's axes need two classes or more, and a model that is not traced: see jb.project")
        priors = np.asarray(model.priors, np.float64)
        family = map_projected(project_family(model.family, model.used, priors, Sphered.fisher), classes_of)
    build: Any = type(model)
    return Axes(found[0], build(family, features=model.features, ignored=model.ignored))
