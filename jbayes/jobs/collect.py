"""The rows of files in memory: all of them, or a random sample."""

import dataclasses
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from jbayes.data.batch import Batch, Job, concatenate, sorted_labels
from jbayes.data.columns import UNLABELLED, arrow_column, number_column
from jbayes.data.files.inputs import Inputs
from jbayes.data.files.scan import scan
from jbayes.data.schema import Schema
from jbayes.fitting.groups import with_groups
from jbayes.jobs.fit import as_whole_numbers


@dataclass(frozen=True)
class _Reading(Job[Batch]):
    schema: Schema

    def run(self, batch: Batch) -> Batch:
        return with_groups(batch, *batch.kept.values()) if self.schema.grouped else batch.located()


def usable_rows(inputs: Inputs, schema: Schema, most: int | None = None, seed: int = 0) -> Batch:
    """The rows that have some weight, and a label if one is read; or `most` random ones of them, in bounded memory."""
    # Each row draws a key, and those with the least keys stay.
    rng, limit, parts = np.random.default_rng(seed), 1.0, list[tuple[Batch, np.ndarray]]()

    def thin(slack: int) -> None:
        nonlocal limit, parts
        if most is not None and sum(len(keys) for _, keys in parts) > slack * most:
            limit = np.partition(np.concatenate([keys for _, keys in parts]), most)[most]
            parts = [(_taken(batch, np.flatnonzero(keys < limit)), keys[keys < limit]) for batch, keys in parts]

    with closing(scan(inputs, _Reading(schema))) as outcomes:
        for _, (_, batch, _) in outcomes:
            keys = rng.random(len(batch))
            rows = np.flatnonzero((batch.usable() if inputs.label else batch.frequencies > 0) & (keys < limit))
            parts.append((_taken(batch, rows), keys[rows]))
            thin(slack=2)
    thin(slack=1)
    return _with_columns([batch for batch, _ in parts], schema)


def _taken(batch: Batch, rows: np.ndarray) -> Batch:
    """Some rows, with the columns of their policy."""
    key = None if batch.key is None else arrow_column(batch.key, "a column").take(rows)
    amounts = {name: arrow_column(column, "a column").take(rows) for name, column in batch.amounts.items()}
    return dataclasses.replace(batch.take(rows), key=key, amounts=amounts)


def all_rows(inputs: Inputs, schema: Schema) -> Batch:
    """Every row in order, with its group and the columns of a policy. Labels are typed as for a fit."""
    with closing(scan(inputs, _Reading(schema))) as outcomes:
        found = [(inputs.has_text_labels(table), outcome.result) for table, outcome in outcomes]
    texts = list({label for is_text, batch in found if is_text for label in batch.classes})
    typed = dict(zip(texts, as_whole_numbers(texts), strict=True))
    batches = [_relabelled(batch, typed) if is_text else batch for is_text, batch in found]
    return _with_columns(batches, schema)


def _with_columns(batches: Sequence[Batch], schema: Schema) -> Batch:
    return dataclasses.replace(
        concatenate(batches),
        key=None if schema.key is None else _joined([batch.key for batch in batches]),
        amounts={
            name: np.concatenate([number_column(each.amounts[name], name) for each in batches])
            for name in schema.amounts
        },
    )


def _relabelled(batch: Batch, names: dict[Any, Any]) -> Batch:
    classes, places = sorted_labels([names[label] for label in batch.classes])
    return dataclasses.replace(batch, codes=np.array([*places, UNLABELLED], np.int32)[batch.codes], classes=classes)


def _joined(columns: Sequence[Any]) -> pa.ChunkedArray:
    """Pieces of several types are joined as text, which a policy matches by value."""
    pieces = [arrow_column(column, "the policy's column") for column in columns]
    kind = pieces[0].type if len({piece.type for piece in pieces}) == 1 else pa.large_string()
    return pa.chunked_array([chunk for piece in pieces for chunk in piece.cast(kind).chunks], kind)
