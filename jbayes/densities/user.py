"""Any object with `log_prob`, seen as a `Family`, so that no other code has to probe it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray
from jbayes.densities.constants import holds_numpy, with_copied_arrays
from jbayes.densities.family import Density, Family
from jbayes.densities.kernel import Kernel, RowByRow
from jbayes.pytree import Static, is_traced
from jbayes.support.labels import Levels


class _ByIdentity:
    """Makes any object hashable, and equal only to itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _with_attributes(density: Any, attributes: dict[str, Any] | None) -> Any:
    if attributes:
        vars(density := copy.copy(density)).update(attributes)
    return density


class UserDensity(Family):
    """A pytree is carried through JAX as it is, and anything else as a constant, apart from its traced attributes."""

    _calls_user = True
    tree: Any
    constant: Static[_ByIdentity | None]

    def __init__(self, density: Density) -> None:
        if not jax.tree_util.all_leaves([density]):
            self.tree, self.constant = density, None
            return
        # A tracer in a constant would outlive its trace, in the caches of compiled code.
        traced = {name: value for name, value in getattr(density, "__dict__", {}).items() if is_traced(value)}
        self.tree, self.constant = traced or None, _ByIdentity(_with_attributes(density, dict.fromkeys(traced)))

    @property
    def unwrapped(self) -> Any:
        return self.tree if self.constant is None else _with_attributes(self.constant.value, self.tree)

    @property
    def n_classes(self) -> int:
        return self.unwrapped.n_classes

    @property
    def n_features(self) -> int:
        return self.unwrapped.n_features

    @cached_property
    def levels(self) -> Levels:
        return getattr(self.unwrapped, "levels", None) or super().levels

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        with self._tracing("log_prob"):
            return self._fresh().log_prob(x, **{} if observed is True else {"observed": observed})

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        with self._tracing("sample"):
            return self._method("sample")(key, y)

    @contextmanager
    def _tracing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise ValueError(
                f"{type(self.unwrapped).__name__}.{name} is compiled, so it must be written in JAX: use jax.numpy, "
                "jax.scipy and jax.random for NumPy and SciPy, and jnp.where for `if`"
            ) from error

    def marginal(self, indices: Int[AnyArray, " k"]) -> Any:
        return self._method("marginal")(indices)

    def support(self) -> Float[np.ndarray, "n d"]:
        return self._method("support")()

    def _method(self, name: str) -> Any:
        if not self.offers(name):
            raise self._lacks(name)
        return getattr(self._fresh(), name)

    def _fresh(self) -> Any:
        """The density with copies of its NumPy arrays, which its user's own compiled code may hold."""
        if self.constant is None:
            return with_copied_arrays(self.tree)
        own = getattr(density := self.unwrapped, "__dict__", {})
        return _with_attributes(
            density, {name: with_copied_arrays(own[name]) for name in own if holds_numpy(own[name])}
        )

    def offers(self, capability: str) -> bool:
        if capability == "observed":
            return Family.offers(self.unwrapped, capability)
        return hasattr(self.unwrapped, capability) or capability == "single_features"

    def kernel(self, dtype: np.dtype, relative: bool, missing: int = 0) -> Kernel:
        # Its leaves are the user's, and keep their types.
        return RowByRow(self)


def as_family(density: Any) -> Family:
    if isinstance(density, Family):
        return density
    if not isinstance(density, Density):
        raise ValueError(
            f"density is a {type(density).__name__}, but must have log_prob, n_classes and n_features, "
            "as jb.Gaussian(means, cov) has. jb.from_distribution takes those of NumPyro and distrax"
        )
    return UserDensity(density)
