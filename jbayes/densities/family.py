"""What a density must offer, and what it may."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import FLOAT64, AnyArray, cast, parameter, require, traced_dtype
from jbayes.data.frame import check_feature_count
from jbayes.densities.constants import copying_constants
from jbayes.densities.evidence import EvidenceKernel, FromMarginals, FromMasks, FromTerms, Groups
from jbayes.densities.kernel import CheckedKernel, Kernel, RowByRow
from jbayes.pytree import Pytree, is_traced, marks
from jbayes.support.labels import Levels, listing

# A field's mark names what keeps it valid in training: a key of `fitting.constraints.TRANSFORMS`, or "location".
Location = Annotated[AnyArray, "location"]
Covariance = Annotated[AnyArray, "covariance"]
Positive = Annotated[AnyArray, "positive"]
Simplex = Annotated[AnyArray, "simplex"]
# A title, and rows of a name and a cell for each class. A cell is a number, or a location and its scale.
ParameterTable = tuple[str, Iterable[Sequence[Any]]]


_VALID: dict[str, Callable[[np.ndarray], np.ndarray] | None] = {
    "location": None,
    "covariance": None,
    "positive": lambda value: value > 0,
    "probability": lambda value: (value >= 0) & (value <= 1),
    "simplex": lambda value: (value >= 0) & np.isclose(value.sum(-1, keepdims=True), 1),
}


@runtime_checkable
class Density(Protocol):
    """What a `Classifier` needs of the densities of all C classes over d features. Any such object will do.

    These methods are optional, and are as for `Family`: `sample(key, y)`, `marginal(indices)`, `support()`, and a
    second parameter `observed` of `log_prob`.

    Attributes:
        n_classes: C.
        n_features: d.

    Examples:
        >>> import jbayes as jb
        >>> import jax
        >>> class Cauchy:
        ...     n_classes, n_features = 2, 1
        ...
        ...     def log_prob(self, x):
        ...         return jax.scipy.stats.cauchy.logpdf(x, jax.numpy.array([0.0, 2.0]))
        >>> jb.Classifier(Cauchy()).posterior([0.0]).round(3)
        array([0.833, 0.167])
    """

    @property
    def n_classes(self) -> int: ...

    @property
    def n_features(self) -> int: ...

    def log_prob(self, x: Float[Array, " d"]) -> Float[Array, " C"]:
        """log p(x|j) for every class j, as a JAX function.

        Args:
            x: (d,), one row.

        Returns:
            (C,), with -inf where the row is impossible.
        """


def _for_any_rows(of_one_row: Callable[..., Array]) -> Any:
    """A family's formula, with its argument checked, any leading axes mapped over, and unobserved cells at 0."""

    @functools.wraps(of_one_row)
    def log_prob(self: Any, x: Any, observed: Any = None) -> Array:
        check_feature_count((x := jnp.asarray(x)).shape, self.n_features)
        formula: Any = functools.partial(of_one_row, self)
        for _ in x.shape[:-1]:
            formula = jax.vmap(formula)
        if observed is None or observed is True:
            return formula(x.astype(traced_dtype(x)))
        observed = jnp.broadcast_to(jnp.asarray(observed), x.shape)
        return formula(jnp.where(observed, x, 0).astype(traced_dtype(x)), observed)

    return log_prob


def _checking_rows(draw: Callable[..., Array]) -> Any:
    """A user's sampler, with the shape of its result checked."""

    @functools.wraps(draw)
    def sample(self: Any, key: Array, y: Any) -> Array:
        if (shape := np.shape(rows := draw(self, key, y))) != (wanted := (*np.shape(y), self.n_features)):
            raise ValueError(
                f"{type(self.unwrapped).__name__}.sample(key, y) gave shape {shape}, but must give {wanted}: "
                "a row for each entry of y, and a column for each feature"
            )
        return rows

    return sample


def is_users(kind: type) -> bool:
    """Whether a family's formulas are a user's code."""
    return not kind.__module__.startswith("jbayes.") or "_calls_user" in vars(kind)


class Family(Pytree):
    """The base of a density that can be registered, and so saved and fitted by name.

    A subclass declares its parameters as annotated fields, of which the first is (C, d), and defines `log_prob`. All
    other methods are optional. A field that is marked "positive", "probability", "simplex" or "covariance" stays so in
    training. A subclass with its own `__init__` must have an attribute for each of that method's parameters.

    Every density in jbayes is a `Family`, and so an immutable pytree whose leaves are its parameters. Those that are
    not traced are kept as read-only float64 arrays.

    Attributes:
        name: its `family` in model files.
        n_classes: C.
        n_features: d.

    Raises:
        ValueError: when a field has an unknown mark, or a parameter is not finite or breaks its mark.

    Examples:
        >>> import jbayes as jb
        >>> from typing import Annotated
        >>> import jax
        >>> class Exponential(jb.Family):
        ...     rates: Annotated[jax.Array, "positive"]
        ...
        ...     def log_prob(self, x):
        ...         return jax.scipy.stats.expon.logpdf(x, scale=1 / self.rates).sum(1)
        >>> jb.Classifier(Exponential([[1.0], [0.25]])).posterior([0.0]).round(3)
        array([0.8, 0.2])
    """

    # The `family` in model files.
    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "sample" in vars(cls) and is_users(cls):
            cls.sample = _checking_rows(cls.sample)  # type: ignore[method-assign]
        for name in {"log_prob", "log_terms", "sample"} & vars(cls).keys():
            setattr(cls, name, copying_constants(vars(cls)[name], leaves_only=not is_users(cls)))
        if "log_prob" in vars(cls):
            cls.log_prob = _for_any_rows(cls.log_prob)  # type: ignore[method-assign]
        if unknown := {mark for each in dataclasses.fields(cls) for mark in marks(each)} - {"static", *_VALID}:
            raise ValueError(
                f"{cls.__name__} marks a field as {unknown.pop()!r}, but the marks are {listing(list(_VALID))}"
            )

    def __post_init__(self) -> None:
        for name in self.leaf_names:
            read = class_table if name == self.leaf_names[0] else parameter
            value = vars(self)[name] = read(vars(self)[name], name)
            if (test := _VALID.get(mark := self.constraints.get(name, ""))) and not is_traced(value):
                require(test(value), value, name, f"it is marked as {mark!r}")

    @property
    def n_classes(self) -> int:
        return getattr(self, self.leaf_names[0]).shape[-2]

    @property
    def n_features(self) -> int:
        return getattr(self, self.leaf_names[0]).shape[-1]

    @cached_property
    def levels(self) -> Levels:
        """For each feature, the names of its categories, or None if it is a number."""
        return (None,) * self.n_features

    def log_prob(self, x: Float[Array, " d"], observed: Any = True) -> Float[Array, " C"]:
        """log p(x|j) for every class j, as a JAX function.

        A subclass writes it for one row. Callers may add leading axes, which are mapped over.

        Args:
            x: (d,), one row.
            observed: a (d,) mask, false for the features to integrate out, which hold 0; or True. A subclass that
                leaves this parameter out takes no missing values.

        Returns:
            (C,), with -inf where the row is impossible.

        Raises:
            ValueError: when `x` does not have d features.
        """
        raise NotImplementedError

    def log_prob_on_host(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "C n"] | None:
        """`log_prob` in NumPy, which spares a fit's profile a compilation.

        Args:
            x: (n, d) in float64, with NaN for a missing feature.

        Returns:
            (C, n); or None, and the compiled kernel scores the rows.
        """
        return None

    def log_terms(self, x: Float[Array, " d"]) -> Float[Array, "C d"]:
        """Each log p(x_i|j), if the features are independent. It gives their evidence in one pass.

        Args:
            x: (d,), one row.

        Returns:
            (C, d).

        Raises:
            ValueError: when the density does not offer it.
        """
        raise self._lacks("log_terms")

    def sample(self, key: Array, y: Int[Array, " n"]) -> Float[Array, "n d"]:
        """Draw rows of given classes.

        Args:
            key: a JAX random key.
            y: (n,), the index of the class of each row.

        Returns:
            (n, d).

        Raises:
            ValueError: when the density does not offer it, or a subclass's result has another shape.
        """
        raise self._lacks("sample")

    def marginal(self, indices: Int[AnyArray, " k"]) -> Any:
        """The density of some features.

        Args:
            indices: a (k,) array of their indices, in their new order.

        Returns:
            A density of the same classes and k features.

        Raises:
            ValueError: when the density does not offer it.
        """
        raise self._lacks("marginal")

    def support(self) -> Float[np.ndarray, "n d"]:
        """Every row that a discrete density can produce, from which errors are summed exactly.

        Returns:
            (n, d).

        Raises:
            ValueError: when the density does not offer it, or has over 2,097,152 rows.
        """
        raise self._lacks("support")

    def as_gaussian(self) -> Any:
        """The same densities in a form that has exact errors.

        Returns:
            A `Gaussian` or a `DiagonalGaussian`; or None if they are not normal, or too wide to write out.
        """
        return None

    def as_low_rank(self) -> Any:
        """The same densities, if their covariances are kept as diagonal plus low rank.

        Returns:
            A `LowRankGaussian`, or None.
        """
        return None

    def as_mixture(self) -> Any:
        """The same densities, if they are made of components.

        Returns:
            A `Mixture`, or None.
        """
        return None

    def as_transformed(self) -> Any:
        """A density of transformed rows that gives the same posteriors.

        Returns:
            A `Transformed`, or None.
        """
        return None

    def offers(self, capability: str) -> bool:
        """What the density can do.

        Args:
            capability: "sample", "marginal" or "support", for those methods; "observed", to integrate missing features
                out; or "single_features", if a feature means something apart from the row's total.

        Returns:
            Whether it can.
        """
        if capability == "observed":
            # A user's callable need not be hashable.
            method = getattr(self.log_prob, "__func__", None)
            return _takes_mask(method) if method else _takes_mask.__wrapped__(self.log_prob)
        return capability == "single_features" or getattr(type(self), capability) is not getattr(Family, capability)

    def kernel(self, dtype: np.dtype, relative: bool, missing: int = 0) -> Kernel:
        # `make_kernel`, cached and in `dtype`.
        def derive() -> Kernel:
            made = self.make_kernel(dtype, relative, missing)
            # A checked kernel is float64 already, and a needless cast would slow a small model's first call.
            ready = dtype == FLOAT64 and isinstance(made, CheckedKernel) and not self.traced
            return made if ready else cast(made, dtype)

        return self.derived(("kernel", dtype, relative, missing), derive)

    def make_kernel(self, dtype: np.dtype, relative: bool, missing: int) -> Kernel:
        """A faster form of `log_prob`, which scores a tile of rows from factors that are derived once.

        Args:
            dtype: the precision of the rows, float32 or float64.
            relative: whether any term that all classes share may be left out.
            missing: the most features that a row lacks.

        Returns:
            A `jbayes.densities.kernel.Kernel`. The default maps `log_prob` over the rows.
        """
        return RowByRow(self)

    def evidence_kernel(self, dtype: np.dtype, missing: int = 0, groups: Groups = None) -> EvidenceKernel:
        # `make_evidence`, cached and in `dtype`; or else a kernel that takes differences of marginals.
        def derive() -> EvidenceKernel:
            if (own := self.make_evidence(dtype, missing, groups)) is not None:
                return cast(own, dtype)
            if self.offers("observed"):
                return FromMasks(self.kernel(dtype, False, self.n_features), groups)
            if self.offers("marginal") or max(groups or [self.n_features - 1]) == 0:
                return FromMarginals(self, groups)
            raise ValueError(
                f"evidence and reasons need a density that can leave a feature out, and {self.unwrapped!r} cannot"
            )

        return self.derived(("evidence", dtype, missing, groups), derive)

    def make_evidence(self, dtype: np.dtype, missing: int, groups: Groups) -> EvidenceKernel | None:
        """A closed form of each feature's evidence, log p(x_i | the other features, j).

        Args:
            dtype: the precision of the rows, float32 or float64.
            missing: the most features that a row lacks.
            groups: for each feature, the group with which it is left out; or None for one at a time.

        Returns:
            A `jbayes.densities.evidence.EvidenceKernel`; or None, and differences of marginals are taken.
        """
        return FromTerms(self) if groups is None and type(self).log_terms is not Family.log_terms else None

    def reduction(self, dtype: np.dtype, relative: bool) -> Any:
        """How sparse rows are scored without writing them out.

        Args:
            dtype: the precision of the rows, float32 or float64.
            relative: whether any term that all classes share may be left out.

        Returns:
            A `jbayes.densities.reductions.Reduction`; or None, and they are written out.
        """
        return None

    @property
    def unwrapped(self) -> Any:
        """The density as its user gave it."""
        return self

    @property
    def constraints(self) -> dict[str, str]:
        """The mark of each trainable field."""
        return {each.name: marks(each)[0] for each in dataclasses.fields(self) if {*marks(each)} - {"static"}}

    def arguments(self) -> dict[str, Any]:
        """What the constructor takes to build this density again, which is what a model file holds.

        Returns:
            The arguments by name.
        """
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def parameter_tables(self, names: Sequence[Any]) -> Iterator[ParameterTable]:
        """What `jbayes show` prints.

        Args:
            names: the features' names.

        Returns:
            Pairs of a title and rows. A row is a name and a cell for each class.
        """
        for name in self.leaf_names:
            if getattr(leaf := getattr(self, name), "shape", None) == (self.n_classes, self.n_features):
                yield f"{type(self).__name__}: {name}", by_feature(names, leaf)

    def _lacks(self, method: str) -> ValueError:
        return ValueError(
            f"this needs a density with a {method}() method, and {type(self.unwrapped).__name__} has none"
        )

    def _details(self) -> tuple[str, ...]:
        return ()

    def _holds_arrays(self) -> bool:
        """The leaves may be anything, as they are in a tree of axes."""
        return all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(self, is_leaf=lambda leaf: leaf is None))

    def __repr__(self) -> str:
        if not self._holds_arrays():
            return f"{type(self).__name__}(...)"
        classes, features = self.n_classes, self.n_features
        sizes = f"{classes} class{'es' * (classes != 1)}", f"{features} feature{'s' * (features != 1)}"
        return f"{type(self).__name__}({', '.join((*sizes, *self._details()))})"


@functools.lru_cache
def _takes_mask(log_prob: Callable[..., Any]) -> bool:
    return "observed" in inspect.signature(log_prob).parameters


def _is_density(value: Any) -> bool:
    return hasattr(value, "log_prob")


def holds_densities(argument: Any) -> bool:
    """Whether a constructor's argument is a density, or a list of them."""
    return _is_density(argument[0] if isinstance(argument, tuple) and argument else argument)


def map_inner(function: Callable[..., Any], argument: Any, *others: Any) -> Any:
    """A constructor's argument, with `function` applied to any densities in it."""
    return jax.tree.map(function, argument, *others, is_leaf=_is_density) if holds_densities(argument) else argument


def sum_observed(terms: Float[Array, "C d"], observed: Any) -> Float[Array, " C"]:
    """The log density of independent features: a missing one's term is left out."""
    return jnp.where(observed, terms, 0).sum(-1)


def by_feature(names: Sequence[Any], *tables: Float[AnyArray, "C d"]) -> Iterator[Sequence[Any]]:
    for name, *columns in zip(names, *(table.T for table in tables), strict=True):
        yield name, *(zip(*columns, strict=True) if len(columns) > 1 else columns[0])


def class_table(value: Any, name: str) -> AnyArray:
    """A parameter of shape (C, d)."""
    table = parameter(value, name)
    if table.ndim != 2 or not table.size:
        raise ValueError(
            f"{name} has shape {table.shape}, but must be (classes, features): "
            "two classes with one feature are [[a], [b]]"
        )
    return table


def concrete_indices(indices: AnyArray, density: Density) -> list[int]:
    if is_traced(indices):
        raise ValueError(f"the features of {type(density).__name__} differ in shape, so indices cannot be traced")
    return np.asarray(indices).tolist()


def check_not_stacked(leaf: AnyArray, ndim: int, name: str) -> None:
    if np.ndim(leaf) != ndim:
        raise ValueError(f"{name} has shape {np.shape(leaf)}: this is a stack of models, so call it under jax.vmap")
