"""The gradients of a linear model, which has rules of its own for bad rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jbayes as jb
from tests.oracles import answers, draw, random_model


@pytest.mark.parametrize(
    ("method", "n_classes", "d", "offset"),
    [("posterior", 3, 12, 0), ("log_posterior", 3, 70, 100), ("posterior", 7, 6, 0)],
)
def test_rows_beside_bad_ones(method, n_classes, d, offset, x64):
    model = random_model("lda", n_classes, d, priors=[0.3, 0.7] + [0] * (n_classes - 2), offset=offset)
    x = draw(model, 6)[0]
    x[0, 3], x[1, 5] = np.nan, -np.inf
    found = jax.jit(jax.grad(lambda x: jnp.nansum(getattr(model, method)(x)[:, 0] ** 2)))(x)
    steps = 1e-6 * np.eye(d)
    above, below = (getattr(model, method)(x[2:, None] + sign * steps)[..., 0] ** 2 for sign in (1, -1))
    assert_allclose(found[2:], (above - below) / 2e-6, rtol=1e-5, atol=1e-7)
    assert not found[:2].any()


@pytest.mark.parametrize(
    ("n_classes", "d", "offset"),
    [(2, 40, 1e4), *(pytest.param(*own, marks=pytest.mark.slow) for own in [(2, 40, 0), (6, 3, 0), (20, 5, 1e4)])],
)
def test_values_and_gradients_in_float32(n_classes, d, offset):
    model = random_model("lda", n_classes, d, offset=offset)
    x = draw(model, 9)[0].astype(np.float32)
    x[0, 0], expected = np.inf, answers(model, x[1:])["posterior"]
    found, back = jax.vjp(model.posterior, jnp.asarray(x))
    for each in found, jax.jit(model.posterior)(x):
        assert np.isnan(each[0]).all()
        assert_allclose(each[1:], expected, atol=1e-4)
    weights = np.linalg.solve(model.density.cov, (model.density.means - offset).T).T
    slopes = back(jnp.zeros_like(found).at[:, 0].set(1))[0]
    assert_allclose(slopes, [[0] * d, *expected[:, :1] * (weights[0] - expected @ weights)], atol=1e-4)


def test_bad_and_overflowing_rows_leave_the_gradient_of_the_means_alone():
    rng = np.random.default_rng(0)
    means, x = (rng.normal(size=(count, 3)).astype(np.float32) for count in (6, 9))
    x[:3, 1] = np.nan, np.inf, 3e38

    def total(means):
        logs = jb.Classifier(jb.Gaussian(means, np.eye(3) / 4)).log_posterior(x)[:, 0]
        return jnp.nansum(logs), logs

    found, logs = jax.jit(jax.grad(total, has_aux=True))(means)
    posterior = answers(jb.Classifier(jb.Gaussian(means, np.eye(3) / 4)), x[3:])["posterior"]
    assert np.isnan(logs[:3]).all()
    assert_allclose(logs[3:], np.log(posterior[:, 0]), atol=1e-4)
    expected = 4 * ((np.eye(6)[0] - posterior)[..., None] * (x[3:, None] - means)).sum(0)
    assert_allclose(found, expected, atol=1e-4)
