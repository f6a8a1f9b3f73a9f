"""Unrolls a row-wise JAX function into the scalar operations of one row, for `mosaic_kernel` to run in registers."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jbayes.engine.backends.threefry import threefry

ELEMENTWISE = frozenset(
    """add sub mul div neg abs max min exp log log1p sqrt eq ne lt le gt ge and or xor not shift_left
    shift_right_logical select_n is_finite""".split()  # noqa: SIM905
)
_REDUCTIONS = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min", "reduce_and": "and", "reduce_or": "or"}
_RUN = 32
_UNCHANGED = ("stop_gradient", "optimization_barrier", "copy")


class Step(NamedTuple):
    """One scalar: an `ELEMENTWISE` primitive or a "convert" of earlier steps, or a leaf.

    A "constant" has its value as `detail`, a "parameter" its index among all of them, and a "cell" its column.
    """

    name: str
    dtype: np.dtype
    operands: tuple[int, ...] = ()
    detail: Any = None


class Unrolled(NamedTuple):
    # By number, in an order that keeps few of them alive at once.
    steps: dict[int, Step]
    # The step of each number in one row's result.
    result: np.ndarray
    # The steps use up each run of this many cells before they read the next.
    run: int

    def most_alive(self) -> int:
        """About how many registers one row needs."""
        last_use = {number: at for at, step in enumerate(self.steps.values()) for number in step.operands}
        changes = np.zeros(len(self.steps) + 1, int)
        for at, number in enumerate(self.steps):
            changes[at] += 1
            changes[last_use.get(number, -1)] -= 1
        return int(changes.cumsum().max())


class CannotUnrollError(Exception):
    """The function has too many operations, or one with no scalar form here."""


def unroll(function: Callable[[Any, Any], Any], params: Any, row: Any, most: int) -> Unrolled:
    """`function(params, row)` in at most `most` steps. Only the arguments' shapes count, and `row` is (1, d)."""
    unroller, leaves, start = _Unroller(most), [], 0
    for leaf in jax.tree.leaves(params):
        leaves.append(unroller.leaves("parameter", start + np.arange(leaf.size).reshape(leaf.shape), leaf.dtype))
        start += leaf.size
    cells = unroller.leaves("cell", np.arange(row.size)[None], row.dtype)
    (result,) = unroller.run(jax.make_jaxpr(function)(params, row), [*leaves, cells])
    whole = Unrolled(_depth_first(unroller.steps, result.ravel().tolist()), result[0], row.size)
    if unknown := {step.detail for step in whole.steps.values() if step.name == "unknown"}:
        raise CannotUnrollError(*unknown)
    # A sum over a wide row is better taken a run at a time, for all classes at once.
    last_run: dict[int, int] = {}
    for number, step in whole.steps.items():
        own = step.detail // _RUN if step.name == "cell" else -1
        last_run[number] = max([own, *(last_run[operand] for operand in step.operands)])
    by_run = sorted((number for number in whole.steps if last_run[number] >= 0), key=last_run.__getitem__)
    in_runs = Unrolled(_depth_first(unroller.steps, by_run + result.ravel().tolist()), result[0], min(_RUN, row.size))
    return min(whole, in_runs, key=lambda order: order.most_alive() + order.run)


def _depth_first(steps: Sequence[Step], wanted: list[int]) -> dict[int, Step]:
    """The steps that `wanted` need, each just before its first use."""
    ordered: dict[int, Step] = {}
    stack = wanted[::-1]
    while stack:
        step = steps[stack[-1]]
        if waiting := [number for number in step.operands if number not in ordered]:
            stack += waiting[::-1]
        else:
            ordered[stack.pop()] = step
    return ordered


class _Unroller:
    """Interprets a jaxpr on arrays of step numbers, so that NumPy does all the rearranging."""

    def __init__(self, most: int) -> None:
        self.steps: list[Step] = []
        self._numbers: dict[Step, int] = {}
        self._most = most

    def leaves(self, name: str, details: np.ndarray, dtype: np.dtype) -> np.ndarray:
        self._check_size(details.size)
        numbers = [self._number(Step(name, dtype, (), detail)) for detail in details.ravel().tolist()]
        return np.array(numbers, int).reshape(details.shape)

    def run(self, closed: Any, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        jaxpr = closed.jaxpr
        known = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*map(self._constant, closed.consts), *arguments], strict=True)
        )

        def read(variable: Any) -> np.ndarray:
            if hasattr(variable, "val"):
                return self._constant(np.asarray(variable.val, variable.aval.dtype))
            return known[variable]

        for equation in jaxpr.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Any, operands: list[np.ndarray]) -> list[np.ndarray]:
        name, options = equation.primitive.name, equation.params
        if name in ("jit", "custom_jvp_call"):
            return self.run(options.get("jaxpr") or options["call_jaxpr"], operands)
        if name in _UNCHANGED:
            return operands
        if name == "threefry2x32":
            words = [jax.ShapeDtypeStruct(each.shape, np.uint32) for each in operands]
            return self.run(jax.make_jaxpr(lambda words: threefry(words, operator.rshift))(words), operands)
        if name == "unstack":
            return [operands[0].take(at, options["axis"]) for at in range(len(equation.outvars))]
        if equation.primitive.multiple_results:
            raise CannotUnrollError(name)
        out = equation.outvars[0].aval
        self._check_size(out.size)
        return [np.broadcast_to(self._one_result(name, options, operands, out.shape, out.dtype), out.shape)]

    def _one_result(self, name: str, options: Any, operands: list[Any], shape: Any, dtype: np.dtype) -> np.ndarray:
        if name in ELEMENTWISE:
            return self._map(name, dtype, *operands)
        if name in _REDUCTIONS:
            terms = np.moveaxis(operands[0], options["axes"], range(len(options["axes"]))).reshape(-1, *shape)
            return functools.reduce(functools.partial(self._map, _REDUCTIONS[name], dtype), terms)
        match name, operands:
            case "convert_element_type", [x]:
                return self._map("convert", dtype, x)
            case "integer_pow" | "square", [x] if options.get("y", 2) == 2:
                return self._map("mul", dtype, x, x)
            case "dot_general", [a, b] if options["dimension_numbers"] == (((1,), (0,)), ((), ())) and b.ndim == 2:
                self._check_size(a.size * b.shape[1] // 2)
                terms = self._map("mul", dtype, a.T[:, :, None], b[:, None])
                return functools.reduce(functools.partial(self._map, "add", dtype), terms)
            case "reshape" | "squeeze", [x] if options.get("dimensions") is None or name == "squeeze":
                return x.reshape(shape)
            case "transpose", [x]:
                return x.transpose(options["permutation"])
            case "broadcast_in_dim", [x]:
                return np.expand_dims(x, [i for i in range(len(shape)) if i not in options["broadcast_dimensions"]])
            case "slice", [x]:
                ends = options["start_indices"], options["limit_indices"], options["strides"] or [1] * x.ndim
                return x[tuple(map(slice, *ends))]
            case "concatenate", _:
                return np.concatenate(operands, options["dimension"])
            case "iota", []:
                return self._constant(np.indices(shape, dtype)[options["dimension"]])
        # Only an error if a result needs it.
        return self.leaves("unknown", np.full(shape, name), dtype)

    def _constant(self, values: Any) -> np.ndarray:
        values = np.asarray(values)
        return self.leaves("constant", values, jax.dtypes.canonicalize_dtype(values.dtype))

    def _map(self, name: str, dtype: np.dtype, *operands: np.ndarray) -> np.ndarray:
        numbers = np.frompyfunc(lambda *each: self._operate(name, dtype, each), len(operands), 1)(*operands)
        return np.asarray(numbers, int)

    def _operate(self, name: str, dtype: np.dtype, operands: tuple[int, ...]) -> int:
        first, last = self.steps[operands[0]], self.steps[operands[-1]]
        if name == "convert" and first.dtype == dtype:
            return operands[0]
        if name == "convert" and first.name == "constant":
            return int(self._constant(dtype.type(first.detail)))
        if name == "select_n" and first.name == "constant":
            return operands[1 + first.detail]
        # A constant 0 stands for the empty half of a triangular matrix, so its terms are left out.
        if name == "mul" and first.name == "constant" and first.detail == 0:
            return operands[0]
        if name == "add" and last.name == "constant" and last.detail == 0:
            return operands[0]
        return self._number(Step(name, dtype, operands))

    def _number(self, step: Step) -> int:
        if step not in self._numbers:
            self._check_size(len(self.steps))
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def _check_size(self, size: int) -> None:
        if size > self._most:
            raise CannotUnrollError(f"more than {self._most} steps")
