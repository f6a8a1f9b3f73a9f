"""`from_sklearn`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jbayes.decision.classifier import Classifier
from jbayes.decision.policy import Calibration
from jbayes.densities.bernoulli import Bernoulli
from jbayes.densities.categorical import Categorical
from jbayes.densities.complement import Complement
from jbayes.densities.multinomial import Multinomial
from jbayes.persistence.description import describe_policy
from jbayes.persistence.estimators import normal
from jbayes.persistence.estimators.normal import Imported
from jbayes.persistence.estimators.scalers import SCALERS, before_scalers

# Smaller offsets are only the rounding of float64.
_LEAST_OFFSET = 2e-9

_ESTIMATORS: dict[str, Callable[[Any], Imported]] = {
    "LinearDiscriminantAnalysis": normal.linear,
    "QuadraticDiscriminantAnalysis": normal.quadratic,
    "GaussianNB": normal.naive,
    "MultinomialNB": lambda nb: Imported(Multinomial(np.exp(nb.feature_log_prob_)), np.exp(nb.class_log_prior_)),
    "BernoulliNB": lambda nb: Imported(
        Bernoulli(np.exp(nb.feature_log_prob_), nb.binarize), np.exp(nb.class_log_prior_)
    ),
    # Its predictions leave the priors out.
    "ComplementNB": lambda nb: Imported(Complement(nb.feature_log_prob_), np.ones(len(nb.classes_))),
    "CategoricalNB": lambda nb: Imported(Categorical(map(np.exp, nb.feature_log_prob_)), np.exp(nb.class_log_prior_)),
}


def from_sklearn(estimator: Any) -> Classifier:
    """Converts a fitted scikit-learn estimator. The posteriors are its `predict_proba`, to 1e-8.

    Args:
        estimator: a `LinearDiscriminantAnalysis`, `QuadraticDiscriminantAnalysis`, `GaussianNB`, `MultinomialNB`,
            `BernoulliNB`, `ComplementNB`, `CategoricalNB` or `BayesClassifier`; a `Pipeline` of standard, robust,
            min-max or max-abs scalers and then one of those; or a search, such as `GridSearchCV`, that found one.

    Returns:
        A `Classifier` of the estimator's own input, before any scaler, with its classes, priors and feature names.

    Raises:
        ValueError: when the estimator or a step is of another kind or is not fitted, or when a QDA covariance is too
            nearly singular to give those posteriors.

    Examples:
        >>> import jbayes as jb
        >>> from sklearn.naive_bayes import GaussianNB
        >>> fish = jb.from_sklearn(GaussianNB().fit([[3], [5], [6], [8]], ["salmon", "salmon", "bass", "bass"]))
        >>> fish.classes, fish.posterior([5.5]).round(6)
        (('bass', 'salmon'), array([0.5, 0.5]))
    """
    *scalers, last = steps = _steps(estimator)
    model = _classifier(last)
    if not scalers:
        return model
    if any(model.family.levels):
        raise ValueError(f"cannot import a {_name(last)} of categories after a {_name(scalers[-1])}: leave that out")
    for scaler in scalers:
        _require_scaler(scaler)
    policy: dict[str, Any] = describe_policy(model) | {"features": getattr(steps[0], "feature_names_in_", None)}
    return Classifier(before_scalers(model.family, scalers), missing_shares=model.missing_shares, **policy)


def _name(estimator: Any) -> str:
    """A class from elsewhere may predict in a way of its own, even if it shares a name or is a subclass."""
    kind = type(estimator)
    own = kind.__module__.partition(".")[0] in ("sklearn", "jbayes", "builtins")
    return kind.__name__ if own else f"{kind.__module__}.{kind.__name__}"


def _steps(estimator: Any) -> list[Any]:
    """What a row goes through, without the pipelines and searches around it."""
    name = _name(estimator)
    if name == "Pipeline":
        steps = [each for _, step in estimator.steps if step not in (None, "passthrough") for each in _steps(step)]
        return steps or [estimator]
    if name == "FrozenEstimator":
        return _steps(estimator.estimator)
    if not name.endswith("SearchCV"):
        return [estimator]
    if not hasattr(estimator, "best_estimator_"):
        raise ValueError(f"this {name} has no best_estimator_: fit it first, with refit=True")
    return _steps(estimator.best_estimator_)


def _require_fitted(estimator: Any) -> None:
    if not hasattr(estimator, "n_features_in_"):
        raise ValueError(f"this {_name(estimator)} is not fitted: call its fit method first")


def _require_scaler(step: Any) -> None:
    if (name := _name(step)) not in SCALERS:
        raise ValueError(f"cannot import a pipeline with a {name}: its first steps may be {', '.join(SCALERS)}")
    if getattr(step, "clip", False):
        raise ValueError(f"cannot import a {name} with clip=True, which is not affine")
    _require_fitted(step)


def _classifier(estimator: Any) -> Classifier:
    if (name := _name(estimator)) not in (*_ESTIMATORS, "BayesClassifier"):
        raise ValueError(
            f"cannot import a {name}: the estimators with class densities are {', '.join(_ESTIMATORS)}. "
            "jb.Posteriors takes the probabilities of any other"
        )
    _require_fitted(estimator)
    if name == "BayesClassifier":
        return estimator.model_
    density, priors, offsets = _ESTIMATORS[name](estimator)
    priors = np.asarray(priors, np.float64)
    return Classifier(
        density,
        priors=priors / priors.sum(),
        classes=estimator.classes_,
        features=getattr(estimator, "feature_names_in_", None),
        calibration=Calibration(1.0, offsets) if np.ptp(offsets) > _LEAST_OFFSET else None,
    )
