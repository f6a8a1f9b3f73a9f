"""Runs an experiment as work units. A unit's sums depend only on the key and its number, and sums add."""

import functools
import numbers
import operator
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jbayes.engine import compilation, plan
from jbayes.engine.cluster import Executor, map_job
from jbayes.engine.devices import devices, replicated
from jbayes.engine.plan import turn
from jbayes.engine.workers import core_count, in_float64
from jbayes.evaluation.simulation import host_counting, tallies
from jbayes.evaluation.simulation.counting import is_fusable
from jbayes.evaluation.simulation.drawing import Experiment, Sums, batch_sums, unit_bytes, unit_sums
from jbayes.pytree import is_traced

# Changing these changes what a key draws.
_WIDE_UNIT_ROWS, _WIDE_FEATURES, _CLASS_ROWS = 1 << 13, 64, 256
# So that units can be numbered in int32.
MOST_ROWS = 10**13
# A run may stop after a number of units with so many leading bits, which is every 6 to 12% more.
_STOP_BITS = 4
# A call does up to so many steps. In each a CPU does one unit, and a GPU as many as fit in a share of its memory.
_STEPS, _MOST_STEP_UNITS, _GPU_MEMORY_SHARE = 8, 64, 1 / 32
_FUSED_UNIT_BYTES = 16 << 20
# A cluster spends milliseconds on each task.
_CLUSTER_STEPS = 64
# With many classes a unit's sums are large, so calls and tasks take fewer steps, and stack about this much.
_MOST_STACKED_BYTES = 16 << 20


class Totals(NamedTuple):
    """The sums over `n` rows. In float32 `rest` keeps what `sums` has rounded away."""

    n: Any
    sums: Sums
    rest: Sums = None

    def exact(self) -> tuple[Any, Sums]:
        return self.n, self.sums if self.rest is None else jax.tree.map(np.add, self.sums, self.rest)


def check_run(key: Any, n: Any) -> int:
    """Check the key and the number of rows, and give that as an int."""
    typed = jax.dtypes.issubdtype(getattr(key, "dtype", bool), jax.dtypes.prng_key)
    if not (key.ndim == 0 if typed else getattr(key, "dtype", None) == np.uint32 and key.ndim == 1):
        raise ValueError(f"key is {key!r}, but must be one JAX random key, such as jax.random.key(0)")
    if is_traced(n):
        raise ValueError("n sets the length of a loop, so it cannot be traced: make it a static argument")
    count = np.asarray(n)[()]
    if not (isinstance(count, numbers.Real) and 1 <= float(count) <= MOST_ROWS and count % 1 == 0):
        raise ValueError(f"n is {n!r}, but must be a whole number of samples from 1 to {MOST_ROWS:.0e}")
    return int(float(count))


def unit_rows(experiment: Experiment) -> int:
    sources, most = experiment.sources, tallies.MOST_UNIT_ROWS
    if sources.n_features <= _WIDE_FEATURES:
        return most
    # Each source needs enough rows to fill its tiles.
    return min(max(_WIDE_UNIT_ROWS, _CLASS_ROWS * len(sources.shares)), most)


def _may_stop(units: Any, bit_length: Any) -> Any:
    return units % (1 << (bit_length - _STOP_BITS) * (bit_length > _STOP_BITS)) == 0


# jit remembers the shapes for each kind of experiment.
_no_sums = jax.jit(lambda experiment: experiment.no_sums())


class _Job:
    """Gives the sums of each unit in a range, stacked."""

    def __init__(self, experiment: Experiment, key: Array, n: int) -> None:
        self._inputs, self._n, self._most = replicated((experiment, key)), n, unit_rows(experiment)
        self._fusable, self._narrow = is_fusable(experiment), experiment.sources.n_features <= _WIDE_FEATURES
        sums = jax.tree.leaves(in_float64(lambda: _no_sums.eval_shape(experiment)))
        self._sums_bytes = sum(each.size * each.dtype.itemsize for each in sums)
        self._unit_bytes = unit_bytes(experiment, self._most) + self._sums_bytes

    def step_units(self) -> int:
        # A fused kernel is so quick that sharing out each unit's rows would take longer, unless many do it together.
        # Wide rows never get that kernel, and even one tile for each of many units might not fit.
        each = min(self._unit_bytes, _FUSED_UNIT_BYTES) if self._fusable and self._narrow else self._unit_bytes
        return int(np.clip(_room() // each, 1, _MOST_STEP_UNITS)) if plan.for_gpu() else 1

    def steps(self, most: int) -> int:
        return min(max(_MOST_STACKED_BYTES // (self._sums_bytes * self.step_units()), 1), most)

    def __call__(self, units: range) -> tuple[range, Sums]:
        if self._fusable and not plan.for_gpu():
            counts = np.minimum(self._n - np.array(units) * self._most, self._most)
            return units, host_counting.unit_counts(*self._inputs.here(), units, counts)
        kernel, steps = compilation.compiled(batch_sums, static_argnums=(4, 5)), self.steps(_STEPS)
        size, room, parts = steps * self.step_units(), _room() // self.step_units(), []
        for first in units[::size]:
            starts = (first + np.arange(size).reshape(steps, -1)) * self._most
            counts = np.clip(min(self._n, units.stop * self._most) - starts, 0, self._most).astype(np.int32)
            with turn():
                parts.append(jax.device_get(kernel(*self._inputs.here(), np.int32(first), counts, self._most, room)))
        return units, tallies.condensed(jax.tree.map(lambda *each: np.concatenate(each)[: len(units)], *parts))


def _room() -> int:
    return int(plan.device_bytes() * _GPU_MEMORY_SHARE)


def _tasks(count: int, step: int, most_steps: int, stops: bool) -> Iterator[range]:
    """Ranges of whole steps. They shrink toward the end, so that workers finish together.

    Those in flight are wasted when a run stops early, so then they also start small.
    """
    start, shares = 0, 2 * (len(devices()) if plan.for_gpu() else core_count())
    while start < count:
        span = min(start // 2**_STOP_BITS, (count - start) // shares) if stops else (count - start) // shares
        yield range(start, start := min(start + step * min(max(span // step, 1), most_steps), count))


def run(
    experiment: Experiment,
    key: Array,
    n: int,
    is_enough: Callable[[Totals], Any] | None = None,
    on_progress: Callable[[int], None] | None = None,
    executor: Executor = None,
) -> Totals:
    """The totals of `n` rows, or of the first units after which `is_enough` holds."""
    job, most, totals = _Job(experiment, key, n), unit_rows(experiment), None
    steps = job.steps(_STEPS if executor is None else _CLUSTER_STEPS)
    tasks = _tasks(-(-n // most), job.step_units(), steps, bool(is_enough))
    with closing(map_job(job, tasks, executor)) as results:
        for units, stacked in results:
            # Units are added in order, one by one, so neither rounding nor stopping depends on who did them.
            running = jax.tree.map(_running, stacked, *([] if totals is None else [totals.sums]))
            for done in range(units.start + 1, units.stop + 1):
                checked = is_enough is not None and _may_stop(done, done.bit_length())
                if not checked and done < units.stop:
                    continue
                totals = Totals(min(done * most, n), jax.tree.map(operator.itemgetter(done - units.start - 1), running))
                if on_progress is not None:
                    on_progress(totals.n)
                if is_enough is not None and checked and is_enough(totals):
                    return totals
    assert totals is not None
    return totals


def _running(terms: np.ndarray, start: Any = None) -> np.ndarray:
    running = terms.astype(np.promote_types(terms.dtype, np.float64))
    if start is not None:
        running[0] += start
    return running.cumsum(0) if len(running) > 1 else running


@functools.partial(jax.jit, static_argnums=2)
def _add_unit(experiment: Experiment, key: Array, n: int, index: Array, totals: Totals) -> Totals:
    most = min(unit_rows(experiment), n)
    count = jnp.where(index < n // most, most, n % most)
    # Kahan's sum: float32 alone would stop counting at 2^24.
    sums = jax.tree.map(jnp.add, unit_sums(experiment, key, index, count, most), totals.rest)
    merged = lax.optimization_barrier(jax.tree.map(jnp.add, totals.sums, sums))
    rest = jax.tree.map(lambda new, old, added: lax.stop_gradient(added - (new - old)), merged, totals.sums, sums)
    return Totals(index.astype(totals.n.dtype) * most + count, merged, rest)


def run_in_trace(experiment: Experiment, key: Array, n: int, is_enough: Callable[[Totals], Any] | None) -> Totals:
    """`run`, as part of the caller's computation."""
    experiment = jax.tree.map(jnp.asarray, experiment)
    units, zeros = -(-n // unit_rows(experiment)), experiment.no_sums()
    start = Totals(jnp.zeros((), experiment.sources.shares.dtype), zeros, zeros)

    def add(index: Array, totals: Totals) -> Totals:
        return _add_unit(experiment, key, n, index, totals)

    if is_enough is None:
        return lax.fori_loop(0, units, jax.checkpoint(add, prevent_cse=False), start)

    def step(state: tuple[Array, Totals, Array]) -> tuple[Array, Totals, Array]:
        done, totals = state[0] + 1, add(*state[:2])
        return done, totals, _may_stop(done, 32 - lax.clz(done)) & (is_enough(totals) != 0)

    return lax.while_loop(lambda state: (state[0] < units) & ~state[2], step, (jnp.int32(0), start, jnp.bool(False)))[1]
