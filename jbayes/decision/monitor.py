"""Compares rows with a model's profile."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.data.batch import Batch
from jbayes.data.histograms import Binning, largest_change
from jbayes.data.uniform import spread_rows
from jbayes.decision.model import Model
from jbayes.decision.profile import check_sizes
from jbayes.decision.profiling import action_shares
from jbayes.engine.blas import map_numpy
from jbayes.engine.rows import Rows
from jbayes.engine.sparse import SparseRows
from jbayes.engine.workers import spans
from jbayes.support.labels import Label
from jbayes.support.reprs import brief

# A change is plain if it is this large, and if chance would give one as clear in any feature this seldom.
LEAST_PSI, LEVEL = 0.2, 1e-4
# Or if it is this large among the rows outside a feature's fullest bin, which may be too few to weigh in the whole.
_LEAST_PSI_OF_THE_REST = 1.0
_MOST_TOLD, _MOST_NOTED = 20, 5
_ROWS_A_GROUP, _LEAST_GROUPED_WORTH = 2, 128
_LEAST_SHARE, _TINY = 1e-4, 1e-14
_SAMPLED_CELLS, _ROWS_TO_ONE_SAMPLED, _MOST_SAMPLED = 1 << 14, 256, 4096
# Fewer will do from a large batch of wide rows, which is seldom the only one.
_FEWEST_SAMPLED, _FEWEST_OF_LARGE, _LARGE_CELLS = 128, 32, 1 << 20
_GLANCED_ROWS, _CROWDING, _CHUNK_CELLS = 256, 3, 1 << 20


class DriftWarning(UserWarning):
    """Says that the rows given to `score` are plainly unlike the training rows.

    Examples:
        >>> import jbayes as jb, numpy as np
        >>> y = np.arange(1000) % 2
        >>> x = np.random.default_rng(0).normal(y[:, None], 1, (1000, 2))
        >>> model = jb.fit(x, y, "lda", features=["age", "income"])
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=jb.DriftWarning):
        ...     jb.score(model, x * [1, 60]).moved
        ('income',)
    """


@brief
class Drift(NamedTuple):
    """How far some rows are from a model's training rows.

    The population stability index, PSI, is the sum of `(q - p) log(q / p)` over a feature's bins, which hold the shares
    p of the training rows and q of these. A feature has moved if its p-value is below 0.0001 divided by the number of
    features, and its PSI is 0.2 or more, or is 1 or more among the rows outside its fullest bin.

    Attributes:
        n: the number of rows.
        moved: the features that have moved, the farthest first.
        features: the names of all.
        psi: (d,), NaN for a feature that is ignored or not profiled.
        p_value: (d,), of the G-test; NaN likewise.
        changes: the largest change in words, for up to 20 features: those that moved, and from `drift` the next too.
        actions: the model's, under the policy.
        action_shares: the share of the valid rows that takes each action.
        training_action_shares: that of the training rows under the same policy; None if it is not known.
        action_psi: the PSI of those shares.
        actions_moved: whether that is 0.2 or more, with a p-value below 0.0001.

    Examples:
        >>> import jbayes as jb, numpy as np
        >>> y = np.arange(1000) % 2
        >>> x = np.random.default_rng(0).normal(y[:, None], 1, (1000, 2))
        >>> model = jb.fit(x, y, "lda", features=["age", "income"])
        >>> report = jb.drift(model, x + [0, 1])
        >>> print(report.psi.round(1), report.actions_moved)
        [0.  0.8] True
    """

    n: int
    moved: tuple[str, ...]
    features: tuple[str, ...]
    psi: np.ndarray
    p_value: np.ndarray
    changes: dict[str, str]
    actions: tuple[Label, ...]
    action_shares: np.ndarray | None
    training_action_shares: np.ndarray | None
    action_psi: float
    actions_moved: bool

    def notes(self) -> list[str]:
        """What has moved, in words.

        Returns:
            A sentence for each of up to five features, and one for the actions. It is empty if nothing has moved.
        """
        said = [f"feature {name!r} has moved: {self.changes[name]}" for name in self.moved[:_MOST_NOTED]]
        if len(self.moved) > _MOST_NOTED:
            said.append(f"{len(self.moved) - _MOST_NOTED:,} more feature(s) have moved")
        if self.actions_moved and self.action_shares is not None and self.training_action_shares is not None:
            at = (self.action_shares - self.training_action_shares).argmax()
            said.append(
                f"the actions have moved: {self.action_shares[at]:.1%} of the rows take {self.actions[at]!r}, against "
                f"{self.training_action_shares[at]:.1%} in training"
            )
        return said


class Monitor:
    """Tallies batches of rows, and reports on the sum of the tallies.

    A tally is a flat array: the rows, their weight, the sum of their squared weights, and the weight in each cell.

    Args:
        model: with the policy that rows are scored under.
        fixed_policy: whether its priors and loss alone decide the actions.
    """

    def __init__(self, model: Model, fixed_policy: bool = True) -> None:
        self._model, self._fixed_policy = model, fixed_policy
        self._histograms = own = None if model.profile is None else model.profile.histograms
        check_sizes(own, None, model.n_classes, model.n_features)
        self._used: np.ndarray = np.arange(0)
        self._binning: Binning | None = None
        if own is not None:
            self._used, self._binning = model.derived(
                "binning", lambda: (model.used[own.shares[model.used].any(1)], Binning(own.marks, model.family.levels))
            )

    def tally(self, batch: Batch) -> list[int]:
        """Of a sample of bounded size, which is the same whenever the batch is."""
        return self._of_sample(batch.rows, _MOST_SAMPLED).astype(np.int64).tolist()

    def _of_sample(self, rows: Rows, most: int) -> np.ndarray:
        count, d = rows.shape
        if self._binning is None:
            return np.full(3, count)
        fewest = _FEWEST_SAMPLED if count * d < _LARGE_CELLS else _FEWEST_OF_LARGE
        chosen, stride = spread_rows(count, min(max(_SAMPLED_CELLS // d, count // _ROWS_TO_ONE_SAMPLED, fewest), most))
        x = rows.take(chosen).matrix.toarray() if isinstance(rows, SparseRows) else rows[chosen]
        return np.append([count, len(x) * stride, len(x) * stride**2], self._binning.count(x) * stride)

    @np.errstate(over="ignore")
    def tally_all(self, batch: Batch) -> np.ndarray:
        """Of every row, by its weight."""
        binning, weights, rows = self._binning, batch.weights, batch.rows
        sizes = [len(batch)] * 3 if weights is None else [len(batch), weights.sum(), weights @ weights]
        if binning is None:
            return np.array(sizes, np.float64)
        chunks = list(spans(max(len(batch), 1), _CHUNK_CELLS // rows.shape[1] + 1))
        counts = map_numpy(
            lambda span: binning.count(rows[span], weights if weights is None else weights[span]),
            chunks,
            math.prod(rows.shape),
        )
        return np.append(sizes, functools.reduce(np.add, counts))

    def glance(self, batch: Batch) -> Drift | None:
        """The report on a few of the rows, only if a feature has moved."""
        if (own := self._histograms) is None:
            return None
        tally = self._of_sample(batch.rows, _GLANCED_ROWS)
        new, n = tally[3:].reshape(own.shares.shape) / tally[1], tally[1] ** 2 / tally[2]
        # Most calls end here. With few training rows only a large PSI is significant, and chance adds about 1 / n to
        # it for each cell, and more to the greatest of many.
        d, cells = new.shape
        least = max(LEAST_PSI, 2 * math.log(d / LEVEL) / own.n) + (cells + 3 * math.log(d)) / n
        # A rare value that moves hardly changes the PSI, but crowds a cell that had few rows.
        crowded = (new > _CROWDING * own.shares + (_CROWDING / own.n + 1 / n)).any(1)
        if not (crowded | (_stability(own.shares, own.n, new, n) >= least))[self._used].any():
            return None
        report = self.report(self.tally(batch))
        return report if report and report.moved else None

    def report(
        self, tally: Sequence[float] | np.ndarray, action_counts: Any = None, tells_all: bool = False
    ) -> Drift | None:
        """For the sum of some tallies, and the number or weight of those rows that took each action.

        It is None with no profile. With `tells_all`, `changes` lists features that have not moved too.
        """
        model, own, used = self._model, self._histograms, self._used
        if model.profile is None:
            return None
        n_rows, total, squares = map(float, tally[:3])
        if total and not 0 < squares < np.inf:
            raise ValueError("the squares of the weights are beyond the range of float64: rescale the weights")
        names, n = tuple(model.schema.feature_names), total and total / squares * total
        psi, p_value = np.full((2, model.n_features), np.nan)
        moved, changes = [], {}
        if own is not None and total and len(used):
            new = np.reshape(tally[3:], own.shares.shape) / total
            compared = own.shares[used], own.n, own.folded(new, model.family.levels)[used], n
            psi[used], p_value[used] = _stability(*compared), _p_value(*compared)
            plain = p_value < LEVEL / len(used)
            plain[used] &= (psi[used] >= LEAST_PSI) | (_stability_of_the_rest(*compared) >= _LEAST_PSI_OF_THE_REST)
            order = used[np.lexsort((-psi[used], ~plain[used]))].tolist()
            moved, levels = [names[at] for at in order if plain[at]], model.family.levels
            for at in order[: _MOST_TOLD if tells_all else min(len(moved), _MOST_TOLD)]:
                changes[names[at]] = largest_change(own.marks[at], own.shares[at], new[at], levels[at])
        actions = self._actions(action_counts, total and n / total)
        return Drift(int(n_rows), tuple(moved), names, psi, p_value, changes, model.actions, *actions)

    def _actions(self, counts: Any, worth: float) -> tuple[np.ndarray | None, np.ndarray | None, float, bool]:
        """A unit of the counts is `worth` so many independent rows."""
        model = self._model
        if counts is None or not (total := np.sum(counts)):
            return None, None, np.nan, False
        new, groups = np.asarray(counts) / total, None if model.profile is None else model.profile.scores
        if groups is None or not self._fixed_policy:
            return new, None, np.nan, False
        check_sizes(None, groups, model.n_classes, model.n_features)
        old = action_shares(model, groups)
        # Under another policy a group changes its action as a whole, so its many rows are worth only a few.
        most = max(_ROWS_A_GROUP * len(groups.shares), _LEAST_GROUPED_WORTH)
        compared = old, min(groups.n or len(groups.shares), most), new, worth * total
        psi = float(_stability(*compared))
        return new, old, psi, bool(groups.n and psi >= LEAST_PSI and _p_value(*compared) < LEVEL)


def _stability(old: np.ndarray, n_old: Any, new: np.ndarray, n_new: Any) -> np.ndarray:
    """The PSI over the last axis. An empty cell is given half a row of the smaller sample, or a small share."""
    least = np.maximum(0.5 / np.minimum(n_old, n_new), _LEAST_SHARE)
    return ((new - old) * np.log(np.maximum(new, least) / np.maximum(old, least))).sum(-1).clip(0)


def _stability_of_the_rest(old: np.ndarray, n_old: float, new: np.ndarray, n_new: float) -> np.ndarray:
    """The PSI of the rows outside each feature's fullest training bin. It is 0 if either sample has none."""
    rest = np.arange(old.shape[1]) != old.argmax(1)[:, None]
    old_share, new_share = ((own * rest).sum(1, keepdims=True) + _TINY for own in (old, new))
    return _stability(old * rest / old_share, n_old * old_share, new * rest / new_share, n_new * new_share)


def _p_value(old: np.ndarray, n_old: float, new: np.ndarray, n_new: float) -> np.ndarray:
    """Of the G-test that both samples have the same shares."""
    both = (n_old * old + n_new * new) / (n_old + n_new)
    logs = (np.log(np.maximum(own, _TINY) / np.maximum(both, _TINY)) for own in (old, new))
    half = (n_old * old * next(logs) + n_new * new * next(logs)).sum(-1, keepdims=True).clip(_TINY)
    # The sum of `chi_square_tail`. Compiling that, or importing SciPy's, would cost a short job a tenth more.
    shape, powers = np.maximum((both > _TINY).sum(-1, keepdims=True) - 1, 1) / 2, np.arange(old.shape[-1]) / 2
    terms = np.exp(powers * np.log(half) - half - [math.lgamma(power + 1) for power in powers.tolist()])
    odd = np.reshape([math.erfc(root) for root in np.sqrt(half).ravel().tolist()], half.shape) * (shape % 1 > 0)
    return np.minimum(odd[..., 0] + (terms * ((powers < shape) & (powers % 1 == shape % 1))).sum(-1), 1)
