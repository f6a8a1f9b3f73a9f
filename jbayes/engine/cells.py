"""The stored cells of some sparse rows, and the operations that one formula needs to serve them and dense rows alike.

A function that is applied to cells must take 0 to 0, since it never sees the cells that are not stored.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes.arrays import AnyArray, matmul, module_of
from jbayes.engine.sparse import as_bcoo, csr_run, csr_view

CellFunction = Callable[[AnyArray], AnyArray]


class HostCells(NamedTuple):
    """CSR's three arrays, with float64 values."""

    values: np.ndarray
    columns: np.ndarray
    starts: np.ndarray
    n_columns: int

    @staticmethod
    def of(matrix: Any, rows: slice = slice(None)) -> "HostCells":
        values, columns, starts = csr_run(matrix, rows)
        return HostCells(values.astype(np.float64, copy=False), columns, starts, matrix.shape[1])

    def merged(self) -> "HostCells":
        """With the values of a repeated cell added up, as any function but a linear one needs."""
        if (matrix := csr_view(*self)).has_canonical_format:
            return self
        (matrix := matrix.copy()).sum_duplicates()
        return HostCells.of(matrix)

    def times(self, table: np.ndarray) -> np.ndarray:
        return csr_view(*self) @ table

    def row_sums(self) -> np.ndarray:
        sums = np.zeros(len(self.starts) - 1)
        if self.values.any():
            filled = np.diff(self.starts) > 0
            sums[filled] = np.add.reduceat(self.values, self.starts[:-1][filled], dtype=np.float64)
        return sums


class JaxCells(NamedTuple):
    """COO's three arrays. Padding has the value 0."""

    values: jax.Array
    columns: jax.Array
    rows: jax.Array
    n_rows: int
    n_columns: int

    @staticmethod
    def of(data: Any, dtype: np.dtype, additive: bool) -> "JaxCells":
        """From a BCOO or BCSR of shape (..., d), with its leading axes as one. Only if `additive` may cells repeat."""
        data = as_bcoo(data).astype(dtype)

        def merged() -> tuple[jax.Array, jax.Array]:
            own = data if data.unique_indices else data.sum_duplicates(data.nse, remove_zeros=False)
            return own.data, own.indices.astype(data.indices.dtype)

        if additive and not data.unique_indices:
            # Sorting would take longer than the product.
            values, indices = jax.lax.cond((data.data >= 0).all(), lambda: (data.data, data.indices), merged)
        else:
            values, indices = merged()
        real, (*batch, d) = (indices < np.array(data.shape)).all(1), data.shape
        *places, columns = jnp.where(real[:, None], indices, 0).T
        rows = jnp.ravel_multi_index(places, batch, "clip") if batch else jnp.zeros_like(columns)
        return JaxCells(jnp.where(real, values, 0), columns, rows, math.prod(batch), d)

    def times(self, table: AnyArray) -> jax.Array:
        return jax.ops.segment_sum(self.values[:, None] * jnp.asarray(table)[self.columns], self.rows, self.n_rows)

    def row_sums(self) -> jax.Array:
        return jax.ops.segment_sum(self.values + 0, self.rows, self.n_rows)


Cells = HostCells | JaxCells
# (T, d) rows: a dense array, or `Cells`.
AnyRows = Any


def each_cell(x: AnyRows, function: CellFunction) -> AnyRows:
    return x._replace(values=function(x.values)) if isinstance(x, Cells) else function(x)


def product(x: AnyRows, table: AnyArray) -> AnyArray:
    """`x @ table`. For sparse rows on the host the table should be laid out by rows."""
    return x.times(table) if isinstance(x, Cells) else matmul(x, table)


def row_sums(x: AnyRows, function: CellFunction) -> AnyArray:
    return each_cell(x, function).row_sums() if isinstance(x, Cells) else function(x).sum(1)


def column_sums(x: np.ndarray | HostCells, weights: np.ndarray) -> np.ndarray:
    return weights @ (csr_view(*x) if isinstance(x, HostCells) else x)


def column_chooser(kept: np.ndarray, n_columns: int) -> Callable[[Cells], Cells]:
    """What takes these columns of any cells. The other cells stay stored, with the value 0."""
    places = np.full(n_columns, -1, np.int32)
    places[kept] = np.arange(len(kept))

    def choose(x: Any) -> Cells:
        xp = module_of(x.values)
        new = xp.asarray(places)[x.columns]
        return x._replace(values=xp.where(new >= 0, x.values, 0), columns=xp.maximum(new, 0), n_columns=len(kept))

    return choose
