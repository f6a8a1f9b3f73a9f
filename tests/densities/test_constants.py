"""Densities whose NumPy constants are read both in float32 and in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jbayes as jb


def build(kind):
    centres = np.array([[0.1], [2.1]])

    class Closure:
        n_classes, n_features = 2, 1

        def log_prob(self, x):
            return -((x - centres) ** 2).sum(1)

        def sample(self, key, y):
            return jnp.take(centres, y, 0) + jax.random.uniform(key, (len(y), 1))

    class Attribute(Closure):
        def __init__(self):
            self.held = {"centres": centres}

        def log_prob(self, x):
            return -((x - self.held["centres"]) ** 2).sum(1)

        def sample(self, key, y):
            return jnp.take(self.held["centres"], y, 0)

    class Subclass(jb.Family):
        unused: jax.Array
        log_prob, sample = Closure.log_prob, Closure.sample

    return {"closure": Closure, "attribute": Attribute, "subclass": lambda: Subclass([[0], [0]])}[kind]()


def in_float32(model):
    assert model.log_likelihood(jnp.zeros((2, 1)))[0, 0] == pytest.approx(-0.01)


def in_float64(model):
    assert model.log_likelihood(np.zeros((2, 1)))[0, 0] == -(0.1**2)


def test_the_users_own_compiled_code_may_hold_an_attribute():
    own = jax.jit((density := build("attribute")).log_prob)
    own(jnp.zeros(1))
    in_float64(jb.Classifier(density))


@pytest.mark.parametrize("kind", ["closure", pytest.param("subclass", marks=pytest.mark.slow)])
@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=pytest.mark.slow)])
def test_both_precisions_in_either_order(kind, order):
    model = jb.Classifier(build(kind))
    for check in (in_float32, in_float64)[::order]:
        check(model)


@pytest.mark.parametrize("density", [jb.Poisson([[1.0], [3.0]]), jb.Gaussian([[1.0], [3.0]], [[1.0]])], ids=repr)
def test_a_trace_that_closes_over_a_density_leaves_its_parameters_to_float64(density):
    held = jax.jit(lambda key: density.log_prob(density.sample(key, np.zeros(2, int)))).trace(jax.random.key(0))
    with jax.enable_x64(True):
        assert all(leaf.dtype == np.float64 for leaf in jax.tree.leaves(jax.jit(lambda own: own)(density)))
    assert held.out_info.dtype == np.float32


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["closure", "attribute", "subclass"])
def test_samples_and_simulations(kind):
    model, key = jb.Classifier(build(kind)), jax.random.key(0)
    in_float64(model)
    x, y = model.sample(key, 50)
    assert (model.decide(x) == y).mean() > 0.8
    assert jb.simulate(key, model, 1000, method="count").error.value < 0.1
