"""One image file: what it says of itself, and reading a window of its bands."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jbayes.data.raster.cells import Cells
from jbayes.data.raster.formats import data_file, drivers_of, virtual_sources
from jbayes.data.raster.gdal import using_gdal
from jbayes.data.raster.grid import Grid, Window
from jbayes.support import limits
from jbayes.support.extras import needs

with needs("raster"):
    from rasterio.enums import ColorInterp, Interleaving, MaskFlags
    from rasterio.io import DatasetReader

# These can be decoded only from their first row on.
_SEQUENTIAL = ("PNG", "JPEG")
_GLANCED_SIDE, _GLANCES = 64, 7
# Any byte will do, if it is not a usual one.
_UNREAD = 0xA5
_DIRECT = {"GTIFF_DIRECT_IO": True, "GDAL_ONE_BIG_READ": True}
# The second makes a JPEG that is cut short an error.
_USUAL = {"GTIFF_DIRECT_IO": False, "GDAL_ERROR_ON_LIBJPEG_WARNING": True}


class Band(NamedTuple):
    """`number` counts from 1. The measurement is `scale` times the stored value, plus `offset`."""

    image: "Image"
    number: int
    description: str | None
    dtype: np.dtype
    nodata: float | None
    scale: float
    offset: float
    # The band whose mask is this one's too, if the file has masks.
    masked_as: int | None
    # An ENVI header lists it as bad.
    is_bad: bool

    @property
    def is_scaled(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    @property
    def alike(self) -> tuple[Any, ...]:
        """Equal for bands that can be read together. NaN is not equal to itself."""
        return self.image, self.dtype, repr(self.nodata), self.masked_as


class Image:
    """It holds no open file and no pixels, so it can be sent to a worker.

    Attributes:
        block: the rows and columns that are decoded together.
        files: it and the files that it is made of.
        bands: all but an `alpha` band.
    """

    def __init__(self, path: Path, within: Sequence[Path] = ()) -> None:
        self.path = path = data_file(path)
        if not path.is_file():
            raise ValueError(f"{path}: {'it is not a regular file' if path.exists() else 'there is no such file'}")
        # A worker has another working folder.
        self.location, self._drivers = path.absolute(), drivers_of(path)
        if not self._drivers:
            raise ValueError(f"{path}: it is not an image that jbayes reads: convert it to GeoTIFF")
        sources = self._sources(within) if self._drivers == ["VRT"] else []
        with self.reading(), closing(self.open()) as dataset:
            limits.PIXELS.check(dataset.height * dataset.width, f"{path} has")
            if not dataset.count or any("complex" in kind for kind in dataset.dtypes):
                what = "complex numbers: take their amplitude or phase" if dataset.count else "no bands"
                raise ValueError(f"{path}: it holds {what}")
            self.grid, self.block, self.alpha = _grid(dataset), _block(dataset), _alpha(dataset)
            self.bands, self._numbers = self._bands(dataset), list(dataset.indexes)
            self._is_plain = dataset.driver in ("GTiff", "ENVI") and not dataset.compression
            structure = dataset.tags(ns="IMAGE_STRUCTURE")
            self._is_lossy = (
                "JPEG" in (dataset.driver, structure.get("COMPRESSION", "")[-4:])
                or structure.get("COMPRESSION_REVERSIBILITY") == "LOSSY"
                or float(structure.get("MAX_Z_ERROR", 0)) > 0.5
            )
            self.by_pixel = dataset.interleaving == Interleaving.pixel
            self.files = [path, *map(Path, dataset.files[1:] if not sources else ())]
            _refuse_cut_short(path, dataset)
        if sources:
            self.files += [file for source in sources for file in source.files]
            # A VRT's own blocks say nothing of what is decoded.
            rows, columns = sources[0].block
            self.block = rows, self.grid.width if columns == sources[0].grid.width else columns

    def _sources(self, within: Sequence[Path]) -> list["Image"]:
        try:
            if self.path.resolve() in within:
                raise ValueError("it is made of itself")
            return [Image(source, (*within, self.path.resolve())) for source in virtual_sources(self.path)]
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None

    def _bands(self, dataset: DatasetReader) -> list[Band]:
        good = re.findall(r"[\d.]+", dataset.tags(ns="ENVI").get("bbl", ""))
        bad = [float(flag) == 0 for flag in good] if len(good) == dataset.count else [False] * dataset.count
        own = dataset.descriptions, dataset.dtypes, dataset.nodatavals, dataset.scales, dataset.offsets
        bands = []
        for number, (text, kind, nodata, scale, offset, flags) in enumerate(
            zip(*own, dataset.mask_flag_enums, strict=True), 1
        ):
            # No-data values and alpha bands are read as they are, which is quicker than through a mask.
            plain = flags in ([MaskFlags.all_valid], [MaskFlags.nodata]) or MaskFlags.alpha in flags
            masked_as = None if plain else 1 if MaskFlags.per_dataset in flags else number
            # Some drivers make up a name for each band.
            text = None if re.fullmatch(rf"((band|layer)[ _]?{number})?", (text or "").strip(), re.I) else text.strip()
            bands.append(Band(self, number, text, np.dtype(kind), nodata, scale, offset, masked_as, bad[number - 1]))
        return [band for band in bands if band.number != self.alpha]

    def is_lossy(self, band: int | None = None) -> bool:
        """Whether compression has changed the whole numbers of this band, or of any."""
        if self._drivers == ["VRT"]:
            return any(Image(source).is_lossy() for source in virtual_sources(self.location, band))
        return self._is_lossy

    def open(self, placed: bool = True) -> DatasetReader:
        """Looking up its coordinate system takes most of the time, and is needed only once."""
        options = {"GEOREF_SOURCES": "NONE"} if self._drivers == ["GTiff"] and not placed else {}
        return DatasetReader(self.location, driver=self._drivers, **options)

    def reading(self, direct: bool = False) -> AbstractContextManager[None]:
        """To hold while it is opened or read."""
        return using_gdal(f"{self.path}: it cannot be read", **_DIRECT if direct else _USUAL)

    def reads_directly(self, bands: Sequence[Band]) -> bool:
        """Whether GDAL can copy these straight from the file, which takes half as long as through its blocks."""
        return self._is_plain and (not self.by_pixel or [band.number for band in bands] == self._numbers)


class Reader:
    """Opens each image when it is first read. Closing it frees its blocks, which GDAL would otherwise keep.

    Unless it `returns` to them for more windows, only one image is open at a time.
    """

    def __init__(self, returns: bool) -> None:
        self._returns = returns
        self._datasets: dict[tuple[Image, bool], DatasetReader] = {}

    def read(self, window: Window, bands: Sequence[Band], codes: Sequence[float]) -> Cells:
        """Bands that are `alike`. `codes` are more values that mark no data."""
        first, numbers, where = bands[0], [band.number for band in bands], tuple((s.start, s.stop) for s in window)
        image, shape = first.image, [stop - start for start, stop in where]
        direct, cells = image.reads_directly(bands), np.empty(math.prod(shape) * len(bands), first.dtype)
        cube = np.moveaxis(cells.reshape(*shape, -1), 2, 0) if direct and image.by_pixel else cells.reshape(-1, *shape)
        # A direct read that fails stops without an error. If it may have, the usual one tells.
        last = cells[-1:].view(np.uint8)
        last[-1] = _UNREAD
        if direct:
            with self._dataset(image, direct=True) as dataset:
                dataset.read(numbers, cube, window=where)
        if last[-1] == _UNREAD:
            with self._dataset(image) as dataset:
                dataset.read(numbers, cube, window=where)
        masks = []
        if first.masked_as or image.alpha:
            with self._dataset(image) as dataset:
                masks += [dataset.read_masks(first.masked_as, window=where)] if first.masked_as else []
                masks += [dataset.read(image.alpha, window=where)] if image.alpha else []
        return Cells.of(cube.reshape(len(bands), -1).T, [first.nodata, *codes], [own.ravel() == 0 for own in masks])

    @contextmanager
    def _dataset(self, image: Image, direct: bool = False) -> Iterator[DatasetReader]:
        with image.reading(direct):
            if (image, direct) not in self._datasets:
                if not self._returns:
                    self.close()
                self._datasets[image, direct] = image.open(placed=False)
            yield self._datasets[image, direct]

    def close(self) -> None:
        while self._datasets:
            self._datasets.popitem()[1].close()


def _grid(dataset: DatasetReader) -> Grid:
    transform = dataset.transform
    placed = not (transform.is_identity or transform.is_degenerate)
    gcps = dataset.gcps if dataset.gcps[0] else None
    return Grid(dataset.height, dataset.width, dataset.crs or None, transform if placed else None, gcps, dataset.rpcs)


def _block(dataset: DatasetReader) -> tuple[int, int]:
    rows, columns = dataset.block_shapes[0]
    # GDAL shows a TIFF of one compressed strip as single rows, though only the first has a place in the file.
    one_strip = (
        dataset.driver == "GTiff"
        and dataset.compression
        and (rows, columns) == (1, dataset.width)
        and dataset.get_tag_item("BLOCK_OFFSET_0_1", "TIFF", 1) is None
    )
    return dataset.shape if one_strip or dataset.driver in _SEQUENTIAL else (rows, columns)


def _alpha(dataset: DatasetReader) -> int | None:
    """The number of a band that says which pixels are transparent.

    GDAL marks the fourth of four bands of bytes as alpha by default, and that is usually near infrared.
    So the mark is believed only if most pixels that are not clear are equally opaque.
    """
    if dataset.count == 1 or ColorInterp.alpha not in (kinds := dataset.colorinterp):
        return None
    number = kinds.index(ColorInterp.alpha) + 1
    corners = np.linspace((0, 0), np.maximum(np.subtract(dataset.shape, _GLANCED_SIDE), 0), _GLANCES).astype(int)
    windows = [tuple((at, at + _GLANCED_SIDE) for at in corner) for corner in corners.tolist()]
    seen = np.concatenate([dataset.read(number, window=window).ravel() for window in windows])
    return number if 2 * np.count_nonzero(seen == seen.max()) > np.count_nonzero(seen) else None


def _refuse_cut_short(path: Path, dataset: DatasetReader) -> None:
    """GDAL reads zeros past the end of an ENVI file."""
    header = dataset.tags(ns="ENVI")
    if dataset.driver == "ENVI" and header.get("file_compression", "0") == "0":
        cells = dataset.height * dataset.width * dataset.count
        size = int(header.get("header_offset", 0)) + cells * np.dtype(dataset.dtypes[0]).itemsize
        if (found := path.stat().st_size) < size:
            raise ValueError(f"{path}: it is cut short: it has {found:,} bytes, and its header describes {size:,}")
