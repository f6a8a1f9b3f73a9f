"""Groups of rows, such as one patient's, which are alike and so must be held out together."""

import dataclasses
import hashlib
from typing import Any

import numpy as np
import pyarrow as pa

from jbayes.data.batch import Batch, read_batch
from jbayes.data.columns import UNLABELLED, CellError, arrow_column, encode_labels
from jbayes.data.frame import is_frame, per_row
from jbayes.data.records import from_records
from jbayes.data.schema import Schema
from jbayes.data.summary import Summarizing, Summary
from jbayes.support.labels import without_zero_fraction


def with_groups(batch: Batch, groups: Any) -> Batch:
    """Each row's group becomes a hash of its name, which is the same in every batch."""
    column = arrow_column(groups, "groups")
    if isinstance(column.type, pa.BaseExtensionType):
        # Such as pandas' periods.
        column = column.cast(column.type.storage_type)
    if pa.types.is_nested(column.type):
        raise ValueError(f"groups holds {column.type} values, but must hold one number, text or date for each row")
    codes, names = encode_labels(
        column.cast(pa.string()) if pa.types.is_temporal(column.type) else column, None, "groups"
    )
    missing = (codes == UNLABELLED) | (codes == (names.index("") if "" in names else UNLABELLED))
    if (missing := missing & batch.usable()).any():
        raise CellError("the group is missing", int(missing.argmax()), "fill it in, or leave the row out")
    spaced = (" ".join(str(name).split()) for name in names)
    texts = (without_zero_fraction(text) if "." in text else text for text in spaced)
    hashes = [hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts]
    return dataclasses.replace(batch, groups=np.frombuffer(b"".join([*hashes, bytes(8)]), "<u8")[codes])


def read_grouped(x: Any, schema: Schema, y: Any, weights: Any, groups: Any) -> Batch:
    """`read_batch`, where `groups` is None, a value for each row, or the name of a column."""
    if isinstance(groups, str) and is_frame(x := from_records(x, None)):
        batch = read_batch(x, dataclasses.replace(schema, kept=(groups,)), y, weights)
        return with_groups(batch, batch.kept[groups])
    batch = read_batch(x, schema, y, weights)
    if groups is None:
        return batch
    pixels = batch.placement
    return with_groups(
        batch, per_row(x, groups, "groups", len(batch)) if pixels is None else pixels.pick(groups, "groups")
    )


class SummarizingGroups(Summarizing):
    """`Summarizing`, of rows whose `groups` are as for `read_grouped`. In files they are a column."""

    def __init__(self, *arguments: Any, groups: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._groups = groups
        if isinstance(groups, str):
            self.schema = dataclasses.replace(self.schema, kept=(groups,), grouped=True)

    def on(self, data: Any, y: Any, weights: Any = None) -> Summary:
        if self._groups is None:
            return super().on(data, y, weights)
        return super().run(read_grouped(data, dataclasses.replace(self.schema, kept=()), y, weights, self._groups))

    def run(self, batch: Batch) -> Summary:
        if not isinstance(self._groups, str | None):
            raise ValueError(f"`groups=` is {self._groups!r}, but for files must be the name of a column")
        return super().run(batch if self._groups is None else with_groups(batch, *batch.kept.values()))
