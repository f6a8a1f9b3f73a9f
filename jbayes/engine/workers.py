"""One host thread for each core. XLA does not spread small tiles over the cores by itself.

Tasks run with float64 enabled and outside any trace. Both are settings of a thread, so the caller's stay
as they are.
"""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import jax

Unit = TypeVar("Unit")
Result = TypeVar("Result")

_thread = threading.local()


@functools.cache
def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), thread_name_prefix="jbayes")


def _run(task: Callable[[Unit], Result], unit: Unit) -> Result:
    _thread.is_worker = True
    with jax.enable_x64(True):
        return task(unit)


def map_units(task: Callable[[Unit], Result], units: Iterable[Unit]) -> Iterator[Result]:
    """`map(task, units)` on all cores, in order, with only a few units in flight."""
    if getattr(_thread, "is_worker", False):
        # Waiting for the pool from inside it could deadlock.
        yield from map(task, units)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for unit in units:
            pending.append(_pool().submit(_run, task, unit))
            if len(pending) > 4 * core_count():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def in_float64(task: Callable[[], Result]) -> Result:
    """`task()` on a worker thread."""
    (result,) = map_units(lambda _: task(), [None])
    return result


def spans(count: int, step: int) -> Iterator[slice]:
    """Consecutive slices of at most `step` that cover `range(count)`."""
    return (slice(start, min(start + step, count)) for start in range(0, count, step))
