"""The gradient in its rows of a linear model, which has a rule of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.oracles import answers, draw, random_model


@pytest.mark.parametrize(("method", "d", "offset"), [("posterior", 12, 0), ("log_posterior", 70, 100)])
def test_wide_rows_beside_bad_ones(method, d, offset, x64):
    model = random_model("lda", 3, d, priors=[0.3, 0.7, 0], offset=offset)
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
