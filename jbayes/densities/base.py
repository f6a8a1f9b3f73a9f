"""What a density must offer, and the kernel through which it is evaluated on tiles of rows."""

from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, traced_dtype
from jbayes.pytree import Pytree


@runtime_checkable
class Density(Protocol):
    """The densities of all C classes over d features.

    Optional methods: `sample(key, y)` draws one row for each class index in `y`; `marginal(indices)` gives
    the density of some features; `kernel(dtype, relative)` gives a faster `Kernel`.
    """

    @property
    def n_classes(self) -> int: ...

    @property
    def n_features(self) -> int: ...

    def log_prob(self, x: Float[Array, " d"]) -> Float[Array, " C"]: ...


class Kernel(Pytree):
    """A density's factors, derived once, and the code that applies them to a tile.

    Results have rows on the last axis, so that sums over a few classes or features still fill the vector
    units. A kernel made with `relative=True` may leave out any term that all classes share.
    """

    @property
    def width(self) -> int:
        """About how many numbers the work on one row touches."""
        raise NotImplementedError

    def __call__(self, x: Float[Array, "T d"]) -> Float[Array, "C T"]:
        raise NotImplementedError


class CheckedKernel(Kernel):
    """A kernel that knows its own rounding error. Only such a kernel computes NumPy input in float32."""

    def rounding(self, x: Float[Array, "T d"], scores: Float[Array, "C T"]) -> Float[Array, "#C T"]:
        """A generous estimate of the error of `scores`, in machine epsilons; not finite if the row is not."""
        raise NotImplementedError


class RowByRow(Kernel):
    """The kernel of a density that offers only `log_prob`."""

    leaf_names = ("density",)
    density: Density

    def __init__(self, density: Density) -> None:
        self._set(density=density)

    @property
    def width(self) -> int:
        return self.density.n_classes * self.density.n_features

    def __call__(self, x: Float[Array, "T d"]) -> Float[Array, "C T"]:
        scores = jax.vmap(self.density.log_prob)(x)
        if scores.shape[1:] != (self.density.n_classes,):
            raise ValueError(
                f"log_prob gave shape {scores.shape[1:]} for one row, but n_classes is {self.density.n_classes}"
            )
        return scores.T.astype(x.dtype)


class Opaque(Pytree):
    """Carries a density that is not a pytree through JAX, as a constant."""

    # A bound method hashes by its object's identity, even if the object is not hashable.
    static_names = ("log_prob", "n_classes", "n_features")
    log_prob: Any
    n_classes: int
    n_features: int

    def __init__(self, density: Density) -> None:
        self._set(log_prob=density.log_prob, n_classes=density.n_classes, n_features=density.n_features)

    @property
    def density(self) -> Density:
        return getattr(self.log_prob, "__self__", self)


def kernel_of(density: Density, dtype: np.dtype, relative: bool) -> Kernel:
    return density.kernel(dtype, relative) if hasattr(density, "kernel") else RowByRow(density)


def log_prob_by_kernel(density: Density, x: AnyArray) -> Float[Array, "... C"]:
    """`log_prob` for a density that has its own kernel."""
    x = jnp.asarray(x)
    check_feature_count(x.shape, density.n_features)
    dtype = traced_dtype(x)
    scores = kernel_of(density, dtype, relative=False)(x.reshape(-1, x.shape[-1]).astype(dtype))
    return scores.T.reshape(*x.shape[:-1], density.n_classes)


def check_feature_count(shape: tuple[int, ...], n_features: int) -> None:
    if shape[-1:] != (n_features,):
        hint = "; for many rows of one feature pass x[:, None]" if n_features == 1 else ""
        raise ValueError(f"x has shape {shape}, but its last axis must hold the model's {n_features} feature(s){hint}")


def check_not_stacked(leaf: AnyArray, ndim: int, name: str) -> None:
    if np.ndim(leaf) != ndim:
        raise ValueError(f"{name} has shape {np.shape(leaf)}: this is a stack of models, so call it under jax.vmap")
