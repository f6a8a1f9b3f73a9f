"""Error and risk by Monte Carlo."""

import functools
import numbers
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Array

from jbayes.arrays import AnyArray, namespace
from jbayes.decision.classifier import Classifier
from jbayes.engine.cluster import Executor
from jbayes.evaluation.callbacks import call_numpy
from jbayes.evaluation.problem import are_gaussian, check_models, working_dtype
from jbayes.evaluation.reduction import reduced
from jbayes.evaluation.report import Estimate, Report, named_classes
from jbayes.evaluation.simulation import conditional, counting, importance, pairwise_importance, tallies, tilting, units
from jbayes.evaluation.simulation.derivatives import with_derivatives
from jbayes.evaluation.simulation.drawing import Experiment
from jbayes.evaluation.simulation.sampler_check import checked_if_foreign
from jbayes.evaluation.simulation.tail_laws import Classes
from jbayes.evaluation.simulation.units import Totals
from jbayes.pytree import is_traced
from jbayes.support.labels import listing
from jbayes.support.meshes import explicit_mesh, with_auto_axes
from jbayes.support.reprs import brief

METHODS = ("auto", "count", "conditional", "importance")
# To count for every class, a row takes A x C x C products, and each pair a covariance. That repays up to these sizes.
_MOST_JOINT_CLASSES = {"conditional": 16, "importance": 8}
_MOST_TILT_NUMBERS = 1 << 24
# Ranking rivals with unequal covariances takes C² d³ steps. Past this many, "auto" wants enough rows to repay them.
_MOST_RANKING_STEPS = 1 << 30
# An interval reaches at most so many standard errors. For a count, that changes only those of no event and of one.
_MOST_REACH = 4
# An estimate so many times below the upper end of its interval says nothing of the error's size.
_UNRESOLVED = 100


@brief
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Simulation(Report[Estimate]):
    """A `Report` of `Estimate`s, from `simulate`. A `confusion` of hundreds of classes is computed when first read.

    The samples' own spread says nothing of events that they all missed. So each `stderr` is at least a quarter of the
    distance to the farther end of its interval, which allows for those.

    Attributes:
        log_error: the natural logarithm of `error`, which under importance sampling does not underflow.
        n: the number of samples that were drawn.
        method: "count", "conditional" or "importance".

    Examples:
        >>> import jax, jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[0.0], [200.0]], [[1.0]]))
        >>> report = jb.simulate(jax.random.key(0), model, 10**6)
        >>> print(report.method, report.n, round(report.log_error.value, 1))
        importance 1000000 -5005.5
    """

    log_error: Estimate | None
    n: AnyArray
    method: str = field(metadata={"static": True})


class Estimator(Protocol):
    """A pytree that turns an experiment's sums over `n` rows into figures."""

    def report(self, sums: Any, n: float, tiny: float) -> dict[str, Any]:
        """Each figure's `Estimate`, in NumPy. In place of the confusion it may give a function that computes it."""

    def values(self, sums: Any, n: Array) -> dict[str, Array]:
        """The figures that have derivatives, in a trace."""


def simulate(
    key: Array,
    model: Classifier,
    n: int | float,
    *,
    truth: Classifier | None = None,
    method: str = "auto",
    rtol: float | None = None,
    on_progress: Callable[[int], None] | None = None,
    executor: Executor = None,
) -> Simulation:
    """Estimate the error, risk and confusion of a model's rule by Monte Carlo.

    Each method takes a mean over samples x, whose action is a. For the risk, that is the mean of:

        "count"        loss[a, y]                             x and y from the truth
        "conditional"  sum_j loss[a, j] P(j|x)                x from the truth
        "importance"   sum_j loss[a, j] P(j) p(x|j) / g(x)    x from g, which favours the boundaries

    A call that is not traced warns if `n` samples do not reach `rtol`, or if the error may be over 100 times its
    estimate.

    Args:
        key: a JAX random key. The same key gives the same answer on any cores or devices, up to rounding.
        model: the classifier whose rule is judged.
        n: the number of samples, or with `rtol` the most. Under a trace it is static.
        truth: as for `analyze`, but of any density that can be sampled.
        method: one of the three above. "importance" needs Gaussian classes, and finds errors however rare they are.
            "auto" takes it where it can and it repays, and else "conditional".
        rtol: stop once the 95% intervals of `error` and `risk` reach no further than this share of the values.
        on_progress: called with the number of samples so far, unless the call is traced.
        executor: a Dask client, a scheduler's address or a `concurrent.futures.Executor` to do the work.

    Returns:
        A `Simulation`.

    Raises:
        ValueError: when the method does not serve these classes, the truth yields rows that are impossible under
            every class of the model, or "conditional" finds that your own density's `sample` disagrees with its
            `log_prob`. Under a trace the last two give NaN.

    Examples:
        >>> import jax, jbayes as jb
        >>> model = jb.Classifier(jb.Gaussian([[0.0], [20.0]], [[1.0]]))
        >>> print(f"{jb.simulate(jax.random.key(0), model, 10**6).error.value:.1e}")
        7.6e-24
    """
    check_models(model, truth)
    if is_traced(key, model, truth) and explicit_mesh(key, model, truth):
        again = functools.partial(simulate, n=n, method=method, rtol=rtol, executor=executor)
        return with_auto_axes(lambda key, model, truth: again(key, model, truth=truth), key, model, truth)
    n = units.check_run(key, n)
    if rtol is not None and not (isinstance(rtol, numbers.Real) and 0 < rtol < 1):
        raise ValueError(f"rtol is {rtol!r}, but must be a number between 0 and 1, such as 0.01 for 1%")
    model, truth = reduced(model, None if truth is model else truth)
    method = _chosen_method(method, model, truth, n)
    if method == "importance" and model.ignored:
        # Tilted rows are weighed by the model's likelihood, which leaves those features out.
        model, truth = model.without_ignored(), truth and truth.subset(model.used).replace(ignored=())
    dtype, traced = working_dtype(key, model, truth), is_traced(key, model, truth)
    if traced and executor is not None:
        raise ValueError("a traced simulation runs in its trace: leave out executor")
    shape = len(model.actions), model.n_classes
    listed = tallies.is_large(shape) and not traced
    experiment, estimator = _prepare(method, model, truth, dtype, listed, n)
    if method == "conditional":
        experiment = checked_if_foreign(experiment, model, dtype)
    summary = functools.partial(_summary, shape, float(np.finfo(dtype).tiny))

    def is_enough(totals: Totals) -> Any:
        return call_numpy(lambda *given: _is_precise(summary(*given), rtol or 0), 0.0, totals, estimator)

    if traced:
        totals = units.run_in_trace(experiment, key, n, None if rtol is None else is_enough)
        fields = call_numpy(lambda *given: _tabulated(summary(*given)), _unknown(shape), totals, estimator)
        fields = with_derivatives(fields, estimator.values(totals.sums[0], totals.n), method, model, truth)
    else:
        totals = units.run(experiment, key, n, None if rtol is None else is_enough, on_progress, executor)
        counting.check_all_valid(totals.sums[1])
        for agreement in totals.sums[2:]:
            agreement.require(totals.n, truth or model)
        fields = summary(totals, estimator) if listed else _tabulated(summary(totals, estimator))
        _warn_if_loose(fields, totals.n, rtol)
    fields = {name: _with_cautious_stderr(own, logs=name == "log_error") for name, own in fields.items()}
    if named_classes(model).max() < 0:
        fields |= {"error": None, "log_error": None}
    report = Simulation(**fields, n=totals.n, method=method)
    if callable(fields["confusion"]):
        stand_ins = {"confusion": np.broadcast_to(0.0, shape)}
        vars(report).update(_tabulate=vars(report).pop("confusion"), _stand_ins=stand_ins)
    return report


def _chosen_method(method: str, model: Classifier, truth: Classifier | None, n: int) -> str:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method is {method!r}, but must be one of {listing(METHODS)}")
    can_tilt = are_gaussian(model, truth) and model.n_classes > 1 and model.outlier_level is None
    if method == "importance" and not can_tilt:
        raise ValueError(
            "method 'importance' needs two or more Gaussian classes, in the model and the truth, and no "
            "outlier_level: use 'auto'"
        )
    if method != "auto":
        return method
    if not can_tilt or _counts_for_all("importance", model):
        return "importance" if can_tilt else "conditional"
    rule, size = Classes.of(model), model.n_classes * model.n_features
    if rule.shared or (rule.diagonal and Classes.of(truth or model).diagonal):
        return "importance"
    repaid = size**2 * model.n_features <= _MOST_RANKING_STEPS or 8 * size <= n
    # A tilted row has a covariance of its own, which takes longer to apply than a few classes take to score.
    return "importance" if repaid and model.n_classes > _MOST_JOINT_CLASSES["importance"] else "conditional"


def _counts_for_all(method: str, model: Classifier) -> bool:
    """Whether each row counts for every class."""
    if model.n_classes > _MOST_JOINT_CLASSES[method]:
        return False
    if method == "conditional":
        return True
    tilts = len(tilting.action_groups(model)) * model.n_classes * (model.n_classes - 1)
    # Rays do better wherever the boundaries are flat, but two classes are quicker without them.
    return tilts * model.n_features**2 <= _MOST_TILT_NUMBERS and (model.n_classes == 2 or not Classes.of(model).shared)


def _prepare(
    method: str, model: Classifier, truth: Classifier | None, dtype: np.dtype, listed: bool, n: int
) -> tuple[Experiment, Estimator]:
    if method == "count":
        return counting.prepare(model, truth, dtype, listed)
    if _counts_for_all(method, model):
        mixture = tilting.tilted_mixture if method == "importance" else tilting.true_mixture
        return importance.prepare(model, truth, dtype, mixture(model, truth))
    if method == "conditional":
        return conditional.prepare(model, truth, dtype, listed)
    return pairwise_importance.prepare(model, truth, dtype, listed, n)


def _unknown(shape: tuple[int, int]) -> dict[str, Any]:
    shapes = {"error": (), "log_error": (), "risk": (), "action_rates": shape[:1], "confusion": shape}
    return {name: Estimate(*[np.broadcast_to(np.nan, own)[()]] * 4) for name, own in shapes.items()}


def _summary(shape: tuple[int, int], tiny: float, totals: Totals, estimator: Estimator) -> dict[str, Any]:
    n, (sums, n_invalid, *agreements) = totals.exact()
    # Only a trace reports on a wrong sampler or on rows that have no posterior, since it cannot raise.
    sound = n_invalid == 0 and not any(own.failures().any() for own in agreements)
    return estimator.report(sums, n, tiny) if sound and tallies.all_finite(sums) else _unknown(shape)


@np.errstate(invalid="ignore", over="ignore")
def _with_cautious_stderr(figure: Any, logs: bool = False) -> Any:
    """An estimate, or a function that computes one. The `stderr` of `logs` is the relative one of their figure."""
    if callable(figure):
        return functools.partial(_computed_cautiously, figure)
    xp = namespace(figure)
    ends = figure.high - figure.value, figure.low - figure.value
    least = xp.maximum(*(abs(xp.expm1(end) if logs else end) for end in ends)) / _MOST_REACH
    return figure._replace(stderr=xp.where(least > figure.stderr, least, figure.stderr)[()])


def _computed_cautiously(compute: Callable[[], Estimate]) -> Estimate:
    return _with_cautious_stderr(compute())


def _warn_if_loose(fields: dict[str, Any], n: int, rtol: float | None) -> None:
    error, logs = fields["error"], fields["log_error"]
    if -np.inf < logs.value < logs.high - np.log(_UNRESOLVED) and error.high > np.finfo(float).tiny:
        message = (
            f"{n:,} samples are too few for so rare an error: they show only that it is below {error.high:.2g}, and "
            f"the estimate {error.value:.2g} may be far too small"
        )
    elif rtol is not None and not _is_precise(fields, rtol):
        message = f"stopped at {n:,} samples, with intervals wider than the rtol of {rtol:g} asks"
    else:
        return
    warnings.warn(message, stacklevel=3)


def _tabulated(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"confusion": fields["confusion"]()} if callable(fields["confusion"]) else fields


def _is_precise(fields: dict[str, Any], rtol: float) -> bool:
    logs, risk = fields["log_error"], fields["risk"]
    with np.errstate(invalid="ignore", over="ignore"):
        loose_error = max(np.expm1(logs.high - logs.value), -np.expm1(logs.low - logs.value)) > rtol
        reach = max(risk.high - risk.value, risk.value - risk.low)
    # A risk that underflows has no relative accuracy to wait for.
    return not (loose_error or reach > max(rtol * abs(risk.value), 2 * np.finfo(float).tiny))
