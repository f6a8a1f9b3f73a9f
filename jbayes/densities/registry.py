"""The families and fitters by name. Model files, the command line and scikit-learn derive their tables from it."""

import dataclasses
import functools
import importlib
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from jbayes.densities.family import Family
from jbayes.densities.fitter import Fitter
from jbayes.pytree import T
from jbayes.support.labels import listing

_PACKAGE = "jbayes.densities"
FAMILIES: dict[str, type[Family]] = {}
FITTERS: dict[str, type[Fitter]] = {}


def register(*kinds: type[Family] | type[Fitter]) -> None:
    """Make families and fitters known by their `name`, to model files and to `fit`.

    When a name is not known, every module that an installed package lists under the entry point group
    "jbayes.densities" is imported first.

    Args:
        *kinds: subclasses of `Family` and of `Fitter`.

    Raises:
        ValueError: when one is not such a subclass with a `name` of its own, or another module has taken that name.

    Examples:
        >>> import jbayes as jb
        >>> class UnitVariance(jb.Fitter):
        ...     name = "unit_variance"
        ...
        ...     def fit(self, summary):
        ...         return jb.DiagonalGaussian(means := summary.marginals.means, 0 * means + 1)
        >>> jb.register(UnitVariance)
        >>> jb.fit([[1.0], [3.0], [7.0]], ["a", "a", "b"], "unit_variance").density.means.tolist()
        [[2.0], [7.0]]
    """
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, Family | Fitter) and "name" in vars(kind)):
            raise ValueError(f"{kind!r} must be a subclass of jb.Family or jb.Fitter, with a name of its own")
        table: dict[str, Any] = FAMILIES if issubclass(kind, Family) else FITTERS
        if not kind.__module__.startswith(_PACKAGE):
            _import_own()
        # A module may be run again, as it is in a notebook.
        if (holder := table.get(kind.name, kind)).__module__ != kind.__module__:
            raise ValueError(f"the name {kind.name!r} is taken by {holder.__module__}: choose another")
        table[kind.name] = kind


@functools.cache
def _import_own() -> None:
    for module in pkgutil.iter_modules(sys.modules[_PACKAGE].__path__):
        importlib.import_module(f"{_PACKAGE}.{module.name}")


def complete(table: dict[str, T]) -> dict[str, T]:
    """`FAMILIES` or `FITTERS`, with those of other packages too."""
    from importlib.metadata import entry_points

    _import_own()
    for entry in entry_points(group=_PACKAGE):
        entry.load()
    return dict(sorted(table.items()))


def look_up(table: dict[str, T], name: Any, what: str) -> T:
    _import_own()
    # Searching the installed packages takes longer than a small job.
    if not isinstance(name, str) or (name not in table and name not in complete(table)):
        raise ValueError(f"{what} is {name!r}, but must be one of {listing(list(complete(table)), 30)}")
    return table[name]


def choose_fitter(density: str | Fitter, options: Mapping[str, Any]) -> Fitter:
    """The fitter with those of the options that are not None. One that it does not read must be at its default."""
    fitter = density if isinstance(density, Fitter) else look_up(FITTERS, density, "density")()
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - fitter.options.keys():
        readers = {key: each.options[name] for key, each in complete(FITTERS).items() if name in each.options}
        if not readers:
            raise ValueError(f"there is no option {name!r}: {fitter.name!r} reads {listing(list(fitter.options))}")
        if not any(np.array_equal(given[name], option.default) for option in readers.values()):
            raise ValueError(f"{name} does not apply to {fitter.name!r}, only to {listing(list(readers))}")
    own = {name: value for name, value in given.items() if name in fitter.options}
    return dataclasses.replace(fitter, **own) if own else fitter  # type: ignore[type-var]
