"""A column of groups is found and read as the label is, however the files hold it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jbayes as jb

PATIENT = np.arange(60) // 3
ROWS = pd.DataFrame({"a": np.random.default_rng(0).normal(PATIENT % 2), "patient": PATIENT, "y": PATIENT % 2})
VALIDATE = "cross-validate", "--label", "y", "--density", "lda", "--json"


def groups_of(summary):
    return sorted(np.concatenate([batch.groups for batch, _ in summary.sample.parts]))


@pytest.mark.parametrize("column", ["patient", "PATIENT", "1"])
def test_a_group_stays_whole_across_spellings_and_formats(cli, column):
    ROWS[:20].assign(patient=[f"{each}{' ' * (row % 2)}" for row, each in enumerate(PATIENT[:20])]).to_csv(
        "a.csv", index=False
    )
    # The last row is empty, and so needs no group.
    ROWS.rename(columns={"patient": "Patient"})[20:].reindex(range(20, 61)).to_parquet("b.parquet", index=False)
    report = cli(*VALIDATE, "a.csv", "b.parquet", "--groups", column).json
    assert_allclose(list(report["error"].values()), jb.cross_validate(ROWS, "y", "lda", groups="patient").error)
    summary = jb.summarize_files(["a.csv", "b.parquet"], "y", "auto", groups=column)
    assert groups_of(summary) == groups_of(jb.summarize(ROWS, "y", "auto", groups="patient"))


@pytest.mark.parametrize(("mark", "options"), [("NA", ()), (" ", ()), ("-1", ("--missing", "-1"))])
def test_a_mark_for_a_missing_cell_is_no_group(cli, mark, options):
    ROWS.assign(patient=ROWS.patient.astype(str).mask(ROWS.index == 7, mark)).to_csv("a.csv", index=False)
    for command in VALIDATE, ("fit", "--label", "y", "-o", "model"):
        said = cli(*command, "a.csv", "--groups", "patient", *options, status=2).err
        assert "a.csv: the group is missing in row 7" in said


def test_spacing_does_not_split_a_group():
    names = [f"ward{' ' if row % 2 else chr(160)}{each}" for row, each in enumerate(PATIENT)]
    assert len(set(groups_of(jb.summarize(ROWS[["a"]], ROWS.y, "auto", groups=names)))) == 20


def test_dates_are_groups_beside_a_code_for_missing_cells(cli):
    (rows := ROWS.assign(patient=pd.to_datetime(PATIENT, unit="D"))).to_parquet("a.parquet")
    report = cli(*VALIDATE, "a.parquet", "--groups", "patient", "--missing", "-999").json
    assert_allclose(list(report["error"].values()), jb.cross_validate(rows, "y", "lda", groups="patient").error)


def test_a_policy_s_column_may_be_text_in_one_file_and_numbers_in_another(cli):
    (rows := ROWS.assign(patient=PATIENT % 3 // 2))[:20].to_csv("a.csv", index=False)
    rows[20:].astype({"patient": float}).to_parquet("b.parquet", index=False)
    Path("policy.toml").write_text('[priors]\ncolumn = "patient"\nvalues.0 = [0.9, 0.1]\nvalues.1 = [0.2, 0.8]\n')
    report = cli(*VALIDATE, "a.csv", "b.parquet", "--features", "a", "--policy", "policy.toml").json
    expected = jb.cross_validate(rows, "y", "lda", features=["a"], policy=jb.load_policy("policy.toml"))
    assert_allclose(list(report["error"].values()), expected.error)
