"""Branch and bound, depth first, over batches of nodes.

A node marks each position IN, FREE or OUT, and is factorised afresh, so rounding does not build up and a unit of
work is just some nodes. A node that wants m more positions orders its free ones: child t keeps the first t and
drops the next, and once m - 2 are kept the last two are found by trying all pairs.
"""

import functools
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from jbayes.engine import compilation, plan
from jbayes.engine.blas import one_blas_thread
from jbayes.engine.cluster import Executor, map_job
from jbayes.engine.devices import PerDevice, devices, replicated
from jbayes.engine.workers import core_count, in_float64, spans
from jbayes.selection.exact_errors import log_errors
from jbayes.selection.kernels import bounds, in_calls, worth_compiling
from jbayes.selection.kernels.bounds import FREE, IN, OUT, Split
from jbayes.selection.leaders import Leaders, State
from jbayes.selection.problem import MOST_INFLATION
from jbayes.selection.scorer import SubsetScorer
from jbayes.selection.screen import Screen

# Costs are rough nanoseconds of one core, as for the enumeration.
_BATCH_COST = 1e6
_CALL_COST = 5e5
# The share of NumPy's time for a node that the compiled kernel saves.
_KERNEL_SAVING = 0.25
_MOST_LANES = 32
_UNIT_BATCHES = 4
_GPU_GROWTH = 16
# A GPU prunes about as fast as this many cores would, since the host closes the branches.
GPU_CORES = 2
# A round on a cluster ends with its slowest task, so each has a bounded number of units, and gives back the rest.
_CLUSTER_TASKS, _TASK_UNITS = 256, 32
# Covers the error of the integral that gives p(e).
_QUADRATURE_MARGIN = 1e-9
# The share of the enumeration's cost that may go on finding out whether pruning is cheaper.
_PROBE_SHARE = 0.2
_LEAST_PROBE_WIDTH = 4
# A probe tells nothing unless it has this many steps, and reaches this share of the tree's depth.
_FEWEST_PROBE_STEPS = 4
_LEAST_PROBED_DEPTH = 0.15


class Expanded(NamedTuple):
    """What a unit of nodes leaves: their open children, the leaders, the subsets it looked at, and its cost."""

    children: np.ndarray
    leaders: Leaders
    evaluated: int
    cost: float


class Pruning:
    def __init__(self, scorer: SubsetScorer, k: int) -> None:
        self.scorer, self.k, self.space = scorer, k, scorer.space
        self.wanted, n = k - len(self.space.included), scorer.n_positions
        problem = scorer.problem
        self.node_cost = n * n * (len(problem.matrices) * (10 + n / 5) + 10 * len(problem.gaps))
        self.node_cost += 500 * n * n if problem.criterion.integrated else 0
        self.subset_cost = len(problem.gaps) * (60 if problem.criterion.shared else 200)
        self.spent = 0.0
        self._probe_width = max(
            cpu_lanes := int(np.clip(_BATCH_COST / self.node_cost, 1, _MOST_LANES)), _LEAST_PROBE_WIDTH
        )
        self.lanes = cpu_lanes * (_GPU_GROWTH if plan.for_gpu() else 1)
        self.root = np.full((1, n), FREE, np.int8)

    def steps(self, state: State, executor: Executor = None) -> Iterator[State]:
        nodes = self.root if state.nodes is None else state.nodes
        # The screen is made here, once, and not by several workers at a time.
        shares, _ = self._shares(nodes), self._on_devices
        n_tasks, n_units = (
            (2 * max(core_count(), len(devices())), 1) if executor is None else (_CLUSTER_TASKS, _TASK_UNITS)
        )
        while len(nodes):
            size = self.lanes * min(-(-len(nodes) // (n_tasks * self.lanes)), _UNIT_BATCHES)
            rest = max(len(nodes) - n_tasks * size, 0)
            tasks = [(nodes[rest:][span], state.leaders, n_units) for span in spans(len(nodes) - rest, size)]
            results = list(map_job(self.descend, tasks, executor))
            leaders = functools.reduce(Leaders.join, (result.leaders for result in results), state.leaders)
            children = np.concatenate([result.children for result in results])
            nodes = np.concatenate([nodes[:rest], children])
            shares = np.concatenate([shares[:rest], self._shares(children)])
            evaluated = state.evaluated + sum(result.evaluated for result in results)
            self.spent += sum(result.cost for result in results)
            done = max(1 - float(shares.sum()), state.done)
            state = State("prune", leaders, evaluated, done, not len(nodes), nodes=nodes)
            yield state

    def is_cheaper(self, cost: float, leaders: Leaders, deadline: float) -> bool:
        """Whether the tree would cost less than `cost`, judged from a sample of each level (Knuth's estimate)."""
        # The probe has one core, and the search would have all.
        width, allowance = self._probe_width, _PROBE_SHARE * cost / (GPU_CORES if plan.for_gpu() else core_count())
        steps = max(_FEWEST_PROBE_STEPS, (self.scorer.n_positions - self.wanted) * _LEAST_PROBED_DEPTH)
        if allowance < steps * (_CALL_COST + width * self.node_cost):
            return False
        random, nodes, weight, estimate, level = np.random.default_rng(0), self.root, 1.0, 0.0, 0.0
        while len(nodes) and allowance > 0 and estimate < cost:
            if time.monotonic() >= deadline:
                break
            if len(nodes) > width:
                weight *= len(nodes) / width
                nodes = nodes[random.choice(len(nodes), width, replace=False)]
            nodes, leaders, _, spent = in_float64(functools.partial(self.expand, nodes, leaders))
            level, allowance = weight * spent, allowance - spent - _CALL_COST
            estimate += level
        # Levels that were not reached are taken to be like the last.
        depth = int(((nodes == FREE).sum(1) - self._wanted(nodes)).max(initial=0))
        return estimate + level * depth / 2 < cost

    def descend(self, task: tuple[np.ndarray, Leaders, int]) -> Expanded:
        """Up to so many units of work, depth first from some nodes."""
        done, size = Expanded(*task[:2], 0, 0.0), self.lanes * _UNIT_BATCHES
        for _ in range(task[2]):
            if len(done.children):
                step = self.expand(done.children[-size:], done.leaders)
                children = np.concatenate([done.children[:-size], step.children])
                done = Expanded(children, step.leaders, done.evaluated + step.evaluated, done.cost + step.cost)
        return done

    def expand(self, nodes: np.ndarray, leaders: Leaders) -> Expanded:
        """One unit of work."""
        wanted, free = self._wanted(nodes), nodes == FREE
        with one_blas_thread():
            place, if_reached, if_dropped = self._split(nodes, wanted)
        parent, dropped = np.nonzero(free & (place < wanted[:, None] - 2))

        def child(indices: np.ndarray) -> np.ndarray:
            rows, at = parent[indices], place[parent[indices], dropped[indices]][:, None]
            return np.where(free[rows] & (place[rows] <= at), np.where(place[rows] < at, IN, OUT), nodes[rows])

        # Every node also has one prefix, of what it keeps and its first m - 2 free positions.
        kept = (nodes == IN) | (free & (place < wanted[:, None] - 2))
        reach = if_reached[free & (place == wanted[:, None] - 2)]
        leaders, evaluated = self._close(kept, free & ~kept, reach, leaders)
        limits = if_dropped[parent, dropped]
        admitted = np.flatnonzero(leaders.admits(limits, lambda tied: self._earliest(child(tied))))
        children = child(admitted[np.argsort(limits[admitted], kind="stable")]).astype(np.int8)
        children, leaders, settled = self._settle(children, leaders)
        cost = len(nodes) * self.node_cost + (evaluated + settled) * self.subset_cost
        return Expanded(children, leaders, len(nodes) + evaluated + settled, cost)

    def _split(self, nodes: np.ndarray, wanted: np.ndarray) -> Split:
        """The kernel's answer, with bounds on the merit in place of those on the rating."""
        place, *ratings = self._ratings(nodes, wanted)
        ceiling = self._error_bounds(nodes)[:, None]
        return Split(place, *(np.minimum(self.scorer.problem.criterion.merit_bound(r), ceiling) for r in ratings))

    def _ratings(self, nodes: np.ndarray, wanted: np.ndarray) -> Split:
        screen = self._screen
        shape = screen.criterion.name, screen.criterion.shared, screen.gaps.shape
        if not worth_compiling(shape, _KERNEL_SAVING * (_CALL_COST + len(nodes) * self.node_cost)):
            # NumPy refuses the whole batch if one factor fails, where the kernel sets that node aside.
            with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
                return bounds.split_nodes(screen, nodes, wanted)
        kernel = functools.partial(compilation.compiled(bounds.split_nodes), self._on_devices.here())
        return in_calls(kernel, self.lanes, nodes, wanted)

    def _error_bounds(self, nodes: np.ndarray) -> np.ndarray:
        """Where the merit is an integral: that of all of a node's positions, which no subset of them beats."""
        problem, everything = self.scorer.problem, np.full(len(nodes), True)
        if not problem.criterion.integrated or self.scorer.inflation >= MOST_INFLATION:
            return np.full(len(nodes), np.inf)
        included = np.broadcast_to(self.space.included, (len(nodes), len(self.space.included)))
        subsets = np.hstack([included, np.where(nodes == OUT, -1, self.space.features)])
        merits = -log_errors(problem.gaps[0], problem.own, problem.priors, subsets, everything)
        margin = self.scorer.margin(subsets.shape[1]) + _QUADRATURE_MARGIN
        return np.nan_to_num(merits + (merits + 1) * margin, nan=np.inf, posinf=np.inf)

    def _settle(self, nodes: np.ndarray, leaders: Leaders) -> tuple[np.ndarray, Leaders, int]:
        """Apply the groups to new nodes, and finish those that need no more branching."""
        if self.space.grouped:
            entered, left = self.space.members(nodes == IN) > 0, self.space.members(nodes == OUT) > 0
            nodes = np.select([entered, left], [IN, OUT], FREE).astype(np.int8)[~(entered & left).any(1)]
        wanted, n_free = self._wanted(nodes), (nodes == FREE).sum(1)
        single, few = (wanted == 0) | (wanted == n_free), (wanted > 0) & (wanted <= 2) & (wanted < n_free)
        if single.any():
            chosen = np.where(wanted[single, None] == 0, nodes[single] == IN, nodes[single] != OUT)
            positions = np.nonzero(chosen)[1].reshape(len(chosen), -1)
            leaders = self.scorer.rescore(leaders, np.full(len(chosen), np.inf), positions.__getitem__)
        evaluated = int(single.sum())
        if few.any():
            # A node that wants one position frees another, to make a pair.
            kept = (nodes[few] == IN) & (np.cumsum(nodes[few] == IN, 1) <= self.wanted - 2)
            leaders, count = self._close(kept, (nodes[few] != OUT) & ~kept, np.full(len(kept), np.inf), leaders)
            evaluated += count
        return nodes[(wanted > 2) & (wanted < n_free)], leaders, evaluated

    def _close(self, kept: np.ndarray, free: np.ndarray, limits: np.ndarray, leaders: Leaders) -> tuple[Leaders, int]:
        tried = leaders.admits(limits, lambda tied: self.scorer.earliest(kept[tied], free[tied], self.k))
        prefixes, free = np.nonzero(kept[tried])[1].reshape(-1, self.wanted - 2), free[tried]
        leaders = self.scorer.complete(leaders, prefixes, free.__getitem__, limits[tried])
        return leaders, int((free.sum(1) * (free.sum(1) - 1) // 2).sum())

    def _wanted(self, nodes: np.ndarray) -> np.ndarray:
        return self.wanted - (nodes == IN).sum(1)

    def _earliest(self, nodes: np.ndarray) -> np.ndarray:
        return self.scorer.earliest(nodes == IN, nodes == FREE, self.k)

    def _shares(self, nodes: np.ndarray) -> np.ndarray:
        """Each node's share of all subsets, groups aside."""

        def log_count(of: np.ndarray) -> np.ndarray:
            n, m = (of == FREE).sum(1), self._wanted(of)
            return gammaln(n + 1) - gammaln(m + 1) - gammaln(n - m + 1)

        return np.exp(log_count(nodes) - log_count(self.root))

    @functools.cached_property
    def _screen(self) -> Screen:
        self.scorer.screen(self.k)
        return self.scorer.make_screen(len(self.space.included) + self.scorer.n_positions)

    @functools.cached_property
    def _on_devices(self) -> PerDevice[Screen]:
        return replicated(self._screen)
