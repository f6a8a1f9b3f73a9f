"""Per-class counts, means and scatter: all that a Gaussian fit needs of the rows."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.arrays import AnyArray, matmul, namespace, traced_dtype
from jbayes.engine.rows import take_rows
from jbayes.engine.workers import map_units, spans
from jbayes.fitting.sample import Sample, read_sample
from jbayes.labels import Label, as_labels, as_names, listing
from jbayes.pytree import Pytree, is_traced
from jbayes.tables import encode_labels

_CHUNK_NUMBERS = 1 << 20
_ORIGIN_ROWS = 64


class Moments(Pytree):
    """Sufficient statistics of labelled rows. `a + b` gives those of both sets of rows.

    Attributes:
        counts: (C,), the rows of each class, or their total weight.
        means: (C, d); 0 for a class with no rows.
        scatter: (C, d, d), the sums of products of deviations from the class mean; or their diagonals, (C, d).
        feature_counts: (C, d), the part of `counts` in which each feature was measured.
        n_incomplete, n_unlabelled: the rows left out for a missing feature, or for having no label.
    """

    leaf_names = ("counts", "means", "scatter", "n_incomplete", "n_unlabelled", "feature_counts")
    static_names = ("classes", "features", "diagonal")
    counts: AnyArray
    means: AnyArray
    scatter: AnyArray
    n_incomplete: AnyArray
    n_unlabelled: AnyArray
    feature_counts: AnyArray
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
        feature_counts: AnyArray | None = None,
    ) -> None:
        if feature_counts is None:
            feature_counts = namespace(counts).broadcast_to(counts[:, None], means.shape)
        self._set(counts=counts, means=means, scatter=scatter, feature_counts=feature_counts)
        self._set(classes=classes, features=features, diagonal=scatter.ndim == 2)
        self._set(n_incomplete=n_incomplete, n_unlabelled=n_unlabelled)

    def replace(self, **changes: Any) -> "Moments":
        return Moments(**{name: getattr(self, name) for name in (*self.leaf_names, "classes", "features")} | changes)

    def diagonals(self) -> "Moments":
        """The same moments without the products of different features."""
        if self.diagonal:
            return self
        return self.replace(scatter=namespace(self).diagonal(self.scatter, axis1=-2, axis2=-1))

    def with_classes(self, classes: Iterable[Any]) -> "Moments":
        """The same moments with these classes, in this order. New classes have no rows."""
        classes = as_labels(classes, "classes")
        if classes == self.classes:
            return self
        if dropped := [label for label in self.classes if label not in classes]:
            raise ValueError(f"label {listing(dropped)} is not among the classes {listing(classes)}")
        xp = namespace(self)
        old = {label: index for index, label in enumerate(self.classes)}
        order = np.array([old.get(label, -1) for label in classes], int)

        def arranged(leaf: AnyArray) -> AnyArray:
            return xp.concatenate([leaf, xp.zeros((1, *leaf.shape[1:]), leaf.dtype)])[order]

        by_class = ("counts", "means", "scatter", "feature_counts")
        return self.replace(classes=classes, **{name: arranged(getattr(self, name)) for name in by_class})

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
        sums = {name: getattr(a, name) + getattr(b, name) for name in self.leaf_names}
        share = b.feature_counts / xp.where(sums["feature_counts"] > 0, sums["feature_counts"], 1)
        step = b.means - a.means
        weighted = step * xp.sqrt(a.feature_counts * share)
        between = weighted**2 if a.diagonal else weighted[:, :, None] * weighted[:, None, :]
        return a.replace(**sums | {"means": a.means + share * step, "scatter": sums["scatter"] + between})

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
    Rows with no label are left out and counted, and so are rows with a missing feature unless `diagonal`. With
    `classes` and integer labels the function traces.

    >>> import jbayes as jb
    >>> (jb.moments([[1.0], [2.0]], ["a", "b"]) + jb.moments([[3.0]], ["a"])).means
    array([[2.],
           [2.]])
    """
    if holds_tracers(x, y, weights):
        return _traced_moments(x, y, weights, classes, features, diagonal)
    return sample_moments(read_sample(x, y, weights, classes, features), diagonal)


def holds_tracers(*values: Any) -> bool:
    # Long lists and dicts of columns would be slow to search, and never hold any.
    return is_traced([value for value in values if isinstance(value, jax.Array)])


def _one_class(xp: Any, x: AnyArray, weights: AnyArray | None, diagonal: bool) -> tuple[AnyArray, ...]:
    """The count of each feature, the mean and the scatter of rows. NumPy rows are overwritten.

    `weights` are (n, 1), or (n, d) if `diagonal`.
    """
    count = len(x) if weights is None else weights.sum(0)

    def mean(rows: AnyArray) -> AnyArray:
        if weights is None:
            return np.ones(len(rows)) @ rows / len(rows)
        return (rows * weights).sum(0) / xp.where(count > 0, count, 1)

    # Measured from one of the rows, a constant column has exactly no scatter.
    pivot = x[0] if weights is None else xp.take_along_axis(x, weights.argmax(0)[None], 0)[0]
    # A few rows give an origin so near the mean that correcting for the difference loses nothing.
    origin = pivot + mean((x[:_ORIGIN_ROWS] if weights is None else x) - pivot)
    x -= origin
    offset, weighted = mean(x), x if weights is None else x * weights
    if diagonal:
        exact = {"precision": jax.lax.Precision.HIGHEST} if xp is jnp else {}
        scatter = xp.einsum("ij,ij->j", weighted, x, **exact) - count * offset**2
    else:
        scatter = matmul(weighted.T, x) - count * xp.outer(offset, offset)
    return xp.broadcast_to(count, origin.shape), xp.where(count > 0, origin + offset, 0), scatter


def _traced_moments(x: Any, y: Any, weights: Any, classes: Any, features: Any, diagonal: bool) -> Moments:
    if classes is None and is_traced(y):
        raise ValueError("traced labels do not tell how many classes there are: pass classes=range(C)")
    x = jnp.asarray(x)
    if x.ndim != 2 or any(np.shape(each) != x.shape[:1] for each in (y, weights) if each is not None):
        raise ValueError(f"x has shape {x.shape} and y {np.shape(y)}, but must be (n, d) and (n,), as must weights")
    classes = None if classes is None else as_labels(classes, "classes")
    if is_traced(y):
        # Integer labels are the classes themselves if those are integers, and else index them.
        values = np.array(classes) if all(isinstance(label, int) for label in classes) else np.arange(len(classes))
        members = y == values[:, None]
    else:
        codes, classes = encode_labels(y, classes)
        members = jnp.asarray(codes == np.arange(len(classes))[:, None])
    x = x.astype(traced_dtype(x))
    known = ~jnp.isnan(x) if diagonal else ~jnp.isnan(x).any(1, keepdims=True)
    used, labelled = diagonal | known.all(1), members.any(0)
    shares = (members & used) * jnp.asarray(1 if weights is None else weights, x.dtype)
    x = jnp.where(known & shares.any(0)[:, None], x, 0)
    measured, means, scatter = jax.vmap(lambda own: _one_class(jnp, x, own[:, None] * known, diagonal))(shares)
    names = None if features is None else as_names(features, "features", x.shape[1])
    left_out = (labelled & ~used).sum(), (~labelled).sum()
    return Moments(shares.sum(1), means, scatter, classes, names, left_out[0], left_out[1], measured)


def sample_moments(sample: Sample, diagonal: bool) -> Moments:
    count, d = sample.rows.shape
    # Enough rows of each class that merging the chunks costs less than computing them.
    step = max(_CHUNK_NUMBERS // max(d, 1), 256 * len(sample.classes))
    chunks = spans(count, step) if count else [slice(0, 0)]

    def of_chunk(span: slice) -> Moments:
        # A cell that is not finite shows in the means, so clean rows need no pass to look for one.
        with np.errstate(invalid="ignore", over="ignore"):
            hasty = _chunk_moments(sample, span, diagonal, holes=False)
            return hasty if np.isfinite(hasty.means).all() else _chunk_moments(sample, span, diagonal, holes=True)

    return functools.reduce(operator.add, map_units(of_chunk, chunks))


def _chunk_moments(sample: Sample, span: slice, diagonal: bool, holes: bool) -> Moments:
    x, n_classes, d = sample.rows[span], len(sample.classes), sample.rows.shape[1]
    codes, weights = sample.codes[span], None if sample.weights is None else sample.weights[span]
    wanted = sample.usable(span)
    n_wanted = int(wanted.sum())
    n_unlabelled = (len(codes) if weights is None else int(np.count_nonzero(weights))) - n_wanted
    if holes:
        sample.require(~np.isinf(x), span, "correct it, or mark it as missing")
        wanted &= diagonal | ~np.isnan(x).any(1)
    groups = np.where(wanted, codes, n_classes).astype(np.min_scalar_type(n_classes))
    order = np.argsort(groups, kind="stable")
    members = np.split(order, np.cumsum(np.bincount(groups, minlength=n_classes + 1)))[:n_classes]
    counts, (measured, means) = np.zeros(n_classes), np.zeros((2, n_classes, d))
    scatter = np.zeros((n_classes, d) if diagonal else (n_classes, d, d))
    for index, own in enumerate(members):
        if len(own):
            picked = take_rows(x, own).astype(np.float64, copy=False)
            shares = None if weights is None else weights[own, None]
            counts[index] = len(own) if shares is None else shares.sum()
            if holes and diagonal:
                shares, picked = ~np.isnan(picked) * (1.0 if shares is None else shares), np.nan_to_num(picked)
            measured[index], means[index], scatter[index] = _one_class(np, picked, shares, diagonal)
    n_incomplete = n_wanted - int(wanted.sum())
    return Moments(counts, means, scatter, sample.classes, sample.number_names, n_incomplete, n_unlabelled, measured)
