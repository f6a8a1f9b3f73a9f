"""Every kind of job at default settings on a machine with a GPU, beside the same call on that machine's CPU.

A GPU is used whenever JAX finds one, so no job should be much the slower for it.
"""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse

import jbayes as jb
from bench import outputs, signals
from bench.measure import best_times, print_table, timed
from bench.problems import overlapping_classes

_TOLERANCE = 1e-4

Jobs = Iterator[tuple[str, Callable[[], Any]]]


def _scoring(x: np.ndarray, y: np.ndarray, folder: Path) -> Jobs:
    same = ("log_posterior", "log_likelihood", "risk", "priors for each row", "int32 rows", "a JAX array")
    yield from ((name, job) for name, job in outputs._jobs(x, y) if name not in same)
    model, auto = jb.fit(x[:20_000], y[:20_000], "lda"), jb.fit(x[:3000], y[:3000])
    yield "posterior of 100 rows", lambda: model.posterior(x[:100])
    yield "reasons", lambda: jb.score(model, x, "reasons").reason_weights
    yield "the default fit's posterior", lambda: auto.posterior(x)
    yield "evaluate", lambda: jb.evaluate(model, x, y).log_loss.value
    counts = scipy.sparse.random_array((len(x) // 20, 50_000), density=1e-3, format="csr", rng=0).ceil()
    yield "sparse: fit, posterior", lambda: jb.fit(counts, y[: len(x) // 20], "multinomial").posterior(counts)
    pq.write_table(pa.table({f"x{at}": column for at, column in enumerate(x.T)}), folder / "rows.parquet")

    def score_file() -> Any:
        jb.score_files(model, folder / "rows.parquet", folder / "scores.parquet", overwrite=True)
        return pq.read_table(folder / "scores.parquet").columns[-1].to_numpy()

    yield "score_files", score_file


def _fitting(x: np.ndarray, y: np.ndarray) -> Jobs:
    def fitted(x: np.ndarray, *options: Any) -> np.ndarray:
        return jb.fit(x, y[: len(x)], *options).posterior(np.nan_to_num(x[:100]))

    rng, some = np.random.default_rng(0), len(x) // 20
    holed, wide = np.where(rng.random(x.shape) < 0.05, np.nan, x)[:some], rng.normal(size=(100, some // 20))
    yield "fit qda", lambda: fitted(x, "qda")
    yield "fit qda, 400 rows", lambda: fitted(x[:400], "qda")
    yield "fit qda, 5% missing", lambda: fitted(holed, "qda")
    yield "fit lda, wide", lambda: fitted(wide, "lda")
    yield "fit mixture", lambda: fitted(x[:some], "mixture")
    yield "the default fit, 3,000 rows", lambda: fitted(x[:3000])
    yield "cross_validate", lambda: jb.cross_validate(x[:some], y[:some], "qda").posterior
    model = jb.fit(x[:20_000], y[:20_000], "qda")
    yield "calibrate", lambda: jb.calibrate(model, x[:some], y[:some]).calibration.temperature


def _errors(count: int) -> Jobs:
    key, pair = jax.random.key(0), jb.fit(*overlapping_classes(2000, 8, 2), "qda")
    grid, plane = signals.qam(8, 8, 1 / 7), jb.fit(*overlapping_classes(2000, 2, 3), "qda")
    yield "sample", lambda: pair.sample(key, count)[0]
    yield "exact p(e), two classes", lambda: np.log(jb.bayes_error(pair))
    yield "exact p(e), 64-QAM", lambda: np.log(jb.analyze(grid).error)
    yield "exact p(e), two features", lambda: np.log(jb.analyze(plane).error)
    yield "simulate, 100,000", lambda: np.log(jb.simulate(key, pair, 10**5).error.value)
    yield "simulate 64-QAM", lambda: np.log(jb.simulate(key, grid, count).error.value)
    weak = jb.fit(*overlapping_classes(2000, 20, 2), "lda")
    yield "search, 3 of 20", lambda: jb.select_features(weak, 3).scores


def _on_the_cpu(job: Callable[[], Any]) -> Any:
    with jb.use_device("cpu"):
        return jax.block_until_ready(job())


def compare(name: str, job: Callable[[], Any]) -> tuple[list[str], bool]:
    """A row of the table, and whether the answers agree."""
    jobs = {"default": job, "cpu": functools.partial(_on_the_cpu, job)}
    firsts, answers = zip(*map(timed, jobs.values()), strict=True)
    times = best_times(jobs, rounds=1, seconds=0.1, settle=0)
    # A decision may go either way where two risks are equal to rounding.
    agree = np.isclose(*map(np.asarray, answers), _TOLERANCE, _TOLERANCE, equal_nan=True).mean() > 1 - 1e-5
    cells = [f"{time * 1e3:.2f}" for time in times.values()] + [f"{times['cpu'] / times['default']:.2f}"]
    return [name, *cells, *(f"{first:.2f}" for first in firsts), "yes" if agree else "NO"], agree


def run(quick: bool) -> bool:
    x, y = overlapping_classes(40_000 if quick else 2_000_000, 16, 4)
    agreed = []

    def rows(folder: Path) -> Iterator[list[str]]:
        for jobs in _scoring(x, y, folder), _fitting(x, y), _errors(len(x)):
            for job in jobs:
                cells, agree = compare(*job)
                agreed.append(agree)
                yield cells

    header = ["job".ljust(28), "default, ms", "on CPU, ms", "ratio", "first call, s", "on CPU, s", "same answer"]
    with tempfile.TemporaryDirectory() as folder:
        print_table(f"{len(x):,} float32 rows of 16 features and 4 classes, unless said.", header, rows(Path(folder)))
    return all(agreed)
