"""Runs a `Job` on every batch of some files, in order, on local threads or on a cluster.

A work unit is a segment of a file, which the worker reads. On one machine a long segment is read by a thread of its
own instead, and its batches become the units, so that all cores share it.
"""

import functools
import itertools
import operator
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jbayes.data.batch import Job
from jbayes.data.columns import CellError
from jbayes.data.files.inputs import Inputs
from jbayes.data.files.plans import Place, Plan
from jbayes.data.files.table import Table, about
from jbayes.data.formats.source import Segment
from jbayes.data.missing import count_missing, refuse_missing
from jbayes.engine.cluster import map_job
from jbayes.engine.workers import core_count, map_units
from jbayes.pytree import T

_WAITING_THREADS = 4


class Outcome(NamedTuple):
    """A job's result for one batch, and how many of its rows lack each of a model's features."""

    place: Place
    result: Any
    missing: Any


class FileUnit(NamedTuple):
    plan: Plan
    number: int
    segment: Segment
    batch_rows: int
    # One batch that is already read.
    loaded: tuple[Place, pa.Table] | None = None
    # What an earlier run found for the segment.
    recalled: Sequence[Outcome] = ()


# Called on the worker with a batch's place and a function that computes its outcome, which it may store or recall.
Keeper = Callable[[Place, Callable[[], Outcome]], Outcome]


def units_of(inputs: Inputs, job: Job[Any]) -> list[FileUnit]:
    """The same for the same files, wherever the job runs and on any number of cores."""
    units: list[FileUnit] = []
    for plan in inputs.plans(job.schema):
        batch_rows = plan.batch_rows(job.width)
        with about(plan.table.path, OSError):
            segments = enumerate(plan.table.source.segments(batch_rows), len(units))
        units += [FileUnit(plan, number, segment, batch_rows) for number, segment in segments]
    return units


def scan(
    inputs: Inputs, job: Job[Any], units: Sequence[FileUnit] | None = None, keeper: Keeper | None = None
) -> Generator[tuple[Table, Outcome], None, None]:
    """Each batch's file and outcome. It ends in an error if a model's feature is missing too often.

    By default each file is also judged alone, since a join can fail for one day's file.
    """
    schema, n_rows = job.schema, 0
    missing = np.zeros(len(schema.levels or ()), np.int64)
    with closing(_outcomes(inputs, units or units_of(inputs, job), job, keeper)) as outcomes:
        for path, batches in itertools.groupby(outcomes, lambda pair: pair[0].path):
            rows_before, missing_before = n_rows, missing
            for table, outcome in batches:
                n_rows, missing = n_rows + outcome.place.n_rows, missing + outcome.missing
                yield table, outcome
            if schema.max_missing is None:
                with about(path):
                    refuse_missing(missing - missing_before, n_rows - rows_before, schema)
    refuse_missing(missing, n_rows, schema)


def run_on_files(inputs: Inputs, job: Job[T]) -> T:
    """The sum of the job's results for all batches."""
    with closing(scan(inputs, job)) as outcomes:
        return functools.reduce(operator.add, (outcome.result for _, outcome in outcomes))


def _outcomes(
    inputs: Inputs, units: Sequence[FileUnit], job: Job[Any], keeper: Keeper | None
) -> Generator[tuple[Table, Outcome], None, None]:
    run = functools.partial(_run, job, keeper)
    expected = sum({id(unit.plan): unit.plan.table.source.n_rows for unit in units}.values())
    sent: deque[Table] = deque()
    rows_done: Counter[Table] = Counter()

    def send(source: Iterator[FileUnit]) -> Iterator[FileUnit]:
        for unit in source:
            sent.append(unit.plan.table)
            yield unit

    local = inputs.executor is None
    with closing(_read_ahead(_loading(units)) if local else (unit for unit in units)) as source:
        if local and len(units) == 1 and expected <= units[0].batch_rows:
            # From this thread, one batch is spread over all cores.
            results = (run(unit) for unit in send(source))
        elif local:
            # More threads keep the cores busy while units wait for an object store, or for a part to reach the disk.
            waiting = _WAITING_THREADS if inputs.remote else (core_count() + 1) // 2 if keeper else 0
            # Few are queued, since they may hold their rows.
            results = map_units(run, send(source), each=2, waiting=waiting)
        else:
            results = map_job(run, send(source), inputs.executor)
        try:
            for outcomes in results:
                table = sent.popleft()
                for outcome in outcomes:
                    rows_done[table] += outcome.place.n_rows
                    inputs.n_rows += outcome.place.n_rows
                    inputs.n_blank += outcome.place.n_blank
                    if inputs.on_progress is not None:
                        inputs.on_progress(inputs.n_rows, max(expected, inputs.n_rows))
                    yield table, outcome
        except CellError as error:
            error.row += rows_done[sent[0]]
            raise
        finally:
            results.close()


def _run(job: Job[Any], keeper: Keeper | None, unit: FileUnit) -> list[Outcome]:
    plan, outcomes = unit.plan, list(unit.recalled)
    if outcomes:
        return outcomes
    if not plan.table.source.path.exists():
        raise ValueError(f"{plan.table.source.path} is gone, or a worker cannot see it: all need it at the same path")

    def compute(place: Place, rows: pa.Table) -> Outcome:
        result = job.run(batch := plan.convert(rows, unit.segment))
        lacks = batch.levels is not None and job.saw_missing(result)
        return Outcome(place, result, count_missing(batch.rows, job.schema).tolist() if lacks else 0)

    for place, rows in plan.read(unit.number, unit.segment, unit.batch_rows) if unit.loaded is None else [unit.loaded]:
        try:
            with about(plan.table.path):
                work = functools.partial(compute, place, rows)
                outcomes.append(work() if keeper is None else keeper(place, work))
        except CellError as error:
            error.row += sum(done.place.n_rows for done in outcomes)
            raise
    return outcomes


def _loading(units: Sequence[FileUnit]) -> Iterator[FileUnit]:
    for unit in units:
        if unit.segment.long and not unit.recalled:
            batches = unit.plan.read(unit.number, unit.segment, unit.batch_rows)
            yield from (unit._replace(loaded=batch) for batch in batches)
        else:
            yield unit


def _read_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(next, items, None)
        while (item := upcoming.result()) is not None:
            upcoming = reader.submit(next, items, None)
            yield item
