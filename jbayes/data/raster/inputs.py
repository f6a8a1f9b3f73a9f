"""A job's images, and which of their bands it reads."""

import functools
import itertools
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jbayes.data.files.inputs import Inputs
from jbayes.data.formats.records import MISSING
from jbayes.data.raster.formats import data_file, is_image, is_sidecar, refuse_remote
from jbayes.data.raster.image import Band, Image
from jbayes.data.raster.labels import Labels
from jbayes.data.raster.plans import ImagePlan
from jbayes.data.raster.scene import Scene, refuse_other_grid
from jbayes.data.schema import Schema
from jbayes.data.screening import FitWarning
from jbayes.support.labels import Label, as_list, as_names, listing, spelled_value


class ImageInputs(Inputs):
    """Where a table has a column for the label or another use, an image has a band, or another image of one band.

    `n_rows` counts the pixels that are read, and `n_blank` those that were wanted and have no data. `plan` is the last
    one that was made.
    """

    def __init__(self, found: Inputs) -> None:
        vars(self).update(vars(found))
        # A folder or a glob also finds what describes the images.
        paths = [data_file(path) for path in self.paths if path.suffix.lower() == ".hdr" or not is_sidecar(path)]
        if others := [path for path in paths if not is_image(path)]:
            image = next(filter(is_image, paths))
            raise ValueError(f"{image} is an image and {others[0]} is not: give files of one kind at a time")
        self._open, self._report = functools.cache(Image), found.on_progress
        self._labels: Labels | None = None
        self._images = list(map(self._open, dict.fromkeys(paths)))
        layers = filter(None, map(self._image_called, [*self.label, *self.weights]))
        self.paths = list(dict.fromkeys(file for image in (*self._images, *layers) for file in image.files))
        texts = () if self.options.missing == MISSING else self.options.missing
        self._missing = [code for code in map(spelled_value, texts) if type(code) in (int, float)]
        # Whether features may be given as float32, which is quicker to score.
        self.narrow = False

    def _image_called(self, text: str) -> Image | None:
        refuse_remote(text, is_layer=True)
        return self._open(Path(text)) if is_image(Path(text)) else None

    def _scene(self, others: Iterable[str]) -> Scene:
        """An image with another use holds no features, even if a folder or a glob has found it."""
        layers = [image.path for image in map(self._image_called, [*self.label, *self.weights, *others]) if image]
        if not (images := [own for own in self._images if not any(map(own.path.samefile, layers))]):
            raise ValueError(f"{layers[0]} cannot hold the features and also the labels, weights or groups")
        return Scene(images)

    def _band(self, scene: Scene, text: str) -> Band:
        if (image := self._image_called(text)) is None:
            try:
                (at,) = scene.find([text])
            except ValueError:
                raise ValueError(f"{text!r} is neither an image file nor one band of {scene.title}") from None
            return scene.bands[at]
        refuse_other_grid(image, scene.first, "resample it to that grid, by the nearest neighbour")
        if len(image.bands) > 1:
            raise ValueError(
                f"{image.path} has {len(image.bands)} bands, but must have one, with a number for each pixel"
            )
        self.paths += [file for file in image.files if file not in self.paths]
        return image.bands[0]

    def class_codes(self, classes: Sequence[Label]) -> tuple[int, ...] | None:
        return self._labels.codes(classes) if self._labels else None

    def column_names(self, lists: Sequence[Sequence[str]]) -> list[list[str]]:
        scene = self._scene(())
        return [[scene.names[at] for at in scene.find(bands)] for bands in lists]

    def plans(self, schema: Schema) -> list[Any]:
        others = [*schema.kept, *schema.policy_columns]
        scene = self._scene(others)
        uses = {text: self._band(scene, text) for text in [*self.label, *self.weights, *others]}
        for text in [*self.label, *schema.kept, *filter(None, [schema.key])]:
            if uses[text].image.is_lossy(uses[text].number):
                raise ValueError(
                    f"{uses[text].image.path} has lossy compression, such as JPEG, which changes the codes of classes "
                    "and groups: save it again from its source, as PNG or as a deflated GeoTIFF"
                )
        taken = {*scene.find(self.ignore), *(scene.bands.index(band) for band in uses.values() if band in scene.bands)}
        if schema.levels is None:
            features = _new_features(scene, schema, taken)
            categorical = _categorical(scene, features, schema.categorical)
        else:
            found = scene.model_features(schema.features, len(schema.levels), taken)
            features = dict(zip(schema.feature_names, found, strict=True))
            categorical = list(itertools.compress(features, schema.levels))
        # A policy may depend on a feature.
        taken -= {scene.bands.index(uses[text]) for text in schema.policy_columns if uses[text] in scene.bands}
        if clash := [scene.names[at] for at in features.values() if at in taken]:
            raise ValueError(f"band {listing(clash)} cannot be a feature and also a label, weight or ignored")
        if self.label and self._labels is None:
            classes = None if schema.levels is None else schema.classes
            self._labels = Labels.of(uses[self.label[0]], self.relabel, classes, schema.codes)
        self.plan = plan = ImagePlan(
            scene.first,
            schema,
            {name: scene.bands[at] for name, at in features.items()},
            categorical,
            self._missing,
            self._labels,
            uses[self.weights[0]] if self.weights else None,
            None if schema.key is None else uses[schema.key],
            {text: uses[text] for text in schema.amounts},
            {text: uses[text] for text in schema.kept},
            self.narrow,
        )
        if self.on_progress is not None and (report := self._report):
            # How many pixels are rows is known only at the end.
            done = plan.pixels_done()
            self.on_progress = lambda *_: report(next(done), plan.n_rows)
        return [plan]


def _new_features(scene: Scene, schema: Schema, taken: set[int]) -> dict[str, int]:
    if schema.features is not None:
        found = scene.find(schema.features)
    else:
        found = [at for at in range(len(scene.bands)) if at not in taken]
        if bad := [scene.names[at] for at in found if scene.bands[at].is_bad]:
            message = (
                f"left out band {listing(bad, 4)}, which the header lists as bad: to fit one, name it in `features=`"
            )
            warnings.warn(message, FitWarning, stacklevel=2)
            found = [at for at in found if not scene.bands[at].is_bad]
    if not found:
        raise ValueError(f"no bands of {scene.title} are left to be features")
    return dict(zip(as_names([scene.names[at] for at in found], "the list of bands"), found, strict=True))


def _categorical(scene: Scene, features: dict[str, int], listed: Iterable[Any] | bool) -> list[str]:
    if isinstance(listed, bool):
        return list(features) if listed else []
    names = [scene.names[at] for at in scene.find(as_list(listed))]
    if stray := [name for name in names if name not in features]:
        raise ValueError(f"band {listing(stray)} is said to be categorical, but is not a feature")
    return names
