"""Runs the MLIR of a Mosaic kernel in NumPy, with all threads in step, so that a CPU can check what a GPU would do."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, func

from jbayes.engine.backends import mosaic, mosaic_kernel

_FUNCTIONS = {
    **dict.fromkeys(["addi", "addf"], np.add),
    **dict.fromkeys(["subi", "subf"], np.subtract),
    **dict.fromkeys(["muli", "mulf"], np.multiply),
    **dict.fromkeys(["maxsi", "maximumf"], np.maximum),
    **dict.fromkeys(["minsi", "minui", "minimumf"], np.minimum),
    **dict.fromkeys(["index_castui", "index_cast", "extui", "uitofp", "sitofp", "fptosi", "fptoui"], np.asarray),
    **{"andi": np.bitwise_and, "ori": np.bitwise_or, "xori": np.bitwise_xor, "shli": np.left_shift},
    **{"shrui": np.right_shift, "divui": np.floor_divide, "divf": np.divide, "negf": np.negative, "absf": np.abs},
    **{"select": np.where, "exp": np.exp, "log": np.log, "log1p": np.log1p, "sqrt": np.sqrt},
}
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_COMPARISONS["ge"] = "greater_equal"


def emulate_kernels(monkeypatch):
    """Takes the branches for CUDA, and emulates their kernels. Gives a list that gets the grid of each run."""
    grids, by_platform = [], jax.lax.platform_dependent

    def as_gpu_kernel(body, grid, block, given, out, scratch):
        module, arrays = ir.Module.create(), (*given, out, *scratch)
        types = [ir.MemRefType.get(each.shape, mosaic_kernel._type(each.dtype)) for each in arrays]
        with ir.InsertionPoint(module.body):
            func.FuncOp.from_py_func(*types, name="kernel")(lambda *refs: body(None, *refs[:3], refs[3:]))
        module.operation.verify()

        def run(*inputs):
            grids.append(grid)
            # Memory that nothing wrote must not pass for a result.
            result = np.full(out.shape, -77, out.dtype)
            shared = [np.full((grid[0], *each.shape), np.nan, each.dtype) for each in scratch]
            _run(module.body.operations[0].entry_block, [*map(np.asarray, inputs), result, *shared], grid, block)
            return result

        # The callback's thread may lack x64, so numbers travel as bytes.
        def kernel(*inputs):
            def of_bytes(*raw):
                typed = (np.asarray(own).ravel().view(each.dtype) for own, each in zip(raw, given, strict=True))
                return run(*typed).view(np.uint8)

            raw = jax.ShapeDtypeStruct((out.size * out.dtype.itemsize,), np.uint8)
            return jax.pure_callback(of_bytes, raw, *(each.view(np.uint8) for each in inputs)).view(out.dtype)

        # The back end checks that its kernel lowers for CUDA, which a callback does not here.
        return functools.partial(by_platform, cpu=kernel, default=lambda *_: np.zeros(out.shape, out.dtype))

    monkeypatch.setattr(mosaic_kernel.mosaic, "as_gpu_kernel", as_gpu_kernel)
    monkeypatch.setattr(mosaic_kernel.mosaic, "warpgroup_barrier", lambda: None)
    monkeypatch.setattr(mosaic, "lax", SimpleNamespace(platform_dependent=lambda *given, cuda, default: cuda(*given)))
    return grids


def _dtype(kind):
    """MLIR's integers have no sign. They are held as unsigned, and signed operations see them anew."""
    return np.dtype({"index": "u8", "i1": "?", "i32": "u4", "i64": "u8", "f32": "f4", "f64": "f8"}[str(kind)])


def _signed(x):
    return -x.astype(np.int8) if x.dtype == bool else x.view(f"i{x.itemsize}") if x.dtype.kind == "u" else x


@np.errstate(all="ignore")
def _run(code, memories, grid, block):
    values, (blocks, threads) = dict(zip(code.arguments, memories, strict=True)), np.ogrid[: grid[0], : block[0]]
    sizes = {"block_id": [blocks, 0, 0], "thread_id": [threads, 0, 0], "grid_dim": grid, "block_dim": block}

    def place(memory, index):
        return index if memory.ndim == 1 else (blocks, index)

    for step in code.operations:
        (dialect, name), given = step.operation.name.split("."), [values[each] for each in step.operands]
        if name == "store":
            value, memory, index = given
            memory[place(memory, index)] = value
        elif name == "load" and dialect == "vector":
            values[step.result] = given[0][:, int(given[1]) :, None]
        elif name != "return":
            if dialect == "gpu":
                value = sizes[name]["xyz".index(str(step.dimension).rstrip(">")[-1])]
            elif name == "constant":
                value = step.value.value
            elif name == "load":
                value = given[0][place(*given)]
            elif name == "extract":
                value = given[0][:, step.static_position[0]]
            elif name in ("cmpi", "cmpf"):
                test = (arith.CmpIPredicate if name == "cmpi" else arith.CmpFPredicate)(step.predicate.value).name
                value = getattr(np, _COMPARISONS[test[-2:].lower()])(*map(_signed, given) if test[0] == "s" else given)
            else:
                value = _FUNCTIONS[name](*map(_signed, given) if name in ("maxsi", "minsi", "sitofp") else given)
            value = np.asarray(value, np.int64 if name == "fptosi" else None)
            values[step.result] = value.astype(_dtype(step.result.type))
