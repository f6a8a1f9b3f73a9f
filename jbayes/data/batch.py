"""`Batch`: the one way that rows, labels and weights come in, from an array, a frame or a file."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic

import numpy as np
import scipy

from jbayes.data.columns import UNLABELLED, CellError, encode_labels
from jbayes.data.frame import Frame, array_frame, as_matrix, check_feature_count, is_frame, per_row, row_weights
from jbayes.data.missing import guard_rows
from jbayes.data.pixels import Placement, is_pixel_array, pixel_rows
from jbayes.data.records import from_records
from jbayes.data.schema import Schema
from jbayes.data.screening import (
    MOST_SCREENED,
    are_spoilt_numbers,
    point_out_codes,
    refuse_false_classes,
    screened_rows,
    without_identifiers,
)
from jbayes.data.totals import refuse_totals_class
from jbayes.engine.rows import Columns, Rows, copy_rows, is_column_major, take_rows
from jbayes.engine.sparse import SparseRows, is_sparse
from jbayes.pytree import T
from jbayes.support import limits
from jbayes.support.labels import Label, Levels, as_names, feature_indices, find_labels, level_values, listing
from jbayes.support.limits import Limit

# Each row's index among some labels, or UNLABELLED; and those labels.
Coded = tuple[np.ndarray, tuple[Label, ...]]
NO_LABELS = object()


@dataclass(frozen=True)
class Batch:
    """Rows, and what goes with them.

    Attributes:
        numbers: the features that are numbers, with NaN for missing cells.
        categories: the others, by their position among all features.
        codes: each row's index among `classes`, or UNLABELLED.
        levels, key, amounts, kept: see `Schema`.
        placement: if the rows are pixels of an image, which ones.
        groups: a number for each row. Rows that share one are held out together.
        positions: those of pixels in their whole image, once `located`. They outlast `take` and `concatenate`.
    """

    numbers: Rows
    codes: np.ndarray
    classes: tuple[Label, ...]
    weights: np.ndarray | None = None
    features: tuple[str, ...] | None = None
    categories: dict[int, Coded] = field(default_factory=dict)
    levels: Levels | None = None
    key: Any = None
    amounts: dict[str, Any] = field(default_factory=dict)
    kept: dict[str, Any] = field(default_factory=dict)
    placement: Placement | None = None
    groups: np.ndarray | None = None
    positions: np.ndarray | None = None

    def __len__(self) -> int:
        return self.numbers.shape[0]

    @cached_property
    def rows(self) -> Rows:
        """All features as a model's array methods take them. A category that is not among its `levels` is NaN."""
        if not self.categories:
            return self.numbers
        assert self.levels is not None
        numbers = iter(self.numbers.columns if isinstance(self.numbers, Columns) else self.numbers[:].T)
        coded = self.categories
        # A density of numbers has no levels for a boolean, and takes it as 0 or 1.
        levels = (own or (False, True) for own in self.levels)
        return Columns([_as_levels(*coded[at], own) if at in coded else next(numbers) for at, own in enumerate(levels)])

    @property
    def number_names(self) -> tuple[str, ...] | None:
        if not self.categories:
            return self.features
        return self.features and tuple(name for i, name in enumerate(self.features) if i not in self.categories)

    @property
    def frequencies(self) -> np.ndarray:
        """`weights`, or ones."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def usable(self, span: slice = slice(None)) -> np.ndarray:
        """The rows that have a label and some weight."""
        labelled = self.codes[span] != UNLABELLED
        return labelled if self.weights is None else labelled & (self.weights[span] > 0)

    def require(self, holds: np.ndarray, span: slice, remedy: str) -> None:
        """Raise for the first usable cell of `numbers[span]` where `holds` is false."""
        if len(bad := np.argwhere(~holds & self.usable(span)[:, None])):
            row, column = bad[0]
            name = column if self.number_names is None else repr(self.number_names[column])
            raise CellError(f"feature {name} is {self.numbers[span][row, column]:g}", int(span.start + row), remedy)

    def located(self) -> "Batch":
        """With `positions`, if the rows are pixels."""
        return self if self.placement is None else dataclasses.replace(self, positions=self.placement.positions())

    def between(self, span: slice) -> "Batch":
        """A run of the labelled rows, with the columns of their policy."""
        if span == slice(0, len(self)):
            return self
        key = None if self.key is None else self.key[span]
        amounts = {name: own[span] for name, own in self.amounts.items()}
        return dataclasses.replace(self.take(span), key=key, amounts=amounts)

    def take(self, indices: np.ndarray | slice) -> "Batch":
        """Some of the labelled rows, without their other columns."""
        weights = None if self.weights is None else self.weights[indices]
        categories = {at: (codes[indices], seen) for at, (codes, seen) in self.categories.items()}
        if isinstance(numbers := self.numbers, SparseRows):
            numbers = numbers.take(indices)
        else:
            numbers = numbers[indices] if isinstance(indices, slice) else take_rows(numbers, indices)
        groups, positions = (None if own is None else own[indices] for own in (self.groups, self.positions))
        parts = numbers, self.codes[indices], self.classes, weights, self.features, categories, self.levels
        return Batch(*parts, groups=groups, positions=positions)


def read_batch(data: Any, schema: Schema, y: Any = NO_LABELS, weights: Any = None) -> Batch:
    """An array or a frame. `y` and `weights` hold a value for each row, or name columns.

    For a model's schema it refuses a feature that is missing too often. Of an (H, W, bands) array it takes the pixels
    that have data, and a label if there are labels.
    """
    if is_pixel_array(data):
        return _read_pixels(data, schema, y, weights)
    data = from_records(data, schema.features)
    data = Frame(data) if is_frame(data) else data
    if schema.policy_columns and not isinstance(data, Frame):
        raise ValueError(f"the policy needs the column {listing(schema.policy_columns)}, so the data must be a table")
    read = _new_features if schema.levels is None else _model_features
    numbers, categories, features, levels = read(data, schema, (y, weights, *schema.kept))
    count, sparse = numbers.shape[0], isinstance(numbers, SparseRows)
    codes, classes = np.broadcast_to(UNLABELLED, count), schema.classes or ()
    frequencies = row_weights(data, weights, count)
    if y is not NO_LABELS:
        codes, classes = _labels(per_row(data, y, "y", count), schema.classes, frequencies)
    key = None if schema.key is None else data.column(schema.key)
    amounts, kept = ({name: data.column(name) for name in names} for names in (schema.amounts, schema.kept))
    batch = Batch(numbers, codes, classes, frequencies, features, categories, levels, key, amounts, kept)
    if levels is None and schema.classes is None:
        refuse_false_classes(classes, count)
        if not sparse:
            refuse_totals_class(numbers, codes, classes)
    if levels is None and not (schema.screened or sparse) and numbers.shape[1] < MOST_SCREENED:
        screened = numbers[:: count // screened_rows(numbers.shape[1]) + 1]
        point_out_codes(screened, batch.number_names or range(numbers.shape[1]))
    if levels is not None:
        guard_rows(batch.rows, schema)
    return batch


def _read_pixels(x: Any, schema: Schema, y: Any, weights: Any) -> Batch:
    n_features = None if schema.levels is None else len(schema.levels)
    rows, placement = pixel_rows(x, None if y is NO_LABELS else y, n_features, schema.ignored)
    y = y if y is NO_LABELS else placement.pick(y, "y")
    weights = None if weights is None else placement.pick(weights, "weights")
    return dataclasses.replace(read_batch(rows, schema, y, weights), placement=placement)


def _labels(y: Any, classes: tuple[Label, ...] | None, weights: np.ndarray | None) -> Coded:
    if weights is None or weights.all():
        return encode_labels(y, classes, limit=limits.CLASSES)
    # Rows of weight 0 are as if deleted, so their labels need not be classes, and make none.
    codes, seen = encode_labels(y, None, limit=limits.CLASSES)
    present = np.bincount(codes[(weights > 0) & (codes != UNLABELLED)], minlength=len(seen)) > 0
    kept, classes = encode_labels([label if used else None for label, used in zip(seen, present, strict=True)], classes)
    return np.append(kept, np.int32(UNLABELLED))[codes], classes


def _model_features(data: Any, schema: Schema, others: Sequence[Any]) -> tuple[Any, ...]:
    """By name if the model and the data both have names, and else in order."""
    levels = schema.levels or ()
    if isinstance(data, Frame):
        taken = data.taken_by(others) if schema.features is None else ()
        positions = data.model_features(schema.features, len(levels), taken, data.positions(schema.policy_columns))
    elif not any(levels):
        check_feature_count((rows := as_matrix(data)).shape, len(levels))
        return rows, {}, schema.features, levels
    else:
        if np.dtype(getattr(data, "dtype", None) or np.asarray(data).dtype).kind in "biuf":
            # Numbers stand for text levels by their index, as in the array methods.
            levels = tuple(tuple(range(len(own))) if own and isinstance(own[0], str) else own for own in levels)
        data, positions = array_frame(data), list(range(len(levels)))
        check_feature_count((len(data), len(data.names)), len(levels))
    return *_columns(data, positions, levels, None), schema.features, levels


def _new_features(data: Any, schema: Schema, others: Sequence[Any]) -> tuple[Any, ...]:
    names, listed = schema.features, schema.categorical
    if isinstance(data, Frame):
        frame, positions = data, data.new_features(names, data.taken_by(others) if names is None else ())
        # Listed categories may be given by their index among the columns, which must then all stay.
        if names is None and (isinstance(listed, bool) or all(isinstance(each, str) for each in listed)):
            asked = () if isinstance(listed, bool) else set(listed)
            doubted = frame.samples([at for at in positions if frame.names[at] not in asked])
            positions = without_identifiers(positions, doubted)
        names = names if names and not frame.lists else tuple(frame.names[at] for at in positions)
    elif listed or (listed is not False and not is_sparse(data) and np.asarray(data).dtype.kind in "OU"):
        frame = array_frame(data)
        positions = list(range(len(frame.names)))
    else:
        _check_features(names, (rows := as_matrix(data)).shape[1])
        return rows, {}, names, None
    _check_features(names, len(positions))
    if isinstance(listed, bool):
        coded = [listed] * len(positions)
    else:
        indices = set(feature_indices(listed, names, len(positions)))
        coded = [index in indices or frame.holds_categories(at) for index, at in enumerate(positions)]
    numbers, categories = _columns(frame, positions, coded, limits.LEVELS)
    for index in () if isinstance(listed, bool) else categories.keys() - indices:
        if are_spoilt_numbers(categories[index][1]):
            # This names the first cell that is no number.
            frame.numbers(positions[index])
    return numbers, categories, names, None


def _check_features(names: Sequence[str] | None, count: int) -> None:
    limits.FEATURES.check(count, "the data have")
    if names is not None:
        as_names(names, "features", count)


def _columns(frame: Frame, positions: list[int], coded: Sequence[Any], limit: Limit | None) -> tuple[Rows, Any]:
    """A `Batch`'s numbers and categories. `coded` is true for each of the latter."""
    if not any(coded):
        return frame.matrix(positions), {}
    categories = {index: frame.categories(at, limit) for index, at in itertools.compress(enumerate(positions), coded)}
    return frame.matrix([at for index, at in enumerate(positions) if not coded[index]]), categories


def _as_levels(codes: np.ndarray, seen: Sequence[Label], levels: Sequence[Label] | None) -> np.ndarray:
    """With no `levels` the model takes them as numbers, as it may booleans."""
    levels = levels or seen
    indices = [-1 if index is None else index for index in find_labels(seen, levels, loose=True)]
    return np.append(level_values(levels), np.nan)[[*indices, -1]][codes]


def sorted_labels(labels: Sequence[Label]) -> tuple[tuple[Label, ...], np.ndarray]:
    """The different labels in order, and each one's index among them."""
    if len({isinstance(label, str) for label in labels}) > 1:
        raise ValueError("a column has both text and numbers: give it one type in all the data, or leave it out")
    positions = {label: index for index, label in enumerate(sorted(set(labels)))}
    return tuple(positions), np.array([positions[label] for label in labels], int)


def _stacked(parts: list[Any]) -> Rows:
    if all(isinstance(part, SparseRows) for part in parts):
        return SparseRows(scipy.sparse.vstack([part.matrix for part in parts]))
    ends, dtype = np.cumsum([part.shape[0] for part in parts]), np.result_type(*{part.dtype for part in parts})
    rows = np.empty((ends[-1], parts[0].shape[1]), dtype, "F" if all(map(is_column_major, parts)) else "C")
    for part, own in zip(parts, np.split(rows, ends[:-1]), strict=True):
        copy_rows(part, slice(None), own)
    return rows


def concatenate(batches: Sequence[Batch]) -> Batch:
    """The labelled rows of batches with the same features, without their other columns."""

    def merged(parts: list[Coded]) -> Coded:
        same = all(own == parts[0][1] for _, own in parts)
        labels = parts[0][1] if same else sorted_labels([label for _, own in parts for label in own])[0]
        codes = [np.array([*find_labels(own, labels), UNLABELLED], np.int32)[codes] for codes, own in parts]
        return np.concatenate(codes), labels

    first, numbers = batches[0], _stacked([each.numbers for each in batches])
    weights = None if first.weights is None else np.concatenate([each.frequencies for each in batches])
    categories = {at: merged([each.categories[at] for each in batches]) for at in first.categories}
    labels = merged([(each.codes, each.classes) for each in batches])
    groups = [each.groups for each in batches if each.groups is not None]
    if 0 < len(groups) < len(batches):
        raise ValueError("only some of the batches have groups: give `groups=` for all of them, or for none")
    joined = np.concatenate(groups) if groups else None
    located = [each.positions for each in batches if each.positions is not None]
    positions = np.concatenate(located) if len(located) == len(batches) else None
    parts = numbers, *labels, weights, first.features, categories, first.levels
    return Batch(*parts, groups=joined, positions=positions)


class Job(Generic[T]):
    """Work on batches, whose results add. So one job serves an array, files and a cluster, to which it is pickled."""

    schema: Schema
    # How many numbers it makes for each row, which sizes the batches of files.
    width = 0

    def run(self, batch: Batch) -> T:
        raise NotImplementedError

    def saw_missing(self, result: T) -> bool:
        """False if the result shows that its batch was complete, which saves a pass over the rows."""
        return True

    def on(self, data: Any, y: Any, weights: Any = None) -> T:
        """The result for an array or a frame."""
        return self.run(read_batch(data, self.schema, y, weights))
