"""One pass of scoring over files, whatever is written of it."""

from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from jbayes.data.batch import Batch, Job
from jbayes.data.files.inputs import Inputs
from jbayes.data.files.scan import Keeper, Outcome, scan, units_of
from jbayes.data.formats.writers import encode
from jbayes.decision.outputs import OUTPUTS
from jbayes.decision.rule import INVALID
from jbayes.decision.scoring import Scorer, Scores, with_kept
from jbayes.jobs.parts import Scored
from jbayes.jobs.provenance import input_versions
from jbayes.support.faults import InputChangedError, is_temporary
from jbayes.support.plain import plain

# Up to so many actions, comparing all decisions with each is quicker than `bincount`.
_MOST_COMPARED = 24
# Turns a batch and its scores into what the writer takes. It runs on the workers.
Encoder = Callable[[Batch, Scores], Any]


class ScoringPass:
    """Scores all rows once, adds up their counts, and checks that no input changes meanwhile."""

    def __init__(self, inputs: Inputs, scorer: Scorer, encoder: Encoder) -> None:
        self._inputs, self._job, self.versions = inputs, _Scoring(scorer, encoder), input_versions(inputs)
        with self._blaming_changes():
            self.units, self._total, self._lacking = units_of(inputs, self._job), Scored(0, 0, 0), 0

    def outcomes(self, check_lock: Callable[[], None], keeper: Keeper | None = None) -> Generator[Outcome, None, None]:
        """It ends in an error if the rows must not be published."""
        with self._blaming_changes(), closing(scan(self._inputs, self._job, self.units, keeper)) as scanned:
            for _, outcome in scanned:
                check_lock()
                self._total = Scored(*map(np.add, self._total[:-1], outcome.result[:-1]))
                self._lacking = np.add(self._lacking, outcome.missing)
                yield outcome
        if change := self._change():
            raise change
        check_lock()

    @contextmanager
    def _blaming_changes(self) -> Iterator[None]:
        """A file that is rewritten while it is read looks damaged."""
        try:
            yield
        except (ValueError, OSError) as error:
            change = None
            with suppress(OSError):
                change = None if is_temporary(error) else self._change()
            if change:
                raise change from None
            raise

    def _change(self) -> InputChangedError | None:
        now = input_versions(self._inputs)
        for path in self._inputs.paths:
            own = now[name := str(path.resolve())]
            # A file on a store was read at the size that its listing gave.
            if own != self.versions[name] or (own and own[0] != path.stat().st_size):
                return InputChangedError(f"{path} changed while it was read: score it again when it is whole")
        return None

    def totals(self) -> dict[str, Any]:
        """The counts of rows, as values for JSON."""
        names = self._job.schema.feature_names
        counts = np.broadcast_to(self._lacking, len(names)).tolist()
        missing = {name: count for name, count in zip(names, counts, strict=True) if count}
        scored = {name: plain(value) for name, value in self._total._asdict().items() if name != "encoded"}
        return {"n": self._inputs.n_rows, "n_blank": self._inputs.n_blank, "missing": missing, "scored": scored}


@dataclass(frozen=True)
class TableEncoder:
    suffix: str
    # Kept columns that the folders' names hold already. Readers refuse to find one in both.
    partitions: Collection[str] = ()

    def __call__(self, batch: Batch, scores: Scores) -> Any:
        kept = {name: column for name, column in batch.kept.items() if name not in self.partitions}
        table = with_kept(kept, scores, dictionary=self.suffix == ".parquet")
        return encode(table, self.suffix, plain=table.column_names[len(kept) :])


class _Scoring(Job[Scored]):
    def __init__(self, scorer: Scorer, encoder: Encoder) -> None:
        self._scorer, self._encoder, self.schema, self.width = scorer, encoder, scorer.schema, scorer.width
        self._monitor = scorer.monitor

    def run(self, batch: Batch) -> Scored:
        scores = self._scorer.run(batch, also=("decision", "n_missing"))
        n_invalid, *counts = _count_decisions(scores.decision, len(self._scorer.model.actions))
        encoded = self._encoder(batch, scores)
        return Scored(
            counts, n_invalid, int(np.count_nonzero(scores.n_missing)), self._monitor.tally(batch), encoded=encoded
        )

    def saw_missing(self, result: Scored) -> bool:
        return result.n_incomplete > 0


def _count_decisions(decisions: np.ndarray, n_actions: int) -> list[int]:
    """How many are `INVALID`, and then how many take each action."""
    if n_actions > _MOST_COMPARED:
        return np.bincount(np.subtract(decisions, INVALID, dtype=np.intp), minlength=n_actions + 1).tolist()
    narrow = decisions.astype(np.int8)
    return [int(np.count_nonzero(narrow == index)) for index in range(INVALID, n_actions)]


def column_names(scorer: Scorer, output: str) -> tuple[str, ...]:
    """Those of one output in a table, which are also the names of its bands in a map."""
    if (axis := OUTPUTS[output].axis) is None:
        return (output,)
    count = {"ranks": scorer.n_top, "reasons": scorer.n_reasons}.get(axis)
    ends = getattr(scorer.model, axis) if count is None else range(1, count + 1)
    return tuple(f"{output.removesuffix('s')}_{end}" for end in ends)
