"""Gaussian fits, beside scikit-learn's."""

import functools
from collections.abc import Iterator

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB

import jbayes as jb
from bench.measure import best_times, print_table
from bench.problems import overlapping_classes

# Each of scikit-learn's solvers is timed, and the fastest counts.
_PEERS = {
    "lda": [LinearDiscriminantAnalysis(solver=solver) for solver in ("svd", "lsqr", "eigen")],
    "qda": [QuadraticDiscriminantAnalysis(solver=solver) for solver in ("svd", "eigen")],
    "naive": [GaussianNB(var_smoothing=0)],
}


def run(quick: bool) -> bool:
    n, differences = 20_000 if quick else 1_000_000, []

    def rows() -> Iterator[list[str]]:
        for d, n_classes, dtype in [(16, 4, np.float64), (32, 10, np.float32)]:
            x, y = overlapping_classes(n, d, n_classes)
            x = x.astype(dtype)
            for kind, peers in _PEERS.items():
                jobs = {str(peer): functools.partial(peer.fit, x, y) for peer in peers}
                times = best_times({"jbayes": functools.partial(jb.fit, x, y, kind, ddof=0), **jobs}, rounds=2)
                ours, theirs = times.pop("jbayes"), min(times.values())
                posterior = jb.fit(x, y, kind, ddof=0).posterior(x[:10_000])
                differences.append(abs(posterior - peers[-1].predict_proba(x[:10_000])).max())
                name = f"{kind} {d}, {n_classes}, {dtype.__name__}"
                yield [
                    name,
                    f"{ours * 1e3:.0f}",
                    f"{theirs * 1e3:.0f}",
                    f"{theirs / ours:.1f}",
                    f"{differences[-1]:.0e}",
                ]

    print_table(
        f"Fits to {n:,} rows, in ms.",
        ["features, classes, type", "jbayes", "scikit-learn", "ratio", "difference"],
        rows(),
    )
    # scikit-learn sums float32 rows in float32.
    return all(difference < 2e-3 for difference in differences)
