"""Fitting, scoring, evaluating and sampling over files, in bounded memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jbayes.classifier import Classifier
from jbayes.decisions import INVALID
from jbayes.densities.base import levels_of
from jbayes.engine.workers import map_units, spans
from jbayes.fitting.sample import read_sample
from jbayes.fitting.settings import Settings
from jbayes.fitting.summary import Summary, summarize_sample
from jbayes.io import readers
from jbayes.io.inputs import Inputs, Part, feature_names
from jbayes.io.source import Source
from jbayes.io.text import TextSource
from jbayes.io.writers import write_tables
from jbayes.labels import Label, as_names, level_values, listing
from jbayes.performance.measured import tally
from jbayes.scoring import choose_outputs, score
from jbayes.tables import label_array

_SAMPLE_NUMBERS = 1 << 20


def file_summary(inputs: Inputs, label: str, features: Sequence[str], settings: Settings) -> Summary:
    """What a fit needs of the given features, or of all columns that have no other use.

    `settings.categorical` gives columns by name or position, as text.
    """
    names: list[str] = []
    categorical: set[str] = set()
    sources: list[Source] = []

    def choose(source: Source, taken: list[int]) -> dict[str, int]:
        # Later files follow the first one's names, in whatever order they hold them.
        wanted = names or features
        columns = readers.positions(source, wanted) if wanted else readers.remaining(source, taken)
        if clash := [source.names[i] for i in columns if i in taken]:
            raise ValueError(f"column {listing(clash)} cannot be a feature and also the label, the weight or ignored")
        if not columns:
            raise ValueError(f"no columns are left to be features: it has only {listing(source.names)}")
        if not names:
            names.extend(as_names([source.names[i] for i in columns], "the list of feature columns"))
            categorical.update(source.names[i] for i in _categorical_columns(source, columns, settings))
        sources.append(source)
        return dict(zip(names, columns, strict=True))

    def of_batch(part: Part) -> Summary:
        return summarize_sample(read_sample(*part.labelled(), None, None, list(categorical) or False), settings)

    total = functools.reduce(Summary.__add__, inputs.map(of_batch, choose, [label], features, categorical))
    return total.renamed(_as_whole_numbers) if all(isinstance(each, TextSource) for each in sources) else total


def _categorical_columns(source: Source, columns: list[int], settings: Settings) -> list[int]:
    listed = settings.categorical_features()
    if isinstance(listed, bool):
        return columns if listed else []
    named = readers.positions(source, list(listed))
    if stray := [source.names[i] for i in named if i not in columns]:
        raise ValueError(f"column {listing(stray)} is said to be categorical, but is not a feature")
    return [i for i in columns if i in named or source.holds_categories(i)]


def _as_whole_numbers(labels: Sequence[Label]) -> Sequence[Label]:
    """Labels read as text become integers if that loses nothing: "7" does, and "007" does not."""
    try:
        numbers = [int(label) for label in labels]
    except ValueError:
        return labels
    return numbers if list(map(str, numbers)) == list(labels) else labels


def file_tally(model: Classifier, inputs: Inputs, label: str) -> np.ndarray:
    return functools.reduce(np.add, inputs.map_for_model(model, lambda part: tally(model, *part.labelled()), [label]))


@dataclass
class ScoreCounts:
    # The rows of each action.
    counts: np.ndarray
    n_invalid: int = 0
    n_incomplete: int = 0


def score_files(
    model: Classifier,
    inputs: Inputs,
    output: Path,
    outputs: Sequence[str] | None,
    keep: Sequence[str],
    outlier_level: float | None = None,
) -> ScoreCounts:
    """Write one row of scores for each input row."""
    written = choose_outputs(model, outputs)
    total = ScoreCounts(np.zeros(len(model.actions), np.int64))

    def of_batch(part: Part) -> pa.Table:
        scores = score(model, part.features, (*written, "decision", "n_missing"), outlier_level=outlier_level)
        assert scores.decision is not None
        assert scores.n_missing is not None
        n_invalid, *counts = np.bincount(scores.decision - INVALID, minlength=len(model.actions) + 1)
        total.counts += counts
        total.n_invalid += int(n_invalid)
        total.n_incomplete += int(np.count_nonzero(scores.n_missing))
        table = scores.to_arrow().drop_columns([name for name in ("decision", "n_missing") if name not in written])
        names = [part.source.names[i] for i in readers.positions(part.source, keep)]
        # A kept column yields its name to an output, as a true `label` does to the predicted one.
        names = [f"input_{name}" if name in table.column_names else name for name in names]
        return pa.table(
            [*part.others, *table.columns], names=list(as_names([*names, *table.column_names], "the output"))
        )

    write_tables(inputs.map_for_model(model, of_batch, keep), output)
    return total


def sample_file(model: Classifier, n: int, seed: int, output: Path, label: str, dtype: np.dtype) -> None:
    """Draw in float64. The same seed gives the same file on any number of cores."""
    features = feature_names(model)
    if label in features:
        raise ValueError(f"a feature is called {label!r}: give the label column another name with --label")
    classes = label_array(model.classes)
    step = min(max(_SAMPLE_NUMBERS // model.n_features, 1), max(n, 1))
    draw = jax.jit(lambda key: model.sample(key, step))

    def block(span: slice) -> pa.Table:
        count = min(span.stop, n) - span.start
        x, y = (np.asarray(part)[:count] for part in draw(jax.random.fold_in(jax.random.key(seed), span.start // step)))
        columns = [
            label_array(levels).take(pc.index_in(values, pa.array(level_values(levels))))
            if levels
            else values.astype(dtype)
            for values, levels in zip(x.T.copy(), levels_of(model.density), strict=True)
        ]
        return pa.table([*columns, classes.take(y)], names=[*features, label])

    write_tables(map_units(block, spans(max(n, 1), step)), output)
