"""A search from start to end: the choice of method, the clock and the checkpoints."""

import hashlib
import itertools
import math
import numbers
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, overload

import jax

from jbayes.data.moments import Moments
from jbayes.decision.classifier import Classifier
from jbayes.engine.cluster import Executor, connected
from jbayes.pytree import is_traced
from jbayes.selection import greedy, traced
from jbayes.selection.checkpoints import Checkpoint
from jbayes.selection.criteria import UNPOOLED
from jbayes.selection.enumeration import Enumeration
from jbayes.selection.gpu_enumeration import enumeration_for_device
from jbayes.selection.leaders import Leaders, State
from jbayes.selection.matrices import ranks
from jbayes.selection.options import HEURISTICS, Options, whole_number
from jbayes.selection.problem import MOST_INFLATION, Problem
from jbayes.selection.pruning import Pruning
from jbayes.selection.result import Selection
from jbayes.selection.scorer import SubsetScorer
from jbayes.selection.sources import check_source, small_classes
from jbayes.selection.space import Space
from jbayes.support.labels import Label

_SAVE_SECONDS = 30.0
# In nanoseconds of a core. Nobody stops a shorter search, so it needs no floating search to fall back on.
_LONG_SEARCH_COST = 3e9
# For each feature chosen, about what forward selection and the bounds cost before they save anything.
_STEP_COST = 8e5


@overload
def select_features(source: Classifier | Moments, k: int, **same: Any) -> Selection: ...
@overload
def select_features(source: Classifier | Moments, k: Iterable[int], **same: Any) -> list[Selection]: ...
def select_features(  # type: ignore[misc]
    source: Classifier | Moments,
    k: int | Iterable[int],
    *,
    top: int = 1,
    criterion: str = "auto",
    include: Iterable[Any] = (),
    exclude: Iterable[Any] = (),
    groups: Any = None,
    method: str = "auto",
    time_limit: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: Callable[[float], Any] | None = None,
    executor: Executor = None,
) -> Selection | list[Selection]:
    """Find the k features that together separate the classes best, and prove that no other subset is better.

    For two classes whose means differ by g, with the pooled covariance S, the default criterion of a subset A is

        snr = sqrt(g[A]' inverse(S[A, A]) g[A]) / 2

    Scores that agree to about 10 digits tie, and the subset that comes first in dictionary order wins. A subset
    whose covariance is singular is passed over. Up to 200,000 subsets, it traces under `jit`, `vmap` and `grad`.

    Args:
        source: a Gaussian classifier, or `Moments`, which may have more features than rows.
        k: the number of features, the included ones too. Several, such as `range(1, 6)`, give a list of results.
        top: how many subsets to return.
        criterion: "snr" (of the worst pair of classes) or "pairwise_error", which pool the covariances;
            "bhattacharyya" (of the worst pair), "jeffries_matusita" (the mean over pairs), or for two classes
            "error", the exact p(e). "auto" is "snr" for two classes, and "pairwise_error" for more.
        include: features that every subset has, by name or index.
        exclude: features that no subset has.
        groups: lists of features that enter together.
        method: "enumerate" and "prune" (branch and bound) give the same answer, and "auto" takes the quicker.
            "greedy" is forward selection, and "floating" is floating search. Those two prove nothing.
        time_limit: seconds after which to return the best so far, with `optimal` false. Ctrl-C does the same.
        checkpoint: a file to resume from if it exists, and to save to as the search goes.
        progress: called now and then with the share of the subsets that is settled.
        executor: a Dask client, a scheduler's address or a `concurrent.futures.Executor` to do the work.

    Returns:
        A `Selection`; for several k, a list of them.

    Raises:
        ValueError: when `source` is not Gaussian, the constraints allow no subset of k features, every subset is
            singular, or the checkpoint is of another search.

    Examples:
        The second feature is useless alone, but cancels the noise in the first.

        >>> import jbayes as jb
        >>> classes = jb.Gaussian([[0, 0, 0], [1, 0, 1.5]], [[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]])
        >>> jb.select_features(jb.Classifier(classes), 2)
        Selection(best=[0, 1], snr=1.14708, method='enumerate', optimal=True)
    """
    ks: Any = k if is_several(k) else [k]
    search = Search(source, ks, Options(top, criterion, include, exclude, groups, method))
    results = search.run(time_limit, checkpoint, progress, executor)
    return results if is_several(k) else results[0]


def is_several(k: Any) -> bool:
    return isinstance(k, Iterable) and not isinstance(k, str) and getattr(k, "ndim", 1) > 0


class Search:
    """A search that has been checked and sized, and not yet run."""

    def __init__(self, source: Classifier | Moments, ks: Iterable[Any], options: Options) -> None:
        self.ks, self.top, self.method = [whole_number(k, "k") for k in ks], int(options.top), options.method
        if not self.ks:
            raise ValueError("k is empty: give one or more numbers of features")
        check_source(source)
        # An iterator could be read only once, and there may be several scorers.
        lists = [
            list(own) if isinstance(own, Iterator) else own
            for own in (options.include, options.exclude, options.groups)
        ]
        # Sizes share a scorer while the same classes are too small for them.
        self.scorers: dict[int, SubsetScorer] = {}
        self._small: dict[int, tuple[Label, ...]] = {}
        made: dict[Any, SubsetScorer] = {}
        for k in sorted(self.ks, reverse=True):
            small = small_classes(source, options.criterion in UNPOOLED, k)
            self._small[k] = () if is_traced(small) else tuple(itertools.compress(source.classes, small))
            if (key := k if is_traced(small) and options.criterion in UNPOOLED else self._small[k]) not in made:
                problem = Problem(source, options.criterion, k)
                made[key] = SubsetScorer(problem, Space(problem, *lists))
            self.scorers[k] = made[key]
        self.totals = [self.scorers[k].space.count(k) for k in self.ks]
        widest = self.scorers[max(self.ks)]
        if self.method == "prune" and widest.problem.factored and max(self.ks) - len(widest.space.included) > 2:
            raise ValueError(
                f"'prune' factorises all {widest.n_positions:,} features at each step, and these outnumber the rows: "
                "use 'auto' with a time limit, or 'floating'"
            )

    def fingerprint(self) -> str:
        """Differs between searches that cannot share a checkpoint."""
        scorers = list(dict.fromkeys(self.scorers.values()))
        digest = hashlib.sha256(repr((self.ks, self.top, self.method, scorers[0].problem.criterion.name)).encode())
        for problem, space in ((scorer.problem, scorer.space) for scorer in scorers):
            arrays = problem.gaps, problem.matrices, problem.criterion.priors, space.included, space.features
            for array in jax.tree.leaves(arrays):
                digest.update(repr(array.shape).encode() + array.tobytes())
            digest.update(space.sizes.tobytes())
        return digest.hexdigest()

    def run(
        self,
        time_limit: float | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: Callable[[float], Any] | None = None,
        executor: Executor = None,
    ) -> list[Selection]:
        if time_limit is not None and not (isinstance(time_limit, numbers.Real) and time_limit >= 0):
            raise ValueError(f"time_limit is {time_limit!r}, but must be a number of seconds, 0 or more")
        if self.scorers[self.ks[0]].problem.traced:
            if time_limit is not None or checkpoint is not None or executor is not None:
                raise ValueError("a traced search runs in its trace: leave out time_limit, checkpoint and executor")
            return [self._traced(k, total) for k, total in zip(self.ks, self.totals, strict=True)]
        deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
        store = None if checkpoint is None else Checkpoint(checkpoint, self.fingerprint())
        widths = [self.scorers[k].n_positions for k in self.ks]
        states = (store and store.load(self.ks, self.top, widths)) or [
            self._start(k, total, time_limit != 0 and executor is None)
            for k, total in zip(self.ks, self.totals, strict=True)
        ]
        with connected(executor) as executor:
            self._advance(states, deadline, store, progress, executor)
        if progress is not None and all(state.finished for state in states):
            progress(1.0)
        return [self._result(*each) for each in zip(self.ks, self.totals, states, strict=True)]

    def _advance(
        self,
        states: list[State],
        deadline: float,
        store: Checkpoint | None,
        progress: Callable[[float], Any] | None,
        executor: Executor,
    ) -> None:
        """Update `states` until they are finished, the time is up, or the user interrupts."""
        shares, saved = [total / sum(self.totals) for total in self.totals], time.monotonic()
        if store is not None:
            # A path that cannot be written should fail now, and not after the work.
            store.save(states)
        try:
            # Every size gets a good subset before any is proven.
            for index, k in enumerate(self.ks):
                improved = self._improved(k, states[index], deadline < math.inf)
                while time.monotonic() < deadline and (state := next(improved, None)):
                    states[index] = state
            for index, k in enumerate(self.ks):
                if states[index].finished or time.monotonic() >= deadline:
                    continue
                with closing(self._steps(k, states[index], executor, deadline)) as steps:
                    for states[index] in steps:
                        if progress is not None:
                            progress(min(sum(state.done * s for state, s in zip(states, shares, strict=True)), 1.0))
                        if time.monotonic() >= deadline:
                            break
                        if store is not None and time.monotonic() > saved + _SAVE_SECONDS:
                            store.save(states)
                            saved = time.monotonic()
        except KeyboardInterrupt:
            pass
        finally:
            if store is not None:
                store.save(states)

    def _start(self, k: int, total: int, may_finish: bool) -> State:
        """The state after forward selection, or after scoring every subset if that is as quick."""
        scorer, few = self.scorers[k], total < k * _STEP_COST / self.scorers[k].problem.merit_cost(k)
        if few and may_finish and self.method in ("auto", "enumerate"):
            state = State("enumerate", scorer.score_all(Leaders.none(self.top, k)), total, 1.0, True)
        else:
            leaders, evaluated = greedy.forward(scorer, k, self.top)
            state = (
                State("greedy", leaders, evaluated, 1.0, True)
                if self.method == "greedy"
                else State(self.method, leaders)
            )
        if not len(state.leaders.merits):
            self._check_rank(k)
        return state

    def _improved(self, k: int, state: State, hurried: bool) -> Iterator[State]:
        """Floating search and then exchanges, unless the exact search has begun or would take no longer."""
        scorer, heuristic = self.scorers[k], state.method == "floating"
        wanted, evaluated = k - len(scorer.space.included), 0
        if state.finished or state.evaluated:
            return
        enumeration = Enumeration(scorer, k)
        floats = heuristic or hurried or enumeration.cost > _LONG_SEARCH_COST
        if not (floats or state.method == "prune" or wanted > 4 or enumeration.outgrows_numpy):
            return
        for leaders, count in greedy.floating(scorer, state.leaders) if floats else ():
            evaluated += count
            yield (state := state._replace(leaders=leaders))
        for leaders in greedy.exchanges(scorer, state.leaders):
            yield (state := state._replace(leaders=leaders))
        if heuristic:
            yield state._replace(evaluated=evaluated, done=1.0, finished=True)

    def _steps(self, k: int, state: State, executor: Executor, deadline: float) -> Generator[State, None, None]:
        scorer = self.scorers[k]
        enumeration, wanted = enumeration_for_device(scorer, k), k - len(scorer.space.included)
        if wanted < 3 or scorer.problem.factored:
            # Two features leave nothing to branch on. With more features than rows, no node has a finite bound.
            yield from enumeration.steps(state._replace(method="enumerate"), executor)
            return
        pruning = Pruning(scorer, k)
        if state.method == "auto":
            cheaper = pruning.is_cheaper(enumeration.cost, state.leaders, deadline)
            if time.monotonic() >= deadline:
                # The probe may have been cut short, so a later run must choose again.
                return
            state = state._replace(method="prune" if cheaper else "enumerate")
        if state.method == "prune":
            for pruned in pruning.steps(state, executor):
                yield pruned
                # The estimate was wrong. Giving up now costs at most twice what the enumeration alone would have.
                if self.method == "auto" and pruning.spent > enumeration.cost:
                    break
            if pruned.finished:
                return
            state = State("enumerate", pruned.leaders)
        yield from enumeration.steps(state, executor)

    def _check_rank(self, k: int) -> None:
        """Raise at once if the eigenvalues show that the search would find nothing."""
        if (rank := int(ranks(self.scorers[k].ordered(), 1 / MOST_INFLATION).min())) < k:
            raise ValueError(
                f"k is {k}, but a covariance has rank {rank}, so every subset is singular: lower k. "
                "Features repeat or sum others, or there are too few rows"
            )

    def _result(self, k: int, total: int, state: State) -> Selection:
        subsets, merits = state.leaders.subsets, state.leaders.merits
        optimal = state.finished and state.method not in HEURISTICS
        if not len(merits):
            which = "every subset" if optimal else "every subset that was tried"
            raise ValueError(f"k is {k}, and {which} has features that repeat or sum others: lower k")
        method = "greedy" if state.method == "auto" else state.method
        return self._selection(subsets, merits, method=method, optimal=optimal, total=total, evaluated=state.evaluated)

    def _traced(self, k: int, total: int) -> Selection:
        if self.method not in ("auto", "enumerate") or total > traced.MOST_SUBSETS:
            raise ValueError(
                f"a traced search enumerates up to {traced.MOST_SUBSETS:,} subsets, and this is {self.method!r} over "
                f"{total:,}: call it outside jit and vmap"
            )
        subsets, merits = traced.best_subsets(self.scorers[k].problem, self.scorers[k].space, k, self.top)
        return self._selection(subsets, merits, method="enumerate", optimal=True, total=total, evaluated=total)

    def _selection(self, subsets: Any, merits: Any, **about: Any) -> Selection:
        k = subsets.shape[-1]
        problem, space = self.scorers[k].problem, self.scorers[k].space
        return Selection(
            subsets=subsets,
            scores=problem.criterion.score(merits),
            plugin_errors=problem.plugin_errors(subsets, merits),
            criterion=problem.criterion.name,
            features=problem.features,
            unusable=tuple(space.unusable),
            small_classes=self._small[k],
            **about,
        )
