"""The parts of an output while they wait for the others. Each has a receipt, which is written after it."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jbayes.data.files.plans import Place
from jbayes.data.files.scan import Outcome
from jbayes.data.formats.writers import write_encoded
from jbayes.support.atomic import read_json, write_json
from jbayes.support.transfers import is_remote, map_requests, version

# The fingerprints of the job whose parts these are.
JOB = "job.json"


class Scored(NamedTuple):
    """Counts of a batch's rows, and the rows themselves unless they are written."""

    # The rows that took each action.
    counts: Any
    n_invalid: int
    n_incomplete: int
    # What the drift monitor counted.
    tally: Any = 0
    n_resumed: int = 0
    encoded: Any = None


def part_name(segment: int, batch: int, suffix: str) -> str:
    return f"part-{segment:06d}-{batch:05d}{suffix}"


class Parts:
    """Writes and recalls parts, on the workers. `metadata` goes into each whose format has room for it."""

    def __init__(self, folder: Path, suffix: str, metadata: dict[str, str]) -> None:
        self.folder, self._suffix, self._metadata = folder, suffix, metadata
        # Whether an earlier run may have left some.
        self.resumed = False

    def path(self, segment: int, batch: int) -> Path:
        return self.folder / part_name(segment, batch, self._suffix)

    def keep(self, place: Place, compute: Callable[[], Outcome]) -> Outcome:
        """Write a batch's part and its receipt, unless an earlier run has."""
        if self.resumed and (recalled := self._recall(place.segment, place.batch)) and recalled.place == place:
            return recalled
        _, (*counts, _, encoded), missing = compute()
        if not (self.folder / JOB).is_file():
            raise ValueError(f"{self.folder} is gone, or a worker cannot see it: all need it at the same path")
        size = write_encoded([encoded], part := self.path(place.segment, place.batch), self._metadata)
        write_json(part.with_suffix(".json"), {"place": place, "counts": counts, "missing": missing, "size": size})
        return Outcome(place, Scored(*counts), missing)

    def recall(self, segments: Sequence[int]) -> list[list[Outcome]]:
        """What `keep` gave for all parts of each segment, or nothing if one of them is not there."""
        begun = {path.name for path in self.folder.iterdir()} if self.resumed else set()

        def of_segment(segment: int) -> list[Outcome]:
            found, row = [], 0
            for batch in itertools.count() if part_name(segment, 0, ".json") in begun else ():
                if (recalled := self._recall(segment, batch)) is None or recalled.place.first_row != row:
                    break
                found.append(recalled)
                row += recalled.place.n_rows
                if recalled.place.is_last:
                    return found
            return []

        return map_requests(of_segment, segments, is_remote(self.folder))

    def _recall(self, segment: int, batch: int) -> Outcome | None:
        """What `keep` gave for this part, if it finished and the part is still whole."""
        part = self.path(segment, batch)
        receipt = read_json(part.with_suffix(".json"))
        if not receipt or (version(part) or [None])[0] != receipt["size"]:
            return None
        place = Place(*receipt["place"])
        return Outcome(place, Scored(*receipt["counts"])._replace(n_resumed=place.n_rows), receipt["missing"])
