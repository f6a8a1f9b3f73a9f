"""Scoring and moments on a real GPU: `pytest -m gpu`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jbayes as jb
from jbayes.engine.backends.mosaic import passes_drawing_probe, passes_probe
from tests import families
from tests.job_answers import MOMENT_SHAPES, check_hard_moments
from tests.oracles import KINDS, answers, assert_same_moments, awkward_sample, draw, random_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")]


@pytest.mark.parametrize(
    ("kind", "n_classes", "d", "outputs"),
    [
        ("qda", 3, 5, ["posterior", "log_posterior", "log_likelihood", "log_evidence", "risk", "decide"]),
        ("lda", 2, 1, ["posterior", "decide"]),
        ("lda", 7, 50, ["posterior"]),
        ("naive", 40, 33, ["posterior"]),
        ("qda", 2, 24, ["log_posterior"]),
        ("qda", 4, 100, ["posterior"]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_device_arrays_give_scipys_answers(kind, n_classes, d, outputs, dtype, x64):
    model = random_model(kind, n_classes, d, reject_cost=0.3)
    x = draw(model, 40_003)[0].astype(dtype)
    expected, tolerance = answers(model, x), 1e-4 if dtype == np.float32 else 1e-9
    x[:3, -1] = np.nan, np.inf, -np.inf
    for output in outputs:
        # Enough rows for the fused kernel.
        result = getattr(model, output)(jnp.asarray(np.tile(x, (8, 1))))
        assert result.device.platform == "gpu"
        result = np.asarray(result)[-len(x) :]
        assert_array_equal(result[:3], jb.INVALID if output == "decide" else np.nan)
        if output == "decide":
            assert_allclose(expected["risk"][range(3, len(x)), result[3:]], expected["risk"][3:].min(1), atol=tolerance)
        else:
            assert_allclose(result[3:], expected[output][3:], atol=tolerance)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_every_family(name):
    model = families.model_of(name)
    with jb.use_device("cpu"):
        x = np.asarray(model.sample(jax.random.key(0), 20)[0], np.float32)
    observed = np.random.default_rng(0).random(x.shape) > 0.2
    many = model.log_likelihood(jnp.asarray(np.tile(x, (2001, 1))))
    assert_allclose(np.asarray(many)[-20:], families.log_likelihood(name, x), atol=1e-4)
    assert_allclose(
        model.log_likelihood(x.astype(float), observed=observed), families.log_likelihood(name, x, observed)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_host_rows_in_awkward_units(kind):
    model = random_model(kind, 3, 6, offset=1e4, units=np.logspace(-3, 3, 6), correlation=0.999)
    x = draw(model, 1_500_001)[0].astype(np.float32)
    expected = answers(model, x)["posterior"]
    assert_allclose(model.posterior(x), expected, atol=1e-4)
    assert_allclose(model.posterior(np.asfortranarray(x[:7], np.float64)), expected[:7], atol=1e-9)


def test_the_last_rows_of_a_hundred_million():
    # More than 2**31 cells, so an index of 32 bits would wrap.
    model, n = random_model("qda", 3, 24), 100_000_003
    x = jax.jit(lambda key: jnp.tile(jax.random.normal(key, (1_000_003, 24)), (100, 1))[:n])(jax.random.key(0))
    posterior, expected = model.posterior(x), answers(model, x[-1000:])
    assert_allclose(posterior[-1000:], expected["posterior"], atol=1e-4)
    assert_allclose(posterior.sum(1).min(), 1, atol=1e-6)
    # Priors for each row take XLA's kernels, a tile at a time.
    assert_allclose(model.posterior(x, priors=model.priors)[-1000:], expected["posterior"], atol=1e-4)


def test_the_fused_kernel_really_runs():
    if jax.devices()[0].compute_capability != "9.0":
        pytest.skip("the fused kernel needs a Hopper card")
    assert passes_probe.here()
    assert passes_drawing_probe.here()
    posterior, x = random_model("qda", 3, 4).posterior, jnp.ones((400_000, 4))
    assert "mosaic_gpu" in jax.jit(posterior).lower(x).as_text()
    with jb.use_backend("xla"):
        assert "mosaic_gpu" not in jax.jit(posterior).lower(x).as_text()


def test_transformations():
    model = random_model("lda", 3, 5)
    x = jnp.asarray(draw(model, 40_003)[0], np.float32)
    expected = answers(model, x)["posterior"]
    assert_allclose(jax.jit(jax.vmap(model.posterior))(x), expected, atol=1e-4)
    assert_allclose(jax.jit(lambda model, x: model.posterior(x))(model, x), expected, atol=1e-4)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
    assert_allclose(model.posterior(jax.device_put(x[:40_000], rows)), expected[:40_000], atol=1e-4)
    on_cpu = jax.jit(model.posterior)(jax.device_put(x, jax.devices("cpu")[0]))
    assert on_cpu.device.platform == "cpu"
    assert_allclose(on_cpu, expected, atol=1e-4)
    slope = jax.grad(lambda x: model.log_evidence(x).sum())(x)
    assert_allclose(
        slope, (expected @ model.density.means - np.asarray(x)) @ np.linalg.inv(model.density.cov), atol=1e-4
    )


@pytest.mark.parametrize("diagonal", [False, True])
def test_moments(diagonal):
    x, y, weights = awkward_sample(3_000_001)
    for given in [(x, y, weights), (jnp.asarray(x), jnp.asarray(np.nan_to_num(y), np.int32))]:
        with jb.use_device("cpu"):
            expected = jb.moments(*map(np.asarray, given), diagonal=diagonal)
        assert_same_moments(jb.moments(*given, diagonal=diagonal), expected)


@pytest.mark.parametrize(("d", "labels", "pooled"), MOMENT_SHAPES)
def test_moments_of_hard_rows(d, labels, pooled):
    check_hard_moments(200_001, d, labels, pooled)
