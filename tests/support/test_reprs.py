import jax
import numpy as np
import pytest

import jbayes as jb
from jbayes.studies.base import Chart, Series
from jbayes.studies.kinds import StudyResults


def test_a_report_reads_at_a_glance(fish):
    report = jb.evaluate(fish, [[1.0], [1.0], [1.0], [9.0]], ["salmon", "salmon", "sea bass", "sea bass"])
    assert repr(report).startswith("Evaluation(error=0.25 (0.006309 to 0.8059), risk=0.5 (0.01262 to 1.612), ")
    assert ", action_rates=[0.75, 0.25, 0], " in repr(report)
    assert repr(report.error) == "Estimate(value=0.25, stderr=0.2165, low=0.006309, high=0.8059)"
    assert repr(jb.Tuned(fish, {}, [({}, report)])).endswith("trials=<1 items>)")


@pytest.mark.parametrize("leaf", [np.zeros(100), jax.ShapeDtypeStruct((100,), float), None])
def test_no_result_prints_its_long_arrays(leaf):
    kinds = [jb.Roc, jb.ErrorReject, jb.ErrorBounds, jb.Discriminants, jb.FitDetails, jb.Thresholds, jb.Estimate]
    for kind in kinds:
        fields = (f"{name}={leaf if leaf is None else '<shape (100,)>'}" for name in kind._fields)
        assert repr(kind(*[leaf] * len(kind._fields))) == f"{kind.__name__}({', '.join(fields)})"
    results = [jb.Analysis(*[leaf] * 5), jb.Simulation(*[jb.Estimate(*[leaf] * 4)] * 5, 10, "count")]
    results += [StudyResults("title", leaf, Chart("x", "y", [Series("line", leaf, leaf)]))]
    assert max(len(repr(result)) for result in results) < 200
