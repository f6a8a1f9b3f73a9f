"""Which devices do the work."""

import functools
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic

import jax

from jbayes.pytree import T
from jbayes.support.extras import advice

Device = Any

_NAME = re.compile(r"(cpu|gpu|cuda)(?::(\d+(?:,\d+)*))?")
_chosen = jax.make_user_context()
_first_process = functools.cache(os.getpid)


def devices() -> Sequence[Device]:
    """Those that `use_device` chose; else JAX's default device, if one is set; else all local ones."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "this process was forked after JAX had started its threads, and would hang: "
            "use multiprocessing.get_context('spawn')"
        )
    if _chosen.value is not None:
        return _chosen.value
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=default) if default is None or isinstance(default, str) else [default]


def current_device() -> Device:
    """Where this thread's arrays go. On a worker it is the device that its unit was dealt to."""
    first, default = devices()[0], jax.config.jax_default_device  # type: ignore[attr-defined]
    return first if default is None or isinstance(default, str) else default


@contextmanager
def use_device(device: str | Device | Sequence[Device]) -> Iterator[None]:
    """Choose the devices for this thread's calls on host data, within a `with` block.

    Without it they run on all local GPUs if JAX finds any. JAX arrays are always computed where they lie.

    Args:
        device: `"cpu"`, `"gpu"`, `"gpu:1"`, `"gpu:0,2"`, or JAX devices of one kind.

    Returns:
        A context manager.

    Raises:
        ValueError: when the name is not one of those, or JAX finds no such device.

    Examples:
        >>> import jbayes as jb
        >>> with jb.use_device("cpu"):
        ...     jb.Classifier(jb.Gaussian([[0.0], [2.0]], [[1.0]])).decide([[0.5], [1.5]])
        array([0, 1], dtype=int32)
    """
    chosen = _find_devices(device)
    with dealt(chosen, chosen[0]):
        yield


@contextmanager
def dealt(among: Sequence[Device], device: Device) -> Iterator[None]:
    """Within the block this thread's arrays go to `device`, and the units that it hands out go `among` these."""
    with _chosen(tuple(among)), jax.default_device(device):
        yield


def _find_devices(device: str | Device | Sequence[Device]) -> Sequence[Device]:
    given: list[Any] = list(device) if isinstance(device, list | tuple) else [device]
    if given and all(isinstance(each, jax.Device) for each in given) and len({each.platform for each in given}) == 1:
        return given
    if not (isinstance(device, str) and (name := _NAME.fullmatch(device.lower()))):
        raise ValueError(f"device is {device!r}, but must be 'cpu', 'gpu', 'gpu:1', 'gpu:0,2' or devices of one kind")
    try:
        found = jax.local_devices(backend=name[1])
    except RuntimeError:
        remedy = "check JAX_PLATFORMS" if name[1] == "cpu" else advice("cuda")
        raise ValueError(f"device is {device!r}, but JAX finds no {name[1].upper()}: {remedy}") from None
    numbers = dict.fromkeys(map(int, name[2].split(","))) if name[2] else range(len(found))
    if max(numbers) >= len(found):
        raise ValueError(f"device is {device!r}, but JAX finds {describe_devices(found)}, and they are numbered from 0")
    return [found[number] for number in numbers]


def describe_devices(some: Sequence[Device] | None = None) -> str:
    kinds = Counter("CPU" if each.platform == "cpu" else each.device_kind for each in some or devices())
    return ", ".join(kind if count == 1 else f"{count} x {kind}" for kind, count in kinds.items())


class PerDevice(Generic[T]):
    """What `make` gives for each device, made once, and outside any trace. It pickles as `make` alone."""

    def __init__(self, make: Callable[[Device], T]) -> None:
        self._make, self._lock = make, threading.Lock()
        self.made: dict[Device, T] = {}

    def here(self) -> T:
        """The value for the current device."""
        if (device := current_device()) not in self.made:
            with self._lock, jax.core.eval_context(), jax.default_device(device):
                if device not in self.made:
                    self.made[device] = self._make(device)
        return self.made[device]

    def __reduce__(self) -> tuple[Any, ...]:
        return PerDevice, (self._make,)


def replicated(tree: T) -> PerDevice[T]:
    """A pytree's copy on each device. A tree of float64 needs x64, as on a worker thread."""
    return PerDevice(functools.partial(_copy, tree))


def _copy(tree: T, device: Device) -> T:
    return jax.device_put(tree, device)
