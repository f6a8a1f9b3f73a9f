"""An image's scores as maps: a GeoTIFF for each output."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jbayes.arrays import FLOAT32
from jbayes.data.batch import Batch
from jbayes.data.raster.geotiff import Layer, Painted, check_geotiff, write_geotiffs
from jbayes.data.raster.legend import Legend
from jbayes.decision.classifier import Classifier
from jbayes.decision.outputs import OUTPUTS
from jbayes.decision.policy import REJECT
from jbayes.decision.rule import INVALID
from jbayes.decision.scoring import Scorer, Scores
from jbayes.jobs.scoring import column_names
from jbayes.support.atomic import refuse_existing, refuse_input, remove_leftovers

_COUNTS = ("decision", "n_missing")


def _coding(model: Classifier, name: str) -> tuple[Legend, Sequence[int]] | None:
    """For an output of classes, actions or features: its legend, and the code of each of its indices."""
    if (output := OUTPUTS[name]).indexes and output.axis == "reasons":
        return (legend := Legend.of(output.indexes(model), None)), legend.codes
    if not (output.indexes or output.names):
        return None
    others = [action for action, named in zip(model.actions, model.action_classes, strict=True) if named is None]
    rejected = model.n_classes + others.index(REJECT) if REJECT in others else None
    legend = Legend.of((*model.classes, *others), rejected, model.codes)
    if not (output.names or "loss" in output.needs):
        return legend, legend.codes[: model.n_classes]
    rest = iter(legend.codes[model.n_classes :])
    return legend, [next(rest) if named is None else legend.codes[named] for named in model.action_classes]


class Painter:
    """Makes the windows of the maps from a batch's scores.

    The class map, or else the first output, goes to `path`. The others go beside it, as classes_posterior.tif.
    """

    def __init__(self, scorer: Scorer, path: Path) -> None:
        # A map has one code for a rejected pixel and another for no data, so labels and actions make the same one.
        names = dict.fromkeys("label" if OUTPUTS[name].names else name for name in scorer.outputs)
        self._codes: dict[str, np.ndarray | None] = dict.fromkeys(sorted(names, key=lambda name: name != "label"))
        self.layers: list[Layer] = []
        for name in self._codes:
            own = path.with_name(f"{path.stem}_{name}{path.suffix}") if self.layers else path
            layer = Layer(own, column_names(scorer, name), FLOAT32, np.nan)
            if coding := _coding(scorer.model, name):
                legend, codes = coding
                layer = layer._replace(dtype=legend.dtype, nodata=legend.nodata, legend=legend)
                # INVALID indexes the last.
                self._codes[name] = np.array([*codes, legend.nodata], legend.dtype)
            elif name in _COUNTS:
                layer = layer._replace(dtype=np.dtype(np.int32), nodata=INVALID)
            self.layers.append(layer)

    def __call__(self, batch: Batch, scores: Scores) -> Painted:
        results = ((scores.computed(name), codes) for name, codes in self._codes.items())
        return paint(
            self.layers, batch, [own if codes is None else codes.take(own, mode="wrap") for own, codes in results]
        )


def prepare_maps(
    inputs: Any, scorer: Scorer, path: Path, keep_partitions: bool, overwrite: bool
) -> tuple[Painter, Callable[..., None]]:
    """The encoder and the writer with which `score_files` makes maps of `ImageInputs`."""
    check_geotiff(path)
    # A map holds float32 at most.
    inputs.narrow, scorer.dtype, painter = True, FLOAT32, Painter(scorer, path)
    # This finds the images of a policy, which are inputs too.
    inputs.plans(dataclasses.replace(scorer.schema, kept=()))
    refuse_input(path, inputs.paths)
    return painter, map_writer(inputs, painter.layers, keep_partitions or bool(scorer.schema.kept), overwrite)


def paint(layers: Sequence[Layer], batch: Batch, results: Sequence[np.ndarray]) -> Painted:
    """A window of each layer, from that layer's results for the rows of the window's batch."""
    assert batch.placement is not None
    cubes = []
    for layer, rows in zip(layers, results, strict=True):
        with np.errstate(over="ignore"):
            bands = rows.reshape(len(batch), len(layer.bands)).astype(layer.dtype, "F", copy=False)
        cubes.append(np.moveaxis(batch.placement.spread(bands, layer.nodata), -1, 0))
    return Painted(batch.placement.corner, cubes)


def map_writer(inputs: Any, layers: Sequence[Layer], keeps: bool, overwrite: bool) -> Callable[..., None]:
    """Checks the outputs, and gives what writes the painted windows of `ImageInputs` to them, with some tags."""
    check_geotiff(layers[0].path)
    if keeps:
        raise ValueError("a map lies on its image's grid, and has no columns or partitions to keep")
    for layer in layers[1:]:
        refuse_input(layer.path, inputs.paths)
        refuse_existing(layer.path, overwrite)

    def write(painted: Iterable[Painted], _: Path, tags: Mapping[str, str]) -> None:
        for layer in layers[1:]:
            remove_leftovers(layer.path)
        windows = iter(painted)
        # The first window shows that the image can be read, and settles the tiling.
        first, plan = next(windows), inputs.plan
        write_geotiffs(layers, plan.image.grid, plan.tiling.output_block, itertools.chain([first], windows), tags)

    return write
