"""The fused CPU kernel gives XLA's answers, on any vector width, and stays inside its arrays."""

import ctypes
import logging
import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jbayes as jb
from jbayes.decision.inference import Inference, factors_of
from jbayes.engine.backends.fused import machine, program
from jbayes.engine.rows import Columns, Layout
from tests import families
from tests.oracles import answers, draw, random_model

F4, F8 = np.dtype(np.float32), np.dtype(np.float64)
HOST = machine.host()
NARROWER = {"avx2": ("haswell", "+avx,+avx2,+fma"), "sse": ("x86-64", "+sse2")}
ODD = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 1e-30, 3e9, -3e9, 1e30, -1e30, np.inf, -np.inf, np.nan]
slow = pytest.mark.slow


@pytest.fixture(params=["host", "avx2", pytest.param("sse", marks=slow)])
def width(request, monkeypatch):
    """Code for this processor, or for an older one whose instructions it has."""
    if request.param != "host":
        cpu, features = NARROWER[request.param]
        if not set(features.split(",")) <= set(HOST.features.split(",")):
            pytest.skip(f"this processor has no {request.param}")
        monkeypatch.setattr(machine, "host", lambda: HOST._replace(cpu=cpu, features=features))


def fused(function, x, params=(), into=None):
    """`function(params, x)`, which gives a list, by the fused kernel and nothing else."""

    def of_tile(params, tile):
        return {f"{at:03}": result for at, result in enumerate(function(params, tile["x"]))}

    compiled = program.Fused().for_host(of_tile, params, (Layout.of("x", x, x.dtype),), 0, False)
    assert compiled is not None
    return [each.copy() for each in compiled({"x": x}, slice(0, x.shape[0]), into).values()]


def check_against_xla(function, x, params=()):
    with jax.enable_x64(True):
        expected = jax.jit(function)(params, x)
    for at, (found, own) in enumerate(zip(fused(function, x, params), expected, strict=True)):
        assert found.dtype == own.dtype
        if own.dtype.kind == "f":
            tolerance = 30 * np.finfo(own.dtype).eps
            assert_allclose(found, own, rtol=tolerance, atol=tolerance, err_msg=f"result {at}")
        else:
            assert_array_equal(found, own, err_msg=f"result {at}")


@pytest.mark.parametrize("dtype", [F4, pytest.param(F8, marks=slow)])
def test_operations_on_every_pair_of_odd_numbers(dtype, width):
    def function(_, x):
        a, b = x.T
        unary = lax.neg, lax.abs, lax.sign, lax.sqrt, lax.rsqrt, lax.floor, lax.ceil, lax.round, jnp.rint, lax.is_finite
        unary += lax.exp, lax.expm1, lax.log, lax.log1p, lax.erfc, lax.logistic, lambda a: a**-3
        binary = lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min, lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge
        whole, by = a.astype(np.int32), b.astype(np.int32) * 16
        shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, lax.max, lax.bitwise_xor
        return [
            *(each(a) for each in unary),
            *(each(a, b) for each in binary),
            *(each(whole, by) for each in shifts),
            *(a.astype(kind) for kind in (bool, np.int8, np.uint32, np.int64, np.float64, np.float32)),
            *(whole.astype(kind) for kind in (bool, np.uint8, np.uint64, dtype)),
            *(jnp.clip(a, -1, b), jnp.maximum(a, 1), ~(a < b), whole.astype(np.uint32) > 7, x.max(1), x.prod(1)),
            *(
                jnp.searchsorted(np.array(sorted(ODD[:-1]), dtype), a, side, method="compare_all")
                for side in ("left", "right")
            ),
        ]

    check_against_xla(function, np.array([(a, b) for a in ODD for b in ODD], dtype))


@pytest.mark.parametrize("dtype", [F4, F8])
def test_elementary_functions_are_right_to_a_few_units_in_the_last_place(dtype, width):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    low, high, spread = np.log(info.tiny), np.log(info.max), rng.uniform(-1, 1, 200)
    ends = np.nextafter([low, high], dtype.type(0))
    small = spread * 10 ** rng.uniform(-20, 0, 200)
    cases = {
        "exp": np.r_[ends, rng.uniform(low, high, 198)],
        "log": np.r_[info.smallest_subnormal, info.max, np.exp(rng.uniform(low, high, 98)), 1 + spread[:100] / 2],
        "log1p": small,
        "expm1": np.r_[small[:100], 3 * spread[:100]],
        # Few bits, so that the square is exact.
        "erfc": np.round(rng.uniform(-3, np.sqrt(-low) - 0.5, 200) * 64) / 64,
    }
    x = np.array(list(cases.values()), dtype).T.copy()
    results = fused(lambda _, x: [getattr(lax, name)(x[:, at]) for at, name in enumerate(cases)], x)
    for name, own, found in zip(cases, x.T, results, strict=True):
        expected = [float(getattr(mpmath, name)(float(each))) for each in own]
        assert_allclose(found, expected, rtol=(40 if name == "erfc" else 3) * info.eps, err_msg=name)


def _shapes(params, x):
    table, (cube, index) = params, (x[:, :24].reshape(-1, 2, 3, 4), (x[:, 24] * 4).astype(np.int32))

    def of_row(row, index):
        def swap(carry, each):
            return (carry[1], carry[0] * each[0] + each[1].sum() + index), carry[0].max() - each[1]

        def outer(total, own):
            return total + lax.scan(lambda inner, each: (inner * each + total, None), own.sum(), own)[0], total

        (a, b), stacked = lax.scan(swap, (row[0, 0], table[0, :4]), (row[1], table[:3]), reverse=True)
        return [
            *(a, b, stacked, *lax.scan(outer, row[0, 0, 0], row[1]), lax.scan(outer, row[0, 0, 1], row[1, :1])[0]),
            row.transpose(2, 0, 1)[::-1, :, 1::2],
            jnp.einsum("abc,adc->dab", row, row[:, :2] + 1),
            jnp.einsum("abc,bc->a", row, table[:3, :4]),
            jnp.concatenate([row.T.ravel(), table[0], jnp.arange(3.0, dtype=row.dtype)]),
            jnp.stack(jnp.split(row, 2, 2)[::-1], 1).sum((0, 2)),
            sum(jnp.unstack(row, axis=1)) * jnp.log(abs(table)).sum(),
            row[:, np.array([2, 0, 2])],
            (row > 0).any(1),
            table[0],
        ]

    picks = index[:, None] + np.arange(3, dtype=np.int32)
    return [
        *jax.vmap(of_row)(cube, index),
        *(jnp.take(table, picks, 0, mode=mode) for mode in ("clip", "fill")),
        jnp.take_along_axis(jnp.exp(x), picks, 1, mode="clip"),
        jax.vmap(lambda row, at: lax.dynamic_slice(row, (at,), (5,)))(x, index),
        lax.select_n(jnp.clip(index, 0, 2), *x[:, :3].T),
    ]


@pytest.mark.parametrize("dtype", [F8, pytest.param(F4, marks=slow)])
def test_changes_of_shape_products_gathers_and_scans(dtype):
    rng = np.random.default_rng(1)
    check_against_xla(_shapes, rng.uniform(-1, 1, (70, 25)).astype(dtype) * 2, rng.normal(size=(5, 6)).astype(dtype))


def _random_steps(rng, pool, count, depth=0):
    """Adds arrays to the pool, each made from earlier ones. They stay of moderate size, and have no jumps."""

    def pick():
        return jnp.atleast_1d(pool[-1 - min(int(rng.exponential(3)), len(pool) - 1)])

    def like(shape):
        other = pick()
        return other.mean() if rng.random() < 0.3 else other.ravel()[np.resize(np.arange(other.size), shape)]

    def scan(x):
        first, seed = (like((2,)), pick()), rng.integers(1000)

        def body(carry, each):
            own = _random_steps(np.random.default_rng(seed), [*pool[-2:], *carry, each], 3, depth + 1)
            return (jnp.sqrt(abs(carry[0]) + 1) + own[-1].mean(), carry[1] / 2 + own[-2].max()), own[-1]

        carry, stacked = lax.scan(body, first, x[:5], reverse=rng.random() < 0.5)
        pool.extend(carry)
        return stacked

    for _ in range(count):
        x = pick()
        axis = int(rng.integers(x.ndim))
        steps = [
            lambda x, axis: jnp.exp(-abs(x)),
            lambda x, axis: x * like(x.shape[axis:]) / 2,
            lambda x, axis: jnp.maximum(x, like(x.shape)) - x.mean(axis, keepdims=True),
            lambda x, axis: (x * x).mean(axis) / (1 + abs(x).max()),
            lambda x, axis: x.transpose(rng.permutation(x.ndim)),
            lambda x, axis: x.reshape(x.shape[::-1]),
            lambda x, axis: jnp.flip(x, axis)[int(rng.integers(len(x))) :: int(rng.integers(1, 3))],
            lambda x, axis: jnp.concatenate([x, jnp.broadcast_to(like(x.shape), x.shape)], axis),
            lambda x, axis: (
                x @ jnp.broadcast_to(like(shape := (x.shape[-1], int(rng.integers(1, 15)))), shape) / len(x.T)
            ),
            lambda x, axis: jnp.take(x, (pool[0].ravel()[:2] * 4).astype(np.int32), axis, mode="clip"),
            lambda x, axis: scan(x) if depth < 2 else -x,
        ]
        made = steps[rng.integers(len(steps))](x, axis)
        pool.append(made if made.size < 400 and made.ndim < 5 else made.mean(0))
    return pool


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(25, 45))])
def test_random_programs_agree_with_xla(seed):
    rng = np.random.default_rng(seed)
    x, table = rng.normal(size=(45, rng.integers(2, 20))), rng.normal(size=rng.integers(1, 8, 2))

    def function(table, x):
        def of_row(row):
            return _random_steps(np.random.default_rng(seed), [row, table, row - table[0, 0]], 12)[-4:]

        return jax.vmap(of_row)(x)

    with jax.enable_x64(True):
        expected = jax.jit(function)(table, x)
    rows = [x, np.asfortranarray(x), Columns(list(x.T))][seed % 3]
    for found, own in zip(fused(function, rows, table), expected, strict=True):
        assert_allclose(found, own, rtol=1e-10, atol=1e-10)


def at_a_page_edge(values, start):
    """A copy whose first or last byte lies against a page that may not be touched."""
    pages = -(-values.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    first = mmap.PAGESIZE if start else (pages + 1) * mmap.PAGESIZE - values.nbytes
    copy = np.ndarray(values.shape, values.dtype, memory, first, order="F" if values.flags.fnc else "C")
    copy[...] = values
    return copy


def _mirrored(params, tile):
    return {"out": tile["x"][:, ::-1] + jnp.take(params, tile["x"].astype(np.int32) - 500, mode="clip")}


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
@pytest.mark.parametrize(
    ("d", "dtype"),
    [
        (3, F4),
        (17, F4),
        (10, F8),
        *(pytest.param(d, t, marks=slow) for d in (1, 2, 4, 5, 7, 8, 9, 33) for t in (F4, F8)),
    ],
)
def test_nothing_outside_an_array_is_touched(d, dtype, width):
    """Rows, parameters and results end at an unmapped page, for every remainder of rows."""
    for layout in "rows", "fortran", "columns":
        for count in range(2, 140):
            table = at_a_page_edge(np.arange(7, dtype=dtype), start := count % 3 == 0)
            x = np.arange(count * d, dtype=dtype).reshape(count, d)
            rows = at_a_page_edge(x if layout == "rows" else np.asfortranarray(x), start)
            rows = Columns(list(rows.T)) if layout == "columns" else rows
            compiled = program.Fused().for_host(_mirrored, table, (Layout.of("x", rows, dtype),), 0, False)
            out = at_a_page_edge(np.zeros_like(x, order=compiled.order), start)
            compiled({"x": rows}, slice(0, count), {"out": out})
            assert_array_equal(out, x[:, ::-1] + np.clip(x - 500, 0, 6))


def test_rows_of_another_shape_are_refused():
    compiled = program.Fused().for_host(_mirrored, np.ones(7), (Layout.of("x", np.ones((9, 3)), F8),), 0, False)
    for x, count in [(np.ones((99, 2)), 99), (np.ones((99, 3)), 100)]:
        with pytest.raises(ValueError, match="not the rows that this code would read"):
            compiled({"x": x}, slice(0, count))


OUTPUTS = ["posterior", "log_posterior", "log_likelihood", "log_evidence", "risk", "decision"]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 13))])
def test_random_models_agree_with_xla_and_the_oracle(seed, width, compilations):
    rng = np.random.default_rng(seed)
    d, n_classes, dtype = int(80 ** rng.random()), int(2 * 20 ** rng.random()), [F4, F8][seed % 2]
    model = random_model(["qda", "lda", "naive"][seed % 3], n_classes, d, seed=seed)
    x = draw(model, 200)[0].astype(dtype)
    expected, bad = answers(model, x), rng.choice(200, 30, replace=False)
    expected["decision"] = expected["decide"]
    x[bad, rng.integers(d, size=30)] = np.resize([np.inf, -np.inf, np.nan], 30)
    given = [x, np.asfortranarray(x), {f"x{at}": column.copy() for at, column in enumerate(x.T)}][seed // 3 % 3]
    found = jb.score(model, given, OUTPUTS)
    assert set(compilations) == {"fused"}
    with jb.use_backend("xla"):
        plain = jb.score(model, given, OUTPUTS)
    good, tolerance = ~np.isin(np.arange(200), bad), 1e-4 if dtype == F4 else 1e-9
    for name in OUTPUTS:
        assert_allclose(getattr(found, name), getattr(plain, name), rtol=tolerance, atol=4 * tolerance, err_msg=name)
        assert_allclose(getattr(found, name)[good], expected[name][good], rtol=tolerance, atol=4 * tolerance)
    assert_allclose(found.posterior[good], expected["posterior"][good], atol=tolerance)
    whole = model.posterior(x)
    assert np.isnan(whole[bad]).all()
    for count in range(130):
        assert_array_equal(model.posterior(x[:count]), whole[:count])


@slow
@pytest.mark.parametrize("name", families.FAMILIES)
def test_every_family_is_fused(name, width, caplog):
    model = jax.tree.map(np.array, families.model_of(name))
    x = np.array(model.sample(jax.random.key(0), 70)[0], np.float64)
    x[::3, 1] = np.nan
    expected = families.log_likelihood(name, x, ~np.isnan(x)) + np.log(families.PRIORS)
    with caplog.at_level(logging.DEBUG, "jbayes"):
        model.posterior(x[1:3])
    assert "XLA is used" not in caplog.text
    assert_allclose(jb.score(model, x, "log_posterior").log_posterior, jax.nn.log_softmax(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("triple", "cpu"), [("aarch64-unknown-linux-gnu", "neoverse-n1"), ("arm64-apple-darwin", "apple-m1")]
)
def test_it_compiles_for_arm(triple, cpu):
    arm, outputs = machine.Machine(triple, cpu, "+neon"), frozenset(OUTPUTS)
    layouts = (Layout.of("x", np.ones((2, 5), F4), F4),)
    traced = program.trace(Inference(outputs, True, True), factors_of(random_model("qda", 3, 5), outputs, F4), layouts)
    module, generator = arm.compile(program.write(*traced, layouts, arm).kernel.source)
    assembly = generator.emit_assembly(module)
    assert "fmla" in assembly
    assert ".4s" in assembly


def test_what_it_cannot_compute_goes_to_xla(compilations):
    class Sorted:
        n_classes, n_features = 2, 3

        def log_prob(self, x):
            return jnp.sort(x)[:2]

    assert jb.Classifier(Sorted()).log_likelihood([3.0, 1.0, 2.0]).tolist() == [1, 2]
    assert compilations
    assert "fused" not in compilations


@slow
def test_threads_that_compile_at_once_do_not_wait_for_each_other():
    def score(d):
        # Enough rows to fill the workers, which then compile for the missing cells.
        x = np.zeros((200_000, d))
        x[::1000, 0] = np.nan
        return jb.score(random_model("naive", 2, d), x, "n_missing").n_missing.sum()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(score, range(8, 14), timeout=100)) == [200] * 6


def test_a_failure_falls_back_to_xla(monkeypatch):
    warnings, model = [], random_model("lda", 3, 23)
    monkeypatch.setattr(program, "_log", SimpleNamespace(warning=lambda *given: warnings.append(given)))
    monkeypatch.setattr(machine.Machine, "compile", lambda *_: 1 / 0)
    x = draw(model, 9)[0]
    assert_allclose(model.posterior(x), answers(model, x)["posterior"], atol=1e-12)
    assert len(warnings) == 1
    program._compiled.cache_clear()


@slow
def test_it_scores_without_llvmlite():
    code = """
import sys
sys.modules["llvmlite"] = None
import jbayes as jb
assert jb.Classifier(jb.Gaussian([[0.0], [2.0]], [[1.0]])).posterior([1.0]).tolist() == [0.5, 0.5]
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""
