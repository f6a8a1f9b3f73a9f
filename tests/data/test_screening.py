"""Identifiers are not fitted, and suspicious numbers are pointed out."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jbayes as jb

rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"a": rng.normal(size=100), "income": rng.permutation(10**5)[:100], "y": np.arange(100) // 50})
JUNK = {
    "n": np.arange(1, 101),
    "customerId": rng.permutation(10**6)[:100],
    "when": pd.date_range("2020-01-01", periods=100, freq="h"),
    "mail": [f"user{index % 7}@example.org" for index in range(100)],
    "remark": [f"seen by nurse {index}" for index in range(100)],
}


def test_identifiers_are_left_out_with_a_note_unless_they_are_named(cli):
    rows = ROWS.assign(**JUNK)
    with pytest.warns(jb.FitWarning, match=r"'n' \(row numbers\), 'customerId' \(identifiers\), 'when' \(timestamps"):
        assert jb.fit(rows, "y", "naive").features == ("a", "income")
    assert jb.fit(rows, "y", "naive", features=["a", "n"]).features == ("a", "n")
    rows.to_csv("1.csv", index=False)
    rows.to_parquet("2.parquet")
    for files in ["1.csv", "2.parquet"], ["2.parquet"]:
        done = cli("fit", *files, "--label", "y", "--density", "naive", "-o", "model", "--overwrite", "--json")
        assert done.json["features"] == ["a", "income"]
        assert done.err.count("'mail' (e-mail addresses)") == done.err.count("--features") == 1
        assert b"example.org" not in Path("model").read_bytes()


@pytest.mark.parametrize("n_rows", [100, 2500])
def test_whole_numbers_are_screened_alike_in_every_library(n_rows):
    count = np.arange(n_rows)
    columns = {"flag": count % 2, "from 0": count, "late": np.append(np.nan, count[1:]), "row_id": 7.0 * count[::-1]}
    for library in dict, pd.DataFrame, pl.DataFrame, pa.table:
        table = library(columns) if library is dict else library(pd.DataFrame(columns))
        with pytest.warns(jb.FitWarning, match=r"'from 0' \(row numbers\), 'late' \(row numbers\), 'row_id' \(ident"):
            assert jb.summarize(table, count % 3, "lda").features == ("flag",)


@pytest.mark.parametrize(("code", "column"), [(-999, "a"), (-9, "income"), (9999.9, "a")])
def test_an_undeclared_code_is_pointed_out(code, column, cli):
    rows = ROWS.assign(**{column: ROWS[column].mask(ROWS.index % 9 == 0, code)})
    with pytest.warns(jb.FitWarning, match=f"{code} in '{column}' looks like a code"):
        jb.fit(rows, "y", "lda")
    rows.to_csv("a.csv", index=False)
    fit = "fit", "a.csv", "--label", "y", "--density", "lda", "-o", "model", "--overwrite"
    assert "--missing" in cli(*fit).err
    assert not cli(*fit, f"--missing={code}").err


def test_a_number_within_its_column_s_range_is_no_code():
    assert jb.fit(ROWS.assign(a=np.resize(np.arange(-9, 9), 100)), "y", "lda").n_features == 2


def test_a_label_of_measurements_is_refused(cli):
    with pytest.raises(ValueError, match="measurement and not a class"):
        jb.fit(ROWS, "a", "lda")
    ROWS.to_csv("a.csv", index=False)
    assert "measurement" in cli("fit", "a.csv", "--label", "a", "-o", "model", status=2).err


def test_totals_and_ditto_marks_make_no_class():
    rows = ROWS.astype({"y": str})
    with pytest.raises(ValueError, match="'Total', holds the totals"):
        jb.fit(pd.concat([rows, pd.DataFrame([{"a": np.nan, "income": rows.income.sum(), "y": "Total"}])]), "y", "lda")
    ordinary = pd.concat([rows, pd.DataFrame([{"a": 0.0, "income": 7, "y": "total"}])])
    assert jb.fit(ordinary, "y", "lda").classes == ("0", "1", "total")
    with pytest.raises(ValueError, match="ditto mark"):
        jb.fit(rows.assign(y=rows.y.mask(rows.y.duplicated(), '"')), "y", "lda")


@pytest.mark.parametrize("form", ["{:.1f} mm", "${:.2f}", "{:.1f}%"])
def test_amounts_with_a_unit_are_not_fitted_as_categories(form, cli):
    rows = ROWS.assign(a=(ROWS.a + 5).map(form.format))
    with pytest.raises(ValueError, match="column 'a' holds numbers with a unit"):
        jb.fit(rows, "y", "naive")
    rows.to_csv("rows.csv", index=False)
    assert "with a unit" in cli("fit", "rows.csv", "--label", "y", "-o", "model", status=2).err
    terms = ROWS.assign(a=["36 months", "60 months"] * 50)
    assert jb.fit(terms, "y", "naive").family.levels[0] == ("36 months", "60 months")


@pytest.mark.parametrize("kind", [np.ndarray.tolist, np.asarray, lambda e: abs(1e3 * e).round(2).tolist()])
def test_an_embedding_that_was_saved_as_text_is_not_left_out(kind, cli):
    ROWS.assign(e=list(map(kind, np.random.default_rng(0).normal(0, 1e-3, (len(ROWS), 30))))).to_csv("rows.csv")
    fit = "fit", "rows.csv", "--label", "y", "--density", "lda", "-o", "model"
    assert "column 'e' holds lists of numbers that were written as text" in cli(*fit, status=2).err
    assert "e" not in cli(*fit, "--ignore", "e", "--json").json["features"]


def test_dates_in_brackets_are_no_embedding():
    with pytest.warns(jb.FitWarning, match="left out column 'day'"):
        jb.fit(ROWS.assign(day=pd.date_range("2020", periods=len(ROWS)).strftime("[%Y-%m-%d]")), "y", "lda")


def test_levels_that_look_alike_are_pointed_out():
    with pytest.warns(jb.FitWarning, match="levels 'MALE', 'male' of feature 'sex' look alike"):
        jb.fit(ROWS.assign(sex=["male", "female", "MALE", "female"] * 25), "y", "naive")
