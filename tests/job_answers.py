"""Moments, simulations and searches whose answers must not depend on the plan, the devices or the cluster."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import jbayes as jb
from tests.oracles import random_model
from tests.selection_oracle import chain

KEY = jax.random.key(0)
# Five units and a part, which no number of devices divides.
SAMPLES = 5 * 2**17 + 12_345
# Features, labels and pooling, for each way in which a GPU tiles, multiplies and reads labels.
MOMENT_SHAPES = [(2, [0, 1], False), (5, [-3, 0, 7, 27, 28], False), (9, [1, 33, 700], False), (40, [0, 1], True)]


def check_hard_moments(n, d, labels, pooled):
    """Far offsets, a constant column, holes, and an outlier of tiny weight as each class's first row."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(1e4, 1, (n, d)).astype(np.float32), np.resize(np.int32(labels), n)
    x[:, 0], x[50::97, 1], x[: len(labels), 1] = 0.1, np.nan, 1e9
    for weights in None, np.where(np.arange(n) < len(labels), 1e-20, rng.integers(0, 3, n)):
        found = jb.moments(jnp.asarray(x), jnp.asarray(y), weights, pooled=pooled)
        shares, complete, scatters = np.ones(n) if weights is None else weights, ~np.isnan(x).any(1), []
        for at, label in enumerate(labels):
            rows, own = x[complete & (y == label)].astype(float), shares[complete & (y == label)]
            assert_allclose(found.counts[at], own.sum(), 1e-13)
            assert_allclose(found.means[at], np.average(rows, 0, own), 1e-10)
            scatters.append(np.cov(rows[:, 1:].T, ddof=0, aweights=own).reshape(d - 1, d - 1) * own.sum())
        ours, expected = (found.pooled_scatter, sum(scatters)) if pooled else (found.scatter, np.array(scatters))
        sizes = np.sqrt(expected.diagonal(0, -2, -1))
        assert (abs(ours[..., 1:, 1:] - expected) < 1e-10 * sizes[..., None] * sizes[..., None, :]).all()
        assert not ours[..., 0].any()
        assert (found.classes, found.n_incomplete) == (tuple(labels), (~complete & (shares > 0)).sum())


def weak(n, seed=0):
    rng = np.random.default_rng(seed)
    return chain(n, rng.uniform(0.1, 0.3, n) * rng.choice([-1, 1], n))


def figures(report):
    return np.concatenate([[report.n], report.risk, np.ravel(report.confusion)])


def simulation_answers(**options):
    model = random_model("qda", 2, 2)
    counted = jb.simulate(KEY, model, SAMPLES, method="count", **options)
    stopped = jb.simulate(KEY, model, 10**9, method="count", rtol=0.002, **options)
    assert 16 * 2**17 < stopped.n < 10**7
    return np.array([figures(counted), figures(stopped)])


def search_answers(**options):
    found = [jb.select_features(weak(40), 6, top=20, method=method, **options) for method in ("enumerate", "prune")]
    assert found[0].evaluated == found[0].total
    return np.array([np.column_stack([each.subsets, each.scores]) for each in found])
