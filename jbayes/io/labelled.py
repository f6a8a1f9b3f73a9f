"""What a feature search needs of data files besides their moments."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jbayes.fitting.moments import Moments
from jbayes.io import readers
from jbayes.io.inputs import Inputs, Part
from jbayes.io.source import Source
from jbayes.selection.validation import Labelled
from jbayes.tables import UNLABELLED, Frame, encode_labels, row_weights


def column_names(inputs: Inputs, label: str, lists: Sequence[Sequence[str]]) -> list[list[str]]:
    """Lists of columns, each given by name or by position, under their names in the first file."""
    if not any(lists):
        return [[] for _ in lists]
    with readers.about(inputs.paths[0]):
        source = readers.open_source(inputs.paths[0], inputs.options, others=readers.names_among([label]))
        return [[source.names[i] for i in readers.positions(source, columns)] for columns in lists]


def file_rows(inputs: Inputs, label: str, summary: Moments) -> Labelled:
    """The rows that made `summary`, read again and held in memory."""
    names = summary.features or ()

    def choose(source: Source, taken: list[int]) -> dict[str, int]:
        return dict(zip(names, readers.positions(source, names), strict=True))

    def of_batch(part: Part) -> Labelled:
        features, labels, frequencies = part.labelled()
        x = np.asarray(Frame(features).numbers(range(len(names)))[0 : len(labels)], np.float64)
        weights = row_weights(None, frequencies, len(x))
        weights = np.ones(len(x)) if weights is None else weights
        # A label that only rows of weight 0 have is no class.
        used = np.flatnonzero((weights > 0) & np.isfinite(x).all(1))
        y = encode_labels(labels.take(used), summary.classes)[0]
        used = used[y != UNLABELLED]
        return Labelled(x[used], y[y != UNLABELLED], weights[used])

    parts = dataclasses.replace(inputs, n_rows=0, on_progress=lambda n_rows: None).map(of_batch, choose, [label], names)
    return Labelled(*map(np.concatenate, zip(*parts, strict=True)))
