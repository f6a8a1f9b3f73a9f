"""JAX's random generator in plain integer operations, which fused kernels write in place of its primitive."""

from collections.abc import Callable, Sequence
from typing import Any

_ROTATIONS, _PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA


def threefry(words: Sequence[Any], shift_right: Callable[[Any, int], Any]) -> Any:
    """Salmon and others' Threefry-2x32 of 20 rounds: two uint32 words from two of a key and two of a counter."""
    first_key, second_key, low, high = words
    keys = first_key, second_key, first_key ^ second_key ^ _PARITY
    low, high = low + keys[0], high + keys[1]
    for turn in range(1, 6):
        for by in _ROTATIONS[1 - turn % 2]:
            low = low + high
            high = (high << by | shift_right(high, 32 - by)) ^ low
        low, high = low + keys[turn % 3], high + (keys[(turn + 1) % 3] + turn)
    return low, high
