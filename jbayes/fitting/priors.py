"""Priors estimated again on unlabelled rows, when the mix of classes has shifted."""

import warnings
from typing import Any

import numpy as np
import scipy

from jbayes.data.batch import Batch, read_batch
from jbayes.data.screening import FitWarning
from jbayes.decision.classifier import Classifier
from jbayes.decision.scoring import Scorer
from jbayes.engine.blas import one_blas_thread
from jbayes.fitting.calibration import calibrate_on, relative_log_likelihoods
from jbayes.support.labels import listing

_LEAST_PRIOR = 1e-12
# Newton's method leaves an error of about the square of its last relative step.
_NEWTON_STEPS, _LAST_STEP = 8, 1e-4
_LEAST_INFORMATION, _MOST_STDERR = 0.1, 0.03


def adapt_priors(
    model: Classifier,
    data: Any,
    *,
    weights: Any = None,
    reference: tuple[Any, Any] | None = None,
    max_missing: float | None = None,
) -> Classifier:
    """The model with the priors of unlabelled rows, where only the classes' frequencies have changed.

    They maximise the mean of `log sum_j p(x|j) P(j)`, which is right if the model is calibrated, as a default fit is.
    Classes that the model hardly tells apart keep the ratio of their priors, with a `FitWarning`.

    Args:
        model: any `Classifier`.
        data: an array or a frame.
        weights: as for `evaluate`.
        reference: labelled rows that the model was not fitted to, as (data, y). With them the priors are those that
            mix the reference classes' mean posteriors into the mean posterior of `data`, which is right for any model.
        max_missing: as for `evaluate`.

    Returns:
        A `Classifier` with the new priors, none of which is 0.

    Raises:
        ValueError: when no row is valid, or `reference` is not a pair or has too few rows for `calibrate`.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[0.0], [20.0]], [[1.0]]))
        >>> jb.adapt_priors(model, [[0.0], [1.0], [-1.0], [20.0]]).priors.round(6)
        array([0.75, 0.25])
    """
    if reference is not None and not (isinstance(reference, tuple) and len(reference) == 2):
        raise ValueError("reference must be a pair: labelled rows, and their labels or the name of that column")
    schema = Scorer(model, max_missing=max_missing).schema
    labelled = reference and read_batch(reference[0], schema, reference[1])
    return adapt_priors_on(model, read_batch(data, schema, weights=weights), labelled)


def adapt_priors_on(model: Classifier, batch: Batch, reference: Batch | None) -> Classifier:
    judge = model if reference is None else calibrate_on(model, reference)
    likelihoods = np.exp(relative_log_likelihoods(judge, batch).T, order="C")
    shares = ~np.isnan(likelihoods[0]) * batch.frequencies
    if not shares.any():
        raise ValueError("there are no valid rows to estimate priors from")
    if not shares.all():
        likelihoods, shares = likelihoods[:, shares > 0], shares[shares > 0]
    shares = shares / shares.sum()
    priors = _most_likely(likelihoods, shares)
    if reference is not None:
        # Any fixed priors would do here, and those near the answer give it the least variance.
        priors = _matching(judge.replace(priors=0.9 * priors + 0.1 / len(priors)), batch, reference)
    count = max(len(shares), batch.frequencies.sum())
    for group in _indistinct(likelihoods, shares, count):
        own = np.maximum(np.asarray(model.priors)[group], _LEAST_PRIOR)
        priors[group] = priors[group].sum() * own / own.sum()
        if priors[group].sum() * count >= 1:
            warnings.warn(
                f"the model hardly tells the classes {listing([model.classes[j] for j in group])} apart, so these rows "
                "cannot give their shares, and their priors keep their ratio",
                FitWarning,
                stacklevel=3,
            )
    return model.replace(priors=priors)


def _indistinct(likelihoods: np.ndarray, shares: np.ndarray, count: float) -> list[np.ndarray]:
    """Groups of classes that overlap so much that an estimate of their ratio from `count` rows would be noise."""
    roots = np.sqrt(likelihoods * shares)
    overlaps = roots @ roots.T
    together = np.diag(overlaps) + np.diag(overlaps)[:, None] + 1e-300
    # Fisher's information in one row. For normal classes it is about the squared distance between them.
    information = 8 * (1 - 2 * overlaps / together)
    alike = (information < _LEAST_INFORMATION) & (information * together * count < _MOST_STDERR**-2)
    if np.count_nonzero(alike) == np.count_nonzero(alike.diagonal()):
        return []
    _, groups = scipy.sparse.csgraph.connected_components(alike, directed=False)
    return [np.flatnonzero(groups == group) for group in np.flatnonzero(np.bincount(groups) > 1)]


def _matching(model: Classifier, batch: Batch, reference: Batch) -> np.ndarray:
    """The mix of the reference classes' mean posteriors that is nearest to the new rows' mean."""
    posterior, known = (Scorer(model, ["posterior"]).run(each).posterior for each in (batch, reference))

    def mean(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.average(np.nan_to_num(rows), 0, weights * ~np.isnan(rows[:, 0]))

    members = (reference.codes == j for j in range(known.shape[1]))
    means = np.stack([mean(known[own], reference.frequencies[own]) for own in members], 1)
    # With the target subtracted from each column, a last row that asks for a sum of 1 only scales the solution.
    gaps = np.vstack([means - mean(posterior, batch.frequencies)[:, None], np.ones(len(means))])
    mix = np.maximum(scipy.optimize.nnls(gaps, np.eye(len(gaps))[-1])[0], _LEAST_PRIOR)
    return mix / mix.sum()


def _most_likely(likelihoods: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The priors that EM would reach, though it creeps where classes overlap.

    They minimise sum(priors) - mean log evidence, which is least where they total 1, so only their bounds constrain.
    """
    # No class becomes impossible: that would overrule any evidence in later rows.
    priors, roots = np.maximum(likelihoods @ shares, _LEAST_PRIOR), np.sqrt(shares)
    # Unless a prior is near 0, a few of Newton's steps take less time than setting up SciPy's method.
    for _ in range(_NEWTON_STEPS):
        ratios = likelihoods * (roots / (priors @ likelihoods))
        step = np.linalg.solve(ratios @ ratios.T + 1e-9 * np.eye(len(priors)), ratios @ roots - 1)
        if not (priors + step > priors / 10).all():
            break
        if (abs(step) < _LAST_STEP * (priors := priors + step)).all():
            return priors / priors.sum()

    def loss(priors: np.ndarray) -> tuple[float, np.ndarray]:
        evidence = priors @ likelihoods
        return priors.sum() - shares @ np.log(evidence), 1 - likelihoods @ (shares / evidence)

    bounds, options = [(_LEAST_PRIOR, 1)] * len(priors), {"ftol": 1e-15, "gtol": 1e-10}
    # NumPy and SciPy each have a BLAS, whose idle threads would take the cores from the other's.
    with one_blas_thread():
        best = scipy.optimize.minimize(loss, priors, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    return best / best.sum()
