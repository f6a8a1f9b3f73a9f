"""Every output and kind of input, beside the time that scikit-learn takes for plain posteriors of the same rows."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import pyarrow as pa

import jbayes as jb
from bench.measure import best_times, print_table, timed
from bench.problems import overlapping_classes
from bench.scoring_peers import ESTIMATORS, fastest, whole_or_in_chunks

_FEATURES, _CLASSES, _TRAINING_ROWS = 16, 4, 20_000
_TOLERANCE = 1e-4


def _jobs(x: np.ndarray, y: np.ndarray) -> Iterator[tuple[str, Callable[[], Any]]]:
    rng, names = np.random.default_rng(0), [f"x{at}" for at in range(_FEATURES)]
    train = x[:_TRAINING_ROWS], y[:_TRAINING_ROWS]
    model = jb.fit(*train, "qda", features=names)
    calibrated, scored = jb.calibrate(model, *train), jb.fit(*train, "qda", transform="normal_scores")
    holed = np.where(rng.random(x.shape) < 0.05, np.nan, x)
    loss, priors = rng.random((len(x), _CLASSES, _CLASSES), np.float32), rng.dirichlet([1] * _CLASSES, len(x))
    priors, whole = priors.astype(np.float32), np.rint(x * 2).astype(np.int32)
    table = pa.table({name: column.copy() for name, column in zip(names, x.T, strict=True)} | {"cost": loss[:, 0, 0]})
    costs = (1 - np.eye(_CLASSES)).tolist()
    costs[0][1] = {"column": "cost"}
    on_device = jnp.asarray(x)
    for name in ("posterior", "log_posterior", "log_likelihood", "risk", "decide", "typicality"):
        yield name, functools.partial(getattr(model, name), x)
    yield "the top 2", lambda: jb.score(model, x, "top", top=2).top_posterior
    # A profile would warn of these holes.
    unprofiled = model.replace(profile=None)
    yield "5% of cells missing", lambda: jb.score(unprofiled, holed, "posterior").posterior
    yield "a loss for each row", lambda: model.decide(x, loss=loss)
    yield "a loss from a column", lambda: jb.score(model, table, "decision", policy={"loss": costs}).decision
    yield "priors for each row", lambda: model.posterior(x, priors=priors)
    yield "calibrated", lambda: calibrated.posterior(x)
    yield "normal scores", lambda: scored.posterior(x)
    yield "int32 rows", lambda: model.posterior(whole)
    yield "Arrow columns", lambda: jb.score(model, table, "posterior").posterior
    yield "a JAX array", lambda: model.posterior(on_device)


def _by_xla(job: Callable[[], Any]) -> Any:
    with jb.use_backend("xla"):
        return job()


def run(quick: bool) -> bool:
    x, y = overlapping_classes(_TRAINING_ROWS if quick else 1_000_000, _FEATURES, _CLASSES)
    plain = ESTIMATORS["qda"]().fit(x[:_TRAINING_ROWS], y[:_TRAINING_ROWS]).predict_proba
    peer = functools.partial(fastest(whole_or_in_chunks(plain, _CLASSES), x), x)
    disagreements = []

    def rows() -> Iterator[list[str]]:
        for name, job in _jobs(x, y):
            (first, found), by_xla = timed(job), functools.partial(_by_xla, job)
            # A decision may go either way where two risks are equal to rounding.
            disagreements.append(1 - np.isclose(found, by_xla(), _TOLERANCE, _TOLERANCE).mean())
            times = best_times({"ours": job, "xla": by_xla, "peer": peer}, rounds=2, seconds=0.1)
            ratio = times["peer"] / times["ours"]
            yield [name, *(f"{time * 1e3:.1f}" for time in times.values()), f"{ratio:.1f}", f"{first:.2f}"]

    header = ["job".ljust(20), "jbayes", "with XLA", "scikit-learn", "ratio", "first call, s"]
    print_table(
        f"QDA on {len(x):,} float32 rows of {_FEATURES} features, with {_CLASSES} classes, in ms.", header, rows()
    )
    return max(disagreements) < 1e-5
