"""Our float64 work, beside a caller's float32 traces of the same arrays."""

import jax
import pytest

import jbayes as jb


@pytest.mark.slow
def test_a_callers_trace_may_close_over_a_models_arrays(fish):
    risk = jb.analyze(fish).risk
    scaled = jax.jit(lambda by: [by * leaf for leaf in jax.tree.leaves(fish)])
    scaled(1.0)
    assert jb.analyze(fish).risk == risk
    assert jb.simulate(jax.random.key(0), fish, 100_000).risk.value == pytest.approx(risk, rel=0.05)
