"""Writing the coordinates of files' rows along a model's axes."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jbayes.arrays import FLOAT32
from jbayes.data.batch import Batch, Job
from jbayes.data.files.inputs import Inputs
from jbayes.data.files.paths import refuse_inside
from jbayes.data.files.scan import scan
from jbayes.data.formats.writers import encode, table_suffix, write_encoded
from jbayes.data.raster.opening import holds_images
from jbayes.data.schema import Schema
from jbayes.decision.axes import Axes
from jbayes.decision.classifier import Classifier
from jbayes.support.labels import as_names


class _Transforming(Job[Any]):
    def __init__(self, axes: Axes, schema: Schema, encoder: Callable[[Batch, np.ndarray], Any]) -> None:
        self._axes, self.schema, self._encoder = axes, schema, encoder
        self.width = 2 * len(axes.projected.axis_names)

    def run(self, batch: Batch) -> Any:
        return self._encoder(batch, self._axes.of_batch(batch))


def write_axes(model: Classifier, inputs: Inputs, path: Path, keep: Sequence[str], max_missing: float | None) -> None:
    """The columns `keep`, and then `axis_0`, `axis_1` and so on. For an image they are the bands of a GeoTIFF."""
    refuse_inside(path, inputs.files, None)
    axes, schema = Axes.of(model), dataclasses.replace(model.schema, kept=tuple(keep), max_missing=max_missing)
    names = tuple(axes.projected.axis_names)
    write: Callable[..., Any]
    if holds_images(inputs):
        from jbayes.jobs.raster import Layer, map_writer, paint

        layers = [Layer(path, names, FLOAT32, np.nan)]
        write = map_writer(inputs, layers, bool(keep), overwrite=True)

        def encoder(batch: Batch, coordinates: np.ndarray) -> Any:
            return paint(layers, batch, [coordinates])
    else:
        write, suffix = write_encoded, table_suffix(path)

        def encoder(batch: Batch, coordinates: np.ndarray) -> Any:
            header = list(as_names([*batch.kept, *names], "the output"))
            return encode(pa.table([*batch.kept.values(), *coordinates.T], names=header), suffix)

    with closing(scan(inputs, _Transforming(axes, schema, encoder))) as outcomes:
        write((outcome.result for _, outcome in outcomes), path, {})
