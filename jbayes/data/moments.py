"""Per-class counts, means and scatter: all that a Gaussian fit needs of the rows."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.arrays import AnyArray, divide, host_dtype, lift, matmul, namespace
from jbayes.data import scatter
from jbayes.pytree import Pytree, Static, is_traced
from jbayes.support import limits
from jbayes.support.labels import Label, as_labels, listing

# A deviation of at most so many epsilons of the mean is rounding. A long float64 computation may gather more.
_ROUNDING_STEPS, _LEAST_ROUNDING = 2, 16 * np.finfo(np.float64).eps
# With no more features than this, a scatter is too small to be worth keeping as rows.
_MOST_NARROW_FEATURES = 32
_BY_CLASS = ("counts", "means", "class_sums", "feature_counts", "squared_weights")
_WEIGHTED = ("counts", "feature_counts", "class_sums", "total")


class KeptRows(NamedTuple):
    """Rows, with the weight and the class index of each."""

    x: AnyArray
    weights: AnyArray
    codes: AnyArray


def is_wide(n_rows: int, n_features: int) -> bool:
    """Whether a scatter is kept as the rows themselves."""
    return n_features > max(n_rows, _MOST_NARROW_FEATURES)


def check_size(n_classes: int, d: int, scatter_rows: int) -> None:
    """Refuse moments whose products of features would take `scatter_rows` rows of d numbers."""
    limits.CLASSES.check(n_classes, "the data have at least")
    subject = f"the moments of {n_classes:,} classes and {d:,} features would take"
    limits.MODEL_BYTES.check(8 * d * max(scatter_rows, n_classes), subject)


def read_factor(by: Any) -> AnyArray:
    """A number by which to multiply weights."""
    if isinstance(by, jax.core.Tracer) and not by.shape:
        return jnp.where((by >= 0) & (by < jnp.inf), by, jnp.nan)
    if is_traced(by) or np.shape(by) or np.asarray(by).dtype.kind not in "iuf" or not 0 <= by < np.inf:
        raise ValueError(f"the factor is {by!r}, but must be one finite number, 0 or more")
    return float(by)


class Moments(Pytree):
    """Sufficient statistics of labelled rows. `a + b` gives those of both sets of rows, and `0.9 * a` forgets.

    `jb.moments` makes them, and `jb.fit` and `jb.select_features` take them. For the rows x of class j, with weights w:

        counts[j] = sum w,   means[j] = sum w x / counts[j],   scatter[j] = sum w (x - means[j]) (x - means[j])'

    Attributes:
        classes: the labels, in the order of the first axis.
        features: the features' names, or None.
        counts: (C,), the rows of each class, or their total weight.
        means: (C, d); 0 for a class with no rows.
        scatter: (C, d, d), the sums of products of deviations from the class mean; or their diagonals, (C, d).
        pooled_scatter: the sum of `scatter` over the classes. It is all that `pooled` moments have of the products.
        feature_counts: (C, d), the part of `counts` in which each feature was measured.
        squared_weights: (C,), the sum of the squares of the weights in `counts`.
        resolution: (d,), the machine epsilon of the numbers in which each feature came.
        n_incomplete: the rows left out for a missing feature.
        n_unlabelled: the rows left out for having no label.
        rows: the rows themselves while the features outnumber them; a scatter is then formed only if it is read.

    Examples:
        >>> import jbayes as jb
        >>> total = jb.moments([[1.0], [2.0]], ["a", "b"]) + jb.moments([[3.0]], ["a"])
        >>> total.counts.tolist(), total.means.tolist(), total.scatter.round(9).tolist()
        ([2.0, 1.0], [[2.0], [2.0]], [[[2.0]], [[0.0]]])
    """

    counts: AnyArray
    means: AnyArray
    # `scatter`; or only its diagonals, if the products are in `total` or in `rows`.
    class_sums: AnyArray
    n_incomplete: AnyArray
    n_unlabelled: AnyArray
    feature_counts: AnyArray
    squared_weights: AnyArray
    resolution: AnyArray
    total: AnyArray | None
    rows: KeptRows | None
    classes: Static[tuple[Label, ...]]
    features: Static[tuple[str, ...] | None]
    diagonal: Static[bool]
    pooled: Static[bool]
    # A NumPy number on the left of `*` gives way.
    __array_ufunc__ = None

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
        squared_weights: AnyArray | None = None,
        resolution: AnyArray | None = None,
        total: AnyArray | None = None,
        rows: KeptRows | None = None,
        pooled: bool = False,
    ) -> None:
        if feature_counts is None:
            feature_counts = namespace(counts).broadcast_to(counts[:, None], means.shape)
        self.counts, self.means, self.class_sums, self.total, self.rows = counts, means, scatter, total, rows
        self.feature_counts = feature_counts
        self.squared_weights = counts if squared_weights is None else squared_weights
        self.resolution = np.full(means.shape[-1], epsilon(means.dtype)) if resolution is None else resolution
        self.classes, self.features = classes, features
        self.diagonal = scatter.ndim == 2 and total is None and rows is None
        self.pooled = total is not None or (pooled and rows is not None)
        self.n_incomplete, self.n_unlabelled = n_incomplete, n_unlabelled

    @property
    def scatter(self) -> AnyArray:
        if self.pooled:
            raise AttributeError(
                "these moments are pooled, as LDA's are: read pooled_scatter, or make them for 'qda' or with jb.moments"
            )
        return self.written_out().class_sums

    @property
    def pooled_scatter(self) -> AnyArray:
        return self.pool().written_out().total if not self.diagonal else self.class_sums.sum(0)

    @property
    def squares(self) -> AnyArray:
        """(C, d), the diagonals of `scatter`."""
        return self.class_sums if self.class_sums.ndim == 2 else self.class_sums.diagonal(0, -2, -1)

    def roots(self) -> AnyArray:
        """The weighted deviations of the kept `rows`. Those of a class, R, have the scatter R'R."""
        assert self.rows is not None
        xp, (x, weights, codes) = namespace(self), self.rows
        roots = xp.asarray(self.means)[codes]
        roots = np.subtract(x, roots, out=roots) if xp is np else x - roots
        if xp is not np or (weights != 1).any():
            roots *= xp.sqrt(weights)[:, None]
        if xp is not np or not self.squares.all():
            roots *= xp.asarray(self.squares != 0)[codes]
        return roots

    def pool(self) -> "Moments":
        """The same moments with one scatter for all classes."""
        if self.rows is not None or self.pooled:
            return self.replace(pooled=True)
        return self.replace(class_sums=self.squares, total=self.class_sums.sum(0))

    def written_out(self) -> "Moments":
        """The same moments without the kept `rows`."""
        if self.rows is None:
            return self
        if self.total is not None or self.class_sums.ndim == 3:
            return self.replace(rows=None)
        n_classes, d = self.means.shape
        check_size(n_classes, d, d * (1 if self.pooled else n_classes))
        roots, codes = self.roots(), self.rows.codes
        if self.pooled:
            return self.replace(rows=None, total=matmul(roots.T, roots))
        if self.traced:
            return self.replace(
                rows=None, class_sums=matmul(roots.T * (codes == np.arange(n_classes)[:, None, None]), roots)
            )
        sums = np.zeros((n_classes, d, d))
        for index, members in scatter.class_members(codes, True, n_classes):
            np.matmul((own := roots[members]).T, own, out=sums[index])
        return self.replace(rows=None, class_sums=sums)

    @property
    def row_weights(self) -> AnyArray:
        """(C,), the weight that counts as one row of each class: 1, or less if the weights are small.

        So a class has the larger of sum(w) rows and Kish's effective number, sum(w)² / sum(w²).
        """
        xp, counts, squared = lift(self.counts, self.squared_weights)
        small = (squared > 0) & (squared < counts)
        return xp.where(small, squared / xp.where(small, counts, 1), 1)

    @property
    def effective_counts(self) -> AnyArray:
        """(C,), the rows that each class counts as, for degrees of freedom and shrinkage."""
        return self.counts / self.row_weights

    def scaled(self, by: AnyArray) -> "Moments":
        """The moments of the same rows with `by` times their weights, which `by * moments` also gives.

        The means stay, the counts and the scatter are multiplied by `by`, and the squared weights by its square.

        Args:
            by: a number, 0 or more. A traced one that is not gives NaN.

        Returns:
            New moments.

        Raises:
            ValueError: when `by` is negative, not finite or not one number.
        """
        xp = namespace(self, by := read_factor(by))
        means = self.means + 0 * by if is_traced(by) else self.means * (by > 0)
        changes = {name: None if (own := getattr(self, name)) is None else by * own for name in _WEIGHTED}
        changes |= {"squared_weights": by**2 * self.squared_weights, "means": means}
        if self.rows is not None:
            rows = self.rows._replace(weights=by * self.rows.weights)
            changes["rows"] = KeptRows(*(part[rows.weights > 0] for part in rows)) if xp is np else rows
        return self.replace(**changes)

    __mul__ = __rmul__ = scaled

    def freedom(self, ddof: float) -> AnyArray:
        """(C, d), the weight in which each feature was measured, less that of `ddof` rows."""
        return namespace(self).maximum(self.feature_counts - ddof * self.row_weights[:, None], 0)

    def without_rounding(self) -> "Moments":
        """With a feature that only rounding varies made exactly constant: in a class, or in all of them."""
        xp, measured, means, squares = lift(self.feature_counts, self.means, self.squares)
        rounding = xp.maximum(_ROUNDING_STEPS * self.resolution, _LEAST_ROUNDING) * abs(means)
        flat = xp.sqrt(xp.maximum(squares, 0)) <= rounding * xp.sqrt(measured)
        if xp is np and not flat.any():
            return self
        origin = xp.take_along_axis(means, measured.argmax(0)[None], 0)
        constant = (flat & ((abs(means - origin) <= 2 * rounding) | (measured == 0))).all(0)
        return self.with_constants(flat).replace(means=xp.where(constant & (measured > 0), origin, means))

    def with_constants(self, flat: AnyArray) -> "Moments":
        """With no scatter in the features that are `flat`, (C, d), in each class."""
        xp, everywhere = namespace(self, flat), flat.all(0)
        sums = xp.where(flat if self.class_sums.ndim == 2 else flat[:, None] | flat[..., None], 0, self.class_sums)
        total = None if self.total is None else xp.where(everywhere | everywhere[:, None], 0, self.total)
        return self.replace(class_sums=sums, total=total)

    def replace(self, **changes: Any) -> "Moments":
        if "scatter" in changes:
            changes = {"class_sums": changes.pop("scatter"), "total": None, "rows": None} | changes
        fields = {name: getattr(self, name) for name in (*self.leaf_names, "classes", "features", "pooled")} | changes
        return Moments(scatter=fields.pop("class_sums"), **fields)

    def subset(self, indices: np.ndarray) -> "Moments":
        """The moments of some features, without their names."""
        sums, block = self.class_sums, (..., indices[:, None], indices)
        chosen = self.replace(
            class_sums=sums[:, indices] if sums.ndim == 2 else sums[block],
            total=None if self.total is None else self.total[block],
            rows=self.rows and self.rows._replace(x=self.rows.x[:, indices]),
            features=None,
            **{name: getattr(self, name)[..., indices] for name in ("means", "feature_counts", "resolution")},
        )
        return chosen.compact()

    def compact(self) -> "Moments":
        """Written out, unless the features outnumber the kept `rows`."""
        return self if self.rows is None or is_wide(*self.rows.x.shape) else self.written_out()

    def diagonals(self) -> "Moments":
        """The same moments without the products of different features."""
        return self if self.diagonal else self.replace(scatter=self.squares)

    def with_classes(self, classes: Iterable[Any]) -> "Moments":
        """The same moments with these classes, in this order. New classes have no rows."""
        classes = as_labels(classes, "classes")
        if classes == self.classes:
            return self
        xp, places = namespace(self), {label: index for index, label in enumerate(classes)}
        if dropped := [label for label in self.classes if label not in places]:
            raise ValueError(f"label {listing(dropped)} is not among the classes {listing(classes)}")
        new, order = np.array([places[label] for label in self.classes], int), np.full(len(classes), -1)
        order[new] = np.arange(len(new))

        def arranged(leaf: AnyArray) -> AnyArray:
            return xp.concatenate([leaf, xp.zeros((1, *leaf.shape[1:]), leaf.dtype)])[order]

        rows = self.rows and self.rows._replace(codes=xp.asarray(new)[self.rows.codes])
        return self.replace(classes=classes, rows=rows, **{name: arranged(getattr(self, name)) for name in _BY_CLASS})

    def relabelled(self, labels: Sequence[Label]) -> "Moments":
        """With a new label for each class, and the classes sorted. Those that get the same label merge."""
        first = {label: index for index, label in reversed(list(enumerate(labels)))}
        rest = [index for index, label in enumerate(labels) if first[label] != index]
        counted_once = {"n_incomplete": 0, "n_unlabelled": 0, "total": None if self.total is None else 0 * self.total}
        total = self._pick(sorted(first.values()), labels).with_classes(sorted(first))
        return sum((self._pick([index], labels).replace(**counted_once) for index in rest), total)

    def without_empty_classes(self) -> "Moments":
        return self._pick(np.flatnonzero(self.counts).tolist(), self.classes)

    def _pick(self, indices: list[int], labels: Sequence[Label]) -> "Moments":
        """The classes at these ascending indices, with their `labels`. A pooled scatter stays whole."""
        leaves = {name: getattr(self, name)[np.array(indices, int)] for name in _BY_CLASS}
        if self.rows is not None:
            x, weights, codes = (part[np.isin(self.rows.codes, indices)] for part in self.rows)
            leaves["rows"] = KeptRows(x, weights, np.searchsorted(indices, codes))
        return self.replace(classes=tuple(labels[index] for index in indices), **leaves)

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        if self._columns() != other._columns():
            raise ValueError(f"cannot merge moments of {self._columns()} with moments of {other._columns()}")
        a, b = (self, other) if self.pooled == other.pooled else (self.pool(), other.pool())
        a, b = (a, b) if a.rows and b.rows else (a.written_out(), b.written_out())
        if a.classes != b.classes:
            union, d = {*a.classes, *b.classes}, a.means.shape[1]
            if len({isinstance(label, str) for label in union}) > 1:
                raise ValueError(f"cannot merge the classes {listing(a.classes)} with {listing(b.classes)}")
            check_size(len(union), d, len(union) * d * (a.class_sums.ndim == 3))
            a, b = a.with_classes(sorted(union)), b.with_classes(sorted(union))
        xp = namespace(a, b)
        sums = {name: getattr(a, name) + getattr(b, name) for name in (*_BY_CLASS, "n_incomplete", "n_unlabelled")}
        share = divide(b.feature_counts, sums["feature_counts"])
        step = b.means - a.means
        weighted = step * xp.sqrt(a.feature_counts * share)
        sums["class_sums"] += weighted**2 if a.class_sums.ndim == 2 else weighted[:, :, None] * weighted[:, None, :]
        if a.total is not None:
            shared = weighted[weighted.any(1)] if xp is np else weighted
            sums["total"] = a.total + b.total + matmul(shared.T, shared)
        if a.rows and b.rows:
            check_size(len(a.classes), a.means.shape[1], len(a.rows.x) + len(b.rows.x))
            sums["rows"] = KeptRows(*map(xp.concatenate, zip(a.rows, b.rows, strict=True)))
        sums |= {"means": a.means + share * step, "resolution": xp.minimum(a.resolution, b.resolution)}
        return a.replace(**sums).compact()

    def __radd__(self, other: Any) -> "Moments":
        # sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def _columns(self) -> str:
        names = "" if self.features is None else f" {list(self.features)}"
        return f"{self.means.shape[-1]} features{names}{' (diagonal)' * self.diagonal}"

    def __repr__(self) -> str:
        return f"Moments(classes=[{listing(self.classes)}])"


def moments_of_rows(rows: KeptRows, classes: tuple[Label, ...], pooled: bool) -> Moments:
    """Moments that keep these rows."""
    weights = None if (rows.weights == 1).all() else rows.weights
    with np.errstate(invalid="ignore", over="ignore"):
        sums = scatter.numpy_sums(rows.x, rows.codes, weights, len(classes), diagonal=True, holes=False)
    return Moments(classes=classes, rows=rows, pooled=pooled, **sums._asdict())


@functools.cache
def epsilon(dtype: np.dtype) -> float:
    return float(np.finfo(host_dtype(dtype)).eps)
