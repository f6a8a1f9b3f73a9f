"""`project`: a model that decides from a few linear features."""

import functools
import numbers
from typing import Any

import numpy as np

from jbayes.decision.classifier import Classifier
from jbayes.densities.fisher import Sphered, project_family
from jbayes.evaluation.problem import check_models, priors_of
from jbayes.support.labels import listing

CRITERIA = ("fisher", "error")


def project(model: Classifier, k: int, criterion: str = "fisher") -> Classifier:
    """A model of the same inputs that decides from k linear features `z = (x - m) W`, which its `transform` gives.

    m is the mean of the classes, and the pooled covariance of z is I. Both weigh the classes by their priors.

    Args:
        model: its classes must be Gaussian, perhaps of normal scores or indicators.
        k: the number of axes. Fisher has C - 1, which lose nothing if the classes share a covariance.
        criterion: "fisher" for the W of greatest `trace(W' B W)`, with B the covariance of the class means; or "error"
            for the W of least p(e) that a local search finds, which also sees differences between covariances.

    Returns:
        A `Classifier` with a `Projected` density, and the same policy. Calibrate it again if the axes lose much.

    Raises:
        ValueError: when the classes are not Gaussian or are fewer than two, the criterion has fewer than k axes, or
            the model is traced.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[0, 0], [1, 0]], [[[1, 0], [0, 1]], [[1, 0], [0, 100]]]))
        >>> print(f"{jb.bayes_error(jb.project(model, 1)):.3f}", jb.project(model, 1).transform([3, 9]))
        0.309 [-2.5]
    """
    check_models(model)
    if not isinstance(criterion, str) or criterion not in CRITERIA:
        raise ValueError(f"criterion is {criterion!r}, but must be one of {listing(CRITERIA)}")
    if model.traced or model.n_classes < 2:
        raise ValueError("a projection needs two classes or more, and is found outside jit")
    family = project_family(model.family, model.used, priors_of(model), functools.partial(_directions, k, criterion))
    kept = model.calibration
    if kept is not None and k < min(model.n_classes - 1, len(model.used)):
        kept = kept.softened()
    return model.replace(density=family, calibration=kept)


def _directions(k: Any, criterion: str, sphered: Sphered) -> np.ndarray:
    fisher, separate = sphered.fisher(), sphered.spread is not None
    most = len(fisher) if separate and criterion == "error" else fisher.shape[1]
    if not isinstance(k, numbers.Integral) or isinstance(k, bool) or not 1 <= int(k) <= most:
        more = ': `criterion="error"` can find more' * (separate and most < len(fisher))
        raise ValueError(f"k is {k!r}, but must be a whole number from 1 to {most} for these classes{more}")
    if criterion == "fisher" or (k == most and not separate):
        return fisher[:, :k]
    # optax is slow to import.
    from jbayes.fitting.least_error import least_error_directions

    return least_error_directions(sphered, fisher, int(k))
