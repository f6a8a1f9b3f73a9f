"""The array methods under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

import jbayes as jb
from tests.oracles import KINDS, answers, draw, random_model

METHODS = ["log_likelihood", "log_evidence", "log_posterior", "posterior", "risk", "decide"]


def everything(model, x):
    return {method: getattr(model, method)(x) for method in METHODS}


@pytest.mark.parametrize(
    ("kind", "enabled"),
    [
        *[("lda", False), ("lda", True), ("qda", False), ("naive", True)],
        *(pytest.param(*own, marks=pytest.mark.slow) for own in [("qda", True), ("naive", False)]),
    ],
)
def test_jit_and_vmap(kind, enabled):
    models = [random_model(kind, seed=seed, reject_cost=0.3) for seed in range(2)]
    model, x = models[0], draw(models[0], 20)[0]
    with jax.enable_x64(enabled):
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
        results = [
            jax.jit(lambda x: everything(model, x))(x),
            jax.jit(jax.vmap(everything, (None, 0)))(model, x),
            jax.tree.map(lambda a: a[0], jax.jit(jax.vmap(everything, (0, None)))(stacked, x)),
        ]
        assert isinstance(jax.jit(model.posterior)(x), jax.Array)
        with pytest.raises(ValueError, match="vmap"):
            stacked.posterior(x)
    tolerance = 1e-10 if enabled else 1e-4
    for result in results:
        assert result["risk"].dtype == (np.float64 if enabled else np.float32)
        for method, expected in answers(model, x).items():
            assert_allclose(result[method], expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_gradients_match_finite_differences(kind, x64):
    model = random_model(kind, d=2, reject_cost=0.3)
    x = jnp.asarray(draw(model, 3)[0])

    @jax.jit
    def outputs(model, x):
        return model.log_posterior(x), model.log_evidence(x), model.risk(x)

    check_grads(outputs, (model, x), order=1, eps=1e-6)
    check_grads(jax.jit(model.log_posterior), (x,), order=2, modes=["fwd"], eps=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_row_leaves_gradients_alone(kind):
    model = random_model(kind, priors=[0.5, 0.5, 0])
    x = jnp.asarray(draw(model, 5)[0])
    gradient = jax.jit(jax.grad(lambda model, x: jnp.nansum(model.risk(x)[:, 0] + model.log_evidence(x))))
    spoiled = jnp.concatenate([x, jnp.array([[np.nan, 0, 0, 0], [0, np.inf, 0, 0]])])
    for with_bad, clean in zip(*map(jax.tree.leaves, (gradient(model, spoiled), gradient(model, x))), strict=True):
        assert np.isfinite(clean).all()
        assert_allclose(with_bad, clean, rtol=1e-4, atol=1e-6)


def test_a_model_can_be_built_inside_a_trace():
    def posterior(gap, prior):
        density = jb.Gaussian([[0.0], [gap]], [[1.0]])
        return jb.Classifier(density, priors={0: 1 - prior, 1: prior}).posterior(np.array([1.0]))[1]

    assert_allclose(jax.vmap(posterior)(jnp.array([2.0, 0.0]), jnp.array([0.5, 0.2])), [0.5, 0.2], atol=1e-6)
    assert jax.grad(posterior)(2.0, 0.5) == pytest.approx(-0.25)


def test_numpy_rows_inside_a_trace_stay_numpy_and_exact(fish):
    def function(scale):
        posterior = fish.posterior(np.array([5.0]))
        assert posterior.dtype == np.float64
        return scale * posterior[0]

    assert jax.jit(jax.grad(function))(1.0) == pytest.approx(fish.posterior([5.0])[0])
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("count", [20_000, 20_011])
def test_large_jax_arrays_are_tiled(count):
    model = random_model("qda", 8, 16)
    x = draw(model, count)[0].astype(np.float32)
    assert_allclose(jax.jit(model.posterior)(x), answers(model, x)["posterior"], atol=1e-4)
    many = jax.ShapeDtypeStruct((50 * count, 16), np.float32)
    whitened_bytes = 50 * count * 8 * 16 * 4
    assert jax.jit(model.decide).lower(many).compile().memory_analysis().temp_size_in_bytes < whitened_bytes / 6


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int8])
def test_traced_calls_use_at_least_float32(fish, dtype):
    result = fish.posterior(jnp.array([5], dtype))
    assert result.dtype == np.float32
    assert_allclose(result, fish.posterior([5.0]), atol=1e-6)


def test_labels_of_different_types_do_not_share_compiled_code():
    identity = jax.jit(lambda model: model)
    for classes in [(0, 1), (False, True), (0.0, 1.0)]:
        assert list(map(type, identity(random_model("lda", 2, classes=classes)).classes)) == list(map(type, classes))


@pytest.mark.slow
def test_subset_sample_and_discriminants_trace():
    model, key = random_model("qda"), jax.random.key(1)
    subsets = np.array([[0, 2], [3, 1]])
    traced = jax.vmap(lambda indices: model.subset(indices).posterior(jnp.ones(2)))(subsets)
    assert_allclose(traced, [model.subset(indices).posterior([1.0, 1.0]) for indices in subsets], atol=1e-5)
    x, y = jax.jit(lambda model: model.sample(key, 9))(model)
    assert_array_equal(y, model.sample(key, 9)[1])
    assert_allclose(x, model.sample(key, 9)[0], atol=1e-5)
    assert_allclose(jax.jit(jb.Classifier.discriminants)(model).linear, model.discriminants().linear, atol=1e-4)


def test_the_leaves_are_the_parameters(fish):
    fish.posterior([1.0])
    assert [np.shape(leaf) for leaf in jax.tree.leaves(fish)] == [(2, 1), (1, 1), (2,), (2, 2), ()]
    assert "Gaussian" in repr(jax.tree.map(lambda _: None, fish))
