"""Each class's sums of sparse rows, however the work is divided."""

import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose

from jbayes.data.batch import Batch
from jbayes.data.counting import MISSING, VALUES, Counting
from jbayes.engine.sparse import SparseRows


@pytest.mark.parametrize(("piece", "group"), [(20, 1), (20, 150), (10_000, 10_000)])
def test_the_sums_are_those_of_the_dense_rows(piece, group, monkeypatch):
    monkeypatch.setattr("jbayes.data.counting._PIECE_CELLS", piece)
    monkeypatch.setattr("jbayes.data.counting._GROUPED_CELLS", group)
    rng = np.random.default_rng(0)
    x = rng.choice([0, 1, 3, np.nan], (90, 7), p=[0.6, 0.2, 0.15, 0.05])
    # Some rows have no label or no weight, and two classes have no rows.
    codes, weights = rng.choice(np.int32([-1, 0, 1, 1, 1, 3, 4]), 90), rng.choice([0, 0.5, 2], 90)
    summary = Counting((VALUES, 1.0))(Batch(SparseRows(scipy.sparse.csr_array(x)), codes, tuple("abcdef"), weights))
    members = (codes == np.arange(6)[:, None]) * weights
    for key, cells in (VALUES, np.nan_to_num(x)), (1.0, x > 1), (MISSING, np.isnan(x)):
        assert_allclose(summary.table(key).toarray(), members @ cells)
