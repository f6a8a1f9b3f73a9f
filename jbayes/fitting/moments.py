"""Per-class counts, means and scatter: all that a Gaussian fit needs of the rows."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.arrays import AnyArray, lift, matmul, namespace
from jbayes.engine.rows import Rows
from jbayes.engine.workers import map_units, spans
from jbayes.labels import Label, as_labels, as_names, listing
from jbayes.pytree import Pytree, is_traced
from jbayes.tables import UNLABELLED, encode_labels, feature_rows, open_data, per_row, row_weights

_CHUNK_NUMBERS = 1 << 19


class Moments(Pytree):
    """Sufficient statistics of labelled rows. `a + b` gives those of both sets of rows.

    Attributes:
        counts: (C,), the rows of each class, or their total weight.
        means: (C, d); 0 for a class with no rows.
        scatter: (C, d, d), the sums of products of deviations from the class mean; or their diagonals, (C, d).
        n_incomplete, n_unlabelled: the rows left out for a missing feature, or for having no label.
    """

    leaf_names = ("counts", "means", "scatter", "n_incomplete", "n_unlabelled")
    static_names = ("classes", "features", "diagonal")
    counts: AnyArray
    means: AnyArray
    scatter: AnyArray
    n_incomplete: AnyArray
    n_unlabelled: AnyArray
    classes: tuple[Label, ...]
    features: tuple[str, ...] | None
    diagonal: bool

    def __init__(
        self,
        counts: AnyArray,
        means: AnyArray,
        scatter: AnyArray,
        classes: tuple[Label, ...],
        features: tuple[str, ...] | None = None,
        n_incomplete: AnyArray = 0,
        n_unlabelled: AnyArray = 0,
    ) -> None:
        self._set(counts=counts, means=means, scatter=scatter, classes=classes, features=features)
        self._set(diagonal=scatter.ndim == 2, n_incomplete=n_incomplete, n_unlabelled=n_unlabelled)

    def with_classes(self, classes: Iterable[Any]) -> "Moments":
        """The same moments with these classes, in this order. New classes have no rows."""
        classes = as_labels(classes, "classes")
        if classes == self.classes:
            return self
        if dropped := [label for label in self.classes if label not in classes]:
            raise ValueError(f"label {listing(dropped)} is not among the classes {listing(classes)}")
        xp = namespace(self)
        old = {label: index for index, label in enumerate(self.classes)}
        order = np.array([old.get(label, -1) for label in classes])
        counts, means, scatter = (
            xp.concatenate([leaf, xp.zeros((1, *leaf.shape[1:]), leaf.dtype)])[order]
            for leaf in (self.counts, self.means, self.scatter)
        )
        return Moments(counts, means, scatter, classes, self.features, self.n_incomplete, self.n_unlabelled)

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        if self._columns() != other._columns():
            raise ValueError(f"cannot merge moments of {self._columns()} with moments of {other._columns()}")
        a, b = self, other
        if a.classes != b.classes:
            union = {*a.classes, *b.classes}
            if len({isinstance(label, str) for label in union}) > 1:
                raise ValueError(f"cannot merge the classes {listing(a.classes)} with {listing(b.classes)}")
            a, b = a.with_classes(sorted(union)), b.with_classes(sorted(union))
        xp = namespace(a, b)
        counts = a.counts + b.counts
        share = (b.counts / xp.where(counts > 0, counts, 1))[:, None]
        step = b.means - a.means
        weighted = step * xp.sqrt(a.counts[:, None] * share)
        between = weighted**2 if a.diagonal else weighted[:, :, None] * weighted[:, None, :]
        left_out = a.n_incomplete + b.n_incomplete, a.n_unlabelled + b.n_unlabelled
        return Moments(
            counts, a.means + share * step, a.scatter + b.scatter + between, a.classes, a.features, *left_out
        )

    def __radd__(self, other: Any) -> "Moments":
        # sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def _columns(self) -> str:
        names = "" if self.features is None else f" {list(self.features)}"
        return f"{self.means.shape[-1]} features{names}{' (diagonal)' * self.diagonal}"

    def __repr__(self) -> str:
        return f"Moments(classes=[{listing(self.classes)}])"


def moments(
    x: Any,
    y: Any,
    weights: Any = None,
    *,
    classes: Iterable[Any] | None = None,
    features: Iterable[Any] | None = None,
    diagonal: bool = False,
) -> Moments:
    """The float64 moments of each class in an array or frame.

    `y` and `weights` (frequencies) hold a value for each row, or name columns. `features` picks a frame's
    columns or names an array's. `diagonal` keeps only the variances, which is all that naive Bayes needs.
    Rows with no label or a missing feature are left out, and counted. With `classes` and integer labels the
    function traces.

    >>> import jbayes as jb
    >>> (jb.moments([[1.0], [2.0]], ["a", "b"]) + jb.moments([[3.0]], ["a"])).means
    array([[2.],
           [2.]])
    """
    classes = None if classes is None else as_labels(classes, "classes")
    names = None if features is None else as_names(features, "features")
    if any(is_traced(value) for value in (x, y, weights) if not isinstance(value, list)):
        result = _traced_moments(x, y, weights, classes, names, diagonal)
    else:
        result = _host_moments(open_data(x), y, weights, classes, names, diagonal)
    if names is not None:
        as_names(names, "features", result.means.shape[1])
    return result


def _one_class(xp: Any, x: AnyArray, weights: AnyArray | None, diagonal: bool) -> tuple[AnyArray, ...]:
    """The count, mean and scatter of rows. NumPy rows are overwritten."""
    # Measured from one of the rows, a constant column has exactly no scatter.
    origin = x[0 if weights is None else xp.argmax(weights)].copy()
    x -= origin
    count = len(x) if weights is None else weights.sum()
    offset = matmul(xp.ones(len(x)) if weights is None else weights, x) / xp.where(count > 0, count, 1)
    x -= offset
    weighted = x if weights is None else x * weights[:, None]
    scatter = xp.einsum("ij,ij->j", weighted, x, **_exact(xp)) if diagonal else matmul(weighted.T, x)
    return count, xp.where(count > 0, origin + offset, 0), scatter


def _exact(xp: Any) -> dict[str, Any]:
    return {"precision": jax.lax.Precision.HIGHEST} if xp is jnp else {}


def _traced_moments(
    x: Any,
    y: Any,
    weights: Any,
    classes: tuple[Label, ...] | None,
    names: tuple[str, ...] | None,
    diagonal: bool,
) -> Moments:
    if classes is None and is_traced(y):
        raise ValueError("traced labels do not tell how many classes there are: pass classes=range(C)")
    x = jnp.asarray(x)
    if x.ndim != 2 or any(np.shape(each) != x.shape[:1] for each in (y, weights) if each is not None):
        raise ValueError(
            f"x has shape {x.shape} and y {np.shape(y)}, but they must be (n, d) and (n,), as must weights"
        )
    if classes is not None and is_traced(y):
        # Integer labels are the classes themselves if those are integers, and else index them.
        values = np.array(classes) if all(isinstance(label, int) for label in classes) else np.arange(len(classes))
        members = y == values[:, None]
    else:
        codes, classes = encode_labels(y, classes)
        members = jnp.asarray(codes == np.arange(len(classes))[:, None])
    _, x, weights = lift(x, jnp.ones(len(x), x.dtype) if weights is None else weights)
    x, labelled, complete = jnp.asarray(x), members.any(0), jnp.isfinite(x).all(1)
    x = jnp.where(complete[:, None], x, 0)
    shares = (members & complete) * jnp.asarray(weights)
    counts, means, scatter = jax.vmap(lambda own: _one_class(jnp, x, own, diagonal))(shares)
    return Moments(counts, means, scatter, classes, names, (labelled & ~complete).sum(), (~labelled).sum())


def _host_moments(
    data: Any,
    y: Any,
    weights: Any,
    classes: tuple[Label, ...] | None,
    names: tuple[str, ...] | None,
    diagonal: bool,
) -> Moments:
    rows, names = feature_rows(data, names, (y, weights))
    count, d = rows.shape
    codes, found = encode_labels(per_row(data, y, "y", count), classes)
    frequencies = row_weights(data, weights, count)
    if classes is None and frequencies is not None and not frequencies.all():
        # Rows of weight 0 are as if deleted, so they make no class.
        present = np.bincount(codes[(frequencies > 0) & (codes != UNLABELLED)], minlength=len(found)) > 0
        found = tuple(label for label, kept in zip(found, present, strict=True) if kept)
        codes = np.append(np.where(present, np.cumsum(present) - 1, UNLABELLED), UNLABELLED)[codes]

    def of_span(span: slice) -> Moments:
        return _chunk_moments(rows, span, codes[span], frequencies, found, names, diagonal)

    # Enough rows of each class that merging the chunks costs less than computing them.
    step = max(_CHUNK_NUMBERS // d, 256 * len(found))
    return functools.reduce(operator.add, map_units(of_span, spans(count, step) if count else [slice(0, 0)]))


def _chunk_moments(
    rows: Rows,
    span: slice,
    codes: np.ndarray,
    frequencies: np.ndarray | None,
    classes: tuple[Label, ...],
    names: tuple[str, ...] | None,
    diagonal: bool,
) -> Moments:
    x, n_classes, d = rows[span], len(classes), rows.shape[1]
    weights = None if frequencies is None else frequencies[span]
    wanted = np.full(len(codes), True) if weights is None else weights > 0
    n_unlabelled = int((wanted & (codes == UNLABELLED)).sum())
    wanted &= codes != UNLABELLED
    n_wanted = int(wanted.sum())
    if not np.isfinite(x).all():
        if len(infinite := np.argwhere(np.isinf(x) & wanted[:, None])):
            row, column = infinite[0]
            name = column if names is None else repr(names[column])
            raise ValueError(
                f"feature {name} is {x[row, column]} in row {span.start + row}: correct it, or make it NaN"
            )
        wanted &= ~np.isnan(x).any(1)
    groups = np.where(wanted, codes, n_classes).astype(np.min_scalar_type(n_classes))
    order = np.argsort(groups, kind="stable")
    members = np.split(order, np.cumsum(np.bincount(groups, minlength=n_classes + 1)))[:n_classes]
    counts, means = np.zeros(n_classes), np.zeros((n_classes, d))
    scatter = np.zeros((n_classes, d) if diagonal else (n_classes, d, d))
    for index, own in enumerate(members):
        if len(own):
            picked = (x.take(own, axis=0) if x.flags.c_contiguous else x[own]).astype(np.float64, copy=False)
            counts[index], means[index], scatter[index] = _one_class(
                np, picked, None if weights is None else weights[own], diagonal
            )
    return Moments(counts, means, scatter, classes, names, n_wanted - int(wanted.sum()), n_unlabelled)
