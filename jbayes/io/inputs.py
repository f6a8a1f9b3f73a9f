"""A list of data files, read as batches of features, labels and weights."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import pyarrow as pa

from jbayes.classifier import Classifier
from jbayes.densities.base import levels_of
from jbayes.fitting.sample import CellError
from jbayes.io import readers
from jbayes.io.dialect import TextOptions
from jbayes.io.source import Batch, Source

T = TypeVar("T")


class Part(NamedTuple):
    """A batch of one file, with its columns by their use."""

    source: Source
    features: dict[str, pa.Array]
    weights: pa.Array | None
    others: list[pa.Array]

    def labelled(self) -> tuple[dict[str, pa.Array], pa.Array, pa.Array | None]:
        """Features, labels and weights, when the one other column is the label."""
        return self.features, self.source.labels(self.others[0]), self.weights


# Given a file and the positions that have another use, the name and position of each feature.
ChooseFeatures = Callable[[Source, list[int]], dict[str, int]]


@dataclass
class Inputs:
    """Data files and how to read them. `n_rows` and `n_blank` count what has been read."""

    paths: Sequence[Path]
    options: TextOptions = field(default_factory=TextOptions)
    ignore: Sequence[str] = ()
    weights: str | None = None
    on_progress: Callable[[int], None] = lambda n_rows: None
    n_rows: int = 0
    n_blank: int = 0

    def map(
        self,
        function: Callable[[Part], T],
        choose: ChooseFeatures,
        others: Sequence[str],
        expected: Sequence[str],
        categorical: Collection[str] = (),
    ) -> Iterator[T]:
        """`function` of each batch, in order.

        `expected` are the features' names, if they are known. The `categorical` ones are not read as numbers.
        """
        for path in self.paths:
            with readers.about(path):
                source = readers.open_source(path, self.options, [*expected, *others])
                taken = readers.positions(source, others)
                weights = readers.positions(source, [] if self.weights is None else [self.weights])
                features = choose(source, taken + weights + readers.positions(source, self.ignore))
                as_numbers = {name: at for name, at in features.items() if name not in categorical}
                as_labels = {name: at for name, at in features.items() if name in categorical}
                earlier_rows = self.n_rows
                batches = source.batches([*as_numbers.values(), *weights], [*as_labels.values(), *taken])
                for numbers, rest in _read_ahead(batches):
                    columns = dict(zip(as_numbers, numbers, strict=False))
                    columns |= {name: source.labels(column) for name, column in zip(as_labels, rest, strict=False)}
                    ordered = {name: columns[name] for name in features}
                    try:
                        yield function(Part(source, ordered, numbers[-1] if weights else None, rest[len(as_labels) :]))
                    except CellError as error:
                        error.row += self.n_rows - earlier_rows
                        raise
                    self.n_rows += len((numbers or rest)[0])
                    self.on_progress(self.n_rows)
                self.n_blank += source.n_blank

    def map_for_model(self, model: Classifier, function: Callable[[Part], T], others: Sequence[str]) -> Iterator[T]:
        names = feature_names(model)

        def choose(source: Source, taken: list[int]) -> dict[str, int]:
            return dict(zip(names, readers.model_columns(source, model, taken), strict=True))

        categorical = {name for name, levels in zip(names, levels_of(model.density), strict=True) if levels}
        return self.map(function, choose, others, model.features or (), categorical)


def feature_names(model: Classifier) -> Sequence[str]:
    return model.features or [f"x{index}" for index in range(model.n_features)]


def _read_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(next, batches, None)
        while (batch := upcoming.result()) is not None:
            upcoming = reader.submit(next, batches, None)
            yield batch
