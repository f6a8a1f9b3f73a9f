"""One host thread for each core. XLA does not spread small tiles over the cores by itself.

Tasks run with float64 enabled and outside any trace. Both are settings of a thread, so the caller's stay
as they are.
"""

import functools
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import jax

from jbayes.engine import plan
from jbayes.engine.devices import Device, dealt, devices

Unit = TypeVar("Unit")
Result = TypeVar("Result")

_UNITS_PER_THREAD = 4
# Linux's control groups, versions 2 and 1.
_CPU_QUOTAS = [["/sys/fs/cgroup/cpu.max"], [f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us" for name in ("quota", "period")]]
_thread = threading.local()
_building = threading.RLock()


@functools.cache
def core_count() -> int:
    """The cores that this process may run on, within a container's quota; fewer if the environment says so."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for name in ("JBAYES_THREADS", "OMP_NUM_THREADS"):
        if (given := os.environ.get(name, "")).isdecimal() and int(given):
            return min(count, int(given))
    for paths in _CPU_QUOTAS:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path(path).read_text() for path in paths).split())
            return min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


@functools.cache
def _pool(more: int = 0) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(core_count(), jax.local_device_count()) + more, thread_name_prefix="jbayes")


def map_units(
    task: Callable[[Unit], Result], units: Iterable[Unit], each: int = _UNITS_PER_THREAD, waiting: int = 0
) -> Generator[Result, None, None]:
    """`map(task, units)` on all cores, in order, with only `each` units in flight for a core. Devices take turns.

    Tasks that spend their time `waiting` for a network get that many more threads, with a unit for each.
    """
    if getattr(_thread, "is_worker", False):
        # Waiting for the pool from inside it could deadlock.
        yield from map(task, units)
        return
    among, forced, backend = devices(), plan.forced.value, plan.backend.value
    turns = itertools.cycle(among)

    def run(unit: Unit, device: Device) -> Result:
        _thread.is_worker = True
        with jax.enable_x64(True), dealt(among, device), plan.forced(forced), plan.backend(backend):
            return task(unit)

    pool, window = _pool(waiting) if waiting else _pool(), each * core_count() + waiting
    yield from in_order(lambda unit: pool.submit(run, unit, next(turns)), units, lambda: window, 1)


def run_units(task: Callable[[Unit], Any], units: Sequence[Unit]) -> None:
    """`task` of each unit, for its effect. Handing a lone unit to a worker would take longer than a few rows do."""
    for _ in (map_units if len(units) > 1 else map)(task, units):
        pass


def in_order(
    submit: Callable[[Unit], Any], units: Iterable[Unit], threads: Callable[[], int], each: int = _UNITS_PER_THREAD
) -> Iterator[Any]:
    """The results of the futures that `submit` gives, with a window of `each` units for each of the `threads`."""
    pending: deque[Any] = deque()
    window = 0
    try:
        for unit in units:
            pending.append(submit(unit))
            if len(pending) >= window:
                # A cluster's workers come and go.
                window = each * max(threads(), 1)
            while len(pending) >= window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel() and isinstance(future, Future)])


def in_float64(task: Callable[[], Result]) -> Result:
    """`task()` on a worker thread."""
    (result,) = map_units(lambda _: task(), [None])
    return result


class CodeCache(Generic[Result]):
    """Keeps what `build` compiles for the last `size` keys. Threads that need the same code at once compile it once."""

    def __init__(self, build: Callable[..., Result], size: int) -> None:
        self._built = functools.lru_cache(size)(build)
        # On a worker, where none of the caller's settings can reach code that all callers share.
        self._found = functools.lru_cache(size)(lambda *key: in_float64(lambda: self._in_turn(*key)))

    def __call__(self, *key: Hashable) -> Result:
        return self._found(*key)

    def _in_turn(self, *key: Hashable) -> Result:
        # Only a worker may hold the lock: another thread would wait with it for workers that wait for it.
        with _building:
            return self._built(*key)

    def cache_clear(self) -> None:
        self._built.cache_clear()
        self._found.cache_clear()


def spans(count: int, step: int) -> Iterator[slice]:
    """Consecutive slices of at most `step` that cover `range(count)`."""
    return (slice(start, min(start + step, count)) for start in range(0, count, step))
