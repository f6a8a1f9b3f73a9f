"""Loops a row function over tiles, so that its tensors stay in the cache however many the rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.persistence.onnx.graph import ALWAYS, ints, type_code
from jbayes.persistence.onnx.tensors import ROWS, Value
from jbayes.persistence.onnx.tracing import Tracer

# Of a tile's widest tensor: what suits the cache, and what it may take to have the fewest rows that run well.
# No power of two, at which the columns would compete for the same lines of the cache.
_USUAL_NUMBERS, _MOST_NUMBERS = 250_000, 2_000_000
_FEWEST_ROWS, _MOST_ROWS = 60, 4000
# A term of this size that cancels leaves an error of 1e-10.
_LARGEST_CANCELLED = 1e6
# With so many features for each result, the product is quicker with the tile on its left.
_THIN = 24


class Pass(NamedTuple):
    """`function(*parameters, row)` gives a float32 row's results, and then whether the next pass must replace them."""

    function: Callable[..., Any]
    parameters: Sequence[Any]


class Result(NamedTuple):
    """A tensor with the rows on its first axis, and the `shape` of one."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]


class Tiles(Tracer):
    def __init__(self) -> None:
        super().__init__()
        # For the name of each tile with its rows last: the tile as it came, and its number of features.
        self._tiles: dict[str, tuple[str, int]] = {}

    def over_batch(self, x: str, n_features: int, passes: Sequence[Pass]) -> list[Result]:
        """`over_rows`, but a batch that fits in one tile, and that the first pass settles, takes no loop."""
        count, most = self.add("Shape", x, end=1), self.new_name()
        many = self.add("Greater", count, most)
        # A larger batch spends one row here, which is cheaper than a second branch.
        self.rows = self.add("Where", many, ints(1), count)
        *values, again = self._run(self.add("Slice", x, ints(0), self.rows), n_features, passes[0])
        in_loop = self.add("Or", many, self.any_row(again))
        return self._unless(in_loop, values, lambda: self.over_rows(x, n_features, passes, most))

    def over_rows(self, x: str, n_features: int, passes: Sequence[Pass], most: str = "") -> list[Result]:
        """The results for the (rows, `n_features`) tensor x. All tiles are equal, so the last may be padded.

        `most` names the constant that is to hold the most rows of a tile.
        """
        one, most, outer = ints(1), most or self.new_name(), self.rows
        count = self.add("Shape", x, end=1)

        def shared_out(among: str) -> str:
            return self.add("Max", self.add("Div", self.add("Add", count, self.add("Sub", among, one)), among), one)

        n_tiles = shared_out(most)
        self.rows = shared_out(n_tiles)
        with self.scope() as body:
            start = self.add("Mul", self.takes(np.int64, ()), self.rows)
            self.gives(self.takes(bool, ()), bool, ())
            for result in (results := self._on_tile(self._tile(x, start, count), n_features, passes)):
                self.gives(result.name, result.dtype)
        self.rows = outer
        usual = np.clip(_USUAL_NUMBERS // body.width, _FEWEST_ROWS, _MOST_ROWS)
        self.constants[most] = ints(max(min(usual, _MOST_NUMBERS // body.width), 1))
        stacks = self.add_many("Loop", len(results), self.add("Squeeze", n_tiles), ALWAYS, body=body)
        return [
            own._replace(name=self.add("Slice", self.add("Reshape", stack, ints(ROWS, *own.shape)), ints(0), count))
            for own, stack in zip(results, stacks, strict=True)
        ]

    def _tile(self, x: str, start: str, count: str) -> str:
        stop = self.add("Add", start, self.rows)
        with self.scope() as whole:
            self.gives(self.add("Slice", x, start, stop, ints(0)), np.float32)
        with self.scope() as padded:
            widths = self.add("Concat", ints(0, 0), self.add("Sub", stop, count), ints(0), axis=0)
            self.gives(self.add("Pad", self.add("Slice", x, start, stop, ints(0)), widths), np.float32)
        return self.add("If", self.add("Greater", stop, count), then_branch=padded, else_branch=whole)

    def product(self, a: Value, b: Value) -> Value:
        """A thin matrix times the rows, or the centred rows, reads the tile as it came. That saves most passes."""
        count, m, k = a.shape
        if not (a.known and b.by_row and count == 1 and b.dims == (1, k, 1) and m <= k):
            return super().product(a, b)
        columns, centre, weights = b.data, np.zeros((k, 1), b.dtype), self.filled(a).data[0]
        if (chain := self.sources(columns, "Sub")) and chain[0].inputs[1] in self.constants:
            columns, centre = chain[0].inputs[0], self.constants[chain[0].inputs[1]]
        tile, n_features = self._tile_of(columns)
        if n_features != k or centre.shape != (k, 1) or not (abs(weights) @ abs(centre) < _LARGEST_CANCELLED).all():
            return super().product(a, b)
        tile = tile if b.dtype == np.float32 else self.add("Cast", tile, size=k, to=type_code(b.dtype))
        if _THIN * m <= k:
            name = self.add("Gemm", tile, weights.T, (-weights @ centre).T)
            found = self.permuted(name, (1, 0), b.dtype, [m])
        else:
            found = self.node("Gemm", b.dtype, [m], True, weights, tile, -weights @ centre, transB=1)
        return found.seen_as((1, m, 1), (1, m, 1))

    def _tile_of(self, columns: Any) -> tuple[str, int]:
        """The tile that was transposed, and perhaps widened, to make this tensor; and its number of features, or 0."""
        if (chain := self.sources(columns, "Cast")) and chain[0].attributes["to"] == type_code(np.float64):
            columns = chain[0].inputs[0]
        return self._tiles.get(columns, ("", 0))

    def _equation(self, equation: Any, operands: list[Value]) -> list[Value]:
        if equation.primitive.name == "jit" and equation.params["name"] == "has_negative" and operands[0].by_row:
            tile, n_features = self._tile_of(operands[0].data)
            if operands[0].dims == (1, n_features):
                # One pass over float32 rows takes the place of four. A NaN that it skips still spoils the product.
                least = self.node("ReduceMin", np.float32, [], True, tile, axes=(1,), keepdims=0)
                return [self.operate("lt", least, 0).seen_as((1,), (1,))]
        return super()._equation(equation, operands)

    def _run(self, tile: str, n_features: int, own: Pass) -> list[Value]:
        row = self.permuted(tile, (1, 0), np.float32, [n_features])
        self._tiles[row.data] = tile, n_features
        return [self.filled(x, True) for x in self.call(own.function, *map(Value.constant, own.parameters), row)]

    def _on_tile(self, tile: str, n_features: int, passes: Sequence[Pass]) -> list[Result]:
        *values, again = self._run(tile, n_features, passes[0])

        def corrected() -> list[Result]:
            places = self.add("Reshape", self.add("NonZero", self.lanes(again, ())), ints(ROWS, 1))
            better = self.over_rows(self.add("GatherND", tile, places), n_features, passes[1:])
            pairs = zip(map(self._rows_first, values), better, strict=True)
            return [old._replace(name=self.add("ScatterND", old.name, places, new.name)) for old, new in pairs]

        return self._unless(self.any_row(again), values, corrected) if passes[1:] else [*map(self._rows_first, values)]

    def _rows_first(self, x: Value) -> Result:
        tensor = self.lanes(x, x.shape)
        return Result(self.add("Transpose", tensor, perm=(1, 0)) if x.shape else tensor, x.dtype, x.shape)

    def _unless(self, condition: str, values: list[Value], instead: Callable[[], list[Result]]) -> list[Result]:
        """The `values`, or other results if the condition holds."""
        branches: dict[str, Any] = {}
        # A branch must write its results anew, so each has the transposing to do.
        for name, make in ("then_branch", instead), ("else_branch", lambda: [*map(self._rows_first, values)]):
            with self.scope() as branches[name]:
                for result in (results := make()):
                    self.gives(result.name, result.dtype)
        names = self.add_many("If", len(results), condition, **branches)
        return [result._replace(name=name) for result, name in zip(results, names, strict=True)]
