"""The best 10 subsets of k features, from whole calls."""

import functools
import math
import multiprocessing
import os
from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_limits

import jbayes as jb
from bench import selection_peers as peers
from bench.measure import best_times, installed, print_table, timed
from jbayes.engine.workers import in_float64
from jbayes.selection.criteria import UNPOOLED

# The criterion, classes, k and features.
ENUMERATIONS = [
    ("snr", 2, 6, 100),
    ("snr", 4, 5, 100),
    ("snr", 10, 4, 150),
    ("pairwise_error", 4, 4, 150),
    ("bhattacharyya", 2, 5, 100),
    ("jeffries_matusita", 4, 4, 150),
]
SEARCHES = [(5, 100), (4, 200), (3, 500), (10, 50), (20, 40)]
_TOP = 10
_ROWS_PER_CLASS = 1000
_LEAPS_SECONDS = 30
# An exact method that is this many times slower than "auto" is not waited for.
_PATIENCE = 20


def weak_classes(n: int, n_classes: int = 2, unequal: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Rows whose features are correlated by 0.7 ** |i - j|, and each differ a little between the classes."""
    rng = np.random.default_rng(0)
    y = np.arange(_ROWS_PER_CLASS * n_classes) % n_classes
    root = np.linalg.cholesky(0.7 ** abs(np.subtract.outer(np.arange(n), np.arange(n))))
    means, x = 0.1 * rng.normal(size=(n_classes, n)), rng.normal(size=(len(y), n)) @ root.T
    return means[y] + x * (rng.uniform(0.95, 1.05, (n_classes, n))[y] if unequal else 1), y


def run(quick: bool) -> bool:
    agreed: list[bool] = []
    header = [
        "criterion, classes, k of N        ",
        "seconds",
        "first call",
        "M subsets/s",
        "vmap, M/s",
        "ratio",
        "first call's",
    ]
    cases = [("snr", 2, 4, 30)] if quick else ENUMERATIONS
    title = "Enumeration, beside a vmapped Cholesky for each subset on all cores."
    print_table(title, header, _enumerations(cases, 1 << 13 if quick else 1 << 16, agreed))
    header = ["k of N  ", "auto, s", "one core", "first call", "chosen   ", "enumerate", "prune  ", "leaps, s"]
    header += ["ratio  ", "on one core", "first call's"]
    title = "Two classes, from rows to the best subsets, beside R's leaps, which can use only one core."
    print_table(title, header, _searches([(4, 20)] if quick else SEARCHES, agreed))
    if installed("mlxtend"):
        k, n = (2, 8) if quick else (3, 20)
        x, y = weak_classes(n)
        seconds, best = peers.mlxtend(x, y, k)
        agreed.append(best == jb.select_features(jb.moments(x, y), k).subsets[0].tolist())
        print(f"\nmlxtend, {k} of {n}: {math.comb(n, k) / seconds:,.0f} subsets/s, on one core or all")
    print("All peers agree." if all(agreed) else "A peer found other subsets or scores.")
    return all(agreed)


def _enumerations(cases: list[tuple[str, int, int, int]], sample: int, agreed: list[bool]) -> Iterator[list[str]]:
    for criterion, n_classes, k, n in cases:
        unequal = criterion in UNPOOLED
        model = jb.fit(*weak_classes(n, n_classes, unequal), "qda" if unequal else "lda")
        search = functools.partial(jb.select_features, model, k, top=_TOP, criterion=criterion, method="enumerate")
        first, found = timed(search)
        seconds, score = best_times({"": search}, rounds=2)[""], peers.vmapped_cholesky(model, criterion)
        compiling, theirs = in_float64(lambda score=score, found=found: timed(lambda: np.asarray(score(found.subsets))))
        agreed.append(np.allclose(theirs, found.scores, rtol=1e-9, atol=0))
        ours, plain = found.total / seconds, peers.subsets_per_second(score, n, k, sample)
        name = f"{criterion}, {n_classes}, {k} of {n}".ljust(34)
        ratios = f"{ours / plain:.0f}", f"{(compiling + found.total / plain) / first:.0f}"
        yield [name, f"{seconds:.3f}", f"{first:.2f}", f"{ours / 1e6:.0f}", f"{plain / 1e6:.2f}", *ratios]


def _search(x: np.ndarray, y: np.ndarray, k: int, **options: object) -> jb.Selection:
    return jb.select_features(jb.moments(x, y), k, top=_TOP, **options)


def _in_new_process(x: np.ndarray, y: np.ndarray, k: int, one_core: bool) -> tuple[float, float]:
    """The seconds of a first call, with its compiling, and of a warm one."""
    if one_core and hasattr(os, "sched_setaffinity"):
        # Each thread that has started has an affinity of its own.
        core = min(os.sched_getaffinity(0))
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {core})
        threadpool_limits(1)
    search = functools.partial(_search, x, y, k)
    # A search that began in NumPy compiles when it is repeated.
    return timed(search)[0], best_times({"": search})[""]


def _searches(cases: list[tuple[int, int]], agreed: list[bool]) -> Iterator[list[str]]:
    for k, n in cases:
        x, y = weak_classes(n)
        search = functools.partial(_search, x, y, k)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            first, alone = (pool.apply(_in_new_process, (x, y, k, one_core))[one_core] for one_core in (False, True))
        found, seconds = search(), best_times({"": search})[""]
        others = []
        for method in ("enumerate", "prune"):
            job = functools.partial(search, method=method, time_limit=_PATIENCE * seconds)
            job()
            taken, other = timed(job)
            agreed.append(not other.optimal or np.array_equal(other.subsets, found.subsets))
            others.append(f"{taken:.3f}" if other.optimal else f"> {taken:.1f}")
        beside = ["absent", "", "", ""]
        if peers.has_leaps():
            taken, subsets = peers.leaps(x, y, k, _TOP, _LEAPS_SECONDS)
            agreed.append(subsets is None or np.array_equal(subsets, found.subsets))
            figures = f"{taken:.1f}", *(f"{taken / ours:.0f}" for ours in (seconds, alone, first))
            beside = [f"{'> ' * (subsets is None)}{text}" for text in figures]
        yield [f"{k} of {n}", f"{seconds:.3f}", f"{alone:.3f}", f"{first:.2f}", found.method, *others, *beside]
