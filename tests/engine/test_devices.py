"""The GPU's plan and several devices, as far as a CPU can show them."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jbayes as jb
from jbayes.data.gpu_scatter import gpu_sums
from jbayes.engine import plan
from tests import families
from tests.job_answers import MOMENT_SHAPES, check_hard_moments
from tests.lowering import check_lowers_for_cuda
from tests.oracles import KINDS, answers, assert_same_moments, awkward_sample, draw, random_model

UNROLLED = {"lda", "qda", "naive", "mixture", "student"}
OUTPUTS = ["posterior", "log_posterior", "log_likelihood", "log_evidence", "risk", "decide"]


@pytest.mark.parametrize("name", families.NAMES)
def test_every_family_lowers_for_cuda(name):
    model, x = families.model_of(name).replace(reject_cost=0.2), jax.ShapeDtypeStruct((400_001, 4), np.float32)
    for output in OUTPUTS if name in UNROLLED else ["decide"]:
        text = check_lowers_for_cuda(jax.vmap(getattr(model, output)), x)
        assert ("mosaic_gpu" in text) == (name in UNROLLED)
    check_lowers_for_cuda(lambda x: model.risk(x, observed=x > 0), x)
    check_lowers_for_cuda(jax.grad(lambda x: model.log_evidence(x).sum()), x)


@pytest.mark.parametrize("kind", KINDS)
def test_wide_traced_and_float64_models_lower_for_cuda(kind, x64):
    for d, dtype in (40, np.float64), (300, np.float32):
        x = jax.ShapeDtypeStruct((4_000_001, d), dtype)
        check_lowers_for_cuda(lambda model, x: model.decide(x), random_model(kind, 2, d), x)


@pytest.mark.parametrize("diagonal", [False, True])
def test_moments_lower_for_cuda(diagonal, x64):
    x, codes = np.ones((999, 5), np.float32), np.ones(999, np.int32)
    check_lowers_for_cuda(lambda *given: gpu_sums(*given, 3, diagonal), x, codes, np.ones(999))


def test_the_lowering_check_can_fail():
    x = np.ones((4, 4), np.float32)
    with pytest.raises(AssertionError):
        check_lowers_for_cuda(lambda x: x @ x, x)
    with pytest.raises((NotImplementedError, ValueError)):
        check_lowers_for_cuda(lambda x: jax.pure_callback(np.sin, x, x), x)


@pytest.mark.slow
def test_the_memory_for_moments_does_not_grow_with_classes_times_rows_times_features(x64):
    x, codes = jax.ShapeDtypeStruct((1 << 17, 32), np.float32), jax.ShapeDtypeStruct((1 << 17,), np.int32)
    assert gpu_sums.lower(x, codes, None, 5000, True).compile().memory_analysis().temp_size_in_bytes < 2e9


@pytest.mark.parametrize("kind", KINDS)
def test_the_gpu_plan_scores_alike(kind):
    model = random_model(kind, 3, 40)
    x = draw(model, 70_001)[0].astype(np.float32)
    expected = answers(model, x)["posterior"]
    holes = np.where(np.arange(40) == np.arange(50)[:, None], np.nan, x[:50])
    on_cpu = jb.score(model, holes).posterior
    with plan.forced(True):
        assert_allclose(model.posterior(x), expected, atol=1e-4)
        assert_allclose(model.posterior(jnp.asarray(x)), expected, atol=1e-4)
        assert_allclose(jb.score(model, holes).posterior, on_cpu, atol=1e-4)


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.slow
def test_the_gpu_plan_gives_the_same_moments(diagonal):
    x, y, weights = awkward_sample(270_001)
    whole = np.nan_to_num(y).astype(np.int32)
    for given in [(x, y, weights), (jnp.asarray(x), jnp.asarray(whole))]:
        expected = jb.moments(*map(np.asarray, given), diagonal=diagonal)
        with plan.forced(True):
            assert_same_moments(jb.moments(*given, diagonal=diagonal), expected)
    x[-5, :2], y[-5], weights[-5] = (np.nan, np.inf), 5, 1
    with plan.forced(True), pytest.raises(ValueError, match="feature 1 is inf in row 269996"):
        jb.moments(x, y, weights, diagonal=diagonal)


@pytest.mark.parametrize(("d", "labels", "pooled"), MOMENT_SHAPES)
@pytest.mark.slow
def test_the_gpu_plan_gives_numpys_moments_of_hard_rows(d, labels, pooled):
    with plan.forced(True):
        check_hard_moments(3001, d, labels, pooled)


def test_choosing_a_device():
    for bad, message in [("tpu", "must be 'cpu'"), ("cpu:7", "numbered from 0"), ([], "must be 'cpu'")]:
        with pytest.raises(ValueError, match=message), jb.use_device(bad):
            pass
    if jax.default_backend() == "cpu":
        with pytest.raises(ValueError, match="cuda"), jb.use_device("gpu"):
            pass


def on_four_devices():
    model = random_model("qda", 3, 4)
    x, y, weights = awkward_sample(600_001)
    with jb.use_device("cpu:0"):
        posterior, moments = model.posterior(x), jb.moments(x, y, weights)
    for forced in False, True:
        with plan.forced(forced):
            assert_allclose(model.posterior(x), posterior, atol=1e-6)
            assert_same_moments(jb.moments(x, y, weights), moments)
    used = {device for each in model._cache.values() if hasattr(each, "_params") for device in each._params.made}
    assert len(used) == 4
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
    sharded = jax.device_put(draw(model, 40_004)[0].astype(np.float32), rows)
    for call in model.posterior, jax.jit(model.posterior), jax.jit(jax.vmap(model.posterior)):
        assert call(sharded).sharding.is_equivalent_to(rows, 2)
        assert_allclose(call(sharded), answers(model, sharded)["posterior"], atol=1e-4)
    with plan.forced(True):
        many = jax.device_put(np.zeros((160_000, 4), np.float32), rows)
        assert "mosaic_gpu" in str(jax.make_jaxpr(lambda: model.posterior(many))())
    assert "all-gather" not in jax.jit(model.posterior).lower(sharded).compile().as_text()


@pytest.mark.slow
def test_one_and_four_devices_agree():
    program = "import jax; jax.config.update('jax_platforms', 'cpu'); jax.config.update('jax_num_cpu_devices', 4); "
    subprocess.run([sys.executable, "-c", f"{program}import {__name__} as t; t.on_four_devices()"], check=True)
