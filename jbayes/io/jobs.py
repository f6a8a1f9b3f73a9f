"""Fitting, scoring, evaluating and sampling over files, in bounded memory."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import numpy as np
import pyarrow as pa

from jbayes.classifier import Classifier
from jbayes.engine.workers import map_units, spans
from jbayes.fitting.moments import Moments, moments
from jbayes.io import readers
from jbayes.io.dialect import TextOptions
from jbayes.io.source import Batch, Source
from jbayes.io.text import TextSource
from jbayes.io.writers import write_tables
from jbayes.labels import as_names, listing
from jbayes.performance.measured import tally
from jbayes.scoring import choose_outputs, score
from jbayes.tables import label_array

T = TypeVar("T")
_SAMPLE_NUMBERS = 1 << 20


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
    ) -> Iterator[T]:
        """`function` of each batch, in order. `expected` are the features' names, if they are known."""
        for path in self.paths:
            with readers.about(path):
                source = readers.open_source(path, self.options, [*expected, *others])
                taken = readers.positions(source, others)
                weights = readers.positions(source, [] if self.weights is None else [self.weights])
                features = choose(source, taken + weights + readers.positions(source, self.ignore))
                for numbers, rest in _read_ahead(source.batches([*features.values(), *weights], taken)):
                    named = dict(zip(features, numbers, strict=False))
                    yield function(Part(source, named, numbers[-1] if weights else None, rest))
                    self.n_rows += len(numbers[0])
                    self.on_progress(self.n_rows)
                self.n_blank += source.n_blank

    def map_for_model(self, model: Classifier, function: Callable[[Part], T], others: Sequence[str]) -> Iterator[T]:
        def choose(source: Source, taken: list[int]) -> dict[str, int]:
            columns = readers.model_columns(source, model, taken)
            return dict(zip(model.features or _distinct_names(source, columns), columns, strict=True))

        return self.map(function, choose, others, model.features or ())


def _distinct_names(source: Source, columns: list[int]) -> tuple[str, ...]:
    return as_names([source.names[i] for i in columns], "the list of feature columns")


def _read_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(next, batches, None)
        while (batch := upcoming.result()) is not None:
            upcoming = reader.submit(next, batches, None)
            yield batch


def file_moments(inputs: Inputs, label: str, features: Sequence[str], diagonal: bool) -> Moments:
    """The moments of the given features, or of all columns that have no other use."""
    names: list[str] = []
    sources: list[Source] = []

    def choose(source: Source, taken: list[int]) -> dict[str, int]:
        # Later files follow the first one's names, in whatever order they hold them.
        wanted = names or features
        columns = readers.positions(source, wanted) if wanted else readers.remaining(source, taken)
        if clash := [source.names[i] for i in columns if i in taken]:
            raise ValueError(f"column {listing(clash)} cannot be a feature and also the label, the weight or ignored")
        if not columns:
            raise ValueError(f"no columns are left to be features: it has only {listing(source.names)}")
        names[:] = names or _distinct_names(source, columns)
        sources.append(source)
        return dict(zip(names, columns, strict=True))

    parts = inputs.map(lambda part: moments(*part.labelled(), diagonal=diagonal), choose, [label], features)
    total = functools.reduce(Moments.__add__, parts)
    return _with_whole_number_classes(total) if all(isinstance(each, TextSource) for each in sources) else total


def _with_whole_number_classes(total: Moments) -> Moments:
    """Labels read as text become integers if that loses nothing: "7" does, and "007" does not."""
    try:
        classes = tuple(int(label) for label in total.classes)
    except ValueError:
        return total
    if tuple(map(str, classes)) != total.classes:
        return total
    left_out = total.n_incomplete, total.n_unlabelled
    return Moments(total.counts, total.means, total.scatter, classes, total.features, *left_out).with_classes(
        sorted(classes)
    )


def file_tally(model: Classifier, inputs: Inputs, label: str) -> np.ndarray:
    return functools.reduce(np.add, inputs.map_for_model(model, lambda part: tally(model, *part.labelled()), [label]))


def score_files(
    model: Classifier, inputs: Inputs, output: Path, outputs: Sequence[str] | None, keep: Sequence[str]
) -> np.ndarray:
    """Write one row of scores for each input row. Returns the rows of each action, then the invalid ones."""
    written = choose_outputs(model, outputs)
    counts = np.zeros(len(model.actions) + 1, np.int64)

    def of_batch(part: Part) -> pa.Table:
        scores = score(model, part.features, (*written, "decision"))
        assert scores.decision is not None
        counts[:] += np.roll(np.bincount(scores.decision + 1, minlength=len(counts)), -1)
        table = scores.to_arrow()
        table = table if "decision" in written else table.drop_columns("decision")
        names = [part.source.names[i] for i in readers.positions(part.source, keep)]
        # A kept column yields its name to an output, as a true `label` does to the predicted one.
        names = [f"input_{name}" if name in table.column_names else name for name in names]
        return pa.table(
            [*part.others, *table.columns], names=list(as_names([*names, *table.column_names], "the output"))
        )

    write_tables(inputs.map_for_model(model, of_batch, keep), output)
    return counts


def sample_file(model: Classifier, n: int, seed: int, output: Path, label: str, dtype: np.dtype) -> None:
    """Draw in float64. The same seed gives the same file on any number of cores."""
    features = model.features or [f"x{index}" for index in range(model.n_features)]
    if label in features:
        raise ValueError(f"a feature is called {label!r}: give the label column another name with --label")
    classes = label_array(model.classes)
    step = min(max(_SAMPLE_NUMBERS // model.n_features, 1), max(n, 1))
    draw = jax.jit(lambda key: model.sample(key, step))

    def block(span: slice) -> pa.Table:
        count = min(span.stop, n) - span.start
        x, y = (np.asarray(part)[:count] for part in draw(jax.random.fold_in(jax.random.key(seed), span.start // step)))
        return pa.table([*x.T.astype(dtype, order="C"), classes.take(y)], names=[*features, label])

    write_tables(map_units(block, spans(max(n, 1), step)), output)
