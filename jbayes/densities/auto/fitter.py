"""The fitter: from a sample of rows to the table that the search takes, and from its winner to a whole density."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jbayes.data.batch import Batch
from jbayes.data.counting import CountSummary
from jbayes.data.patches import Patches, patches_of
from jbayes.data.summary import Needs, Summary
from jbayes.densities.auto.counts import COUNTING, choose_counts, holds_counts, written_out
from jbayes.densities.auto.search import choose, sample_size
from jbayes.densities.auto.table import Table, as_draws, thinned
from jbayes.densities.categorical import Categorical
from jbayes.densities.diagonal import DiagonalGaussian
from jbayes.densities.fitter import CATEGORICAL, Candidate, Fitted, Fitter
from jbayes.densities.independent import Independent
from jbayes.densities.normal.covariances import estimate
from jbayes.densities.registry import register

# The variance of a feature with less range than this could underflow.
_LEAST_RANGE = 1e-140
# Text of which this share of the cells differ, among this many or more, names rows and not categories.
_SHARE_OF_NAMES, _LEAST_NAMES = 0.9, 20
# The one level that stands for such names, which a model must not keep.
_UNNAMED = "(any)"


class Auto(Fitter):
    """The candidate of least cross-validated log loss, with its calibration."""

    name = "auto"
    categorical: Iterable[Any] | None = CATEGORICAL

    @property
    def needs(self) -> Needs:
        if self.categorical is not None:
            return Needs(rows="sample", categorical=self.categorical)
        return Needs(rows="sample", categorical=(), counting=COUNTING)

    def fit(self, summary: Summary) -> Fitted:
        if isinstance(summary, CountSummary):
            if holds_counts(summary):
                return choose_counts(summary)
            summary = written_out(summary, self.needs)
        assert summary.sample is not None
        batch, counts = summary.sample.rows(summary.moments.classes), summary.moments.counts
        patches = patches_of(batch, counts) if batch.groups is None else Patches()
        whole = _table(batch)._replace(patches=patches.numbers)
        # Where each of the table's numbers, and then each of its categories, is among the features.
        places = np.array([at for at in range(summary.n_features) if at not in batch.categories] + [*batch.categories])
        used = np.flatnonzero(_informative(whole, summary))
        table = as_draws(whole.columns(used))
        # A feature that varies in only a few of very many rows may be constant in those that the choice is made on.
        while not (varying := _varying(thinned(table, sample_size(table)).numbers)).all():
            kept = np.flatnonzero(np.r_[varying, np.ones(len(table.levels), bool)])
            table, used = table.columns(kept), used[kept]
        ignored = ~np.isin(np.arange(len(places)), places[used])
        if not len(used):
            if texts := [at for at, size in zip(batch.categories, whole.sizes, strict=True) if size > 1]:
                name = batch.features[texts[0]] if batch.features else texts[0]
                raise ValueError(
                    f"there is no usable feature, since {name!r} is text that hardly repeats: "
                    "count its words with a vectoriser, such as scikit-learn's CountVectorizer"
                )
            only = Candidate("the priors alone, since no feature varies", float("nan"))
            return Fitted(_completed([], whole, used, places), ignored=ignored, candidates=(only,))
        built, candidates = choose(table, counts / counts.sum())
        covered = used if built.features is None else used[built.features]
        parts = [(built.density, covered)]
        if isinstance(built.density, Independent):
            parts = [
                (part, covered[list(own)]) for part, own in zip(built.density.parts, built.density.columns, strict=True)
            ]
        return Fitted(
            _completed(parts, whole, used, places),
            ignored=ignored,
            calibration=(1 / built.sharpness, built.offsets - built.offsets.mean()),
            candidates=candidates,
            unused=~np.isin(np.arange(len(places)), places[covered]),
            lone_patches=patches.lone,
        )


def _table(batch: Batch) -> Table:
    """With only the levels that these rows have."""
    codes, levels = np.empty((len(batch), len(batch.categories)), np.int32), []
    for column, (own, seen) in zip(codes.T, batch.categories.values(), strict=True):
        present = np.bincount(own + 1, minlength=len(seen) + 1)[1:] > 0
        column[:] = np.append(present.cumsum() - 1, -1)[own]
        levels.append(tuple(seen[index] for index in np.flatnonzero(present)))
    numbers = np.asarray(batch.numbers, np.float64)
    return Table(numbers, codes, tuple(levels), batch.codes, batch.frequencies, len(batch.classes), batch.groups)


def _varying(numbers: np.ndarray) -> np.ndarray:
    return np.fmax.reduce(numbers) - np.fmin.reduce(numbers) > _LEAST_RANGE


def _informative(table: Table, summary: Summary) -> np.ndarray:
    varying = ~estimate(summary.marginals, "naive", 0, None, 0).ignored if table.numbers.size else np.zeros(0, bool)
    repeats = [np.bincount(column[column >= 0]) for column in table.codes.T]
    named = [len(own) >= _LEAST_NAMES and len(own) >= _SHARE_OF_NAMES * own.sum() for own in repeats]
    return np.r_[varying, (np.array(table.sizes) > 1) & ~np.array(named, bool)]


def _completed(parts: list[tuple[Any, np.ndarray]], table: Table, informative: np.ndarray, places: np.ndarray) -> Any:
    """A density of all features, from those of some of the table's columns. The rest are alike in all classes."""
    rest, d = np.setdiff1d(np.arange(len(places)), [at for _, own in parts for at in own]), table.numbers.shape[1]
    if len(numbers := rest[rest < d]):
        x = np.ma.masked_invalid(table.numbers[:, numbers])
        means, variances = np.ma.filled(x.mean(0), 0), np.ma.filled(x.var(0), 0)
        variances = np.where(np.isin(numbers, informative), variances, (1e-3 * abs(means) + 1e-6) ** 2)
        parts = [
            *parts,
            (DiagonalGaussian(*(np.tile(own, (table.n_classes, 1)) for own in (means, variances))), numbers),
        ]
    if len(texts := rest[rest >= d]):
        tables, levels = [], []
        for at in texts:
            named = at in informative or table.sizes[at - d] == 1
            counts = np.bincount(table.codes[:, at - d] + 1, table.weights)[1:] if named else np.ones(1)
            tables.append(np.tile(counts / counts.sum(), (table.n_classes, 1)))
            levels.append(table.levels[at - d] if named else [_UNNAMED])
        parts = [*parts, (Categorical(tables, levels), texts)]
    densities, columns = [part for part, _ in parts], [places[own] for _, own in parts]
    if len(parts) == 1 and (np.diff(columns[0]) > 0).all():
        return densities[0]
    return Independent(densities, columns)


register(Auto)
