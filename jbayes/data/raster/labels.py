"""A band of class codes, in which 0 usually means that a pixel has no label."""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jbayes.data.columns import relabelled
from jbayes.data.raster.grid import Tiling
from jbayes.data.raster.image import Band, Reader
from jbayes.data.raster.legend import Legend
from jbayes.data.screening import FitWarning
from jbayes.support.labels import Label, find_labels, listing, spelled_value

_SURVEYED_PIXELS = 1 << 20
# An image with more values than this holds no labels, and is refused when it is read.
_MOST_SURVEYED_CODES = 1 << 17
# What tools fill an image's background with, other than 0.
_FILL_VALUES = frozenset([255, 65535, 2**32 - 1, 32767, 2**31 - 1, 9999, -1, -128, -999, -9999, -32768, -(2**31)])
_BACKGROUND_SHARE = 0.9


class Labels(NamedTuple):
    """`unlabelled` are the codes that mean no label, besides the band's own marks. `names` rename other codes.

    `classes` are a model's, or None for a fit.
    """

    band: Band
    unlabelled: tuple[float, ...]
    names: dict[Any, Any]
    classes: Sequence[Label] | None

    @staticmethod
    def of(
        band: Band, relabel: Mapping[Any, Any], classes: Sequence[Label] | None, codes: Sequence[int] | None = None
    ) -> "Labels":
        """A model's `codes` stand for its classes, except for the codes and the classes that `relabel` speaks of."""
        given = {spelled_value(old) if isinstance(old, str) else old: new for old, new in relabel.items()}
        if words := [old for old in given if not isinstance(old, int | float | np.number)]:
            raise ValueError(f"`relabel=` renames {words[0]!r}, but the labels of an image are numbers")
        names = {code: new for code, new in given.items() if new not in ("", None)}
        unlabelled = tuple(code for code in given if code not in names)
        if 0 in names:
            band = band._replace(nodata=band.nodata or None)
        zero_is_open = 0 not in given and band.nodata != 0
        if classes is None:
            survey = _Survey.of(band)
            survey.check_background(given)
            if zero_is_open:
                survey.check_zero_is_no_label(unlabelled)
            zero_is_class = False
        else:
            renamed = find_labels(names.values(), classes, loose=True)
            kept = {code: classes[at] for at, code in enumerate(codes or ()) if code not in given and at not in renamed}
            names = {code: name for code, name in kept.items() if str(name) != str(code)} | names
            has_zero = 0 in kept or find_labels([0], classes) != [None]
            zero_is_class = zero_is_open and has_zero and _Survey.of(band).zero_is_class(unlabelled)
        return Labels(
            band, unlabelled if zero_is_class or given.get(0) not in ("", None) else (*unlabelled, 0), names, classes
        )

    def codes(self, classes: Sequence[Label]) -> tuple[int, ...] | None:
        """For maps, the code that each class had before it was named; of several, the least."""
        least = {str(new): np.asarray(old).item() for old, new in sorted(self.names.items(), reverse=True)}
        return Legend.of(classes, None, [least.get(str(name)) for name in classes]).codes if least else None

    def column(self, codes: np.ndarray) -> pa.ChunkedArray:
        """The labels of labelled pixels."""
        if codes.dtype.kind == "f":
            if len(odd := codes[(codes != np.rint(codes)) | (abs(codes) > 2**53)]):
                raise ValueError(
                    f"{self.band.image.path} holds {odd[0]:g}, but class codes are whole numbers: give the label "
                    "image, and resample it only by the nearest neighbour"
                )
            codes = codes.astype(np.int64)
        column = pa.chunked_array([codes])
        if self.classes is not None:
            self._refuse_unknown(column.unique().to_pylist(), self.classes)
        return relabelled(column, self.names)

    def _refuse_unknown(self, codes: Sequence[int], classes: Sequence[Label]) -> None:
        labels = [str(self.names[code]) if code in self.names else code for code in codes]
        found = find_labels(labels, classes, loose=True)
        if unknown := sorted((code, label) for code, label, at in zip(codes, labels, found, strict=True) if at is None):
            raise ValueError(
                f"{self.band.image.path}: label {listing([label for _, label in unknown])} is not among the classes "
                f"{listing(classes)}: give its class with `relabel=`, or leave it out with "
                f"`relabel={{{unknown[0][0]}: None}}`"
            )


class _Survey(NamedTuple):
    """The pixels of each code in a band, and whether it marks any as having no data."""

    band: Band
    counts: Counter[float]
    has_holes: bool

    @staticmethod
    def of(band: Band) -> "_Survey":
        counts, has_holes = Counter[float](), False
        tiling = Tiling.of(band.image.grid, band.image.block, _SURVEYED_PIXELS)
        for region in range(tiling.n_regions):
            with closing(Reader(returns=True)) as reader:
                for window in tiling.windows(region):
                    cells = reader.read(window, [band], ())
                    codes = (cells if cells.holes is None else cells.among(~cells.empty())).values.ravel()
                    # Most pixels are usually 0, which is quicker to count than to look up.
                    tally = pa.array(others := codes[codes != 0]).value_counts()
                    counts += Counter(dict(zip(*(part.to_pylist() for part in tally.flatten()), strict=True)))
                    counts += Counter({0: len(codes) - len(others)})
                    has_holes = has_holes or cells.holes is not None
                    if len(counts) > _MOST_SURVEYED_CODES:
                        return _Survey(band, counts, has_holes)
        return _Survey(band, counts, has_holes)

    def check_background(self, given: Collection[Any]) -> None:
        """For a fit, ask about a code that looks like a background. The user has spoken of those that are `given`."""
        if len(self.counts) < 3:
            return
        path, total = self.band.image.path, self.counts.total()
        all_labelled = not (self.has_holes or 0 in self.counts or _FILL_VALUES & {*given})
        for code, count in self.counts.most_common():
            if code == 0 or code in given:
                continue
            # A fill value lies beyond the classes' codes, and not at the end of a run of them.
            is_fill = code in _FILL_VALUES and not any(own and own in self.counts for own in (code - 1, code + 1))
            if is_fill and (all_labelled or count > total / 2):
                raise _question(f"{count / total:.0%} of {path} is {code:.0f}, a usual mark for no data", int(code))
            if all_labelled and not given and count > _BACKGROUND_SHARE * total:
                message = (
                    f"{count / total:.0%} of {path} is the class {code:.0f}, and no pixel is unlabelled: if that is "
                    f"the background, pass `relabel={{{code:.0f}: None}}`"
                )
                warnings.warn(message, FitWarning, stacklevel=2)

    def _has_other_mark(self, unlabelled: Collection[float]) -> bool:
        return self.has_holes or any(code in self.counts for code in _FILL_VALUES & {*unlabelled})

    def check_zero_is_no_label(self, unlabelled: Collection[float]) -> None:
        """For a fit, ask if 0 may be a class."""
        if 0 in self.counts and (self._has_other_mark(unlabelled) or self.band.nodata is not None):
            raise _question(f"{self.band.image.path} holds 0, and has another mark for no data", 0)
        if 0 in self.counts and len(self.counts) == 2:
            raise _question(f"{self.band.image.path} holds only 0 and one other code", 0)

    def zero_is_class(self, unlabelled: Collection[float]) -> bool:
        """For a model with that class: it is, in an image with another mark for no label. If in doubt, this raises."""
        if 0 in self.counts and not self._has_other_mark(unlabelled):
            path = self.band.image.path
            raise _question(f"the model has the class 0, and in {path} nothing else marks a pixel as unlabelled", 0)
        return 0 in self.counts


def _question(doubt: str, code: int) -> ValueError:
    return ValueError(
        f"{doubt}: pass `relabel={{{code}: {code}}}` if {code} is a class, or `relabel={{{code}: None}}` if it means "
        "no label"
    )
