"""A small scene, and files of it written by rasterio alone."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import rasterio

import jbayes as jb

CODES = np.array([2, 5, 9], np.uint8)
PLACE = {"crs": rasterio.CRS.from_epsg(32616), "transform": rasterio.Affine(20, 0, 500_000, 0, -20, 4_480_000)}


def _scene():
    rng = np.random.default_rng(0)
    fields = rng.integers(0, 3, (10, 13)).repeat(7, 0).repeat(7, 1)
    means, spreads = rng.uniform(900, 1200, (3, 4)), rng.uniform(40, 90, (3, 4))
    cube = rng.normal(means[fields], spreads[fields]).astype(np.uint16)
    labels = CODES[fields] * (rng.random(fields.shape) < 0.4)
    # Some windows have no label at all.
    labels[:35, :50] = 0
    return cube, labels


# 70 rows, 91 columns and 4 bands; and the labels, 0 where there is none.
CUBE, LABELS = _scene()
X, Y = CUBE[LABELS > 0], LABELS[LABELS > 0]
MODEL = jb.fit(X, Y, "qda")


def unrelated_fields():
    """36 fields with a path around each. Each has its own spectrum, which says nothing of its class."""
    rng, (row, column) = np.random.default_rng(0), np.indices((72, 72))
    field = row // 12 * 6 + column // 12
    labels = np.where((row % 12 > 0) & (column % 12 > 0), field % 2 + 1, 0).astype(np.uint8)
    return rng.normal(rng.normal(size=(36, 30))[field], 0.1).astype(np.float32), labels


def write(name, pixels, *, mask=None, attributes=None, **profile):
    """`pixels` is (H, W) or (H, W, bands). `attributes` are set on the dataset, such as its descriptions."""
    cube = np.moveaxis(np.atleast_3d(pixels), -1, 0)
    shape = dict(zip(("count", "height", "width"), cube.shape, strict=True))
    profile = {"driver": "GTiff", "dtype": cube.dtype, **PLACE, **shape, **profile}
    Path(name).parent.mkdir(exist_ok=True)
    with warnings.catch_warnings(action="ignore"), rasterio.open(name, "w", **profile) as dataset:
        for key, value in (attributes or {}).items():
            setattr(dataset, key, value)
        dataset.write(cube)
        if mask is not None:
            dataset.write_mask(mask)
    return name


def read(name):
    """The pixels, as `write` takes them, and the closed dataset's facts."""
    with warnings.catch_warnings(action="ignore"), rasterio.open(name) as dataset:
        facts = {**dataset.profile, "tags": dataset.tags(), "descriptions": dataset.descriptions}
        facts |= {"gcps": dataset.gcps, "rpcs": dataset.rpcs}
        return (dataset.read(1) if dataset.count == 1 else np.moveaxis(dataset.read(), 0, -1)), facts


def virtual(name, sources):
    """A VRT with the first band of each source."""
    bands = "".join(
        f'<VRTRasterBand dataType="UInt16" band="{number}"><SimpleSource><SourceFilename relativeToVRT="1">{source}'
        "</SourceFilename><SourceBand>1</SourceBand></SimpleSource></VRTRasterBand>"
        for number, source in enumerate(sources, 1)
    )
    Path(name).write_text(f'<VRTDataset rasterXSize="91" rasterYSize="70">{bands}</VRTDataset>')
    return name


@pytest.fixture
def small_windows(tmp_path, monkeypatch):
    """A folder with scene.tif and labels.tif, and windows of about a thousand pixels."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jbayes.data.raster.plans._WINDOW_BYTES", 48_000)
    write("scene.tif", CUBE, tiled=True, blockxsize=32, blockysize=32)
    write("labels.tif", LABELS)
