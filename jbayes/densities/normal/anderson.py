"""Anderson's acceleration of an iteration that is already close to its fixed point."""

from collections.abc import Callable

import numpy as np

_MOST_STEPS = 60
# It remembers as many steps as hold so many numbers, within these bounds.
_MEMORIES, _MOST_NUMBERS = (3, 12), 1 << 17


def fixed_point(step: Callable[[np.ndarray], np.ndarray | None], start: np.ndarray, tolerance: float) -> bool:
    """Call `step` until it moves a vector by less than `tolerance`. False if it gives None, or never does.

    Each point is the mix of the last few results whose moves, mixed alike, are least.
    """
    memory = np.clip(_MOST_NUMBERS // len(start), *_MEMORIES)
    move_changes, result_changes = np.empty((2, memory, len(start)))
    point = last_move = last_result = start
    for count in range(_MOST_STEPS):
        if (result := step(point)) is None:
            return False
        if abs(move := result - point).max() < tolerance:
            return True
        point = result
        if count:
            # With unit lengths, the least squares do not lose the latest changes, which are tiny beside the first.
            slot, length = (count - 1) % memory, np.linalg.norm(move - last_move) or 1
            move_changes[slot], result_changes[slot] = (move - last_move) / length, (result - last_result) / length
            known = move_changes[:count]
            point = result - np.linalg.lstsq(known @ known.T, known @ move, 1e-12)[0] @ result_changes[:count]
        last_move, last_result = move, result
    return False
