import gc
import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import jbayes as jb
from jbayes.engine.backends.fused.machine import Machine
from tests.cluster import cluster  # noqa: F401
from tests.store import bucket, no_other_store, s3_server  # noqa: F401

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    # JAX's caches grow to millions of objects, and each full collection walks them all.
    gc.set_threshold(50_000, 20, 100)
    # The tests fill the cores already, so threads for each compilation or matrix product only add work.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_parallel_codegen_split_count=1"
    # The GPU tests run without the libraries that the other tests, and the command line, import.
    if config.option.markexpr == "gpu":
        config.args = sorted(map(str, ROOT.glob("tests/engine/test_gpu*.py")))


@pytest.fixture(autouse=True)
def no_silent_fallback(caplog):
    """A fused kernel that fails leaves right answers, so only its log can tell."""
    yield
    logged = [record.message for record in caplog.get_records("call")]
    assert not [message for message in logged if re.search("fused [CG]PU kernel failed", message)]


@pytest.fixture
def data():
    """The folder of public data sets."""
    if not os.environ.get("JBAYES_DATA"):
        pytest.skip("set JBAYES_DATA to the folder of public data sets")
    return Path(os.environ["JBAYES_DATA"])


@pytest.fixture
def fish():
    return jb.load(ROOT / "configs/fish.toml")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by one for each compilation, by XLA or of a fused kernel."""
    seen, compile_source = [], Machine.compile
    monkeypatch.setattr(Machine, "compile", lambda *given: seen.append("fused") or compile_source(*given))

    def listener(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in an empty folder, and checks its exit status."""
    from jbayes.cli import main

    monkeypatch.chdir(tmp_path)
    # On a busy machine a line of progress would join the messages that tests read.
    monkeypatch.setattr("jbayes.cli.terminal._LOG_SECONDS", 3600)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert stopped.value.code == status, err
        return SimpleNamespace(out=out, err=err, json=json.loads(out) if "--json" in arguments and out else None)

    return run


@pytest.fixture
def small_batches(tmp_path, monkeypatch):
    """An empty folder, and batches of a few hundred rows. It gives their size in bytes."""

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jbayes.data.files.plans._BATCH_BYTES", size := 20_000)
    return size
