"""The code of the fused GPU kernel gives the right answers in an emulator.

`jit` keeps the emulated traces, so these tests use shapes that no others do.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jbayes as jb
from jbayes.densities import random_numbers
from jbayes.engine import plan
from jbayes.engine.backends import mosaic
from tests.engine.emulator import emulate_kernels
from tests.job_answers import KEY, figures
from tests.oracles import KINDS, answers, draw, random_model

slow = pytest.mark.slow


@pytest.fixture
def runs(monkeypatch):
    """The grids of the kernels that ran."""
    monkeypatch.setattr(mosaic, "_FEWEST_ROWS", 512)
    monkeypatch.setattr(mosaic, "_ROWS_PER_STEP", 0.01)
    return emulate_kernels(monkeypatch)


@pytest.mark.parametrize(
    ("kind", "n_classes", "d"),
    [
        ("qda", 3, 2),
        *(pytest.param(kind, 2, d, marks=slow) for kind in KINDS for d in (1, 21)),
        *(pytest.param(kind, 5, 37, marks=slow) for kind in ("lda", "naive")),
    ],
)
def test_scores_are_scipys(kind, n_classes, d, runs, x64):
    model = random_model(kind, n_classes, d, reject_cost=0.3)
    # The last block overlaps the one before it.
    x = draw(model, 1031)[0]
    expected = answers(model, x)
    x[:3, -1] = np.nan, np.inf, -np.inf
    for output in "posterior", "log_evidence", "decide":
        with plan.forced(True):
            result = np.asarray(getattr(model, output)(jnp.asarray(x)))
        assert_allclose(result[3:], expected[output][3:], atol=1e-9)
        assert_array_equal(result[:3], jb.INVALID if output == "decide" else np.nan)
    assert len(runs) == 3


def test_each_group_draws_jaxs_bits_from_its_own_seed(runs, x64):
    def bits(params, tile):
        scale, seed = params
        words = random_numbers.threefry(seed.astype(np.uint32), np.uint32(7), tile["x"][:, 0].astype(np.uint32))
        return scale * (words[0] ^ ~words[1]).astype(np.float64)

    rng = np.random.default_rng(0)
    params = np.float64(0.5), rng.integers(2**32, size=(3, 2)).astype(float)
    rows = {"x": rng.integers(2**32, size=(3, 1024, 1)).astype(float)}
    with plan.forced(True):
        found = mosaic.Mosaic().for_groups(bits, params, rows)(params, rows)
    assert_array_equal(found, jax.vmap(bits, ((None, 0), 0))(params, rows))
    assert runs


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_counts_are_those_of_the_cpu(kind, runs):
    model = random_model(kind, 6, 3, reject_cost=0.3)
    with plan.forced(True):
        report = jb.simulate(KEY, model, 140_000, method="count")
    assert runs
    assert_array_equal(figures(report), figures(jb.simulate(KEY, model, 140_000, method="count")))


@pytest.mark.parametrize("make", [mosaic._scoring, mosaic._drawing])
def test_a_sound_kernel_passes_its_probe(make, runs):
    assert mosaic._probe(make, jax.devices()[0])
    assert runs
