"""JAX's elementwise primitives and reductions, with its results where ONNX's operators differ or lack a type."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jbayes.persistence.onnx.tensors import Tensors, Value

BOOL = np.dtype(bool)
# The type that holds each of JAX's. Runtimes have few operators for unsigned numbers, which a binary search counts in.
HELD_AS = {np.dtype(each): np.dtype(each) for each in ("?", "i4", "i8", "f4", "f8")} | {np.dtype("u4"): np.dtype("i8")}
_UINT32_RANGE = 1 << 32
# exp of less is no normal float64, and JAX makes it 0.
_LEAST_EXPONENT = np.log(np.finfo(np.float64).tiny)

# Each primitive's operator, the kinds of numbers that it takes, and what computes it for constants.
OPERATORS: dict[str, tuple[str, str, Any]] = {
    "add": ("Add", "if", np.add),
    "add_any": ("Add", "if", np.add),
    "sub": ("Sub", "if", np.subtract),
    "mul": ("Mul", "if", np.multiply),
    "div": ("Div", "if", lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b),
    "rem": ("Mod", "if", np.fmod),
    "pow": ("Pow", "f", np.power),
    "neg": ("Neg", "if", np.negative),
    "abs": ("Abs", "if", np.abs),
    "sign": ("Sign", "if", np.sign),
    "max": ("Max", "if", np.maximum),
    "min": ("Min", "if", np.minimum),
    "round": ("Round", "f", np.rint),
    "sqrt": ("Sqrt", "f", np.sqrt),
    "exp": ("Exp", "f", np.exp),
    "log": ("Log", "f", np.log),
    "sin": ("Sin", "f", np.sin),
    "tanh": ("Tanh", "f", np.tanh),
    "eq": ("Equal", "bif", np.equal),
    "lt": ("Less", "if", np.less),
    "le": ("LessOrEqual", "if", np.less_equal),
    "gt": ("Greater", "if", np.greater),
    "ge": ("GreaterOrEqual", "if", np.greater_equal),
    "and": ("And", "b", np.bitwise_and),
    "or": ("Or", "b", np.bitwise_or),
    "xor": ("Xor", "b", np.bitwise_xor),
    "not": ("Not", "b", np.invert),
}
# The constant that leaves the other operand as it is, when it comes second.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "and": True, "or": False, "max": -np.inf, "min": np.inf}
REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_prod": "ReduceProd",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "argmax": "ArgMax",
    "argmin": "ArgMin",
}


def _is_all(x: Value, number: Any) -> bool:
    return x.known and bool((x.data == number).all())


def _spread(x: Value, shape: Sequence[int]) -> Value:
    return x.broadcast(shape, range(len(x.shape)))


class Elementwise(Tensors):
    def apply(self, name: str, dtype: Any, *operands: Any) -> Value | None:
        """One of `OPERATORS`, or None if it does not take this type. An operand after the first may be a number."""
        (op, kinds, function), first = OPERATORS[name], operands[0]
        values = [x if isinstance(x, Value) else Value.constant(x, first.dtype) for x in operands]
        shape = np.broadcast_shapes(*(x.shape for x in values))
        if all(x.known for x in values):
            found = Value.constant(function(*(x.data for x in values)), dtype)
            return found.seen_as(shape, found.dims)
        if first.dtype == BOOL and "b" not in kinds:
            wide = (self.cast(x, np.int32) for x in values)
            return self.cast(self.operate(name, *wide), dtype)
        if first.dtype.kind not in kinds:
            return None
        values = [self.cast(x, first.dtype if dtype == BOOL else dtype) for x in values]
        if name in _NEUTRAL and _is_all(values[1], _NEUTRAL[name]):
            return _spread(values[0], shape)
        if name in _NEUTRAL and name not in ("sub", "div") and _is_all(values[0], _NEUTRAL[name]):
            return _spread(values[1], shape)
        options = {"fmod": 1} if name == "rem" else {}
        if name in ("div", "rem") and first.dtype.kind == "i":
            # Dividing integers by 0, or the least one by -1, would stop the process. JAX has an answer for each.
            zero, turned = (self.operate("eq", values[1], each) for each in (0, -1))
            divisor = self.select(self.operate("or", zero, turned), values[1], Value.constant(1, dtype))
            found = self.map(op, dtype, values[0], divisor, **options)
            found = self.select(turned, found, self.operate("neg", found))
            return self.select(zero, found, values[0] if name == "rem" else Value.constant(-1, dtype))
        found = self.map(op, dtype, *values, **options)
        if name == "exp" and dtype == np.float64:
            # ONNX Runtime 1.20 never gives 0, so a sum of impossible terms would have a finite logarithm.
            return self.operate("mul", found, self.cast(self.operate("gt", first, _LEAST_EXPONENT), dtype))
        return found

    def operate(self, name: str, *operands: Any) -> Value:
        """`apply`, where the type is known to suit."""
        result = self.apply(name, BOOL if name in ("eq", "lt", "le", "gt", "ge") else operands[0].dtype, *operands)
        assert result is not None
        return result

    def is_nan(self, x: Value) -> Value:
        return self.operate("not", self.operate("eq", x, x))

    def wrapped(self, x: Value) -> Value:
        """Integers, as uint32 holds them."""
        if x.known:
            return x._replace(data=x.data % _UINT32_RANGE)
        return self.map("Mod", x.dtype, x, Value.constant(_UINT32_RANGE, x.dtype))

    def clip(self, x: Value, low: Any, high: Any) -> Value:
        if x.known:
            return x._replace(data=np.asarray(x.data.clip(low, high)))
        return self.map("Clip", x.dtype, x, Value.constant(low, x.dtype), Value.constant(high, x.dtype))

    def convert(self, x: Value, dtype: np.dtype) -> Value:
        if dtype == BOOL and x.dtype != BOOL:
            return self.operate("not", self.operate("eq", x, 0))
        if x.dtype.kind == "f" and dtype.kind in "iu":
            # JAX saturates, and makes NaN 0.
            least, most = (x.dtype.type(each) for each in (np.iinfo(dtype).min, np.iinfo(dtype).max))
            most = most if int(most) <= np.iinfo(dtype).max else np.nextafter(most, least)
            x = self.select(self.operate("eq", x, x), Value.constant(0, x.dtype), self.clip(x, least, most))
        return self.cast(x, HELD_AS[dtype])

    def select(self, which: Value, *cases: Value) -> Value:
        """`lax.select_n`."""
        chosen, shape = cases[0], np.broadcast_shapes(which.shape, *(case.shape for case in cases))
        for number, case in enumerate(cases[1:], 1):
            test = which if which.dtype == BOOL else self.operate("ge", which, number)
            if _is_all(test, True) or _is_all(test, False):
                chosen = _spread(case if _is_all(test, True) else chosen, shape)
            elif test.known and case.known and chosen.known:
                found = Value.constant(np.where(test.data, case.data, chosen.data))
                chosen = found.seen_as(shape, found.dims)
            elif case.dtype == BOOL:
                otherwise = self.operate("and", self.operate("not", test), chosen)
                chosen = self.operate("or", self.operate("and", test, case), otherwise)
            else:
                chosen = self.map("Where", case.dtype, test, case, chosen)
        return chosen

    def reduce_axes(self, name: str, x: Value, axes: Sequence[int]) -> Value:
        """One of `REDUCTIONS`, "reduce_and" or "reduce_or"."""
        if x.dtype == BOOL and not name.startswith("arg"):
            every = name in ("reduce_and", "reduce_min")
            marks = self.cast(self.operate("not", x) if every else x, np.float32)
            return self.operate("eq" if every else "gt", self.reduce_axes("reduce_sum", marks, axes), 0)
        found = x = self.cast(x, np.int32) if x.dtype == BOOL else x
        for axis in sorted(axes, reverse=True):
            found = self.reduce(REDUCTIONS[name], found, axis)
        if x.dtype.kind != "f" or name in ("reduce_sum", "reduce_prod"):
            return found
        # In JAX a NaN is the greatest and the least, where a runtime may skip it. A sum of sizes is NaN only if one is.
        sizes = self.reduce_axes("reduce_sum", self.operate("abs", x), axes)
        first_nan = self.reduce_axes(name.replace("min", "max"), self.is_nan(x), axes) if "arg" in name else sizes
        return self.select(self.is_nan(sizes), found, first_nan)
