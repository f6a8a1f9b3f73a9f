"""How much a score flatters the features that it chose, by the number of rows."""

import functools
import math
from typing import Annotated

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int
from pydantic import Field
from scipy.linalg import block_diag
from scipy.special import ndtr

from jbayes.decision.classifier import Classifier
from jbayes.densities.gaussian import Gaussian
from jbayes.engine.blas import one_blas_thread
from jbayes.engine.workers import spans
from jbayes.evaluation.problem import are_gaussian, normals_of
from jbayes.fitting.summarize import moments
from jbayes.selection.counting import Combinations
from jbayes.selection.elimination import eliminate, whiten
from jbayes.selection.search import select_features
from jbayes.studies.base import Z95, Chart, Context, Count, Replicates, Series, Study, StudyTable
from jbayes.studies.draws import Draws, Rows
from jbayes.studies.stacks import BLOCK_NUMBERS, linear_errors
from jbayes.support import limits

_FIGURES = ("apparent_snr", "true_snr", "plugin_error", "true_error")
# If a replicate's subsets have no more covariances than this, scoring them all is quicker than a search.
_MOST_LISTED_NUMBERS = 1 << 19


def _best_subsets(rows: Rows, gaps: np.ndarray, within: np.ndarray, k: int) -> Int[np.ndarray, "B k"]:
    """Each replicate's best features by SNR. `within` holds its rows less their class's mean."""
    if math.comb(d := gaps.shape[1], k) * k * k > _MOST_LISTED_NUMBERS or d * d > _MOST_LISTED_NUMBERS:
        return np.array([select_features(moments(x, y), k).subsets[0] for x, y in zip(rows.x, rows.y, strict=True)])
    subsets = Combinations(np.full(d, True), k, np.full(d, True))
    columns, scatter = subsets.rows(range(subsets.count)).T, (within.mT @ within).reshape(-1, d * d)
    blocks = np.moveaxis(scatter.take(columns[:, None] * d + columns, 1), 0, 2)
    white = whiten(eliminate(np, blocks), gaps.take(columns, 1).swapaxes(0, 1))
    return columns.T[np.argmax(sum(row * row for row in white), 1)]


def _figures(truth: Classifier, rows: Rows, k: int) -> Float[np.ndarray, "B 4"]:
    x = rows.x.reshape(len(rows.x), 2, -1, truth.n_features)
    means = x.mean(2)
    within = (x - means[:, :, None]).reshape(rows.x.shape)
    chosen = _best_subsets(rows, means[:, 1] - means[:, 0], within, k)
    means, within = (np.take_along_axis(each, chosen[:, None], 2) for each in (means, within))
    true_means, true_cov = normals_of(truth)
    true_means = true_means[:, chosen].swapaxes(0, 1)
    true_cov = true_cov.reshape(-1, *true_cov.shape[-2:])[:, chosen[..., None], chosen[:, None]].swapaxes(0, 1)

    def slopes_and_snr(means: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        slopes = np.linalg.solve(cov, gaps := np.diff(means, axis=1).mT)
        return slopes[..., 0], np.sqrt((gaps * slopes).sum((1, 2))) / 2

    slopes, apparent = slopes_and_snr(means, within.mT @ within / (within.shape[1] - 2))
    errors = linear_errors(slopes, np.zeros(len(x)), truth.priors, true_means - means.mean(1, keepdims=True), true_cov)
    return np.column_stack([apparent, slopes_and_snr(true_means, true_cov.mean(1))[1], ndtr(-apparent), errors])


class SelectionBias(Study):
    """Each replicate draws `rows` rows of each class, chooses the best `k` features by SNR, and fits LDA to them.

    The features are those of `model`, if there is one, and `noise` more that are the same in both classes.
    The classes are equally likely.
    """

    model: str | None = None
    noise: Annotated[int, Field(ge=0)] = 0
    k: Count
    rows: Annotated[list[Count], Field(min_length=1)]
    replicates: Replicates = 2000

    def run(self, context: Context) -> StudyTable:
        limits.STUDY_NUMBERS.check(len(_FIGURES) * len(self.rows) * self.replicates, "the results would be")
        limits.STUDY_NUMBERS.check(2 * self.noise**2, "the covariances of the noise would be")
        truth, most = self._truth(context), max(self.rows)
        limits.STUDY_NUMBERS.check(2 * most * truth.n_features, "the rows of one replicate would be")
        if 2 * min(self.rows) - 2 < self.k:
            raise ValueError(f"rows has {min(self.rows)}, too few for k = {self.k}: use {(self.k + 3) // 2} or more")

        if self.k > (d := truth.n_features):
            raise ValueError(f"k is {self.k}, but there are {d} features: lower k, or add noise")
        size = max(BLOCK_NUMBERS // (min(math.comb(d, self.k) * self.k**2, BLOCK_NUMBERS) + d * (2 * most + d)), 1)
        units = [(rows, span) for rows in self.rows for span in spans(self.replicates, size)]
        found = context.map(functools.partial(self._of_unit, truth), units)
        figures = np.concatenate(found).reshape(len(self.rows), self.replicates, -1)
        means, stderrs = figures.mean(1).T, figures.std(1, ddof=1).T / np.sqrt(self.replicates)
        columns = {"rows": np.array(self.rows)}
        for name, mean, stderr in zip(_FIGURES, means, stderrs, strict=True):
            columns |= {name: mean, f"{name}_stderr": stderr}
        labels = "plug-in p(e) on the rows that chose", "true p(e) of the fitted rule"
        series = [
            Series(label, self.rows, mean, mean - Z95 * stderr, mean + Z95 * stderr)
            for label, mean, stderr in zip(labels, means[2:], stderrs[2:], strict=True)
        ]
        return StudyTable(pa.table(columns), Chart("rows in each class", "p(e)", series, log_x=True))

    def _of_unit(self, truth: Classifier, unit: tuple[int, slice]) -> np.ndarray:
        with one_blas_thread():
            return _figures(
                truth, Draws(self.seed, range(self.replicates)[unit[1]]).rows(truth, (unit[0],) * 2), self.k
            )

    def _truth(self, context: Context) -> Classifier:
        means, cov = np.zeros((2, 0)), np.zeros((0, 0))
        if self.model is not None:
            model = context.model(self.model)
            if model.n_classes != 2 or not are_gaussian(model):
                raise ValueError(f"model is {self.model!r}, but this study needs one of two Gaussian classes")
            means, cov = normals_of(model)
        elif not self.noise:
            raise ValueError("there are no features: give a model, a number of noise features, or both")
        noise = np.eye(self.noise)
        cov = block_diag(cov, noise) if cov.ndim == 2 else np.array([block_diag(own, noise) for own in cov])
        return Classifier(Gaussian(np.pad(means, ((0, 0), (0, self.noise))), cov))
