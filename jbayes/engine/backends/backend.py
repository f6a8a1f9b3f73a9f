"""What a back end is."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol

import jax
import numpy as np

from jbayes.engine.rows import Layout, Rows

Arrays = dict[str, Any]
# function(params, tile) has one row of results for each row of the tile. It must be hashable, and equal functions
# share compiled code.
RowFunction = Callable[[Any, Arrays], Any]


class Program(Protocol):
    """A row function and its parameters, compiled for host rows. `outputs` has each result's shape and type."""

    outputs: dict[str, jax.ShapeDtypeStruct]
    # The order, as NumPy names it, of the arrays that it fills soonest.
    order: str

    def spans(self, count: int, cores: int | None = None) -> Iterator[slice]:
        """Chunks that cover `count` rows, small enough to give every core some."""

    def __call__(
        self, inputs: Mapping[str, Rows], span: slice, into: Mapping[str, np.ndarray] | None = None
    ) -> dict[str, np.ndarray]:
        """The results for one of `spans`, which last until this thread's next call.

        Those named in `into` are also written to that span of its arrays.
        """


class Backend:
    """Compiles a row function, or declines by giving None."""

    name: ClassVar[str]

    def for_trace(self, function: RowFunction, params: Any, rows: Arrays, width: int) -> RowFunction | None:
        """The function for JAX arrays of these shapes, when the work on one row touches `width` numbers."""
        return None

    def for_groups(self, function: RowFunction, params: tuple[Any, Any], rows: Arrays) -> RowFunction | None:
        """The function for rows (G, T, ...) in G groups, which share `params[0]` and each have a row of `params[1]`."""
        return None

    def for_host(
        self, function: RowFunction, params: Any, layouts: tuple[Layout, ...], tile: int, packed: bool
    ) -> Program | None:
        """The function for host rows in these layouts. `packed` is as for `compilation.compiler_options`."""
        return None
