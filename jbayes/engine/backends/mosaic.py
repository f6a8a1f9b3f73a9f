"""The fused GPU back end: when it applies, and falling back to XLA when it fails.

It rests on a low-level API that changes between releases of JAX, so no failure of it may stop a computation.
"""

import functools
import logging
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes.engine import plan
from jbayes.engine.backends import scalars
from jbayes.engine.backends.backend import Arrays, Backend, RowFunction
from jbayes.engine.backends.threefry import threefry
from jbayes.engine.backends.xla import grouped, tiled
from jbayes.engine.devices import Device, PerDevice, current_device

# Compiling takes about a second for each 2,000 steps, which few rows would not repay.
_MOST_STEPS, _FEWEST_ROWS, _ROWS_PER_STEP = 24_000, 1 << 15, 64
# For each thread: its share of the registers and of the shared memory.
_MOST_ALIVE, _MOST_STAGED = 200, 140
_log = logging.getLogger("jbayes")


class Mosaic(Backend):
    name = "mosaic"

    def for_trace(self, function: RowFunction, params: Any, rows: Arrays, width: int) -> RowFunction | None:
        def of_one_group(kernel: Any, params: Any, rows: Arrays) -> Any:
            return kernel((params, ()), rows["x"][None])[0]

        if len(rows) > 1:
            return None
        x = jax.ShapeDtypeStruct((1, *rows["x"].shape), rows["x"].dtype)
        if (kernel := _checked(lambda params, rows: function(params[0], rows), (params, ()), x, passes_probe)) is None:
            return None
        cuda, default = functools.partial(of_one_group, kernel), functools.partial(tiled, function, width)
        return functools.partial(lax.platform_dependent, cuda=cuda, default=default)

    def for_groups(self, function: RowFunction, params: tuple[Any, Any], rows: Arrays) -> RowFunction | None:
        if len(rows) > 1 or (kernel := _checked(function, params, rows["x"], passes_drawing_probe)) is None:
            return None
        return functools.partial(
            lax.platform_dependent, cuda=lambda params, rows: kernel(params, rows["x"]), default=grouped(function)
        )


def _checked(function: RowFunction, params: tuple[Any, Any], x: Any, probe: PerDevice[bool]) -> Any:
    """The kernel for groups of rows x, (G, T, d), if it is worth compiling and works on this device."""
    # The kernel is tuned and tested on Hopper cards only.
    hopper = plan.forced.value or getattr(current_device(), "compute_capability", None) == "9.0"
    if not hopper or (count := x.shape[0] * x.shape[1]) < _FEWEST_ROWS:
        return None
    try:
        kernel = _lowered(function, params, x, min(_MOST_STEPS, count // _ROWS_PER_STEP))
        return kernel if kernel is not None and (plan.on_cpu() or probe.here()) else None
    except Exception as error:
        _log.warning("the fused GPU kernel failed, so XLA is used: %r", error)
        return None


def _lowered(function: RowFunction, params: tuple[Any, Any], x: Any, most_steps: int) -> Any:
    """`function` as one kernel, which is known to lower. None if it does not fit a thread."""
    (n_groups, size, d), dtype = x.shape, jnp.result_type(*jax.tree.leaves(params))
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), (params, x))
    of_group = shapes[0][0], jax.tree.map(lambda leaf: leaf.update(shape=leaf.shape[1:]), shapes[0][1])
    try:
        row = jax.ShapeDtypeStruct((1, d), dtype)
        program = scalars.unroll(lambda params, x: function(params, {"x": x}), of_group, row, most_steps)
    except scalars.CannotUnrollError:
        return None
    # Slow to import, and needed on few machines.
    from jbayes.engine.backends import mosaic_kernel

    words = dtype.itemsize // 4
    alive, staged = program.most_alive() * words, mosaic_kernel.staged_width(program) * words
    # A thread's rows share each load of a parameter, until they crowd the registers or the instruction cache.
    each = 4 if max(alive, staged) <= 12 else 2 if max(alive, staged) <= 48 and len(program.steps) < 4000 else 1
    if alive > _MOST_ALIVE or staged > _MOST_STAGED or (n_groups > 1 and size % (mosaic_kernel.THREADS * each)):
        return None

    @jax.jit
    def kernel(params: tuple[Any, Any], x: jax.Array) -> jax.Array:
        shared = [jnp.broadcast_to(leaf.ravel(), (n_groups, leaf.size)) for leaf in jax.tree.leaves(params[0])]
        flat = jnp.concatenate([*shared, *(leaf.reshape(n_groups, -1) for leaf in jax.tree.leaves(params[1]))], 1)
        results = mosaic_kernel.run(program, flat, x.reshape(-1, d).astype(dtype), each)
        return results.reshape(n_groups, size, *results.shape[1:])

    kernel.trace(*shapes).lower(lowering_platforms=("cuda",))
    return kernel


def _probe(make: Callable[[], tuple[Any, ...]], device: Device) -> bool:
    """Whether a tiny kernel runs on this device, and gives NumPy's answer."""
    function, params, x, expected = make()
    try:
        with jax.enable_x64(x.dtype == np.float64):
            found = _lowered(function, params, x, _MOST_STEPS)(params, x)
        np.testing.assert_allclose(found, expected, rtol=64 * np.finfo(x.dtype).eps)
    except Exception as error:
        _log.warning("the fused GPU kernel failed its probe on %s, so XLA is used: %r", device, error)
        return False
    return True


def _scoring() -> tuple[Any, ...]:
    scales, x = np.array([0.5, -1, 2], np.float32), np.linspace(-1, 1, 3000, dtype=np.float32).reshape(1, -1, 3)
    return lambda params, rows: jnp.exp(rows["x"] * params[0]), (scales, ()), x, np.exp(x * scales)


def _drawing() -> tuple[Any, ...]:
    """What a sampler needs besides: groups, unsigned integers and float64."""

    def draw(xp: Any, seed: Any, x: Any) -> Any:
        words = [each.astype(np.uint32) for each in (seed, seed / 2, x, x + 1)]
        return xp.sqrt(xp.log(threefry(words, operator.rshift)[0].astype(np.float64) + 2))

    seeds, x = np.array([[6.0], [2.0**32 - 2]]), np.arange(2048.0).reshape(2, -1, 1)
    return lambda params, rows: draw(jnp, params[1], rows["x"]), ((), seeds), x, draw(np, seeds[..., None], x)


passes_probe, passes_drawing_probe = (PerDevice(functools.partial(_probe, make)) for make in (_scoring, _drawing))
