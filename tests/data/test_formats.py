"""The field's formats and other libraries' tables give the plain table's result."""

import decimal
import uuid
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy
from numpy.testing import assert_allclose
from sklearn.datasets import dump_svmlight_file

import jbayes as jb
from jbayes.data.columns import encode_labels
from jbayes.data.frame import Frame

Y = np.arange(40) % 2
X = np.random.default_rng(0).normal(size=(40, 2)).round(3) + 3 * Y[:, None]
ROWS = pd.DataFrame(X, columns=["a", "b"]).assign(y=Y)
MEANS = ROWS.groupby("y").mean().to_numpy()
ARFF = "% a note\n@relation r\n@attribute a numeric\n@attribute b real\n@attribute y {0,1}\n@data\n"
pytestmark = pytest.mark.usefixtures("small_batches")


@pytest.mark.parametrize(
    ("name", "write", "label"),
    [
        ("a.xlsx", lambda name: ROWS.to_excel(name, index=False, startrow=2, startcol=1), "y"),
        ("a.arff", lambda name: Path(name).write_text(ARFF + ROWS.to_csv(index=False, header=False)), "y"),
        ("a.libsvm", lambda name: dump_svmlight_file(X, Y, name, zero_based=False), "label"),
        ("a.mat", lambda name: scipy.io.savemat(name, {"X": X, "y": Y, "version": 2}), "y"),
        ("a.npz", lambda name: np.savez(name, x=X, y=Y.astype(str)), "y"),
        ("a.npz", lambda name: np.savez(name, ROWS), -1),
        ("a.npy", lambda name: np.save(name, np.ascontiguousarray(ROWS, ">f8")), -1),
        ("a.npy", lambda name: np.save(name, np.asfortranarray(ROWS)), -1),
    ],
)
def test_every_format_gives_the_same_fit(name, write, label):
    write(name)
    model = jb.fit_files(name, label, "lda")
    assert_allclose(model.density.means, MEANS)
    assert jb.evaluate_files(model, name, label).n == 40


def test_a_libsvm_file_need_not_mention_every_feature():
    dump_svmlight_file(X, Y, "a.svm", zero_based=False)
    Path("b.svm").write_text("1 1:9\n0 1:-9\n")
    assert jb.evaluate_files(jb.fit_files("a.svm", "label", "lda"), "b.svm", "label").n_errors == 0


def test_a_sheet_of_notes_is_no_table():
    with pd.ExcelWriter("a.xlsx") as book:
        pd.Series(["Caught in spring.", "", "Lengths in cm."]).to_excel(
            book, sheet_name="Read me", index=False, header=False
        )
        ROWS.to_excel(book, sheet_name="fish", index=False)
    assert_allclose(jb.fit_files("a.xlsx", "y", "lda").density.means, MEANS)
    with pd.ExcelWriter("b.xlsx") as book:
        pd.Series(ROWS.to_csv().splitlines()).to_excel(book, sheet_name="pasted", index=False, header=False)
        ROWS[:6].to_excel(book, sheet_name="excerpt", index=False)
    with pytest.raises(ValueError, match="sheets 'pasted', 'excerpt'"):
        jb.fit_files("b.xlsx", "y", "lda")


def test_periods_and_intervals_that_arrow_holds_are_refused_as_labels():
    for y in pa.array(pd.cut(ROWS.a, 2)), pd.period_range("2020", periods=2, freq="M")[Y]:
        with pytest.raises(ValueError, match="must hold numbers, text or booleans"):
            jb.fit(X, y, "lda")


def test_what_is_ambiguous_or_not_read_is_named():
    with pd.ExcelWriter("two.xlsx") as book:
        for sheet in "train", "test":
            ROWS.to_excel(book, sheet_name=sheet)
    np.savez("two.npz", train=X, test=X[:5])
    ROWS.to_stata("a.dta")
    ROWS.to_json("a.json")
    Path("bad.mat").write_text("a,b\n")
    causes = {"two.xlsx": "sheets 'train', 'test'", "two.npz": r"test \(5, 2\)", "a.dta": "Stata", "a.json": "JSON"}
    for name, cause in (causes | {"bad.mat": "cannot be read as .mat"}).items():
        with pytest.raises(ValueError, match=cause):
            jb.fit_files(name, -1, "lda")


def test_a_dictionary_s_repeats_nulls_and_unused_values_make_no_class():
    coded = pa.DictionaryArray.from_arrays(pa.array([3, 0, None, 2, 4], pa.int8()), ["b", "unused", "b", "a", None])
    for column, codes in (coded, [0, 1, -1, 1, -1]), (coded[2:3], [-1]), (pa.chunked_array([], coded.type), []):
        found, classes = encode_labels(column, None)
        assert (found.tolist(), classes) == (codes, ("a", "b") if len(codes) > 1 else ())


@pytest.mark.parametrize("n_rows", [3, 20_000])
def test_a_pandas_frame_of_one_array_is_read_in_place(n_rows):
    x = np.arange(3.0 * n_rows).reshape(-1, 3)
    frame = Frame(pd.DataFrame(x, columns=list("abc"), copy=False).assign(k=7, d=0.5))
    assert np.shares_memory(frame.matrix([1, 2]), x)
    for positions in [0, 1, 2, 3], [2, 0], [1, 2, 3, 4]:
        assert_allclose(frame.matrix(positions)[:], np.c_[x, [[7, 0.5]] * n_rows][:, positions])


def test_relations_lazy_frames_and_database_types():
    for table in duckdb.from_df(ROWS), pl.from_pandas(ROWS).lazy():
        assert_allclose(jb.fit(table, "y", "lda").density.means, MEANS)
    ids = [uuid.UUID(int=int(label)) for label in Y]
    labels = {
        (0, 1): pa.array(map(decimal.Decimal, Y.tolist())),
        ("0", "1"): pa.array(Y.astype("S")),
        tuple(map(str, ids[:2])): pa.array([each.bytes for each in ids], pa.uuid()),
    }
    for classes, column in labels.items():
        assert jb.fit(pa.table({"a": X[:, 0], "y": column}), "y", "lda").classes == classes
