"""A band of class codes, in which 0 usually means that a pixel has no label."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jbayes.data.columns import relabelled
from jbayes.data.raster.grid import Tiling
from jbayes.data.raster.image import Band, Reader
from jbayes.data.raster.legend import Legend
from jbayes.support.labels import Label, find_labels, spelled_value

_SURVEYED_PIXELS = 1 << 20


class Labels(NamedTuple):
    """`unlabelled` are the codes that mean no label, besides the band's own marks. `names` rename other codes."""

    band: Band
    unlabelled: tuple[float, ...]
    names: dict[Any, Any]

    @staticmethod
    def of(band: Band, relabel: Mapping[Any, Any], classes: Sequence[Label] | None) -> "Labels":
        """`classes` are a model's, or None for a fit."""
        codes = {old: spelled_value(old) if isinstance(old, str) else old for old in relabel}
        if words := [old for old, code in codes.items() if not isinstance(code, int | float | np.number)]:
            raise ValueError(f"`relabel=` renames {words[0]!r}, but the labels of an image are numbers")
        names = {codes[old]: new for old, new in relabel.items() if new not in ("", None)}
        unlabelled = tuple(code for code in codes.values() if code not in names)
        if 0 in names:
            return Labels(band._replace(nodata=band.nodata or None), unlabelled, names)
        zero_is_class = 0 not in unlabelled and band.nodata != 0 and _zero_is_class(band, classes)
        return Labels(band, unlabelled if zero_is_class else (*unlabelled, 0), names)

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
        return relabelled(pa.chunked_array([codes]), self.names)


def _zero_is_class(band: Band, classes: Sequence[Label] | None) -> bool:
    """Only for a model with that class, in an image with another mark for no label. If in doubt, this raises."""
    if classes is not None and find_labels([0], classes) == [None]:
        return False
    path, (has_zero, has_holes, n_others) = band.image.path, _survey(band)
    if not has_zero or (has_holes and classes is not None):
        return has_zero
    if classes is not None:
        doubt = f"the model has the class 0, and in {path} nothing else marks a pixel as unlabelled"
    elif has_holes or band.nodata is not None:
        doubt = f"{path} holds 0, and has another mark for no data"
    elif n_others == 1:
        doubt = f"{path} holds only 0 and one other code"
    else:
        return False
    raise ValueError(f"{doubt}: pass `relabel={{0: 0}}` if 0 is a class, or `relabel={{0: None}}` if it means no label")


def _survey(band: Band) -> tuple[bool, bool, int]:
    """Whether it holds 0, whether it marks pixels as having no data, and how many other codes it has, up to 2."""
    image, has_zero, has_holes, others = band.image, False, False, set[float]()
    tiling = Tiling.of(image.grid, image.block, _SURVEYED_PIXELS)
    for region in range(tiling.n_regions):
        with closing(Reader(returns=True)) as reader:
            for window in tiling.windows(region):
                cells = reader.read(window, [band], ())
                codes = cells.among(~cells.empty()).values
                has_zero, has_holes = has_zero or not codes.all(), has_holes or cells.holes is not None
                if len(others) < 2 and len(codes := codes[codes != 0]):
                    others |= {codes.min().item(), codes.max().item()}
                if has_zero and has_holes:
                    return True, True, min(len(others), 2)
    return has_zero, has_holes, min(len(others), 2)
