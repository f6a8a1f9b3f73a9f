"""Rows as records, and raw text where rows should be."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import jbayes as jb

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"a": RNG.normal(size=60), "home": RNG.choice(["own", "rent"], 60), "y": np.arange(60) % 2})
ROWS.loc[1, ["a", "home"]] = np.nan
TITLES = pd.DataFrame({"title": [f"study number {n}" for n in range(200)], "y": np.arange(200) % 2})


def test_records_and_one_row_are_read_as_their_table_is():
    records = ROWS.to_dict("records")
    model = jb.fit(records, "y", "naive")
    expected = jb.score(jb.fit(ROWS, "y", "naive"), ROWS).posterior
    assert_array_equal(jb.score(model, records).posterior, expected)
    assert_array_equal(jb.score(model, [records[0], {}]).posterior, expected[:2])
    for at in 0, 1:
        assert_array_equal(jb.score(model, ROWS.iloc[at]).posterior, expected[[at]])
    with pytest.raises(ValueError, match="every row must be one"):
        jb.score(model, [records[0], [1, 2]])


def test_raw_text_is_refused():
    for x in (
        TITLES.title,
        list(TITLES.title),
        TITLES.title.to_numpy(),
        pl.Series(list(TITLES.title)),
        TITLES[["title"]],
    ):
        with pytest.raises(ValueError, match="vectoriser"):
            jb.fit(x, TITLES.y)
