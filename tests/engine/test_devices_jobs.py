"""Simulation and search give one answer on any plan, devices, cores and cluster, and lower for CUDA."""

import functools
import math
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jbayes as jb
from jbayes.engine import compilation, plan
from jbayes.evaluation.simulation import counting, drawing, units
from jbayes.selection import enumeration, exact_errors, gpu_enumeration, pruning
from jbayes.selection.kernels import bounds, completions
from tests.conftest import ROOT
from tests.job_answers import KEY, SAMPLES, figures, search_answers, simulation_answers, weak
from tests.lowering import check_lowers_for_cuda
from tests.oracles import KINDS, random_model

COINS = jb.Classifier(jb.Bernoulli([[0.2, 0.5], [0.6, 0.4]]))


@functools.cache
def local_answers():
    return simulation_answers(), search_answers()


def assert_local_answers(simulation, search):
    assert_array_equal(simulation, local_answers()[0])
    assert_array_equal(search, local_answers()[1])


@pytest.fixture
def lowered(monkeypatch):
    """Under the GPU's plan, checks each kernel at its first call. Gives the list of those kernels."""
    seen, compiled = [], compilation.compiled

    def checked(function, static_argnums=None):
        def call(*arguments):
            if function not in seen:
                seen.append(function)
                cut = len(arguments) if static_argnums is None else np.min(static_argnums)
                check_lowers_for_cuda(lambda *given: function(*given, *arguments[cut:]), *arguments[:cut])
            return compiled(function, static_argnums=static_argnums)(*arguments)

        return call

    monkeypatch.setattr(compilation, "compiled", checked)
    return seen


@pytest.mark.slow
def test_the_gpu_plan_counts_stops_and_searches_alike(lowered):
    with plan.forced(True):
        answers = simulation_answers(), search_answers()
    assert lowered == [drawing.batch_sums, completions.rate_tiles, bounds.split_nodes]
    assert_local_answers(*answers)


@pytest.mark.parametrize(
    ("model", "method"), [(random_model("qda", 2, 2), "importance"), (COINS, "conditional")], ids=["tilts", "sampler"]
)
@pytest.mark.slow
def test_the_gpu_plan_weighs_alike(lowered, model, method):
    with plan.forced(True):
        report = jb.simulate(KEY, model, SAMPLES, method=method)
    assert lowered == [drawing.batch_sums]
    assert_allclose(figures(report), figures(jb.simulate(KEY, model, SAMPLES, method=method)), rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_counting_lowers_to_one_fused_kernel(kind, x64):
    experiment = counting.prepare(random_model(kind, 3, 5, reject_cost=0.3), None, np.dtype(np.float64), False)[0]
    sums = functools.partial(drawing.batch_sums, most=1 << 17, room=1 << 30)
    assert "mosaic_gpu" in check_lowers_for_cuda(sums, experiment, KEY, np.int32(0), np.ones((2, 4), np.int32))


def test_only_narrow_rows_are_counted_many_units_at_once(monkeypatch):
    monkeypatch.setattr(plan, "device_bytes", lambda: 60 << 30)
    for d, expected in (8, 64), (20_000, 1):
        model = jb.Classifier(jb.DiagonalGaussian(np.eye(2, d), np.ones((2, d))))
        with plan.forced(True):
            experiment = counting.prepare(model, None, np.dtype(np.float64), False)[0]
            assert units._Job(experiment, KEY, 10**9).step_units() == expected


@pytest.mark.slow
def test_the_gpu_plan_takes_a_unit_in_steps_if_memory_is_short(monkeypatch):
    monkeypatch.setattr(plan, "device_bytes", lambda: 1 << 26)
    model = random_model("naive", 3, 17)
    with plan.forced(True):
        report = jb.simulate(KEY, model, 10**5, method="count")
    assert_array_equal(figures(report), figures(jb.simulate(KEY, model, 10**5, method="count")))


@pytest.mark.slow
def test_the_gpu_plan_counts_curves_alike(lowered):
    def curves():
        model, options = jb.Classifier(jb.Gaussian([[0.0], [0.0]], [[1.0]])), {"key": KEY, "n": 1000}
        # Identical classes put every row exactly on a cut.
        rejected = jb.error_reject(model, [0.6, 0.1, 0.5], **options).reject_rate.value
        return jb.roc(model, [1, 0, -np.inf], **options).detection.value, rejected

    with plan.forced(True):
        assert_array_equal(curves(), [[1, 0, 0], [0, 1, 0]])
    assert lowered == [drawing.batch_sums]


def test_the_exact_error_criterion_lowers(x64):
    density = random_model("qda", 2, 4).density
    check_lowers_for_cuda(exact_errors._of_batch, density.means[None], density.cov[None], np.array([0.5, 0.5]))


@pytest.mark.parametrize("tail", [3, 5])
def test_longer_completions_in_many_tiles_and_units(monkeypatch, tail):
    model = random_model("lda", 2, 18)
    options = {"top": 300, "method": "enumerate", "include": [7], "groups": [[1, 2], [9, 15, 16]]}
    expected = jb.select_features(model, 8, **options)
    monkeypatch.setattr(enumeration, "LEAST_COMPILED_COST", 0)
    for name, value in {
        "_TAILS": [tail],
        "_TILE": 8,
        "_STEP_TILES": 16,
        "_UNIT_STEPS": 2,
        "_MOST_PREFIXES": 50,
    }.items():
        monkeypatch.setattr(gpu_enumeration, name, value)
    with plan.forced(True):
        found = jb.select_features(model, 8, **options)
    assert_array_equal(found.subsets, expected.subsets)
    assert found.evaluated == found.total


@pytest.mark.slow
def test_a_checkpoint_moves_between_a_cpu_and_a_gpu(tmp_path):
    def interrupt(share):
        if share > 0:
            raise KeyboardInterrupt

    search = functools.partial(jb.select_features, weak(40), 6, top=20, method="enumerate", checkpoint=tmp_path / "c")
    assert not search(progress=interrupt).optimal
    with plan.forced(True):
        found = search()
    assert found.evaluated == math.comb(40, 6)
    assert_array_equal(found.scores, local_answers()[1][0, :, -1])


@pytest.mark.slow
def test_four_devices_on_one_core(tmp_path):
    script = f"""
import os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
import jax, numpy as np, jbayes as jb
from tests.job_answers import search_answers, simulation_answers
assert jax.local_device_count() == 4
with jb.use_device("cpu:0,1,2,3"):
    np.savez({str(tmp_path / "answers")!r}, simulation_answers(), search_answers())
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True, timeout=200)
    with np.load(tmp_path / "answers.npz") as answers:
        assert_local_answers(*answers.values())


def executed(cluster):
    return sum(cluster.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.mark.slow
def test_a_cluster_gives_the_local_answers(cluster, monkeypatch):
    local_answers()
    monkeypatch.setattr(pruning, "_TASK_UNITS", 2)
    before = executed(cluster)
    simulation, between = simulation_answers(executor=cluster), executed(cluster)
    assert_local_answers(simulation, search_answers(executor=cluster))
    assert before < between < executed(cluster)


@pytest.mark.slow
def test_the_commands_take_a_scheduler(cli, cluster):
    jb.save(weak(12), "model")
    jb.save(random_model("qda", 2, 2), "small")
    for command in (["error", "small", "--seed", 1, "--method", "count"], ["select", "model", "-k", 4, "--top", 3]):
        before = executed(cluster)
        assert cli(*command, "--json", "--scheduler", cluster.scheduler.address).json == cli(*command, "--json").json
        assert executed(cluster) > before


def test_a_trace_takes_no_executor():
    for job in (lambda m: jb.simulate(KEY, m, 10, executor="x"), lambda m: jb.select_features(m, 1, executor="x")):
        with pytest.raises(ValueError, match=r"leave out .*executor"):
            jax.jit(job)(random_model("lda"))
