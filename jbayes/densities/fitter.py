"""What a fitter is, and the options that several share."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import jax
import numpy as np

from jbayes.arrays import AnyArray
from jbayes.data.summary import Needs, Summary


def number_or_word(text: str) -> Any:
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    return text


class Option(NamedTuple):
    """A fitter's option. A value must pass `test`, which `wanted` describes.

    On the command line `parse` reads it, or each item of it if it takes `many`. One that `traces` may be a traced
    number, which the fit must test itself.
    """

    default: Any
    help: str = ""
    wanted: str = ""
    test: Callable[[Any], bool] = lambda value: True
    parse: Callable[[str], Any] = number_or_word
    many: bool = False
    traces: bool = False


# For a field's default, which type checkers must take for a value of the field's own type.
option: Callable[..., Any] = Option


def within(value: Any, least: float, most: float = np.finfo(float).max) -> bool:
    return isinstance(value, numbers.Real) and least <= float(value) <= most


def is_count(value: Any, least: int) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= least


DDOF: Any = option(1, "1 for unbiased variances, 0 for maximum likelihood.", "0 or more", lambda d: within(d, 0))
SMOOTHING: Any = option(1.0, "Added to every count.", "0 or more", lambda s: within(s, 0))
SHRINKAGE: Any = option(
    "auto",
    "Toward the pooled variances: 0 to 1, auto, or for lda and qda ledoit-wolf.",
    "'auto' or a number from 0 to 1",
    lambda s: s == "auto" or within(s, 0, 1),
)
CATEGORICAL: Any = option(None, "Number columns that are categories.", parse=str, many=True)
SHRINKAGE_GRID = {"shrinkage": ["auto", 0.01, 0.03, 0.1, 0.3, 0.6, 1.0]}
SMOOTHING_GRID = {"smoothing": [1.0, 0.01, 0.1, 10.0]}


class Candidate(NamedTuple):
    """A density that the default fit tried.

    Attributes:
        description: its kind and settings, in words.
        log_loss: its cross-validated log loss once calibrated; NaN if nothing was held out.

    Examples:
        >>> import jbayes as jb
        >>> from sklearn.datasets import load_iris
        >>> chosen = jb.fit(*load_iris(return_X_y=True), details=True)[1].candidates[0]
        >>> bool(chosen.log_loss < 0.2)
        True
    """

    description: str
    log_loss: float


class Fitted(NamedTuple):
    """A density, and what was done beyond the textbook estimate: see `FitDetails`. One value may stand for all."""

    density: Any
    shrinkage: AnyArray = 0.0
    ignored: AnyArray = False
    n_incomplete: int = 0
    singular: AnyArray = False
    # A temperature and class offsets.
    calibration: tuple[float, AnyArray] | None = None
    candidates: tuple[Candidate, ...] = ()
    # Features that the model should ignore, though nothing is wrong with them.
    unused: AnyArray = False
    # Whether the priors are equal by default, and not the class frequencies.
    equal_priors: bool = False
    lone_patches: bool = False


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Fitter:
    """The base of a way to fit a density. Once registered, its `name` is a `density` for `fit`.

    A subclass declares its options as annotated fields with defaults, and defines `fit`. An instance, made with any of
    those options, serves as a `density` too.

    Attributes:
        name: what `fit` and the command line call it.
        grid: the values of each option that `tune` tries by default.
        options: derived from the fields. A field's default may be a `jbayes.densities.fitter.Option`, which adds help
            and a check.

    Raises:
        ValueError: when an option fails its check, or is traced and cannot be.

    Examples:
        >>> import jbayes as jb
        >>> class NearestMean(jb.Fitter):
        ...     name = "nearest_mean"
        ...     variance: float = 1.0
        ...
        ...     def fit(self, summary):
        ...         means = summary.marginals.means
        ...         return jb.DiagonalGaussian(means, 0 * means + self.variance)
        >>> jb.fit([[1.0], [3.0], [6.0], [8.0]], [0, 0, 1, 1], NearestMean(variance=4.0)).density.means
        array([[2.],
               [7.]])
    """

    name: ClassVar[str]
    grid: ClassVar[dict[str, list[Any]]] = {}
    options: ClassVar[dict[str, Option]] = {}

    def __init_subclass__(cls) -> None:
        cls.options = dict(cls.options)
        for name, value in list(vars(cls).items()):
            if isinstance(value, Option):
                cls.options[name] = value
                setattr(cls, name, value.default)
        for each in dataclasses.fields(dataclass(cls, frozen=True, kw_only=True)):  # type: ignore[arg-type]
            cls.options.setdefault(each.name, Option(each.default))

    def __post_init__(self) -> None:
        for name, own in self.options.items():
            value = getattr(self, name)
            if isinstance(value, jax.core.Tracer):
                if not own.traces:
                    raise ValueError(
                        f"{name} is traced, but only the shrinkage and pooling of 'lda', 'qda' and 'naive' can be"
                    )
                if value.shape:
                    raise ValueError(f"{name} has shape {value.shape}, but must be one number: use jax.vmap for many")
                continue
            if isinstance(value, jax.Array | np.ndarray) and not value.shape:
                value = vars(self)[name] = value.item()
            if isinstance(value, Iterator):
                # It could be read only once.
                value = vars(self)[name] = tuple(value)
            if not own.test(value):
                raise ValueError(f"{name} is {value!r}, but must be {own.wanted}")

    def is_default(self, name: str) -> bool:
        """Whether an option has its default value.

        Args:
            name: the option's name.

        Returns:
            True if it has.
        """
        return np.array_equal(getattr(self, name), self.options[name].default)

    @property
    def needs(self) -> Needs:
        """What its summary must hold. By default that is each class's counts, means and variances."""
        return Needs()

    @property
    def traces(self) -> bool:
        """Whether `fit` takes traced moments."""
        return False

    def fit(self, summary: Summary) -> Any:
        """Estimate the densities.

        Args:
            summary: a `Summary` that meets `needs`, in which every class has rows. Its `marginals` are each feature's
                `Moments`.

        Returns:
            The density; or a `jbayes.densities.fitter.Fitted`, which also says what was done beyond the textbook
            estimate.
        """
        raise NotImplementedError


def fixed_amount(shrinkage: float | str) -> float | None:
    """The shrinkage if it is a number."""
    return None if isinstance(shrinkage, str) else shrinkage
