"""Priors and losses as users write them, by position or by label, checked and turned into arrays."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.arrays import AnyArray, lift, namespace, parameter, probabilities, read_only, require
from jbayes.data.frame import refuse_named
from jbayes.pytree import is_traced, serializable
from jbayes.support import limits
from jbayes.support.labels import Label, as_labels, find_labels, listing
from jbayes.support.reprs import brief

REJECT = "reject"
DEPENDS_ON_COLUMN = (
    "these priors or losses depend on a column, which a model cannot hold: give them as the policy when "
    "you score or evaluate rows, or set an operating point"
)
# From so many classes on, the default loss is not written out.
_MANY_CLASSES = 128
_LEAST_INCOMPLETE_TEMPERATURE = 0.5


def is_keyed(values: Any) -> bool:
    return isinstance(values, Mapping) or hasattr(values, "iloc")


def in_order(values: Any, labels: Sequence[Label], name: str, kind: str) -> Any:
    """Keyed values in the order of `labels`; others as they are."""
    if not is_keyed(values):
        refuse_named(values, name, kind)
        return values
    pairs = list(values.items())
    keys = [key for key, _ in pairs]
    indices = find_labels(keys, labels, loose=True)
    if unknown := [key for key, index in zip(keys, indices, strict=True) if index is None]:
        raise ValueError(f"{name} has an entry for {listing(unknown)}, but the {kind} are {listing(labels)}")
    by_index = {index: value for index, (_, value) in zip(indices, pairs, strict=True)}
    if len(by_index) < len(pairs):
        raise ValueError(f"{name} names one of the {kind} twice: {listing(keys)}")
    if absent := [label for index, label in enumerate(labels) if index not in by_index]:
        raise ValueError(f"{name} has no entry for {listing(absent)}: give one for each of the {kind}")
    return [by_index[index] for index in range(len(labels))]


def check_loss(loss: np.ndarray, name: str = "loss") -> None:
    if not loss.min(initial=0) > -np.inf:
        require(loss > -np.inf, loss, name, "a loss must be a number, or inf to forbid the action")


def check_log_priors(logs: np.ndarray, name: str) -> None:
    require(logs < np.inf, logs, name, "it must be a number, or -inf for a class that cannot occur")
    require(
        (most := np.asarray(logs.max(-1))) > -np.inf, most, f"the greatest of {name}", "some class must be possible"
    )


@functools.cache
def zero_one_view(n_classes: int) -> np.ndarray:
    """1 - I, as a read-only view of one line of numbers."""
    line = (np.arange(2 * n_classes - 1) != n_classes - 1).astype(np.float64)
    return np.lib.stride_tricks.sliding_window_view(line, n_classes)[::-1]


def is_large_zero_one(loss: Any) -> bool:
    """Whether it is the default loss of many classes, on which nothing needs to spend C² time or memory."""
    large = isinstance(loss, np.ndarray) and loss.ndim == 2 and len(loss) >= _MANY_CLASSES
    return large and loss is zero_one_view(len(loss))


def is_zero_one(loss: AnyArray) -> bool:
    """Whether it is known to be 1 - I, which a traced loss never is."""
    return is_large_zero_one(loss) or (not is_traced(loss) and np.array_equal(loss, zero_one_view(loss.shape[-1])))


def priors_need_a_column(priors: Any) -> bool:
    # A class may be called "column", but its prior is a number.
    return isinstance(priors, Mapping) and (
        isinstance(priors.get("column"), str) or any(isinstance(value, Mapping | list) for value in priors.values())
    )


def read_priors(priors: Any, classes: Sequence[Label]) -> AnyArray:
    if priors is None:
        return parameter(np.full(len(classes), 1 / len(classes)), "priors")
    if priors_need_a_column(priors):
        raise ValueError(DEPENDS_ON_COLUMN)
    priors = parameter(in_order(priors, classes, "priors", "classes"), "priors")
    if priors.shape != (len(classes),):
        raise ValueError(f"priors has shape {priors.shape}, but must have one entry for each of {len(classes)} classes")
    return probabilities(priors, "priors")


def read_loss(loss: Any, actions: Any, classes: tuple[Label, ...]) -> tuple[AnyArray, tuple[Label, ...]]:
    """The (A, C) loss matrix and the A actions."""
    limits.CLASSES.check(len(classes), "the model has")
    if is_keyed(loss):
        loss = loss.T if hasattr(loss, "iloc") else loss
        if actions is None:
            actions = _keyed_actions([action for action, _ in loss.items()], classes)
    actions = classes if actions is None else as_labels(actions, "actions")
    default = loss is None or (is_large_zero_one(loss) and len(loss) == len(classes))
    if default and actions == classes and len(classes) >= _MANY_CLASSES:
        return zero_one_view(len(classes)), actions
    if loss is None and actions is classes:
        return read_only(1 - np.eye(len(classes))), actions
    if loss is None:
        named = find_labels(actions, classes)
        if None in named:
            raise ValueError(f"the actions {listing(actions)} are not all classes, so they need a loss matrix")
        loss = np.array(named)[:, None] != np.arange(len(classes))
    loss = in_order(loss, actions, "loss", "actions")
    if isinstance(loss, list | tuple) and len(loss) == len(actions):
        loss = [in_order(row, classes, f"loss[{a!r}]", "classes") for a, row in zip(actions, loss, strict=True)]
        if any(dict in map(type, row) for row in loss if isinstance(row, list | tuple)):
            raise ValueError(DEPENDS_ON_COLUMN)
    loss = parameter(loss, "loss", finite=False)
    if loss.shape != (len(actions), len(classes)) or not actions:
        raise ValueError(
            f"loss has shape {loss.shape}, but must be {(len(actions), len(classes))}: a row for each action "
            f"({listing(actions)}) and a column for each true class. Name other actions with actions=, "
            "or add a reject row with reject_cost="
        )
    if not is_traced(loss):
        check_loss(loss)
    return loss, actions


def _keyed_actions(keys: list[Any], classes: tuple[Label, ...]) -> tuple[Label, ...]:
    named = find_labels(keys, classes, loose=True)
    if set(named) == set(range(len(classes))):
        return classes
    return tuple(key if index is None else classes[index] for key, index in zip(keys, named, strict=True))


def read_reject_cost(cost: Any, classes: Sequence[Label], actions: Sequence[Label]) -> AnyArray | None:
    if cost is None:
        return None
    if REJECT in classes or REJECT in actions:
        raise ValueError(f"reject_cost adds the action {REJECT!r}, but a class or action has that name: rename it")
    cost = parameter(cost, "reject_cost", finite=False)
    if cost.shape:
        raise ValueError(f"reject_cost has shape {cost.shape}, but must be one number; a row of loss can vary")
    if not is_traced(cost):
        check_loss(cost, "reject_cost")
    return cost


@brief
@serializable
class Calibration(NamedTuple):
    """A temperature and class offsets that correct a model's posteriors.

        P(j|x) is proportional to exp(log p(x|j) / temperature + offsets[j]) P(j)

    It changes posteriors, risks and decisions, and not likelihoods. For a row that lacks a feature, a temperature below
    0.5 becomes 0.5, and the offsets shrink in proportion. `calibrate` fits one.

    Attributes:
        temperature: a positive number. Above 1 it makes the posteriors less sure.
        offsets: (C,), which are added to the log odds.

    Examples:
        >>> import jbayes as jb
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]))
        >>> fish.posterior([4.0]).round(3)
        array([0.989, 0.011])
        >>> fish.replace(calibration=jb.Calibration(3.0, [0, 0])).posterior([4.0]).round(3)
        array([0.818, 0.182])
    """

    temperature: AnyArray
    offsets: AnyArray

    def softened(self) -> "Calibration":
        """The calibration that applies to a row that lacks a feature.

        Returns:
            A `Calibration` whose temperature is at least 0.5.
        """
        share = incomplete_share(self.temperature)
        return Calibration(self.temperature / share, self.offsets * share)


def read_calibration(given: Any, classes: Sequence[Label]) -> Calibration | None:
    if given is None:
        return None
    if isinstance(given, Mapping) and set(given) == set(Calibration._fields):
        given = Calibration(**given)
    if not isinstance(given, Calibration):
        raise ValueError(f"calibration is {given!r}, but must have a temperature and offsets, as jb.Calibration has")
    temperature = parameter(given.temperature, "temperature")
    offsets = parameter(in_order(given.offsets, classes, "offsets", "classes"), "offsets")
    if (temperature.shape, offsets.shape) != ((), (len(classes),)):
        raise ValueError(f"a calibration needs one temperature, and an offset for each of {len(classes)} classes")
    if not is_traced(temperature):
        require(temperature > 0, temperature, "temperature", "it must be positive")
    return Calibration(temperature, offsets)


def read_outlier_level(level: Any) -> AnyArray | None:
    level = None if level is None else parameter(level, "outlier_level")
    if level is not None and (level.shape or not (is_traced(level) or 0 <= level <= 1)):
        raise ValueError(f"outlier_level is {level}, but must be a probability, such as 0.001")
    return level


def with_reject_row(loss: AnyArray, reject_cost: AnyArray | None) -> AnyArray:
    if reject_cost is None:
        return loss
    xp, loss, cost = lift(loss, reject_cost)
    return xp.concatenate([loss, xp.broadcast_to(cost, (*loss.shape[:-2], 1, loss.shape[-1]))], axis=-2)


def incomplete_share(temperature: AnyArray) -> AnyArray:
    """The share of a calibration's log odds that a row keeps if it lacks a feature.

    A low temperature says that all features together leave little doubt, which does not hold for some of them.
    """
    return namespace(temperature).minimum(temperature / _LEAST_INCOMPLETE_TEMPERATURE, 1)
