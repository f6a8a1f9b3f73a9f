"""The choice among the candidates, by their held-out log loss once calibrated."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.densities.auto import clusters
from jbayes.densities.auto.boosting import Booster
from jbayes.densities.auto.clusters import Clusters, Shape
from jbayes.densities.auto.coding import MOST_FEATURES
from jbayes.densities.auto.folding import FOLDS, folds
from jbayes.densities.auto.holes import MOST_REGRESSED
from jbayes.densities.auto.logistic import Logistic
from jbayes.densities.auto.table import Built, Table, View, thinned
from jbayes.densities.auto.tempering import MOST_OFFSETS, Tempered, temper, with_priors
from jbayes.densities.fitter import Candidate
from jbayes.densities.normal_scores import normal_scores
from jbayes.engine.blas import map_numpy

# The choice is made on at most so many rows, or numbers in all rows and their scores.
_MOST_ROWS, _MOST_NUMBERS, _LEAST_ROWS = 20_000, 1 << 22, 1000
# The winner is then given as many rows as these numbers allow, and holds out this many for its calibration.
_MOST_FINAL_NUMBERS, _MOST_BOOSTED_CELLS, _FINAL_HELD_OUT = 1 << 24, 32_000_000, 8000
# Multiplications to score a row, for each column of log odds. The first take a tenth of boosted trees' time.
_QUICK_COST, _MOST_COST, _COMPONENT_COST = 3000, 12_000, 60
# The share of log loss that a candidate must save if it is slow to score, or has had its features picked for it.
_SLOW_MARGIN, _NARROWED_MARGIN = 0.1, 0.05
# Boosting leans on few features, and so suffers most from holes. It must gain this much log-likelihood in all.
_BOOSTING_HANDICAP = 2.0
_USUAL_CLUSTERS, _MOST_CLUSTERS = (3, 8, 20), 600
# Classes times features, for separate covariances.
_MOST_SEPARATE = 12_000
_MOST_BOOSTED_CLASSES, _MOST_LOGISTIC_CLASSES = 50, 200
_MOST_HELD_OUT_SCORES = 1 << 21
# A stage must gain this share of the log loss, or else one unit of the held-out rows' log-likelihood.
_LEAST_GAIN = 0.005
_LEAST_NARROWED_ROWS = 500
# The share of log loss that softening must save if it leaves the priors their whole say.
_WHOLE_PRIORS_MARGIN = 0.05


class Trial(NamedTuple):
    description: str
    tempered: Tempered
    # Fits it to a table.
    build: Callable[[Table, Tempered], Built]
    # Fits it to one table, and gives the (C, n) scores of another.
    scores: Callable[[Table, Table], np.ndarray]
    # Tries its kind in another search, and the most rows that it can afford there.
    again: Callable[["Search"], "Trial"]
    most_rows: int
    # The share of log loss by which it must beat those that have no margin.
    margin: float = 0.0
    # For a path, its fit to the first training rows.
    model: Any = None


class Search:
    """Candidates fitted to each of the `splits` of a table, and judged on all their held-out rows."""

    def __init__(self, table: Table, priors: np.ndarray, splits: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        self.table, self.priors, self.splits, self.trials = table, priors, splits, list[Trial]()
        most = max(_MOST_HELD_OUT_SCORES // (table.n_classes * len(splits)), 100)
        self.training = [table.take(rows) for rows, _ in splits]
        self.held_out = [
            _as_new(table.take(rows[:most]), own) for (_, rows), own in zip(splits, self.training, strict=True)
        ]
        self.y = np.concatenate([own.y for own in self.held_out])
        self.weights = with_priors(np.concatenate([own.weights for own in self.held_out]), self.y, priors)
        self.has_holes = any(np.isnan(own.numbers).any() or (own.codes < 0).any() for own in self.held_out)

    def ranked(self) -> list[Trial]:
        """Best first, without those that miss their margin."""
        plain = min((trial.tempered.log_loss for trial in self.trials if not trial.margin), default=np.inf)
        kept = [own for own in self.trials if not own.margin or own.tempered.log_loss < (1 - own.margin) * plain]
        return sorted(kept, key=lambda trial: trial.tempered.log_loss)

    def _temper(self, scores: Sequence[np.ndarray], fully: bool = False) -> Tempered:
        offsets = fully and self.table.n_classes <= MOST_OFFSETS
        return temper(np.hstack(scores), self.y, self.weights, np.log(self.priors), offsets)

    def _add(self, description: str, scores: Sequence[np.ndarray], *rest: Any) -> Trial:
        self.trials.append(Trial(description, self._temper(scores, fully=True), *rest))
        return self.trials[-1]

    def clusters(self, view: View, usual: int, grids: Sequence[Sequence[Shape]], margin: float = 0.0) -> Trial:
        """Try the best shape of each grid, and give the best of those."""
        models, held_out = [Clusters(view(own), usual) for own in self.training], [view(own) for own in self.held_out]
        shapes, tried = [shape for grid in grids for shape in grid], []
        scores = [model.scores(new, shapes) for model, new in zip(models, held_out, strict=True)]
        for grid in grids:
            shape = min(grid, key=lambda shape: self._temper([own[shape] for own in scores]).log_loss)
            final = [own[shape] for own in scores]
            if self.has_holes:
                final = [model.marginal_scores(new, shape) for model, new in zip(models, held_out, strict=True)]
            build = functools.partial(_built_clusters, view, usual, shape)
            score = functools.partial(_cluster_scores, view, usual, shape)
            again = functools.partial(Search.clusters, view=view, usual=usual, grids=[[shape]])
            cost = self.table.numbers.shape[1] + len(self.table.levels) + 2 * usual
            description = _describe(self.table, view, usual, shape)
            tried.append(self._add(description, final, build, score, again, _MOST_FINAL_NUMBERS // cost, margin))
        return min(tried, key=lambda trial: trial.tempered.log_loss)

    def path(self, start: Callable[[Table], Any], most_rows: int) -> Trial:
        """Try a fit that grows by stages, at the stage that does best. A shallow copy of it must keep its stage."""
        models = list(map(start, self.training))
        rival = self.ranked()[0].tempered.log_loss if self.trials else np.inf
        least, previous = np.inf, np.inf
        for stop in models[0].stops:
            for model in models:
                model.advance(stop)
            scores = [model.scores(new) for model, new in zip(models, self.held_out, strict=True)]
            if (loss := self._temper(scores).log_loss) < least or least == np.inf:
                least, chosen, states, final = loss, stop, list(map(copy.copy, models)), scores
            stalled = previous - loss <= min(_LEAST_GAIN * previous, 1 / self.weights.sum())
            # Or it would not catch up if it kept its pace for four more stages.
            if stop >= models[0].first_stop and (stalled or loss * (loss / previous) ** 4 > rival):
                break
            previous = loss
        if self.has_holes and least < 1.2 * rival:
            final = [state.marginal_scores(new) for state, new in zip(states, self.held_out, strict=True)]

        def fitted(table: Table) -> Any:
            # Nothing is gained by fitting the training rows of a single split again.
            if table is self.training[0]:
                return states[0]
            (model := start(table)).advance(chosen)
            return model

        def build(table: Table, tempered: Tempered) -> Built:
            return fitted(table).built(tempered)

        def score(table: Table, new: Table) -> np.ndarray:
            return fitted(table).marginal_scores(new) if self.has_holes else fitted(table).scores(new)

        again = functools.partial(Search.path, start=start, most_rows=most_rows)
        return self._add(str(states[0]), final, build, score, again, most_rows, 0.0, states[0])

    def narrowed(self, features: np.ndarray, search: Callable[["Search"], Trial]) -> Trial:
        """Search on some of the features alone, and keep the best that it finds."""
        found = search(Search(self.table.columns(features), self.priors, self.splits))
        self.trials.append(
            found._replace(
                description=f"on the {len(features)} leading features, {found.description}",
                build=lambda table, own: found.build(table.columns(features), own)._replace(features=features),
                scores=lambda table, new: found.scores(table.columns(features), new.columns(features)),
                again=functools.partial(Search.narrowed, features=features, search=found.again),
                margin=max(found.margin, _NARROWED_MARGIN),
            )
        )
        return self.trials[-1]

    def softening(self, trial: Trial) -> tuple[float, np.ndarray]:
        """A factor of at most 1, and then offsets, by which another search's calibrated scores hold on these splits."""
        pairs, log_priors = list(zip(self.training, self.held_out, strict=True)), np.log(self.priors)
        scores = np.hstack(map_numpy(lambda pair: trial.scores(*pair), pairs, self.table.numbers.size * len(pairs)))
        scores = trial.tempered.sharpness * scores + trial.tempered.offsets[:, None]
        # Softer scores let the priors wipe out rare classes. Offsets that took all of that back would make those
        # classes flood a map under equal priors, so they take half. Where the evidence is weak they take none.
        half = log_priors / 2
        shifted, plain = temper(scores + half[:, None], self.y, self.weights, half, False), self._temper([scores])
        if plain.log_loss < (1 - _WHOLE_PRIORS_MARGIN) * shifted.log_loss:
            return min(plain.sharpness, 1.0), 0 * half
        return min(shifted.sharpness, 1.0), min(shifted.sharpness - 1, 0.0) * half

    def all_clusters(self) -> Trial:
        """One cluster a class on both views of the numbers, and then more on the better one."""
        table, n_classes = self.table, self.table.n_classes
        (n, d), raw, columns = table.numbers.shape, View.of(table), _columns(table)
        budget, cost = _MOST_COST * columns, d * d / 2 + _COMPONENT_COST + 2 * len(table.levels)
        narrow, grids = d <= MOST_REGRESSED, [clusters.SHARED_NORMAL if d else [clusters.PLAIN]]
        if d and (narrow or (cost <= budget and d <= min(clusters.MOST_DECOMPOSED, n // 2))):
            grids = [clusters.SHARED_NORMAL + clusters.SHARED_STUDENT]
        if d and narrow and n_classes * d <= _MOST_SEPARATE:
            grids.append(clusters.SEPARATE)
        views = [raw, View.of(table, normal_scores(table.numbers, table.weights))] if d else [raw]
        losses = [self.clusters(view, 1, grids).tempered.log_loss for view in views]
        view, least = views[int(np.argmin(losses))], min(losses)
        for usual in _cluster_sizes(table.y, min(budget / cost, _MOST_CLUSTERS)) if narrow else ():
            slow = clusters.cluster_counts(table.y, usual).sum() * cost > _QUICK_COST * columns
            grid = clusters.CLUSTERED if d else [clusters.PLAIN]
            loss = self.clusters(view, usual, [grid], _SLOW_MARGIN * slow).tempered.log_loss
            if loss > 1.1 * least:
                break
            least = min(loss, least)
        return self.ranked()[0]

    def run(self) -> Trial:
        self.all_clusters()
        d, n_classes, raw = self.table.numbers.shape[1], self.table.n_classes, View.of(self.table)
        n_features, columns = d + len(self.table.levels), _columns(self.table)
        if n_classes <= _MOST_LOGISTIC_CLASSES:
            self.path(functools.partial(Logistic, view=raw), _MOST_FINAL_NUMBERS // (n_features + 10 * n_classes))
        if n_classes <= _MOST_BOOSTED_CLASSES:
            cells = (min(n_features, MOST_FEATURES) + min(n_features, 24)) * (columns + 2)
            rival = self.ranked()[0].tempered.log_loss
            boosted = self.path(functools.partial(Booster, view=raw), _MOST_BOOSTED_CELLS // cells)
            if 0 < rival - boosted.tempered.log_loss < min(_BOOSTING_HANDICAP / self.table.weights.sum(), rival / 2):
                self.trials[-1] = boosted._replace(margin=1.0)
            # Clusters are lost among many features of noise. With few rows, picking features would flatter them.
            leading = boosted.model.leading_features()
            if self.table.n_groups() >= _LEAST_NARROWED_ROWS and 2 * len(leading) <= n_features:
                self.narrowed(leading, Search.all_clusters)
        return self.ranked()[0]


def _columns(table: Table) -> int:
    """Two classes share one column of log odds."""
    return 1 if table.n_classes == 2 else table.n_classes


def _built_clusters(view: View, usual: int, shape: Shape, table: Table, tempered: Tempered) -> Built:
    return Built(Clusters(view(table), usual).density(shape, view), tempered.sharpness, tempered.offsets)


def _cluster_scores(view: View, usual: int, shape: Shape, table: Table, new: Table) -> np.ndarray:
    return Clusters(view(table), usual).marginal_scores(view(new), shape)


def _describe(table: Table, view: View, usual: int, shape: Shape) -> str:
    parts = [f"{shape}{', of normal scores' * (view.transform is not None)}"] * bool(table.numbers.shape[1])
    text = "; ".join(parts + ["independent categories"] * bool(table.levels))
    return text if usual == 1 else f"mixture of about {usual} clusters a class: {text}"


def _as_new(held_out: Table, training: Table) -> Table:
    """A level that the training rows lack is missing, as it would be to a model of them."""
    codes = held_out.codes.copy()
    for column, seen in zip(codes.T, training.codes.T, strict=True):
        column[~np.isin(column, seen)] = -1
    return held_out._replace(codes=codes)


def _cluster_sizes(y: np.ndarray, most: float) -> Iterator[int]:
    """Growing sizes of mixtures that have at most `most` clusters in all."""
    before = y.max() + 1
    for wanted in _USUAL_CLUSTERS:
        usual = next((size for size in range(wanted, 1, -1) if clusters.cluster_counts(y, size).sum() <= most), 1)
        if (count := clusters.cluster_counts(y, usual).sum()) < 1.3 * before:
            return
        before = count
        yield usual


def sample_size(table: Table) -> int:
    """How many rows the choice is made on."""
    width = table.numbers.shape[1] + len(table.levels) + table.n_classes
    return int(np.clip(_MOST_NUMBERS // width, _LEAST_ROWS, _MOST_ROWS))


def choose(table: Table, priors: np.ndarray) -> tuple[Built, tuple[Candidate, ...]]:
    """For a table from `as_draws`, whose numbers vary: the winner, and all candidates."""
    sample = thinned(table, sample_size(table))
    if table.n_classes < 2 or not (splits := sample.folds()):
        view = View.of(sample)
        only = Candidate(_describe(table, view, 1, clusters.PLAIN), float("nan"))
        # With one row a class there is no spread within classes, so that of all rows must serve.
        tempered = Tempered(only.log_loss, clusters.VARIANCE_FLOOR if len(view.scale) else 1.0, 0 * priors)
        return _built_clusters(view, 1, clusters.PLAIN, table, tempered), (only,)
    search = Search(sample, priors, splits)
    best = search.run()
    tried = [Candidate(trial.description, trial.tempered.log_loss) for trial in search.ranked()]
    factor, shifts = 1.0, 0 * priors
    if sample.patches is not None:
        # A pixel's neighbours flatter it, so the confidence is set on whole patches. They are too few to choose on.
        factor, shifts = Search(sample, priors, folds(sample.y, sample.patches, 0)[:FOLDS]).softening(best)
    final = thinned(table, max(best.most_rows, len(sample.y)))
    if len(final.y) > len(sample.y):
        # The choice could not allow for an outlier that it never saw.
        low, high = np.fmin.reduce(sample.numbers), np.fmax.reduce(sample.numbers)
        final = final._replace(numbers=np.clip(final.numbers, 2 * low - high, 2 * high - low))
    if final.n_groups() > 2 * sample.n_groups():
        # With many more rows a fit should go further, and is calibrated differently.
        held_out = final.folds()[0][1][:_FINAL_HELD_OUT]
        if final.groups is not None:
            held_out = np.flatnonzero(np.isin(final.groups, final.groups[held_out]))
        search = Search(final, priors, [(np.delete(np.arange(len(final.y)), held_out), held_out)])
        best, final = best.again(search), search.training[0]
    built = best.build(final, best.tempered)
    return built._replace(sharpness=factor * built.sharpness, offsets=factor * built.offsets + shifts), tuple(tried)
