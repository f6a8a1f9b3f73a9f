"""The random numbers of replicates. Those of one depend on the seed and its number, and not on who draws them."""

import functools
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jbayes.decision.classifier import Classifier
from jbayes.densities.student import StudentT
from jbayes.engine.workers import spans
from jbayes.evaluation.problem import are_gaussian, normals_of

# Samplers always get so many rows, or as many as hold so many numbers, so that no size compiles them again.
_PIECE_ROWS, _PIECE_NUMBERS = 1 << 13, 1 << 18
# Training rows are few, so NumPy draws normal ones, this many numbers at a time, sooner than a sampler compiles.
_NUMPY_NUMBERS, _MOST_NUMPY_FEATURES = 1 << 14, 64
# A class with fewer rows has none to hold out.
FEWEST_ROWS = 2
_MOST_REDRAWS = 10_000

# The rows of each class; or of all together, whose classes are then drawn from the priors.
Sizes = tuple[int, ...] | int


class Stream(IntEnum):
    """What random numbers are for. Each use has its own, so that one estimator does not change another."""

    TRAINING, TEST, PLUG_IN, COUNTS, MOMENTS, FOLDS, BOOTSTRAP = range(7)


class Rows(NamedTuple):
    """The rows of B replicates, each sorted by class."""

    x: Float[np.ndarray, "B n d"]
    y: Int[np.ndarray, "B n"]
    counts: Int[np.ndarray, "B C"]


class MomentStack(NamedTuple):
    """The fields of `Moments`, for many training sets."""

    counts: Float[np.ndarray, "... C"]
    means: Float[np.ndarray, "... C d"]
    scatter: Float[np.ndarray, "... C d d"]


@dataclass(frozen=True)
class Draws:
    """The replicates with these `numbers`."""

    seed: int
    numbers: range

    def __getitem__(self, span: slice) -> "Draws":
        return Draws(self.seed, self.numbers[span])

    def generators(self, *stream: int) -> list[np.random.Generator]:
        return [np.random.default_rng([self.seed, number, *stream]) for number in self.numbers]

    def rows(self, truth: Classifier, sizes: Sizes, stream: Stream = Stream.TRAINING) -> Rows:
        n, d = int(np.sum(sizes)), truth.n_features
        if stream == Stream.TRAINING and d <= _MOST_NUMPY_FEATURES and are_gaussian(truth):
            means, cov = normals_of(truth)
            piece, sample = _NUMPY_NUMBERS // d, functools.partial(_normal_rows, means, np.linalg.cholesky(cov), None)
        elif d <= _MOST_NUMPY_FEATURES and isinstance(t := truth.family, StudentT):
            # NumPy's chi-square is several times as quick as JAX's, so it draws test rows too.
            normal = np.asarray(t.means, float), np.linalg.cholesky(np.asarray(t.scale, float))
            df = np.broadcast_to(np.asarray(t.df, float), truth.n_classes)
            piece, sample = _NUMPY_NUMBERS // d, functools.partial(_normal_rows, *normal, df)
        else:
            piece = int(np.clip(_PIECE_NUMBERS // d, 1, _PIECE_ROWS))
            sample = functools.partial(_any_rows, truth, piece)
        # Replicates are drawn in blocks, of which some may be wanted only in part.
        size, blocks = max(piece // n, 1), []
        for first in range(self.numbers.start // size * size, self.numbers.stop, size):
            counts = _class_counts(np.random.default_rng([self.seed, first, Stream.COUNTS]), truth, sizes, size)
            y = np.repeat(np.tile(np.arange(truth.n_classes, dtype=np.int32), size), counts.ravel())
            x = np.empty((len(y), d))
            for span in spans(len(y), piece):
                x[span] = sample(np.random.SeedSequence([self.seed, first, stream, span.start]), y[span])
            wanted = slice(max(self.numbers.start - first, 0), self.numbers.stop - first)
            blocks.append((x.reshape(size, n, -1)[wanted], y.reshape(size, n)[wanted], counts[wanted]))
        return Rows(*map(np.concatenate, zip(*blocks, strict=True)))

    def moments(self, truth: Classifier, sizes: Sizes) -> MomentStack:
        """The moments of normal rows, drawn without the rows: the Wishart scatter by Bartlett's decomposition."""
        (means, cov), d, drawn = normals_of(truth), truth.n_features, []
        for rng in self.generators(Stream.MOMENTS):
            noise, counts = rng.standard_normal((truth.n_classes, d, d)), _class_counts(rng, truth, sizes, 1)[0]
            drawn.append((counts, noise, rng.chisquare(np.maximum(counts[:, None, None] - 1 - np.arange(d), 1))))
        counts, noise, chi_squares = map(np.array, zip(*drawn, strict=True))
        roots, spanned = np.linalg.cholesky(cov), counts[..., None, None] - 1 > np.arange(d)
        factors = roots @ ((np.tril(noise, -1) + np.sqrt(chi_squares) * np.eye(d)) * spanned)
        # The triangle has left the diagonal of the noise unused.
        offsets = (roots @ noise.diagonal(0, -2, -1)[..., None])[..., 0] / np.sqrt(counts)[..., None]
        return MomentStack(counts.astype(float), means + offsets, factors @ factors.mT)


def _any_rows(truth: Classifier, piece: int, seed: Any, y: np.ndarray) -> np.ndarray:
    key = jax.random.wrap_key_data(seed.generate_state(2), impl="threefry2x32")
    labels: Any = np.pad(y, (0, piece - len(y)))
    return np.asarray(truth.family.sample(key, labels))[: len(y)]


def _normal_rows(means: np.ndarray, roots: np.ndarray, df: np.ndarray | None, seed: Any, y: np.ndarray) -> np.ndarray:
    """With each class's `df` they are Student's."""
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((len(y), means.shape[1]))
    if roots.ndim == 2:
        noise = noise @ roots.T
    else:
        for j in np.unique(y):
            own = np.flatnonzero(y == j)
            noise[own] = noise[own] @ roots[j].T
    if df is not None:
        noise *= np.sqrt(df[y] / rng.chisquare(df[y]))[:, None]
    return means[y] + noise


def _class_counts(rng: np.random.Generator, truth: Classifier, sizes: Sizes, size: int) -> Int[np.ndarray, "size C"]:
    if isinstance(sizes, tuple):
        return np.tile(sizes, (size, 1))
    counts = np.zeros((size, truth.n_classes), int)
    for _ in range(_MOST_REDRAWS):
        if not (short := counts.min(1) < FEWEST_ROWS).any():
            return counts
        counts[short] = rng.multinomial(sizes, truth.priors, short.sum())
    raise ValueError(
        f"rows is {sizes}, which hardly ever gives every class {FEWEST_ROWS} rows: raise it, or give rows_per_class"
    )
