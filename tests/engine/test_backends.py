"""A fused kernel that fails falls back to XLA, and can be switched off."""

import sys

import jax
import numpy as np
import pytest

import jbayes as jb
from jbayes.engine import backends, plan
from jbayes.engine.backends import mosaic, mosaic_kernel
from jbayes.engine.devices import PerDevice
from tests.lowering import check_lowers_for_cuda
from tests.oracles import random_model

MODEL = random_model("lda", 2, 3)
# Each case has its own number of rows, since jit keeps what it has traced.
COUNTS = iter(range(50_000, 51_000))


def is_fused():
    return "mosaic_gpu" in check_lowers_for_cuda(MODEL.posterior, jax.ShapeDtypeStruct((next(COUNTS), 3), np.float32))


def test_the_fused_kernel_can_be_switched_off(monkeypatch):
    assert is_fused()
    with jb.use_backend("xla"):
        assert not is_fused()
    monkeypatch.setenv("JBAYES_BACKEND", "xla")
    assert not is_fused()
    with jb.use_backend("auto"):
        assert is_fused()
    with pytest.raises(ValueError, match="must be one of 'auto', 'mosaic', 'fused', 'xla'"), jb.use_backend("fast"):
        pass


@pytest.mark.parametrize("fault", ["import", "attribute", "lowering"])
def test_a_broken_kernel_falls_back(fault, monkeypatch, caplog):
    if fault == "import":
        monkeypatch.delattr(backends, "mosaic_kernel")
        monkeypatch.setitem(sys.modules, mosaic_kernel.__name__, None)
    elif fault == "attribute":
        monkeypatch.delattr(mosaic_kernel.mosaic, "warpgroup_barrier")
    else:
        unknown = jax.extend.core.Primitive("unknown")
        unknown.def_abstract_eval(lambda x: x)
        monkeypatch.setattr(mosaic_kernel, "run", lambda program, params, x, each: unknown.bind(x[:, :2]))
    assert not is_fused()
    assert "XLA is used" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("error", [0, 1e-3])
def test_the_probe_finds_a_wrong_answer(error, monkeypatch, caplog):
    monkeypatch.setattr(mosaic_kernel, "run", lambda program, scales, x, each: jax.numpy.exp(x * scales) + error)
    probe = PerDevice(lambda device: mosaic._probe(mosaic._scoring, device))
    # It is first called inside a caller's trace.
    jax.jit(probe.here)()
    assert probe.here() is (error == 0)
    assert ("failed its probe" in caplog.text) == (error > 0)
    caplog.clear()


def test_a_failed_probe_falls_back(monkeypatch):
    monkeypatch.setattr(mosaic, "passes_probe", PerDevice(lambda device: False))
    monkeypatch.setattr(plan, "on_cpu", lambda: False)
    assert not is_fused()
