"""ROC and error-reject curves, and the Neyman-Pearson operating point: exact, or simulated if given a key."""

import functools
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jbayes.arrays import AnyArray, lift, parameter, require
from jbayes.data.batch import Batch, read_batch
from jbayes.decision.classifier import Classifier
from jbayes.decision.outputs import Posterior
from jbayes.decision.rule import first_least
from jbayes.decision.scoring import Scorer
from jbayes.engine.primitives import search_sorted
from jbayes.evaluation.exact import enumerated, roc_curves
from jbayes.evaluation.exact.analysis import method_for
from jbayes.evaluation.exact.methods import Solver
from jbayes.evaluation.problem import NormalProblem, check_models
from jbayes.evaluation.ranking import GREATEST_SCORE, Ranked
from jbayes.evaluation.reduction import as_seen, reduced
from jbayes.evaluation.report import Estimate, proportion
from jbayes.evaluation.simulation import units
from jbayes.evaluation.simulation.counting import Counting, Sorter, check_all_valid
from jbayes.pytree import is_traced
from jbayes.support.reprs import brief

# Cuts from -1e6 to 1e6, fine near 0, that a simulation starts from.
_COARSE_CUTS = 1e-4 * np.sinh(np.linspace(-24, 24, 241))
_PILOT_ROWS = 1 << 17
_DEFAULT_COSTS = 51


@brief
class Roc(NamedTuple):
    """Points of a ROC curve: rules that name class 1 where `log p(x|0) - log p(x|1) < log_cut`, and class 0 elsewhere.

    Simulated or measured, the three rates are `Estimate`s.

    Attributes:
        log_cut: each rule's threshold.
        false_alarm: the probability of naming class 1 in class 0.
        detection: the probability of naming class 1 in class 1.
        miss: 1 - `detection`, which keeps its digits when it is tiny.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]))
        >>> jb.roc(model, [0.0])
        Roc(log_cut=[0], false_alarm=[0.06681], detection=[0.9332], miss=[0.06681])
    """

    log_cut: AnyArray
    false_alarm: Any
    detection: Any
    miss: Any


@brief
class ErrorReject(NamedTuple):
    """Points of an error-reject curve, under 0-1 loss. Simulated, the two rates are `Estimate`s.

    Attributes:
        reject_cost: each rule's cost of a rejection.
        error: the share of all rows that are given a wrong class.
        reject_rate: the share that are rejected.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]))
        >>> jb.error_reject(model, [0.2])
        ErrorReject(reject_cost=[0.2], error=[0.02488], reject_rate=[0.1248])
    """

    reject_cost: AnyArray
    error: Any
    reject_rate: Any


def roc(
    model: Classifier,
    log_cuts: Any = None,
    *,
    truth: Classifier | None = None,
    key: Array | None = None,
    n: float = 1e6,
    data: Any = None,
    y: Any = None,
    weights: Any = None,
) -> Roc:
    """The ROC curve of a two-class model's likelihood ratio: exact, simulated, or measured on labelled rows.

        false_alarm(t) = P(log p(x|0) - log p(x|1) < t | class 0)
        detection(t)   = the same in class 1

    The model's priors, loss, calibration and outlier level play no part. The curve is exact for a Gaussian model on
    Gaussian classes or their mixtures, and for any model on discrete classes.

    Args:
        model: a classifier of two classes, of which the second is the signal.
        log_cuts: the thresholds t. By default they ascend and span both classes; measured, they lie at up to 1,000
            rows of each class.
        truth: as for `analyze`.
        key: a JAX random key, to count the curve on samples. That serves any classes that can be sampled.
        n: the number of those samples.
        data: rows to measure the curve on, as for `evaluate`.
        y: their labels, as for `evaluate`.
        weights: their frequencies, as for `evaluate`.

    Returns:
        A `Roc`, with a value for each cut.

    Raises:
        NoExactFormError: when there is neither `key` nor `data`, and the curve has no exact form.
        ValueError: when the classes are not two, or one of them has no valid row in `data`.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]))
        >>> curve = jb.roc(model, [-2.0, 0.0, 2.0])
        >>> print(curve.false_alarm.round(3), curve.detection.round(3))
        [0.015 0.067 0.202] [0.798 0.933 0.985]
    """
    _check_two_classes("roc", model, truth)
    if log_cuts is not None:
        log_cuts = _checked_list(log_cuts, "log_cuts", -np.inf, "a cut must be a number")
    if data is not None or y is not None or weights is not None:
        if data is None or y is None or key is not None or truth is not None:
            raise ValueError("a measured curve needs both data and y, and neither key nor truth")
        return measured_roc(model, read_batch(data, model.schema, y, weights), log_cuts)
    if key is None:
        return Roc(*roc_curves.roc(model.minimum_error(), truth, log_cuts))
    count = units.check_run(key, n)
    if log_cuts is None:
        pilot = _counted_roc(model, truth, jax.random.fold_in(key, np.uint32(2**31)), _PILOT_ROWS, _COARSE_CUTS)
        shares = pilot.false_alarm.value, pilot.detection.value
        log_cuts = np.sort(np.concatenate([np.interp(roc_curves.SHARES, each, _COARSE_CUTS) for each in shares]))
    return _counted_roc(model, truth, key, count, log_cuts)


def neyman_pearson(
    model: Classifier, false_alarm: Any, *, truth: Classifier | None = None, key: Array | None = None, n: float = 1e6
) -> Roc:
    """The point of the ROC curve that detects class 1 most often, at no more than a given false-alarm rate.

    Its cut is the greatest t with `P(log p(x|0) - log p(x|1) < t | class 0) <= false_alarm`. The rule is never
    randomised, so with discrete classes its rate may fall short of the limit. To set a threshold from labelled rows,
    use `operating_point`.

    Args:
        model: as for `roc`.
        false_alarm: the limit, between 0 and 1.
        truth: as for `analyze`.
        key: a JAX random key, to find the cut on samples. The whole 95% interval of its rate then keeps to the limit.
        n: the number of those samples.

    Returns:
        A `Roc` of one point.

    Raises:
        NoExactFormError: as for `roc`.
        ValueError: when the classes are not two, or `n` samples are too few to show so low a rate.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]))
        >>> point = jb.neyman_pearson(model, false_alarm=0.01)
        >>> print(f"{point.log_cut:.3f} {point.detection:.4f}")
        -2.479 0.7497
    """
    _check_two_classes("neyman_pearson", model, truth)
    if not (np.ndim(false_alarm) == 0 if is_traced(false_alarm) else _is_share(false_alarm)):
        raise ValueError(f"false_alarm is {false_alarm!r}, but must be one number between 0 and 1")
    if key is None:
        return Roc(*roc_curves.neyman_pearson(model.minimum_error(), truth, lift(false_alarm)[1]))
    count, cuts = units.check_run(key, n), _COARSE_CUTS
    # Each pass draws the same samples, and looks more closely.
    for _ in range(3):
        curve = _counted_roc(model, truth, key, count, cuts)
        best = (curve.false_alarm.high <= false_alarm).sum() - 1
        if best < 0:
            raise ValueError(
                f"n is {count:,}, too few to show a false-alarm rate under {false_alarm:g}: "
                f"that takes {10 / false_alarm:.0e} samples or more"
            )
        cuts = np.linspace(cuts[best], cuts[min(best + 1, len(cuts) - 1)], len(cuts))
    return jax.tree.map(lambda values: values[best], curve)


def error_reject(
    model: Classifier, costs: Any = None, *, truth: Classifier | None = None, key: Array | None = None, n: float = 1e6
) -> ErrorReject:
    """Chow's trade of errors for rejections: reject where `1 - max_j P(j|x)` is above the cost.

    The model's own loss, reject cost and outlier level play no part. The curve is exact where `analyze` is for 0-1
    loss with a reject cost.

    Args:
        model: a classifier.
        costs: the reject costs. By default 51 of them run from 0, where all is rejected, to 1 - 1/C, where nothing is.
        truth: as for `analyze`.
        key: a JAX random key, to count the curve on samples. That serves any classes that can be sampled.
        n: the number of those samples.

    Returns:
        An `ErrorReject`, with a value for each cost.

    Raises:
        NoExactFormError: when there is no `key`, and the curve has no exact form.
        ValueError: when a cost is negative.

    Examples:
        >>> import jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]))
        >>> curve = jb.error_reject(model, [0.05, 0.2, 0.5])
        >>> print(curve.error.round(3), curve.reject_rate.round(3))
        [0.007 0.025 0.067] [0.296 0.125 0.   ]
    """
    check_models(model, truth)
    if costs is None:
        costs = np.linspace(0, 1 - 1 / model.n_classes, _DEFAULT_COSTS)
    costs = _checked_list(costs, "costs", 0, "a reject cost must be 0 or more")
    model = model.replace(loss=None, reject_cost=None, outlier_level=None)
    if key is None:
        return _exact_error_reject(*as_seen(model, truth), costs)
    model, truth = reduced(model, truth)
    counts = _counts(model, truth, key, units.check_run(key, n), _by_doubt, 2 * len(costs) + 2, costs)
    kept = counts.sum(1).reshape(-1, 2).cumsum(0)[(costs < costs[:, None]).sum(1)]
    total = counts.sum()
    return ErrorReject(costs, proportion(kept[:, 1] / total, total), proportion((total - kept.sum(1)) / total, total))


def _is_share(value: Any) -> bool:
    value = np.asarray(value)[()]
    return isinstance(value, numbers.Real) and 0 < float(value) < 1


def _check_two_classes(name: str, model: Classifier, truth: Classifier | None) -> None:
    check_models(model, truth)
    if model.n_classes != 2:
        raise ValueError(f"{name} needs two classes, and this model has {model.n_classes}")


def _checked_list(values: Any, name: str, least: float, remedy: str) -> AnyArray:
    values = parameter(values, name, finite=False)
    if values.ndim != 1 or not values.size:
        raise ValueError(f"{name} has shape {values.shape}, but must be a list of one or more numbers")
    if not is_traced(values):
        require(values >= least, values, name, remedy)
    return values


def _exact_error_reject(model: Classifier, truth: Classifier | None, costs: AnyArray) -> ErrorReject:
    if (truth or model).family.offers("support"):
        return ErrorReject(costs, *enumerated.error_reject(model, truth or model, costs))
    # Numbered classes, since one may be called "reject".
    method = method_for(model.replace(classes=range(model.n_classes), reject_cost=0.0), truth)
    return method.run(_at_each_cost, costs)


@functools.partial(jax.jit, static_argnums=0)
def _at_each_cost(solve: Solver, problem: NormalProblem, costs: Array) -> ErrorReject:
    def figures(cost: Array) -> tuple[Array, Array]:
        logs = solve(problem._replace(loss=problem.loss.at[-1].set(cost)))
        joint = jnp.exp(problem.by_class(logs)) * problem.true_priors
        return jnp.where(np.eye(len(joint) - 1, dtype=bool), 0, joint[:-1]).sum(), joint[-1].sum()

    return ErrorReject(costs, *lax.map(figures, costs))


def _by_ratio(posterior: Posterior, label: Array, cuts: Array) -> Int[Array, " T"]:
    return search_sorted(cuts, posterior.log_likelihood_ratio(), "right")


def _by_doubt(posterior: Posterior, label: Array, costs: Array) -> Int[Array, " T"]:
    """Twice the number of costs at which the row is rejected, and one more if its class would be mistaken."""
    doubt = -jnp.expm1(posterior.log_posterior().max(0))
    return 2 * search_sorted(costs, doubt, "left") + (first_least(-posterior.log_odds) != label)


def _counts(
    model: Classifier, truth: Classifier | None, key: Array, n: int, sorter: Sorter, n_cells: int, settings: AnyArray
) -> np.ndarray:
    if is_traced(model, truth, key, settings):
        raise ValueError("simulated curves need concrete values: call this outside jit and vmap, or use jb.simulate")
    experiment = Counting(model, truth, np.dtype(np.float64), sorter, n_cells, np.sort(settings))
    counts, n_invalid = units.run(experiment, key, n).sums
    check_all_valid(n_invalid)
    return counts


def _counted_roc(model: Classifier, truth: Classifier | None, key: Array, n: int, cuts: np.ndarray) -> Roc:
    evenly = truth and truth.replace(priors=None)
    counts = _counts(model.replace(priors=None), evenly, key, n, _by_ratio, len(cuts) + 1, cuts)
    return _roc_of_counts(cuts, counts.cumsum(0)[(cuts < cuts[:, None]).sum(1)], counts.sum(0))


def measured_roc(model: Classifier, batch: Batch, cuts: np.ndarray | None = None) -> Roc:
    def plain() -> Classifier:
        return model.minimum_error().replace(priors=None)

    logs = Scorer(model.derived("likelihood ratio", plain), ["log_posterior"]).run(batch).log_posterior
    ratios = np.clip(logs[:, 0] - logs[:, 1], -GREATEST_SCORE, GREATEST_SCORE)
    kept = batch.usable() & ~np.isnan(ratios)
    members, weights = (np.flatnonzero(kept & (batch.codes == j)) for j in (0, 1)), batch.weights
    classes = [Ranked.of(ratios[own][None], None if weights is None else weights[own], len(batch)) for own in members]
    if not (totals := np.array([each.weights.sum() for each in classes])).all():
        raise ValueError(f"class {model.classes[totals.argmin()]!r} has no valid rows, and a curve needs both")
    if cuts is None:
        # Each class gives half of the cuts, so that a rare one is drawn as finely.
        picks = (np.linspace(0, own.scores.size - 1, roc_curves.MOST_CUTS // 2).round().astype(int) for own in classes)
        cuts = np.unique(
            np.concatenate([*(own.scores[0, at] for own, at in zip(classes, picks, strict=True)), [np.inf]])
        )
    return _roc_of_counts(cuts, np.stack([own.below(cuts[None])[0] for own in classes], 1), totals)


def _roc_of_counts(cuts: np.ndarray, below: np.ndarray, totals: np.ndarray) -> Roc:
    def share(hits: np.ndarray, label: int) -> Estimate:
        with np.errstate(invalid="ignore"):
            return proportion(hits / totals[label], totals[label])

    miss = share(totals[1] - below[:, 1], 1)
    return Roc(cuts, share(below[:, 0], 0), Estimate(1 - miss.value, miss.stderr, 1 - miss.high, 1 - miss.low), miss)
