"""Codes, labels and columns mean the same in every file and format."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jbayes as jb

Y = np.arange(60) % 2
ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)) + 4 * Y[:, None], columns=["a", "b"]).assign(y=Y)
MODEL = jb.fit(ROWS, "y", "lda")
pytestmark = pytest.mark.usefixtures("small_batches")


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_missing_code_matches_by_value(name):
    holed = ROWS.assign(a=ROWS.a.mask(ROWS.index % 5 == 0).astype("f4"), kind=np.resize([1, 2, np.nan], 60))
    coded = holed.fillna({"a": -99.9, "kind": -999})
    coded.to_csv(name, index=False) if name == "a.csv" else coded.to_parquet(name)
    model = jb.fit_files(name, "y", "naive", missing=["-999", "-99.90"], categorical=["kind"])
    assert_allclose(model.density.parts[0].means, holed.groupby("y")[["a", "b"]].mean(), atol=1e-6)
    assert model.density.levels[2] == (1, 2)


def test_a_position_means_one_column_and_no_column_is_lost():
    ROWS.assign(id=range(60))[["id", "a", "b", "y"]].to_csv("1.csv", index=False)
    ROWS.assign(id=range(60))[["y", "b", "a", "id"]].to_csv("2.csv", index=False)
    jb.score_files(MODEL, ["1.csv", "2.csv"], "out.csv", keep=[0])
    assert pd.read_csv("out.csv").id.tolist() == [*range(60)] * 2
    ROWS[["b", "y"]].to_csv("0.csv", index=False)
    with pytest.raises(ValueError, match=r"column 'a', which 0\.csv lacks"):
        jb.fit_files(["0.csv", "1.csv"], "y", "lda", ignore="id")
    assert jb.fit_files(["0.csv", "1.csv"], -1, "lda", ignore=["id", "a"]).features == ("b",)
    with pytest.raises(ValueError, match="'a' cannot be a feature and also"):
        jb.evaluate_files(MODEL, "1.csv", "y", ignore="a")


def test_a_label_that_moves_in_a_file_without_names():
    ROWS[["y", "a", "b"]].to_csv("1.csv", index=False, header=False)
    ROWS.to_csv("2.csv", index=False, header=False)
    assert_array_equal(
        jb.evaluate_files(jb.fit_files("1.csv", 0, "lda"), "2.csv", -1).counts, jb.evaluate(MODEL, ROWS, "y").counts
    )


def test_words_match_across_writers_where_that_is_unambiguous():
    tables = [[[0.7, 0.1, 0.1, 0.1], [0.1, 0.3, 0.3, 0.3]]]
    model = jb.Classifier(jb.Categorical(tables, [["New York", "us", "US", "a"]]), classes=["True", "False"])
    assert jb.score(model, [["new\u00a0york"], ["Us"], ["A"]], "n_missing").n_missing.tolist() == [0, 1, 1]
    curly = jb.Classifier(jb.Categorical(tables, [["St. John's", "a-b", "c", "d"]]))
    assert not jb.score(curly, [["St. John\u2019s"], ["a\u2013b"]], "n_missing").n_missing.any()
    assert jb.evaluate(model, [["New York"], ["US"]], ["true", "FALSE"]).n_errors == 0


def test_a_stream_of_small_batches_is_judged_as_a_whole():
    table = pa.table({"a": pa.nulls(1200, pa.float64()), "b": np.zeros(1200)})
    with pytest.raises(ValueError, match="feature 'a' is missing"):
        list(jb.BatchScorer(MODEL)(table.to_batches(100)))
    assert len(list(jb.BatchScorer(MODEL, max_missing=1)(table.to_batches(100)))) == 12


def test_partitions_may_look_like_files_and_versioned_tables_are_refused():
    for site in "a.md", "b.bak":
        Path(f"t/data/site={site}").mkdir(parents=True)
        ROWS.to_parquet(f"t/data/site={site}/0.parquet")
    assert jb.evaluate_files(MODEL, "t/data", "y").n == jb.evaluate_files(MODEL, "t/*/*/*", "y").n == 120
    for marker, kind in ("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg"):
        (path := Path("t", marker)).parent.mkdir()
        path.touch()
        with pytest.raises(ValueError, match=kind):
            jb.evaluate_files(MODEL, "t/data/site=a.md/0.parquet", "y")
        path.unlink()
        path.parent.rmdir()


def test_an_output_that_appears_meanwhile_is_kept():
    ROWS.to_csv("a.csv")
    with pytest.raises(ValueError, match="exists"):
        jb.score_files(MODEL, "a.csv", "out.csv", on_progress=lambda *_: Path("out.csv").write_text("theirs"))
    assert Path("out.csv").read_text() == "theirs"


def test_an_output_that_has_lost_a_part_is_not_read():
    for path in "in/k=1/a.parquet", "in/k=1/b.parquet", "in/k=1/c.parquet", "in/k=2/a.parquet":
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        ROWS.to_parquet(path)
    jb.score_files(MODEL, "in", "days/1.csv/", keep=["a", "b", "y"], keep_partitions=True)
    first, *others, last = sorted(Path("days").rglob("part-*"))

    def count(data):
        return jb.evaluate_files(MODEL, data, "y").n

    def refused(part, fate, *inputs):
        for data in inputs:
            with pytest.raises(ValueError, match=f"{part.name} is {fate} since its job wrote it"):
                count(data)

    assert count("days") == 240
    whole = last.read_bytes()
    last.write_bytes(whole[: whole.rindex(b"\n", 0, -1) + 1])
    refused(last, "changed", "days", "days/1.csv/k=2", [first, *others, last])
    last.unlink()
    refused(last, "gone", "days/1.csv", "days/*/*/*.csv", "days/**/*.csv", list(Path("days/1.csv").iterdir()))
    # These do not ask for the lost part.
    assert count("days/1.csv/k=1") == count("days/*/k=1/*") == count([first, *others]) == 180
    first.unlink()
    refused(first, "gone", others)
    assert count(others[0]) == 60
    Path("days/1.csv/_SUCCESS").write_text("")
    assert count("days") == 120


def test_a_glob_does_not_pass_over_an_unfinished_output():
    Path("days/2/_unfinished-0123456789abcdef").mkdir(parents=True)
    Path("days/1").mkdir()
    ROWS.to_parquet("days/1/a.parquet")
    with pytest.raises(ValueError, match="has not finished"):
        jb.evaluate_files(MODEL, "days/*/*.parquet", "y")
