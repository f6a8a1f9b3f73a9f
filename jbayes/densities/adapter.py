"""NumPyro's and distrax's distributions as densities. They are known by their attributes, so neither is imported."""

import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jbayes.arrays import AnyArray, is_float, lift, matmul, namespace, parameter
from jbayes.densities import supports
from jbayes.densities.diagonal import DiagonalGaussian
from jbayes.densities.discrete import grid
from jbayes.densities.family import Family, concrete_indices, sum_observed
from jbayes.densities.gaussian import Gaussian
from jbayes.densities.marginal import Marginal
from jbayes.densities.student import StudentT
from jbayes.densities.supports import kind_of
from jbayes.engine.tiles import map_tiles
from jbayes.pytree import Static, is_traced

_MULTIVARIATE_NORMALS = (
    "MultivariateNormal",
    "LowRankMultivariateNormal",
    "MultivariateNormalTri",
    "MultivariateNormalFullCovariance",
    "MultivariateNormalDiagPlusLowRank",
)


def from_distribution(distribution: Any) -> Family:
    """A NumPyro or distrax distribution as the density of a `Classifier`.

        log p(x|j) = distribution.log_prob(x)[j]

    Args:
        distribution: its batch and event shapes together are (C, d), or (C,) for one feature, and the first axis is a
            batch axis. Or a list of C distributions, of any kinds, each of shape (d,) or ().

    Returns:
        A density that samples and has gradients to the distribution's parameters. It takes missing values if the
        features are independent. Normal and multivariate Student distributions become a `Gaussian`, a
        `DiagonalGaussian` or a `StudentT`, with all that those can do.

    Raises:
        ValueError: when it is not such a distribution or list, or has another shape.

    Examples:
        >>> import jbayes as jb
        >>> import numpy as np
        >>> from numpyro.distributions import Laplace
        >>> peaks = jb.from_distribution(Laplace(np.array([0.0, 2.0]), 1.0))
        >>> jb.Classifier(peaks).posterior([0.5]).round(3)
        array([0.731, 0.269])
    """
    adapted = Distribution(distribution)
    parts = list(map(_within_independent, _listed(distribution)))
    shape, kinds = adapted.shape, {kind_of(part) for part in parts}

    def joined(values: list[Any], tail: tuple[int, ...] = shape[1:]) -> AnyArray:
        xp, *values = lift(*values)
        if isinstance(distribution, list | tuple):
            return xp.stack([xp.broadcast_to(each, tail) for each in values])
        flat = len(_shape(parts[0])) == 1
        return xp.broadcast_to(values[0].reshape(-1, 1) if flat else values[0], (shape[0], *tail))

    def matrices(values: list[Any]) -> AnyArray:
        # One matrix for all classes gives linear boundaries, and more exact errors.
        each = joined(values, (shape[1], shape[1]))
        shared = sum(map(np.size, values)) == shape[1] ** 2
        return each[0] if shared or (not is_traced(each) and (each == each[0]).all()) else each

    if kinds <= {"Normal", "MultivariateNormalDiag"}:
        deviations = [part.scale if kind_of(part) == "Normal" else part.scale_diag for part in parts]
        return DiagonalGaussian(joined([part.loc for part in parts]), joined(deviations) ** 2)
    if kinds <= {*_MULTIVARIATE_NORMALS}:
        return Gaussian(joined([part.loc for part in parts]), matrices(list(map(_spread, parts))))
    if kinds == {"MultivariateStudentT"}:
        means, df = joined([part.loc for part in parts]), joined([part.df for part in parts], ())
        return StudentT(means, matrices(list(map(_spread, parts))), df)
    return adapted


def _spread(part: Any) -> AnyArray:
    """The covariance of a normal distribution, or the scale matrix of a Student's."""
    if not _is_numpyro(part):
        return part.covariance()
    root = lift(part.scale_tril)[1]
    return matmul(root, root.mT)


def _is_numpyro(part: Any) -> bool:
    return hasattr(part, "arg_constraints")


def _listed(distribution: Any) -> list[Any]:
    return list(distribution) if isinstance(distribution, list | tuple) else [distribution]


def _shape(part: Any) -> tuple[int, ...]:
    return (*part.batch_shape, *part.event_shape)


def _within_independent(part: Any) -> Any:
    """The distribution whose terms `Independent` would sum, so that a missing feature's can be left out."""
    while kind_of(part) == "Independent":
        part = part.base_dist if _is_numpyro(part) else part.distribution
    return part


def _classes_and_features(distribution: Any) -> tuple[int, int]:
    parts = _listed(distribution)
    for part in parts or [distribution]:
        if not all(hasattr(part, name) for name in ("log_prob", "event_shape")) or jax.tree_util.all_leaves([part]):
            raise ValueError(f"a {type(part).__name__} is not a NumPyro or distrax distribution, or a list of them")
    if isinstance(distribution, list | tuple):
        shapes = {_shape(part) or (1,) for part in parts}
        if len(shapes) > 1 or len(shape := next(iter(shapes))) > 1:
            raise ValueError(f"the distributions have shapes {sorted(shapes)}, but must all be (features,), or ()")
        return len(parts), shape[0]
    if not distribution.batch_shape or len(shape := _shape(distribution)) > 2:
        raise ValueError(
            f"the distribution has batch shape {tuple(distribution.batch_shape)} and event shape "
            f"{tuple(distribution.event_shape)}, but the classes must be its first batch axis, followed by at most "
            "one axis of features"
        )
    return shape[0], math.prod(shape[1:])


class Distribution(Family):
    """What `from_distribution` gives. The leaves are those of its `distribution`."""

    leaves: tuple[AnyArray, ...]
    structure: Static[Any]
    shape: Static[tuple[int, int]]
    independent: Static[bool]

    def __init__(self, distribution: Any) -> None:
        self.shape = _classes_and_features(distribution)
        self.independent = all(_within_independent(part).event_shape == () for part in _listed(distribution))
        leaves, self.structure = jax.tree.flatten(distribution)
        # In float64, as any density's are, so that NumPy rows are scored to that precision.
        self.leaves = tuple(
            parameter(leaf, "a parameter", finite=False) if is_float(leaf) else namespace(leaf).asarray(leaf)
            for leaf in leaves
        )

    @property
    def distribution(self) -> Any:
        return self.structure.unflatten(map(jnp.asarray, self.leaves))

    @property
    def _parts(self) -> list[Any]:
        return list(map(_within_independent, _listed(self.distribution)))

    @property
    def n_classes(self) -> int:
        return self.shape[0]

    @property
    def n_features(self) -> int:
        return self.shape[1]

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        if observed is not True and not self.independent:
            raise ValueError("observed= needs a distribution of independent features")
        parts = self._parts
        terms = [_terms(part, x, observed).reshape(self.n_classes // len(parts), -1) for part in parts]
        return jnp.concatenate([sum_observed(own, observed) for own in terms])

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        return _sample(self, key, jnp.asarray(y))

    def marginal(self, indices: Int[AnyArray, " k"]) -> Family:
        if not self.independent:
            raise self._lacks("marginal")
        return Marginal(self, concrete_indices(indices, self))

    def support(self) -> Float[np.ndarray, "n d"]:
        if not self.offers("support"):
            raise self._lacks("support")
        with jax.ensure_compile_time_eval():
            values = np.unique(np.concatenate([supports.listed(part) for part in self._parts]))
        return grid([values[:, None].astype(float)] * self.n_features)

    def offers(self, capability: str) -> bool:
        if capability == "support":
            return self.independent and all(getattr(part, "has_enumerate_support", False) for part in self._parts)
        return self.independent or capability == "sample"

    def _details(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(type(part).__name__ for part in self._parts))


def _terms(part: Any, x: Array, observed: Any) -> Array:
    """`part.log_prob(x)`. What is missing or impossible is replaced before it is used, or gradients would be NaN."""
    cells = jnp.broadcast_to(x if _shape(part) else x[0], _shape(part))
    seen = jnp.broadcast_to(jnp.squeeze(jnp.asarray(observed)), part.batch_shape)

    def log_prob(usable: Array, stand_in: Array, whole: bool) -> Array:
        values = jnp.where(usable[..., None] if part.event_shape else usable, cells, lax.stop_gradient(stand_in))
        return part.log_prob(values.astype(int) if whole else values)

    if _is_numpyro(part):
        # Its formulas hold only on the support, and those over a few values index with them.
        cells = supports.off_the_edge(part, cells)
        inside = supports.in_numpyro(part, cells) & seen
        return jnp.where(inside, log_prob(inside, supports.feasible(part, cells), part.has_enumerate_support), -jnp.inf)
    # distrax states no support, so the stand-in is a draw. Only a derivative needs it.
    whole = not jnp.issubdtype(part.dtype, jnp.floating)
    value = lax.stop_gradient(jnp.where(supports.in_distrax(part, cells), log_prob(seen, cells, whole), -jnp.inf))
    inside = jnp.isfinite(value) & seen
    return _with_slope_of(value, jnp.where(inside, log_prob(inside, _draw(part, jax.random.key(0)), whole), 0))


@jax.custom_jvp
def _with_slope_of(value: Array, other: Array) -> Array:
    return value


_with_slope_of.defjvp(lambda primals, tangents: (_with_slope_of(*primals), tangents[1]))


def _draw(part: Any, key: Array) -> Array:
    return part.sample(key) if _is_numpyro(part) else part.sample(seed=key)


@jax.jit
def _sample(density: Distribution, key: Array, y: Array) -> Array:
    parts, (n_classes, d) = density._parts, density.shape

    def row(number: Array, index: Array) -> Array:
        # A distribution can only draw for all its classes at once, so tiles bound the memory.
        drawn = [_draw(part, jax.random.fold_in(key, number)).reshape(-1, d).astype(float) for part in parts]
        return jnp.concatenate(drawn)[index]

    return map_tiles(lambda tile: jax.vmap(row)(*tile), (jnp.arange(len(y)), y), n_classes * d)


def constructor_arguments(part: Any) -> dict[str, Any]:
    """The arguments that would build a distribution again, as far as it has kept them under their own names."""
    held, found = vars(part), {}
    for name, own in list(inspect.signature(type(part).__init__).parameters.items())[1:]:
        if (value := held.get(name, held.get(f"_{name}"))) is not None:
            found[name] = value
        elif own.default is own.empty and own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL):
            raise ValueError(
                f"a {type(part).__name__} does not keep its {name!r}, so its parameters cannot be freed: "
                "build the model from parameters of your own, inside your loss"
            )
    return found
