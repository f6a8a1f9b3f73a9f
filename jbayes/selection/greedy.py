"""Forward selection; and floating search and exchanges, which give the exact methods a high bar from the start."""

from collections.abc import Iterator

import numpy as np

from jbayes.engine.workers import spans
from jbayes.selection.leaders import Leaders, rounded
from jbayes.selection.scorer import SubsetScorer

_BATCH_NUMBERS = 1 << 20


def forward(scorer: SubsetScorer, k: int, top: int) -> tuple[Leaders, int]:
    """Add the best feature or group until there are k. Gives the best last steps, and the subsets tried.

    There are no leaders if every step from some point on makes a singular subset.
    """
    space, chosen, evaluated = scorer.space, np.empty(0, np.intp), 0
    wanted, leaders = k - len(space.included), Leaders.none(top, k)
    if not wanted:
        return scorer.rescore(leaders, np.array([np.inf]), chosen[None].__getitem__), 1
    while len(chosen) < wanted:
        best, last, count = _step(scorer, chosen, leaders)
        leaders, evaluated = leaders.join(last), evaluated + count
        if not len(best.merits):
            break
        chosen = space.positions(best.subsets[0])
    return leaders, evaluated


def floating(scorer: SubsetScorer, leaders: Leaders) -> Iterator[tuple[Leaders, int]]:
    """Sequential floating forward selection. After each step it gives the leaders, and the subsets that it tried.

    Each addition is followed by dropping the least useful feature, for as long as that gives the best subset yet of
    its size. Groups are never dropped.
    """
    space, problem = scorer.space, scorer.problem
    wanted, chosen = leaders.subsets.shape[1] - len(space.included), np.empty(0, np.intp)
    records: dict[int, Leaders] = {}
    while len(chosen) < wanted:
        best, last, count = _step(scorer, chosen, leaders)
        yield (leaders := leaders.join(last)), count
        if not len(best.merits):
            return
        size = best.subsets.shape[1]
        records[size] = records.get(size, best).join(best)
        subset = records[size].subsets[0]
        while len(chosen := space.positions(subset)) > 2:
            single = np.isin(subset, space.features[chosen[space.sizes[space.block_of[chosen]] == 1]])
            with np.errstate(all="ignore"):
                dropped = np.flatnonzero(single)[np.argsort(problem.ratings_without(subset)[single])[-1:]]
            if not len(dropped):
                break
            smaller = np.delete(subset, dropped)[None]
            merits, record = problem.merits(smaller), records.get(smaller.size)
            if not rounded(merits[0]) > (-np.inf if record is None else rounded(record.merits[0])):
                break
            records[smaller.size], subset = Leaders(1, smaller, merits), smaller[0]


def _step(scorer: SubsetScorer, chosen: np.ndarray, like: Leaders) -> tuple[Leaders, Leaders, int]:
    """With one more feature or group: the best subset, the leaders of those of the size of `like`, and how many."""
    space, k = scorer.space, like.subsets.shape[1]
    wanted, unused = k - len(space.included), np.setdiff1d(np.arange(len(space.sizes)), space.block_of[chosen])
    best, last, evaluated = Leaders.none(1, k), Leaders.none(like.top, k), 0
    for size in _sizes_that_fit(space.sizes[unused], wanted - len(chosen)):
        firsts = np.flatnonzero(space.starts)[unused[space.sizes[unused] == size]]
        rows = np.hstack([np.tile(chosen, (len(firsts), 1)), firsts[:, None] + np.arange(size)])
        bounds = scorer.single_bounds(chosen[None], k)[0, firsts] if size == 1 else np.full(len(rows), np.inf)
        whole = rows.shape[1] == wanted
        step = scorer.rescore(
            last if whole else Leaders.none(1, len(space.included) + rows.shape[1]), bounds, rows.__getitem__
        )
        last, evaluated = step if whole else last, evaluated + len(rows)
        if len(step.merits) and not (best.merits >= step.merits[0]).any():
            best = Leaders(1, step.subsets[:1], step.merits[:1])
    return best, last, evaluated


def exchanges(scorer: SubsetScorer, leaders: Leaders) -> Iterator[Leaders]:
    """Swap one feature of the best subset for another, again and again while that gives a new best."""
    k, n = leaders.subsets.shape[1], scorer.n_positions
    wanted, tried = k - len(scorer.space.included), np.empty(0)
    while wanted > 1 and len(leaders.merits) and not np.array_equal(leaders.subsets[0], tried):
        tried = leaders.subsets[0]
        others = np.tile(scorer.space.positions(tried), (wanted, 1))[~np.eye(wanted, dtype=bool)].reshape(wanted, -1)
        for span in spans(wanted, max(_BATCH_NUMBERS // (n * wanted * scorer.depth), 1)):
            yield (leaders := scorer.complete_with_one(leaders, others[span]))


def _sizes_that_fit(sizes: np.ndarray, wanted: int) -> Iterator[int]:
    """The sizes of block after which the other blocks can still add up to what is wanted."""
    for size, index in zip(*np.unique(sizes, return_index=True), strict=True):
        # Bit i is set if some of the other blocks add up to i.
        sums = 1
        for other, times in enumerate(np.bincount(np.delete(sizes, index))):
            for _ in range(min(times, wanted)):
                sums |= sums << other
        if size <= wanted and sums >> int(wanted - size) & 1:
            yield int(size)
