import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jbayes as jb
from jbayes.engine.workers import CodeCache, map_units
from tests.oracles import answers, draw, random_model

MODEL = random_model("qda", 3, 5)
X = draw(MODEL, 400_003)[0]
EXPECTED = answers(MODEL, X)["posterior"]


@pytest.fixture(params=["fused", "xla"])
def backend(request):
    """Each back end reads host rows in its own way."""
    with jb.use_backend(request.param):
        yield request.param


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        unaligned,
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
    ],
)
def test_any_layout(arrange, dtype, backend):
    assert_allclose(MODEL.posterior(arrange(X.astype(dtype))), EXPECTED, atol=1e-9 if dtype == np.float64 else 1e-4)


def test_every_alignment_and_length_without_recompiling(backend, compilations):
    model = random_model("qda", 2, 7)
    x = draw(model, 300_000)[0]
    expected = model.log_evidence(x)
    assert compilations
    assert ("fused" in compilations) == (backend == "fused")
    compilations.clear()
    assert_allclose(expected, answers(model, x)["log_evidence"])
    for start, stop in [(0, 0), (0, 1), (5, 133), (1, 9001), *((start, -start) for start in range(1, 9))]:
        assert_array_equal(model.log_evidence(x[start:stop]), expected[start:stop])
    random_model("qda", 2, 7, seed=5).log_evidence(x[:10])
    assert not compilations


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, bool, np.float16, np.longdouble])
def test_any_numeric_dtype(dtype):
    x = abs(X[:100] * 2).astype(dtype)
    result = MODEL.posterior(x)
    assert result.dtype == (np.float32 if dtype == np.float16 else np.float64)
    assert_allclose(result, answers(MODEL, x)["posterior"], atol=1e-4 if dtype == np.float16 else 1e-9)


def test_leading_axes():
    cube, expected = X[:24_000].reshape(40, 600, 5), EXPECTED[:24_000].reshape(40, 600, 3)
    assert_allclose(MODEL.posterior(cube[:, 7:500]), expected[:, 7:500], atol=1e-9)
    assert_allclose(MODEL.posterior(X[0].tolist()), EXPECTED[0], atol=1e-9)
    assert MODEL.decide(X[0]).shape == ()
    assert MODEL.posterior(np.zeros((2, 0, 5))).shape == (2, 0, 3)


def test_a_masked_cell_is_not_a_measurement():
    x = np.ma.array(X[:2], mask=[[0, 1, 0, 0, 0], [0] * 5])
    assert_array_equal(MODEL.decide(x), [-1, EXPECTED[1].argmax()])


def test_calls_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda start: MODEL.posterior(X[start::4]), range(4)))
    for start, result in enumerate(results):
        assert_allclose(result, EXPECTED[start::4], atol=1e-9)


def test_units_keep_their_order_nest_and_stop_at_an_error():
    assert list(map_units(lambda n: sum(map_units(abs, range(n))), range(50))) == [n * (n - 1) // 2 for n in range(50)]
    started = []
    with pytest.raises(ZeroDivisionError):
        list(map_units(lambda n: started.append(n) or 1 / n, range(10**6)))
    assert len(started) < 10**4


def test_threads_that_need_the_same_code_compile_it_once():
    built = []
    cache = CodeCache(lambda key: time.sleep(0.01) or built.append(key) or -key, 4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cache, [1, 1, 1, 2])) == [-1, -1, -1, -2]
    cache.cache_clear()
    assert cache(1) == -1
    assert sorted(built) == [1, 1, 2]


def test_working_memory_is_bounded():
    program = """
import resource, numpy as np
from tests.oracles import random_model
model = random_model("qda", 10, 16)
x = np.broadcast_to(np.float32(1), (8_000_000, 16))
model.decide(x[:200_000])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
output = model.decide(x)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 - output.nbytes)
"""
    if sys.platform != "linux":
        pytest.skip("ru_maxrss is in kB only on Linux")
    # The rows would take 512 MB, and their log-likelihoods 320 MB.
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 100e6


def test_host_rows_with_jit_disabled():
    with jax.disable_jit():
        assert_allclose(MODEL.posterior(X[:5]), EXPECTED[:5], atol=1e-9)


def test_a_large_jax_array_comes_back_as_one():
    x = jax.numpy.asarray(X, np.float32)
    result = MODEL.posterior(x)
    assert isinstance(result, jax.Array)
    assert result.dtype == np.float32
    assert_allclose(result, EXPECTED, atol=1e-4)
    assert_allclose(jax.jit(lambda scale: scale * MODEL.posterior(x))(2.0), 2 * EXPECTED, atol=2e-4)


def test_a_caller_s_settings_do_not_reach_compilation():
    model = random_model("qda", 2, 11)
    with jax.numpy_rank_promotion("raise"):
        assert_allclose(model.posterior(np.ones((2, 11))), answers(model, np.ones((2, 11)))["posterior"])
