"""Output in parts: whole or not at all, resumed after a crash, and written by a cluster."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jbayes as jb
from jbayes.jobs import parts
from tests.jobs.test_files import MODEL, POSTERIOR, ROWS, posteriors

COMMAND = ("score", "model", "in", "-o", "out/", "--keep", "a", "--json")


@pytest.fixture(autouse=True)
def _inputs(small_batches):
    Path("in").mkdir()
    ROWS[:1000].to_parquet("in/1.parquet", row_group_size=100)
    ROWS[1000:].to_parquet("in/2.parquet")
    jb.save(MODEL, "model")


@pytest.fixture
def fill_disk(cli, monkeypatch):
    """Runs the command on a disk that is full before the third part of the second file."""
    write = parts.write_encoded

    def write_or_fail(pieces, path, metadata):
        if not path.stem.endswith(("-00000", "-00001")):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(pieces, path, metadata)

    def run(*options):
        with monkeypatch.context() as patch:
            patch.setattr(parts, "write_encoded", write_or_fail)
            return cli(*COMMAND, *options, status=75)

    return run


def check_output(report):
    assert_array_equal(pd.read_parquet("out").a, ROWS.a)
    assert_allclose(posteriors("out"), POSTERIOR, atol=1e-12)
    assert report["counts"] == np.bincount(POSTERIOR.argmax(1)).tolist()
    assert [path.name for path in Path("out").iterdir() if not path.name.startswith("part-")] == ["_SUCCESS"]


def test_a_full_disk_is_resumed(cli, fill_disk):
    assert "the same command resumes" in fill_disk().err
    assert not list(Path("out").glob("part-*"))
    assert "has not finished" in cli("score", "model", "out", "-o", "other.csv", status=2).err
    min(Path("out").glob("*/*.parquet")).write_text("cut short")
    report = cli(*COMMAND).json
    assert 1000 < report["n_resumed"] < 2000
    check_output(report)


def test_what_a_power_cut_leaves_of_receipts_loses_and_repeats_no_row(cli, fill_disk):
    fill_disk()
    empty, zeroed, cut, orphaned = sorted(Path("out").glob("*/part*.json"))[:4]
    for path, content in (empty, b""), (zeroed, bytes(100)), (cut, cut.read_bytes()[:-1]):
        path.write_bytes(content)
    orphaned.with_suffix(".parquet").unlink()
    report = cli(*COMMAND).json
    assert report["n_resumed"] > 0
    check_output(report)


def test_a_killed_process_is_resumed(cli, small_batches):
    script = f"""
import os, sys
from jbayes.cli import main
from jbayes.data.files import plans
from jbayes.jobs import parts
plans._BATCH_BYTES, write, calls = {small_batches}, parts.write_encoded, []
def write_then_die(pieces, path, metadata):
    size = write(pieces, path, metadata)
    calls.append(path)
    if len(calls) == os.cpu_count() + 3 or path.stem.endswith("00002"):
        os.kill(os.getpid(), 9)
    return size
parts.write_encoded = write_then_die
main(sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", script, *COMMAND]).returncode == -signal.SIGKILL
    n_written = sum(
        pq.read_metadata(path.with_suffix(".parquet")).num_rows for path in Path("out").glob("*/part*.json")
    )
    report = cli(*COMMAND).json
    assert report["n_resumed"] == n_written < len(ROWS)
    check_output(report)


@pytest.mark.parametrize("change", ["model", "options", "inputs", "more inputs"])
def test_a_changed_job_is_not_resumed(cli, fill_disk, change):
    fill_disk()
    if change == "model":
        jb.save(MODEL.replace(reject_cost=5), "model")
    elif change == "inputs":
        before = os.stat("in/1.parquet")
        Path("in/1.parquet").write_bytes(Path("in/1.parquet").read_bytes())
        os.utime("in/1.parquet", ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "more inputs":
        ROWS[:0].to_parquet("in/3.parquet")
    options = ["--keep", "id"] * (change == "options")
    assert f"cannot resume out: the {change.split()[-1]}" in cli(*COMMAND, *options, status=2).err
    report = cli(*COMMAND, *options, "--overwrite").json
    assert report["n_resumed"] == 0
    assert_allclose(posteriors("out"), POSTERIOR, atol=1e-12)


def test_an_old_output_stays_until_the_new_one_is_whole(cli, fill_disk):
    cli("score", "model", "in", "in", "-o", "out")
    fill_disk("--overwrite")
    assert len(pd.read_parquet("out")) == 2 * len(ROWS)
    check_output(cli(*COMMAND, "--overwrite").json)


@pytest.mark.parametrize(
    ("data", "output", "message"),
    [
        ("in", "in", "holds the input"),
        ("in/1.parquet", ".", "holds the input"),
        ("in", "in/scores/", "would be read as part of in"),
        ("in/*.parquet", "in/2.parquet", "is an input"),
        ("in", "papers", "holds 'thesis.txt'"),
        ("in", "papers/thesis.txt/", "is a file"),
        ("in/*.csv", "out", "no data file matches"),
    ],
)
def test_no_file_is_put_at_risk(cli, data, output, message):
    Path("papers").mkdir()
    Path("papers/thesis.txt").write_text("precious")
    before = sorted(Path().rglob("*"))
    assert message in cli("score", "model", data, "-o", output, "--overwrite", status=2).err
    assert sorted(Path().rglob("*")) == before


def test_an_input_that_changes_meanwhile_gives_no_output():
    with pytest.raises(jb.TemporaryError, match=r"1\.parquet changed while it was read"):
        jb.score_files(MODEL, "in", "out.csv", on_progress=lambda *_: os.utime("in/1.parquet", (0, 0)))
    assert not Path("out.csv").exists()


def test_what_a_killed_job_wrote_toward_a_file_is_removed():
    leftovers = []
    jb.score_files(MODEL, "in", "out.csv", on_progress=lambda *_: leftovers.extend(Path().glob(".*")))
    for leftover in leftovers:
        leftover.write_text("half of the rows")
    jb.score_files(MODEL, "in", "out.csv", overwrite=True)
    assert not list(Path().glob(".*"))


def test_a_folder_of_text(cli):
    cli("score", "model", "in", "-o", "out.csv/")
    written = pd.concat(map(pd.read_csv, sorted(Path("out.csv").glob("part-*.csv"))))
    assert_allclose(written.filter(like="posterior"), POSTERIOR, atol=1e-12)


def test_a_cluster_gives_the_local_answers(cli, cluster):
    ROWS.to_csv("in/3.csv")
    ROWS.to_csv("in/4.csv.gz")
    results = []
    for name, where in (("local", []), ("dask", ["--scheduler", cluster.scheduler.address])):
        cli("fit", "in", "--label", "kind", "--ignore", "id", "--density", "qda", "-o", f"{name}.jbayes", *where)
        cli("score", "model", "in", "-o", name, *where)
        evaluated = cli("evaluate", "model", "in", "--label", "kind", "--json", *where).json
        written = {path.name: path.read_bytes() for path in Path(name).iterdir()}
        results.append((jb.load(f"{name}.jbayes").density.cov.tolist(), written, evaluated))
    assert results[0] == results[1]
    assert "must be a folder" in cli("score", "model", "in", "-o", "out.csv", *where, status=2).err
    ROWS.assign(b=np.where(ROWS.index == 2500, np.inf, 0)).to_parquet("bad.parquet")
    error = cli("fit", "bad.parquet", "--label", "kind", "-o", "no", *where, status=2).err
    assert "bad.parquet: feature 'b' is inf in row 2500" in error


def test_a_worker_killed_midway_loses_no_row(cluster):
    cluster.wait_for_workers(2)
    victims = [min(cluster.run(os.getpid).values())]
    ROWS.to_parquet("many.parquet", row_group_size=100)

    def kill_once(done, total):
        while victims:
            os.kill(victims.pop(), signal.SIGKILL)

    report = jb.score_files(MODEL, "many.parquet", "out", keep="a", executor=cluster, on_progress=kill_once)
    assert not victims
    check_output({"counts": report.counts.tolist()})
    cluster.wait_for_workers(2)
