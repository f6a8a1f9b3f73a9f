"""`jax.export` with a symbolic batch."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jbayes as jb
from jbayes.engine import plan
from tests import families
from tests.oracles import answers, draw, random_model

METHODS = ["log_likelihood", "log_evidence", "log_posterior", "posterior", "risk", "decide", "feature_evidence"]


def rows(shape="b, 4"):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)


def reloaded(function, *arguments):
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*arguments).serialize()).call


def test_a_symbolic_batch_of_any_size():
    model = random_model("qda", reject_cost=0.3)
    call, x = reloaded(model.risk, rows()), draw(model, 5001)[0].astype(np.float32)
    for count in 1, 9, 5001:
        assert_allclose(call(x[:count]), answers(model, x[:count])["risk"], atol=1e-5)
    many = jax.ShapeDtypeStruct((1_000_001, 16), np.float32)
    wide = jax.jit(reloaded(random_model("qda", 8, 16).decide, rows("b, 16"))).lower(many).compile()
    # All rows at once would take eight times their size.
    assert wide.memory_analysis().temp_size_in_bytes < 1.2 * many.size * 4


def test_the_model_as_an_argument():
    first, second = (
        random_model("lda", seed=seed, classes=["a", "b'", "é"], calibration=jb.Calibration(2.0, np.arange(3.0)))
        for seed in range(2)
    )
    call, x = reloaded(jb.Classifier.posterior, first, rows()), draw(first, 5)[0].astype(np.float32)
    assert_allclose(call(second, x), second.posterior(x), atol=1e-5)
    with pytest.raises(ValueError, match="pytree structure"):
        call(second.replace(classes=["b'", "a", "é"]), x)


@pytest.mark.slow
@pytest.mark.parametrize("name", families.FAMILIES)
def test_every_family(name):
    model, seen = families.model_of(name), np.array([True, True, False, True])
    x = np.array([[1, 1, 0, 0], [0, 0, 0, 1], [1, 0, 0, 1]], np.float32)
    call = reloaded(lambda model, x: model.log_likelihood(x, observed=seen), model, rows())
    assert_allclose(call(model, x), families.log_likelihood(name, x, seen), atol=1e-4)


@pytest.mark.slow
def test_every_output():
    model = random_model("lda", 5, reject_cost=0.2)
    x = draw(model, 7)[0].astype(np.float32)

    def outputs(x):
        return [getattr(model, method)(x) for method in METHODS], model.risk(x, priors=np.arange(5) / 10)

    jax.tree.map(lambda own, theirs: assert_allclose(own, theirs, atol=2e-4), reloaded(outputs, rows())(x), outputs(x))


@pytest.mark.slow
def test_maps_gradients_and_fits():
    model = random_model("qda")
    x, y = draw(model, 60)
    x, y = x.astype(np.float32), y.astype(np.int32)

    def everything(x, y):
        fitted = jb.fit(x, y, "lda", classes=range(3), shrinkage=0.1)
        slopes = jax.grad(lambda x: model.log_evidence(x).sum())(x)
        return fitted.density.cov, slopes, jax.vmap(model.typicality)(x), model.transform(x), model.decide(x[:, None])

    (count,) = jax.export.symbolic_shape("b")
    shapes = jax.ShapeDtypeStruct((count, 4), np.float32), jax.ShapeDtypeStruct((count,), np.int32)
    for own, theirs in zip(reloaded(everything, *shapes)(x, y), jax.jit(everything)(x, y), strict=True):
        assert_allclose(own, theirs, atol=1e-4)
    with plan.forced(True):
        assert jax.export.export(jax.jit(model.decide), platforms=["cuda"])(rows()).platforms == ("cuda",)
