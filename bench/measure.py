"""Timing, memory and tables, for all suites."""

import ctypes
import gc
import importlib.metadata
import importlib.util
import platform
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jbayes.engine.backends import xla
from jbayes.engine.backends.fused import program
from jbayes.engine.workers import core_count

_STATUS = Path("/proc/self/status")
# Idle BLAS and ONNX threads spin for a while, and would slow whoever runs next.
_SETTLE_SECONDS = 0.2
# For the random shapes. --seed sets it.
seed = 0


def installed(*modules: str) -> bool:
    return all(importlib.util.find_spec(module) for module in modules)


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    present = {distribution.name: distribution.version for distribution in importlib.metadata.distributions()}
    versions = [
        f"{name} {present[name]}" for name in ("jax", "numpy", "scikit-learn", "onnxruntime") if name in present
    ]
    processor = model[1] if model else platform.processor()
    return f"{processor}, {core_count()} cores, JAX on {jax.devices()[0].device_kind}; {', '.join(versions)}"


def timed(job: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(job())
    return time.perf_counter() - start, result


def first_call(job: Callable[[], Any]) -> tuple[float, Any]:
    """The time and result of a job that finds nothing compiled."""
    jax.clear_caches()
    program._compiled.cache_clear()
    xla._built.cache_clear()
    return timed(job)


def best_times(
    jobs: Mapping[str, Callable[[], Any]], rounds: int = 3, seconds: float = 0.15, settle: float = _SETTLE_SECONDS
) -> dict[str, float]:
    """Each job's best time. The jobs take turns, repeating for about `seconds` in each of the rounds."""
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for name, job in jobs.items():
            time.sleep(settle)
            times = [timed(job)[0]]
            while sum(times) < seconds:
                times.append(timed(job)[0])
            best[name] = min(best[name], *times)
    return best


def peak_megabytes(job: Callable[[], Any]) -> float:
    """The most that `job` adds to the process's memory, mapped files aside, sampled each millisecond. Linux only."""
    if not _STATUS.exists():
        return float("nan")

    def used() -> float:
        return int(_STATUS.read_text().partition("RssAnon:")[2].split()[0]) * 1024 / 1e6

    # Otherwise the job reuses memory that earlier ones freed, and seems to need none.
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    samples, done = [used()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(used())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        _, result = timed(job)
        samples.append(used())
        del result
    finally:
        done.set()
        watcher.join()
    return max(samples) - samples[0]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A Markdown table, a row at a time as the rows are measured."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(
            f"| {' | '.join(str(cell).rjust(len(name)) for cell, name in zip(row, header, strict=True))} |", flush=True
        )
