"""A temperature and class offsets that make a model's posteriors hold on real rows."""

import itertools
from typing import Any

import numpy as np
import scipy

from jbayes.data.batch import Batch, read_batch
from jbayes.decision.classifier import Classifier
from jbayes.decision.policy import Calibration
from jbayes.decision.scoring import Scorer
from jbayes.densities.auto.tempering import Tempered, temper
from jbayes.support.labels import listing

FEWEST_ROWS = 20


def calibrate(
    model: Classifier, data: Any, y: Any, *, weights: Any = None, max_missing: float | None = None
) -> Classifier:
    """The model with the temperature T and offsets b of least log loss on labelled rows that it was not fitted to.

        P(j|x) is proportional to exp(log p(x|j) / T + b[j]) P(j)

    The rows' class mix need not be the priors'. Likelihoods stay as they are, and the calibration survives a change of
    priors or loss.

    Args:
        model: any `Classifier`. One that is calibrated already is refined.
        data: an array or a frame.
        y: as for `evaluate`.
        weights: as for `evaluate`.
        max_missing: as for `evaluate`.

    Returns:
        A `Classifier`, whose `calibration` holds T and b.

    Raises:
        ValueError: when there are fewer than 20 usable rows, or none of some class.

    Examples:
        >>> import jbayes as jb, numpy as np
        >>> y = np.arange(20_000) % 2
        >>> x = np.random.default_rng(0).normal(y, 2)[:, None]
        >>> print(jb.calibrate(jb.Classifier(jb.Gaussian([[0], [1]], [[1]])), x, y).calibration.temperature.round())
        4.0
    """
    return calibrate_on(model, read_batch(data, Scorer(model, max_missing=max_missing).schema, y, weights))


def calibrate_on(model: Classifier, batch: Batch) -> Classifier:
    logs = relative_log_likelihoods(model.replace(calibration=None), batch)
    kept = batch.usable() & ~np.isnan(logs[:, 0])
    codes, weights = batch.codes[kept], batch.frequencies[kept]
    if (count := max(len(codes), weights.sum())) < FEWEST_ROWS:
        raise ValueError(f"there are {count:g} usable labelled rows, and calibrating needs {FEWEST_ROWS} or more")
    if absent := list(itertools.compress(model.classes, np.bincount(codes, minlength=model.n_classes) == 0)):
        raise ValueError(f"class {listing(absent)} has no rows, and calibrating needs 1 or more of each class")
    logs, weights = logs[kept], weights * (count / weights.sum())
    best = _tempered(logs, codes, weights)
    if model.calibration is not None:
        # A few rows should refine what many have found, and only as far as they show a need.
        temperature, offsets = map(np.asarray, model.calibration)
        present = logs / temperature + offsets
        if (refined := _tempered(present, codes, weights)).log_loss < best.log_loss:
            sharpness = refined.sharpness / float(temperature)
            best = Tempered(refined.log_loss, sharpness, refined.sharpness * offsets + refined.offsets)
        log_posterior = scipy.special.log_softmax(present + np.log(np.bincount(codes, weights)), 1)
        if -weights @ log_posterior[np.arange(len(codes)), codes] <= best.log_loss * count:
            return model
    return model.replace(calibration=Calibration(1 / best.sharpness, best.offsets))


def relative_log_likelihoods(model: Classifier, batch: Batch) -> np.ndarray:
    """(n, C) in float64, as calibrated, and up to a constant in each row. An invalid row is NaN."""
    even = model.derived("equal priors", lambda: model.replace(priors=None))
    return Scorer(even, ["log_posterior"]).run(batch).log_posterior.astype(np.float64, copy=False)


def _tempered(log_likelihoods: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> Tempered:
    """With the rows' class frequencies as priors."""
    # No calibration helps a row that is impossible in its own class.
    possible = np.take_along_axis(log_likelihoods, codes[:, None], 1)[:, 0] > -np.inf
    scores, codes, weights = log_likelihoods.T.compress(possible, 1), codes[possible], weights[possible]
    log_priors = np.log(np.bincount(codes, weights, len(scores)) / weights.sum() + 1e-300)

    def doubted_rows(leads: np.ndarray) -> float:
        # With no error in sight the best scale is infinite, so the nearest rivals share the weight of half a row.
        return float(leads.min() >= 0) * weights.sum() / (2 * weights.sum() + 2)

    return temper(np.ascontiguousarray(scores), codes, weights, log_priors, True, doubted_rows)
