"""Turns the jaxpr of one row into nodes. What depends on the parameters alone is computed now, and stored."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jbayes.persistence.onnx.control import Control
from jbayes.persistence.onnx.elementwise import HELD_AS, OPERATORS, REDUCTIONS
from jbayes.persistence.onnx.graph import UNKNOWN, ints
from jbayes.persistence.onnx.lowering import BY_NAME, LOWERINGS, round_away, solve_by_inverse
from jbayes.persistence.onnx.tensors import Value

# The option that holds each call's jaxpr.
_CALLS = {"custom_vmap_call": "call"} | dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr")
_CALLS |= dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
_UNCHANGED = ("stop_gradient", "optimization_barrier", "copy", "device_put", "name")
# Those that only move numbers about, and which of their operands hold those numbers.
_MOVES = {"rev": [0], "tile": [0], "pad": [0, 1], "scatter": [0, 2]}
# NumPy computes these for constants at once, where JAX would first compile them.
_QUICK = ("ne", "square", "integer_pow")


class Tracer(Control):
    def call(self, function: Callable[..., Any], *arguments: Value, **options: Any) -> list[Value]:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
        # Some of JAX's functions stay whole in the first trace.
        traced: Any = jax.jit(functools.partial(function, **options)).trace(*shapes)
        return self.run(traced.lojax.jaxpr, arguments)

    def run(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, values = getattr(closed, "jaxpr", closed), dict[Any, Value]()

        def value_of(atom: Any) -> Value:
            return self._constant(atom.val, atom.aval) if hasattr(atom, "val") else values[atom]

        for variable, array in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[variable] = self._constant(array, variable.aval)
        values.update(zip(jaxpr.invars, arguments, strict=True))
        for equation in jaxpr.eqns:
            values.update(
                zip(equation.outvars, self._equation(equation, [*map(value_of, equation.invars)]), strict=True)
            )
        return [*map(value_of, jaxpr.outvars)]

    def _constant(self, array: Any, aval: Any) -> Value:
        if not isinstance(aval.dtype, np.dtype):
            return self._unknown(f"a value of type {aval.dtype}", aval)
        return Value.constant(np.asarray(array, aval.dtype), HELD_AS.get(aval.dtype))

    def _unknown(self, what: str, aval: Any, *operands: Value) -> Value:
        """The error names the first of several, which is the cause of the rest."""
        name = self.add(UNKNOWN, *(x.data for x in operands if not x.known), what=what)
        return Value.stored(name, HELD_AS.get(aval.dtype, np.float64), aval.shape, True)

    def _equation(self, equation: Any, operands: list[Value]) -> list[Value]:
        name, options = equation.primitive.name, equation.params
        taken, outs = ([each.aval for each in side] for side in (equation.invars, equation.outvars))
        if name == "jit" and options["name"] == "first_least" and len(operands) == 1:
            return [self.cast(self.reduce("ArgMin", operands[0], 0), outs[0].dtype)]
        if name == "jit" and options["name"] == "most_probable_class" and len(operands) == 1:
            # JAX may have dropped a result that is not used.
            best = self.reduce("ArgMax", operands[0], 0)
            return [best if out.dtype.kind == "i" else self.take(operands[0], best) for out in outs]
        if name == "jit" and options["name"] in BY_NAME and "bitcast_convert_type" in str(options["jaxpr"]):
            return self.call(BY_NAME[options["name"]], *operands)
        if name in _CALLS:
            return self.run(options[_CALLS[name]], operands)
        if name in _UNCHANGED or not outs:
            return operands[: len(outs)]
        if name == "platform_index":
            # The branch for any platform has no calls into one's libraries.
            return [Value.constant(len(options["platforms"]) - 1, outs[0].dtype)]
        if not any(out.size for out in outs):
            return [self._constant(np.zeros(out.shape), out) for out in outs]
        odd = [each.dtype for each in (*taken, *outs) if each.dtype not in HELD_AS]
        known, results = all(x.known for x in operands), None
        if not odd:
            results = self._direct(name, options, operands, outs)
        if results is None and known and all(isinstance(out.dtype, np.dtype) for out in outs):
            found = _evaluate(
                equation, [np.asarray(self.filled(x).data, own.dtype) for x, own in zip(operands, taken, strict=True)]
            )
            return list(map(self._constant, found, outs))
        if results is None and not odd:
            results = self._composed(equation, operands, outs)
        if results is None:
            return [
                self._unknown(f"the operation {name}{f' on {odd[0]}' if odd else ''}", out, *operands) for out in outs
            ]
        wraps = outs[0].dtype.kind == "u" and name in ("add", "sub", "mul", "neg", "convert_element_type")
        return [self.wrapped(results[0])] if wraps else results

    def _direct(self, name: str, options: Any, operands: list[Value], outs: list[Any]) -> list[Value] | None:
        """What costs constants no compilation."""
        shape, dtype, result = outs[0].shape, outs[0].dtype, None
        match name, operands:
            case "round", [x] if options["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
                return self.call(round_away, x)
            case _ if name in OPERATORS:
                result = self.apply(name, HELD_AS[dtype], *operands)
            case _ if name in _QUICK:
                return self.call(LOWERINGS[name], *operands, **options)
            case "convert_element_type", [x]:
                result = self.convert(x, dtype)
            case "select_n", _:
                result = self.select(*operands)
            case "iota", []:
                counts = Value.constant(np.arange(shape[options["dimension"]]), HELD_AS[dtype])
                result = counts.broadcast(shape, [options["dimension"]])
            case "broadcast_in_dim", [x]:
                axes = options["broadcast_dimensions"]
                result = self.transpose(x, np.argsort(axes).tolist()).broadcast(shape, sorted(axes))
            case "reshape" | "squeeze", [x]:
                order = options["dimensions"] if name == "reshape" else None
                result = self.reshape(x if order is None else self.transpose(x, order), shape)
            case "transpose", [x]:
                result = self.transpose(x, options["permutation"])
            case "slice", [x]:
                bounds = options["start_indices"], options["limit_indices"], options["strides"] or [1] * len(shape)
                for axis, own in enumerate(zip(*bounds, strict=True)):
                    result = x = self.slice(x, axis, *own)
            case "split" | "unstack", [x]:
                ends = np.cumsum([0, *options.get("sizes", [1] * len(outs))]).tolist()
                pieces = map(functools.partial(self.slice, x, options["axis"]), ends, ends[1:])
                return [self.reshape(piece, out.shape) for piece, out in zip(pieces, outs, strict=True)]
            case "concatenate", _:
                result = self.concatenate(operands, options["dimension"])
            case "stack", _:
                one = [1 if axis == options["axis"] else size for axis, size in enumerate(shape)]
                result = self.concatenate([self.reshape(x, one) for x in operands], options["axis"])
            case "gather", [x, indices]:
                result = self._gather(x, indices, options, shape)
            case "cond", _:
                return self.branch(options, operands)
        return None if result is None else [result]

    def _composed(self, equation: Any, operands: list[Value], outs: list[Any]) -> list[Value] | None:
        name, options, dtype = equation.primitive.name, equation.params, HELD_AS[outs[0].dtype]
        match name, operands:
            case "triangular_solve", [a, b] if a.known:
                return self.call(solve_by_inverse, a, b, **options)
            case _ if name in LOWERINGS:
                return self.call(LOWERINGS[name], *operands, **options)
            case _, [x] if name in REDUCTIONS or (name in ("reduce_and", "reduce_or") and dtype.kind == "b"):
                return [self.cast(self.reduce_axes(name, x, options["axes"]), dtype)]
            case "dot_general", [a, b] if dtype.kind != "b":
                return [
                    self._dot(self.cast(a, dtype), self.cast(b, dtype), options["dimension_numbers"], outs[0].shape)
                ]
            case "cumsum", [x]:
                cells, axis = self.lanes(self.filled(x), x.shape), np.array(options["axis"], np.int64)
                return [self.node("CumSum", dtype, x.shape, x.by_row, cells, axis, reverse=int(options["reverse"]))]
            case "top_k" | "sort", [x]:
                axis = options.get("axis", options.get("dimension", -1)) % len(x.shape)
                found = self._sorted(x, axis, outs[0].shape, name == "top_k")
                return [self.cast(x, out.dtype) for x, out in zip(found, outs, strict=False)]
            case "scan", _:
                return self.scan(options, operands, outs)
            case "while", _:
                return self.repeat(options, operands)
            case "custom_linear_solve", _:
                ends = np.cumsum(options["const_lengths"]).tolist()
                return self.run(options["jaxprs"].solve, [*operands[ends[1] : ends[2]], *operands[ends[3] :]])
            case _ if name in _MOVES and all(x.known or at in _MOVES[name] for at, x in enumerate(operands)):
                return [self._moved(equation, operands, _MOVES[name])]
        return None

    def _sorted(self, x: Value, axis: int, shape: Sequence[int], descending: bool) -> tuple[Value, Value]:
        """The first values along an axis, and their indices. NaN is the greatest, which ONNX leaves open."""
        keys = self.select(self.is_nan(x), x, Value.constant(np.inf, x.dtype)) if x.dtype.kind == "f" else x
        cells, keys = (self.lanes(self.filled(each), x.shape) for each in (x, keys))
        order = self.add_many("TopK", 2, keys, ints(shape[axis]), axis=axis, largest=int(descending), size=x.size)[1]
        values = self.node("GatherElements", x.dtype, shape, x.by_row, cells, order, axis=axis)
        return values, Value.stored(order, np.int64, shape, x.by_row)

    def _moved(self, equation: Any, operands: list[Value], moving: list[int]) -> Value:
        """JAX moves the elements' numbers in their place, which shows where each of the result's comes from."""
        given, start = [self.filled(x).data if x.known else None for x in operands], 0
        for at in moving:
            given[at] = np.arange(start, start := start + operands[at].size).reshape(operands[at].shape)
        pool = self.concatenate([self.reshape(operands[at], [operands[at].size]) for at in moving], 0)
        return self.take(pool, Value.constant(_evaluate(equation, given)[0]))

    def _dot(self, a: Value, b: Value, numbers: Any, shape: Sequence[int]) -> Value:
        def matrices(x: Value, summed: Sequence[int], batch: Sequence[int], first: bool) -> Value:
            free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *batch)]
            groups = (batch, free, summed) if first else (batch, summed, free)
            sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
            return self.reshape(self.transpose(x, [axis for group in groups for axis in group]), sizes)

        return self.reshape(self.product(*map(matrices, (a, b), *numbers, (True, False))), shape)

    def _gather(self, x: Value, indices: Value, options: Any, shape: Sequence[int]) -> Value:
        """As one look-up in a table whose first axis is all those that are indexed. Every index is clamped."""
        numbers, sizes, batch = options["dimension_numbers"], options["slice_sizes"], indices.shape[:-1]
        indexed = [*numbers.start_index_map, *numbers.operand_batching_dims]
        whole = [axis for axis in range(len(x.shape)) if axis not in indexed]
        grid, dtype = (*batch, *(sizes[axis] for axis in indexed)), indices.dtype

        def counts(axis: int) -> Value:
            return Value.constant(np.arange(grid[axis]), dtype).broadcast(grid, [axis])

        place, inside = Value.constant(0, dtype), Value.constant(True)
        for at, axis in enumerate(indexed):
            if at < len(numbers.start_index_map):
                given = self.reshape(self.slice(indices, len(batch), at, at + 1), batch)
                start = self.clip(given, 0, x.shape[axis] - sizes[axis])
                inside = self.operate("and", inside, self.operate("eq", given, start))
                own = self.operate("add", start.broadcast(grid, range(len(batch))), counts(len(batch) + at))
            else:
                own = counts(numbers.start_indices_batching_dims[at - len(numbers.start_index_map)])
            place = self.operate("add", self.operate("mul", place, x.shape[axis]), own)
        for axis in whole:
            x = self.slice(x, axis, 0, sizes[axis])
        table = self.transpose(x, [*indexed, *whole])
        table = self.reshape(table, (math.prod(table.shape[: len(indexed)]), *table.shape[len(indexed) :]))
        found = self.take(table, place.broadcast(grid, range(len(place.shape))))
        # Its axes are now the batch's, and then the slices' in the table's order.
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        at_axis = {axis: at for at, axis in enumerate([*indexed, *whole], len(batch))}
        offsets, batches = (at_axis[axis] for axis in sorted(at_axis) if axis not in dropped), iter(range(len(batch)))
        order = [next(offsets if axis in numbers.offset_dims else batches) for axis in range(len(shape))]
        found = self.reshape(self.transpose(found, [*order, *map(at_axis.__getitem__, dropped)]), shape)
        if options["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return found
        inside = inside.broadcast(shape, [axis for axis in range(len(shape)) if axis not in numbers.offset_dims])
        return self.select(inside, Value.constant(options["fill_value"], x.dtype), found)


def _evaluate(equation: Any, arrays: Sequence[Any]) -> list[Any]:
    results = equation.primitive.bind(*map(jax.numpy.asarray, arrays), **equation.params)
    return results if equation.primitive.multiple_results else [results]
