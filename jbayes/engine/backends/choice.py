"""Which back end compiles a row function: the first that does not decline."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jbayes.engine import plan
from jbayes.engine.backends.backend import Backend
from jbayes.engine.backends.fused.program import Fused
from jbayes.engine.backends.mosaic import Mosaic
from jbayes.engine.backends.xla import Xla
from jbayes.pytree import T
from jbayes.support.labels import listing

BACKENDS = Mosaic(), Fused(), Xla()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Within the block, this thread's calls use one back end, and XLA wherever that declines.

    Args:
        name: "xla", which switches the fused kernels off; "fused", the CPU's; "mosaic", the GPU's; or "auto" for
            the fastest. Outside such a block the environment variable JBAYES_BACKEND chooses.

    Returns:
        A context manager.

    Raises:
        ValueError: when there is no back end of that name.

    Examples:
        >>> import jbayes as jb
        >>> with jb.use_backend("xla"):
        ...     jb.Classifier(jb.Gaussian([[0.0], [2.0]], [[1.0]])).posterior([[1.0]])
        array([[0.5, 0.5]])
    """
    _named(name, "the back end")
    with plan.backend(name):
        yield


def _named(name: str, what: str) -> list[Backend]:
    if name not in (names := ["auto", *(each.name for each in BACKENDS)]):
        raise ValueError(f"{what} is {name!r}, but must be one of {listing(names)}")
    return [each for each in BACKENDS if name in ("auto", each.name) or each is BACKENDS[-1]]


def first_compiled(attempt: Callable[[Backend], T | None]) -> T:
    """What the first back end gives that does not decline the `attempt`. XLA, the last, never does."""
    allowed = _named(plan.backend.value or os.environ.get("JBAYES_BACKEND") or "auto", "JBAYES_BACKEND")
    return next(compiled for compiled in map(attempt, allowed) if compiled is not None)
