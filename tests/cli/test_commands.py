import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jbayes as jb
from tests.conftest import ROOT
from tests.images import CUBE, MODEL, write
from tests.oracles import answers, draw, random_model

FISH = ROOT / "configs/fish.toml"


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".tsv", ".arrow"])
def test_sample_fit_score_evaluate(cli, fish, suffix):
    rows, scores = f"rows{suffix}", f"scores{suffix}"
    read = {".parquet": pd.read_parquet, ".csv": pd.read_csv, ".tsv": pd.read_table, ".arrow": pd.read_feather}[suffix]
    cli("sample", FISH, "-n", "2e4", "--seed", 1, "-o", rows)
    cli("fit", rows, "--label", "label", "--density", "lda", "-o", "model")
    assert_allclose(jb.load("model").density.means, fish.density.means, atol=0.05)
    summary = cli("score", FISH, rows, "-o", scores, "--keep", "label", "--outputs", "action,risk", "--json").json
    written, expected = read(scores), answers(fish, read(rows)[["lightness"]].to_numpy())
    assert list(written) == ["label", "action", "risk_salmon", "risk_sea bass", "risk_reject"]
    assert_allclose(written.iloc[:, 2:], expected["risk"], atol=1e-12)
    assert summary["counts"] == np.bincount(expected["decide"]).tolist()
    report = cli("evaluate", FISH, rows, "--label", "label", "--json").json
    assert report["n_errors"] == ((written.action != written.label) & (written.action != "reject")).sum()


@pytest.mark.parametrize("density", ["qda", "categorical"])
def test_a_sample_follows_the_priors_and_the_densities(cli, density):
    x, y = np.array([[0], [0], [1], [1], [1], [0], [1], [1]]), list("aaabbbbb")
    jb.save(jb.fit(x, y, density, priors=[0.2, 0.8], **{"smoothing": 0} if density != "qda" else {}), "model")
    cli("sample", "model", "-n", 20_000, "--seed", 0, "-o", "rows.csv")
    rows = pd.read_csv("rows.csv")
    assert np.mean(rows.label == "a") == pytest.approx(0.2, abs=0.01)
    assert_allclose(rows.groupby("label").mean().iloc[:, 0], [1 / 3, 4 / 5], atol=0.03)


def test_a_sample_has_no_repeated_block_and_follows_its_seed(cli):
    for name in ("a.parquet", "b.parquet"):
        cli("sample", FISH, "-n", 2_200_000, "--seed", 7, "-o", name)
    rows = pd.read_parquet("a.parquet")
    assert rows.lightness.nunique() == 2_200_000
    assert rows.equals(pd.read_parquet("b.parquet"))


def test_several_files_keep_their_order_and_ids(cli):
    ids = 2**60 + np.arange(4)
    pq.write_table(pa.table({"id": ids[:3], "lightness": [1.0, np.inf, 9.0]}), "a.parquet")
    pq.write_table(pa.table({"lightness": [5.3], "id": ids[3:]}), "b.parquet")
    done = cli("score", FISH, "a.parquet", "b.parquet", "-o", "out.parquet", "--keep", "id")
    table = pq.read_table("out.parquet")
    assert_array_equal(table["id"], ids)
    assert table["action"].to_pylist() == ["salmon", None, "sea bass", "reject"]
    assert "1 row(s) have no posterior" in done.err


def test_files_without_names(cli):
    x, y = draw(random_model("qda"), 300)
    np.save("labelled.npy", np.column_stack([y, x]))
    np.savetxt("bare.txt", x)
    np.savetxt("short.txt", x[:, :3])
    cli("fit", "labelled.npy", "--label", 0, "--density", "qda", "-o", "model")
    for name in ("labelled.npy", "bare.txt"):
        cli("score", "model", name, "-o", "out.parquet", "--overwrite")
        assert_allclose(pd.read_parquet("out.parquet").iloc[:, 1:], jb.fit(x, y, "qda").posterior(x), atol=1e-12)
    assert "4 feature(s)" in cli("score", "model", "short.txt", "-o", "no.csv", status=2).err


def test_policies_apply_without_refitting(cli):
    Path("policy.toml").write_text("priors = [0.5, 0.5]\n[loss]\ncan = [0, inf]\nbin = [1, 0]\n")
    shown = cli("show", FISH, "--policy", "policy.toml", "--reject-cost", 0.7, "--json").json
    assert (shown["actions"], shown["priors"]) == (["can", "bin", "reject"], [0.5, 0.5])
    assert (shown["loss"], shown["reject_cost"]) == ([[0, "inf"], [1, 0]], 0.7)
    assert "13.5" in cli("show", FISH).out


def test_outputs_never_destroy_a_file(cli):
    Path("a.csv").write_text("lightness\n3\n")
    Path("old.csv").write_text("precious")
    Path("link.csv").symlink_to("a.csv")
    assert "--overwrite" in cli("score", FISH, "a.csv", "-o", "old.csv", status=2).err
    assert "is an input" in cli("score", FISH, "a.csv", "-o", "link.csv", "--overwrite", status=2).err
    assert "no such file" in cli("score", FISH, "a.csv", "b.csv", "-o", "old.csv", "--overwrite", status=2).err
    assert "stdout" in cli("score", FISH, "a.csv", "-o", "-", status=2).err
    assert "writes one file" in cli("project", FISH, "-k", 1, "-o", "models/", status=2).err
    assert (Path("old.csv").read_text(), Path("a.csv").read_text()) == ("precious", "lightness\n3\n")


@pytest.mark.parametrize("command", ["cross-validate", "select -k 1"])
def test_a_header_alone_is_no_data(cli, command):
    Path("a.csv").write_text("a,b,y\n")
    assert cli(*command.split(), "a.csv", "--label", "y", status=2).err.startswith("jbayes: there are no labelled rows")


def test_held_out_posteriors_do_not_join_their_input(cli):
    cli("sample", FISH, "-n", 50, "--seed", 1, "-o", "in/a.csv")
    assert "read as part of in" in cli("cross-validate", "in", "--label", "label", "-o", "in/b.csv", status=2).err


@pytest.mark.parametrize("data", ["in", "in/*.csv"])
@pytest.mark.parametrize(
    "command",
    [
        "fit {} --label y",
        "cross-validate {} --label y",
        "calibrate FISH {} --label y",
        "operating-point FISH {} --reject-rate 0.1",
        "adapt-priors FISH {}",
        "adapt-priors FISH other.csv --reference {} --label y",
        "add-profile FISH {}",
        "transform FISH {}",
    ],
)
def test_no_output_replaces_a_file_that_a_folder_or_a_glob_leads_to(cli, command, data):
    Path("in").mkdir()
    for name in "in/a.csv", "other.csv":
        Path(name).write_text(content := "lightness,y\n3,salmon\n8,sea bass\n")
    arguments = [FISH if word == "FISH" else word for word in command.format(data).split()]
    assert "in/a.csv is an input" in cli(*arguments, "-o", "in/a.csv", "--overwrite", status=2).err
    assert Path("in/a.csv").read_text() == content


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.csv", "width\n3\n", "missing column 'lightness'"), ("a.parquet", "PAR1 cut short", "Parquet")],
)
def test_bad_data(cli, name, content, message):
    Path(name).write_text(content)
    error = cli("score", FISH, name, "-o", "out.csv", status=2).err
    assert error.startswith(f"jbayes: {name}: ")
    assert message in error


def test_reports_of_many_classes_are_short(cli):
    jb.save(jb.Classifier(jb.Gaussian(np.arange(300.0)[:, None], [[0.01]]), features=["x"]), "model")
    Path("a.csv").write_text("x\n299\n299\n7\n")
    shown = cli("show", "model").out.splitlines()
    assert len(shown) < 80
    assert shown[shown.index("Priors") + 1].split() == list(map(str, range(50)))
    scored = cli("score", "model", "a.csv", "-o", "out.csv").out.splitlines()
    assert scored[scored.index("Decisions") + 2].split() == ["299", "2", "66.67%"]
    assert scored[scored.index("Decisions") + 52] == "  and more: see --json"


def test_text_stays_text(cli):
    classes = ["=SUM(A1)", "[red]\x1b[2J", "-1.5", "+"]
    jb.save(jb.Classifier(jb.Gaussian([[0], [20], [40], [60]], [[1]]), classes=classes, features=["@x"]), "model")
    cli("sample", "model", "-n", 200, "--seed", 0, "-o", "rows.csv")
    header, *rows = csv.reader(Path("rows.csv").read_text().splitlines())
    assert header == ["'@x", "label"]
    assert {row[1] for row in rows} == {"'=SUM(A1)", *classes[1:]}
    report = cli("evaluate", "model", "rows.csv", "--label", "label").out
    assert report.startswith("0 errors in 200 rows")
    assert "[red]\\x1b[2J" in report
    assert "\x1b" not in report + cli("show", "model").out


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jbayes", "score", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Example: jbayes score" in done.stdout
    assert not {"jax", "numpy"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.slow
def test_a_process_maps_an_image_without_boto3(tmp_path):
    jb.save(MODEL, tmp_path / "model")
    check = "atexit.register(lambda: print('boto3' in sys.modules, __import__('boto3').__name__))"
    code = f"import atexit, sys; from jbayes.cli import main; {check}; main()"
    command = [sys.executable, "-c", code, "score", tmp_path / "model", write(str(tmp_path / "a.tif"), CUBE)]
    done = subprocess.run([*command, "-o", tmp_path / "map.tif"], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "False boto3"


@pytest.mark.slow
def test_a_process_scores_without_pandas_and_collects_garbage(tmp_path):
    pq.write_table(pa.table({"lightness": [3.0, 8.0]}), tmp_path / "rows.parquet")
    check = "atexit.register(lambda: print(gc.isenabled(), 'pandas' in sys.modules, __import__('pandas').__name__))"
    code = f"import atexit, gc, sys; from jbayes.cli import main; {check}; main()"
    command = [sys.executable, "-c", code, "score", FISH, tmp_path / "rows.parquet", "-o", tmp_path / "out.parquet"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "True False pandas"
    assert pq.read_table(tmp_path / "out.parquet")["label"].to_pylist() == ["salmon", "sea bass"]
