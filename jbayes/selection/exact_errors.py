"""The exact p(e) of many subsets, where it is more than a normal tail."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr

from jbayes.arrays import AnyArray, namespace
from jbayes.decision.classifier import Classifier
from jbayes.densities.diagonal import DiagonalGaussian
from jbayes.engine import compilation
from jbayes.engine.plan import use_cpu
from jbayes.engine.workers import map_units, spans
from jbayes.evaluation.exact.analysis import bayes_error
from jbayes.evaluation.exact.pairs import log_bayes_error
from jbayes.pytree import is_traced
from jbayes.selection.matrices import blocks, variances

_LEAST_SIZE = 4
_BATCH_NUMBERS = 1024
# In deviations. The midpoint rule is then right to 1e-11, which the difference of two tails no longer is.
_NARROW = 1e-5


def log_errors(gap: AnyArray, own: AnyArray, priors: AnyArray, subsets: AnyArray, wanted: AnyArray) -> AnyArray:
    """Two classes' log p(e) on the `wanted` rows of `subsets`, where -1 is no feature. Other rows get any value."""
    if is_traced(gap, own, priors, subsets):
        parts = _marginals(jnp, jnp.asarray(gap), jnp.asarray(own), jnp.where(wanted[:, None], subsets, -1))
        return _of_batch(*parts, priors)
    # Subsets are padded to a power of two, so that neighbouring sizes share compiled code.
    size = max(1 << (subsets.shape[1] - 1).bit_length(), _LEAST_SIZE)
    chosen = np.pad(subsets[wanted], ((0, 0), (0, size - subsets.shape[1])), constant_values=-1)
    step = max(_BATCH_NUMBERS // size**2, 1)

    def of_span(span: slice) -> np.ndarray:
        batch = chosen[np.minimum(span.start + np.arange(step), span.stop - 1)]
        errors = compilation.compiled(_of_batch)(*_marginals(np, gap, own, batch), priors)
        return np.asarray(errors)[: span.stop - span.start]

    result = np.zeros(len(subsets))
    with use_cpu():
        result[wanted] = np.concatenate([np.empty(0), *map_units(of_span, spans(len(chosen), step))])
    return result


def one_feature_errors(gaps: AnyArray, cov: AnyArray, priors: AnyArray, features: AnyArray) -> AnyArray:
    """p(e) of any number of classes on each of `features`. The first gaps are those from the first class."""
    xp = namespace(gaps, cov, priors, features)
    means = xp.concatenate([0 * gaps[:1], gaps[: len(priors) - 1]])
    means, own = (each[:, features].T for each in (means, xp.broadcast_to(variances(cov), means.shape)))
    if xp is np:
        means, deviations = means[:, priors > 0], np.sqrt(own[:, priors > 0])
        return np.array([_line_error(*each, priors[priors > 0]) for each in zip(means, deviations, strict=True)])

    def error(means: AnyArray, own: AnyArray) -> AnyArray:
        return bayes_error(Classifier(DiagonalGaussian(means[:, None], own[:, None]), priors=priors))

    return jax.vmap(error)(means, own)


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _line_error(means: np.ndarray, deviations: np.ndarray, priors: np.ndarray) -> float:
    """`bayes_error` on a line, with nothing to compile: each class's mass on the intervals where a rival wins."""
    heights, total = np.log(priors / deviations), 0.0
    for j, prior in enumerate(priors):
        # At z of this class's deviations from its mean, a rival wins if a z^2 + 2 b z + c < 0.
        ratio, gap, lead = deviations[j] / deviations, (means[j] - means) / deviations, 2 * (heights - heights[j])
        # `ratio - 1` would be mostly rounding for nearly equal classes, which would then disagree on their boundary.
        a, b, c = (deviations[j] - deviations) / deviations * (ratio + 1), ratio * gap, gap * gap - lead
        pivot = -(b + np.copysign(np.sqrt(np.maximum(gap * gap + a * lead, 0)), b))
        low, high = np.sort([pivot / a, c / pivot], 0)
        crosses, wider = gap * gap + a * lead > 0, a < 0
        # Of identical classes the first wins.
        if (~crosses & (wider | ((a == 0) & (b == 0) & ((lead > 0) | ((lead == 0) & (np.arange(len(a)) < j)))))).any():
            total += prior
            continue
        # A wider rival wins outside its roots, and any other between them.
        lows = np.append(low[crosses & ~wider], [-np.inf, high[wider].min(initial=np.inf)])
        highs = np.append(high[crosses & ~wider], [low[wider].max(initial=-np.inf), np.inf])
        widths = np.append((2 * np.sqrt(gap * gap + a * lead) / a)[crosses & ~wider], [np.inf, np.inf])
        lows, highs, widths = (each[lows.argsort()] for each in (lows, highs, widths))
        # What earlier intervals cover is left out. A width comes from the ends only then, since those may cancel.
        covered = np.append(-np.inf, np.maximum.accumulate(highs)[:-1])
        lows, widths = np.maximum(lows, covered), np.where(covered > lows, highs - covered, widths)
        masses = np.where(lows > 0, ndtr(-lows) - ndtr(-highs), ndtr(highs) - ndtr(lows))
        middles = (lows + highs) / 2
        midpoint_rule = widths * np.exp(-(middles**2) / 2) / np.sqrt(2 * np.pi)
        total += prior * np.where(widths * (1 + abs(middles)) < _NARROW, midpoint_rule, masses)[widths > 0].sum()
    return total


def _marginals(xp: Any, gap: AnyArray, own: AnyArray, subsets: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Means (B, 2, k) and covariances (B, 2, k, k). No feature is noise, the same in both classes."""
    present = subsets >= 0
    gaps = xp.where(present, gap[subsets], 0)
    cov = blocks(own, subsets.T)[:, :, :, 0].transpose(2, 3, 0, 1)
    cov = xp.where(present[:, :, None] & present[:, None], cov, xp.eye(subsets.shape[1], dtype=cov.dtype))
    return xp.stack([0 * gaps, gaps], 1), cov.swapaxes(0, 1)


def _of_batch(means: AnyArray, cov: AnyArray, priors: AnyArray) -> jax.Array:
    return jax.vmap(log_bayes_error, (0, 0, None))(means, cov, priors)
