import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from jbayes.cli.options import Reading
from jbayes.data.schema import Schema
from jbayes.jobs.collect import usable_rows


@pytest.mark.parametrize("most", [None, 500, 4000, 9000])
def test_a_sample_is_uniform_over_the_usable_rows_and_in_order(small_batches, most):
    number = np.arange(12_000)
    rows = pd.DataFrame({"x": number, "y": np.where(number % 3, "a", None), "w": number % 4})
    rows.to_parquet("rows.parquet")
    with Reading().inputs(["rows.parquet"], "y", "w") as inputs:
        batch = usable_rows(inputs, Schema(("x",)), most)
    found, usable = batch.rows[:][:, 0], number[(number % 3 > 0) & (number % 4 > 0)]
    assert len(found) == min(most or 6000, 6000)
    assert_array_equal(found, np.intersect1d(found, usable))
    assert_array_equal(batch.weights, found % 4)
    assert stats.kstest(found, "uniform", (0, 12_000)).pvalue > 0.01
