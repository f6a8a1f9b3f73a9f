"""Scoring as a function of Arrow batches, for Spark and Ray."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from jbayes.data.batch import Batch, read_batch
from jbayes.data.frame import is_frame
from jbayes.data.missing import LARGE, count_missing, refuse_missing
from jbayes.decision.classifier import Classifier
from jbayes.decision.scoring import Scorer, output_columns, with_kept


class BatchScorer:
    """`score` as a picklable function of Arrow batches, which Spark's `mapInArrow` and Ray's `map_batches` take.

    Args:
        model: a `Classifier`.
        outputs: as for `score`.
        keep: the names of input columns to pass through, ahead of the outputs.
        policy: as for `score`.
        outlier_level: as for `score`.
        max_missing: as for `score`, for each batch. By default an iterator's batches are also judged together.
        top: as for `score`.
        reasons: as for `score`.
        instead_of: as for `score`.

    Raises:
        ValueError: when an output is unknown, or the policy does not suit the model.

    Examples:
        >>> import jbayes as jb, pyarrow as pa
        >>> model = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
        >>> jb.BatchScorer(model, ["label"], keep=["id"])(pa.record_batch({"id": [7], "light": [3.0]})).to_pylist()
        [{'id': 7, 'label': 'salmon'}]
    """

    def __init__(
        self,
        model: Classifier,
        outputs: Iterable[str] | None = None,
        *,
        keep: Iterable[str] = (),
        policy: Mapping[str, Any] | None = None,
        outlier_level: float | None = None,
        max_missing: float | None = None,
        top: int | None = None,
        reasons: int | None = None,
        instead_of: Any = None,
    ) -> None:
        self._scorer = Scorer(model, outputs, policy, outlier_level, max_missing, keep, top, reasons, instead_of)

    def __call__(self, batch: Any) -> Any:
        """Scores some rows.

        Args:
            batch: a `pyarrow.RecordBatch`, a `pyarrow.Table`, or an iterator of them.

        Returns:
            The kept columns and the scores, as the same kind of thing.

        Raises:
            ValueError: when the batch is not Arrow's, or `score` would refuse it.
        """
        if isinstance(batch, pa.RecordBatchReader) or (isinstance(batch, Iterable) and not is_frame(batch)):
            return self._stream(batch)
        return self._score(batch)[0]

    def _stream(self, batches: Iterable[Any]) -> Iterator[Any]:
        schema, count = self._scorer.schema, 0
        missing = np.zeros(len(schema.feature_names), np.int64)
        for scores, rows in map(self._score, batches):
            if schema.max_missing is None:
                count, missing = count + len(rows), missing + count_missing(rows.rows, schema)
                # A few first rows say little of a stream that is sorted.
                if count >= LARGE:
                    refuse_missing(missing, count, schema)
            yield scores
        refuse_missing(missing, count, schema)

    def _score(self, batch: Any) -> tuple[Any, Batch]:
        if not isinstance(batch, pa.RecordBatch | pa.Table):
            raise ValueError(f"the batch is a {type(batch).__name__}, not Arrow: give Ray batch_format='pyarrow'")
        rows = read_batch(batch, self._scorer.schema)
        scores = self._scorer.run(rows)
        if isinstance(batch, pa.Table):
            return with_kept(rows.kept, scores), rows
        kept = {name: column.combine_chunks() for name, column in rows.kept.items()}
        return pa.record_batch(output_columns(kept, scores)), rows

    def schema(self, inputs: pa.Schema) -> pa.Schema:
        """The schema of the results, which Spark must be told.

        Args:
            inputs: the schema of the batches.

        Returns:
            A `pyarrow.Schema`, with the columns in the order that they come.
        """
        return self(inputs.empty_table()).schema
