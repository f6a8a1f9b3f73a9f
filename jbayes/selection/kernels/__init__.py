"""The compiled inner loops of the search, and when they repay their compiling."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jbayes.engine import plan

# About what a kernel takes to compile, in nanoseconds.
COMPILE_COST = 8e8
_asked: dict[Hashable, float] = defaultdict(float)


def worth_compiling(shape: Hashable, cost: float) -> bool:
    """Whether a kernel of this shape should do some work, on which NumPy would lose `cost` nanoseconds.

    NumPy does it until its losses in this process would pass the time to compile. So one small search compiles
    nothing, and many of them lose at most that time.
    """
    _asked[shape] += cost
    return _asked[shape] >= COMPILE_COST or plan.for_gpu()


def in_calls(function: Callable[..., Any], size: int, *stacks: np.ndarray) -> Any:
    """`function` over the stacks' first axis, always on `size` of its entries, so that it is compiled once."""
    count = len(stacks[0])
    calls = np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)
    results = jax.device_get([function(*(stack[taken] for stack in stacks)) for taken in calls])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
