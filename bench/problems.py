"""Seeded data for the benchmarks."""

import numpy as np


def overlapping_classes(n: int, d: int, n_classes: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """float32 rows and labels: correlated normal classes, each with its own covariance."""
    rng = np.random.default_rng(seed)
    y = rng.integers(n_classes, size=n)
    x = rng.standard_normal((n, d), dtype=np.float32)
    shared = np.linalg.cholesky(0.5 ** abs(np.subtract.outer(np.arange(d), np.arange(d))))
    for label in range(n_classes):
        root = shared * rng.uniform(0.9, 1.1, d)
        mean = shared @ rng.normal(size=d) * 2 / np.sqrt(d)
        x[y == label] = x[y == label] @ root.T.astype(np.float32) + mean.astype(np.float32)
    return x, y
