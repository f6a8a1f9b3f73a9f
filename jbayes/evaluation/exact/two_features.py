"""Exact confusion of any normal rule in a plane, under any loss. Its derivatives are integrals along the boundaries."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jbayes.arrays import matmul, safe_log
from jbayes.decision.thresholds import usable_costs
from jbayes.evaluation.derivatives import no_second_derivative
from jbayes.evaluation.exact.batches import map_in_batches
from jbayes.evaluation.exact.margins import ChowRule, LossMatrixRule, ScanRule, Scores
from jbayes.evaluation.exact.plane import plane_of
from jbayes.evaluation.exact.power_diagram import TILT
from jbayes.evaluation.exact.quadrature import NODES, Boundary, Quadrature, TrueNormals, integrate
from jbayes.evaluation.exact.rounding import nan_if_too_narrow
from jbayes.evaluation.problem import NormalProblem, Normals
from jbayes.support.linalg import cholesky_and_inverse, log_volume

_TURN = np.array([[math.cos(TILT), -math.sin(TILT)], [math.sin(TILT), math.cos(TILT)]])
_FIRST_FLOOR = 1e-4
_ROWS_PER_ACTION = 256
# So many pairs of a boundary point and a class are worked on at once.
_PAIRS_AT_ONCE = 1 << 18


class _Parameters(NamedTuple):
    """All that the masses depend on. `off_plane` times (u, 1) is what the `Plane`'s adds to each score."""

    scores: Scores
    loss: Float[Array, "A C"]
    truths: TrueNormals
    off_plane: Float[Array, "J C 3"] | None


class _Settings(NamedTuple):
    """`shares` are the true classes' shares of all rows. Nothing is summed unless `wanted`."""

    rule: ScanRule
    shares: Float[Array, " J"]
    wanted: Bool[Array, ""]


def _refined(parameters: _Parameters, settings: _Settings, rows: int) -> Quadrature:
    """Quadratures that reach ever farther, until the error is well above what they leave out."""
    (n_actions, n_classes), dtype = parameters.loss.shape, parameters.loss.dtype
    least = jnp.finfo(dtype).tiny * 1e9

    def again(state: tuple[Array, Quadrature]) -> tuple[Array, Quadrature]:
        floor = state[0]
        found = integrate(parameters.scores, settings.rule, parameters.truths, n_actions, floor, rows)
        named = found.masses[:n_classes]
        error = (jnp.where(named < named.max(0), named, 0) * settings.shares).sum()
        # Cells that have underflowed would be missed in so small an error.
        found = found._replace(masses=jnp.where((error < least / 1e5) & (found.masses < least), 0, found.masses))
        enough = (error > floor / 30) | (floor <= least) | ~found.valid
        return jnp.where(enough, 1, jnp.maximum(jnp.where(error > floor * 1e-8, error, floor**3), least)), found

    floor = jnp.where(settings.wanted, _FIRST_FLOOR, 1).astype(dtype)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: again((floor, None))[1]))  # type: ignore[arg-type]
    return lax.while_loop(lambda state: state[0] < 1, again, (floor, nothing._replace(valid=jnp.array(True))))[1]


def _flux(parameters: _Parameters, points: Boundary) -> Float[Array, "A J"]:
    """What crosses the moving boundary. By Reynolds's transport theorem it has the masses' first derivatives."""
    x, y, fixed = points.x, points.y, lax.stop_gradient(parameters)
    scores = jax.vmap(parameters.scores.at)(x, y)
    excess, still = parameters.loss[points.above] - parameters.loss[points.below], lax.stop_gradient(scores)
    peak = jnp.where(excess != 0, still.value, -jnp.inf).max(1, keepdims=True)
    terms = excess * jnp.exp(jnp.minimum(scores.value - jnp.where(peak > -jnp.inf, peak, 0), 50))
    shares = lax.stop_gradient(terms)
    dx, dy = ((shares * slope).sum(1, keepdims=True) for slope in (still.dx, still.dy))
    # A true class that moves carries its points along.
    first, second, (means, roots) = fixed.truths.first(x), fixed.truths.second(x, y), parameters.truths
    margins = terms.sum(1, keepdims=True) + dx * (means[:, 0] + roots[:, 0, 0] * first)
    margins += dy * (means[:, 1] + roots[:, 1, 0] * first + roots[:, 1, 1] * second)
    if parameters.off_plane is not None:
        margins += sum(
            matmul(shares, parameters.off_plane[..., i].T) * u for i, u in enumerate((x[:, None], y[:, None], 1))
        )
    density = jnp.exp(-(first**2 + second**2) / 2 - log_volume(fixed.truths.roots)) / (2 * math.pi)
    flows = margins * (density * jnp.where(dy < 0, points.width[:, None] / -dy, 0))
    return (
        jnp.zeros((len(parameters.loss), len(means)), x.dtype).at[points.below].add(flows).at[points.above].add(-flows)
    )


@jax.custom_jvp
def _masses(parameters: _Parameters, settings: _Settings) -> Float[Array, "A J"]:
    found = _refined(parameters, settings, 0)
    return jnp.where(found.valid, found.masses, jnp.nan)


@_masses.defjvp
def _masses_jvp(primals: tuple[_Parameters, _Settings], tangents: tuple[_Parameters, _Settings]) -> tuple[Array, Array]:
    parameters, settings = lax.stop_gradient(primals)
    found = _refined(parameters, settings, rows := _ROWS_PER_ACTION * (len(parameters.loss) + 2))
    assert found.boundary is not None
    most = _PAIRS_AT_ONCE // (NODES * max(len(parameters.scores.heights), len(settings.shares)))
    blocks = math.gcd(rows, 1 << (rows // max(most, 1)).bit_length())
    points = Boundary(*(each[:rows].reshape(blocks, -1) for each in found.boundary))

    def flux(parameters: _Parameters) -> Array:
        return map_in_batches(jax.checkpoint(functools.partial(_flux, parameters)), points, 1).sum(0)

    change = jax.jvp(flux, (parameters,), tangents[:1])[1] * jnp.where(found.valid & (found.used <= rows), 1, jnp.nan)
    return jnp.where(found.valid, found.masses, jnp.nan), change


def _in_frame(frame: Float[Array, "2 2"], normals: Normals) -> tuple[TrueNormals, Float[Array, "J 2 2"]]:
    """The classes of frame u, and the inverses of their roots. Turning a covariance would lose a thin class's width."""
    roots = normals.roots()
    first, second = matmul(frame, roots).swapaxes(0, 1)
    a = jnp.sqrt((first**2).sum(1))
    b, zero = (first * second).sum(1) / a, jnp.zeros_like(a)
    c = abs(frame[0, 0] * frame[1, 1] - frame[0, 1] * frame[1, 0]) * roots[:, 0, 0] / a * roots[:, 1, 1]
    roots, whitening = (
        jnp.stack(each, 1).reshape(-1, 2, 2) for each in ([a, zero, b, c], [1 / a, zero, -b / a / c, 1 / c])
    )
    return TrueNormals(matmul(normals.means, frame.T), roots), whitening


def _parameters(problem: NormalProblem, loss: Array) -> tuple[_Parameters, Array | float]:
    plane, temperature = plane_of(problem), (problem.calibration or (1,))[0]
    # In this frame the rule's classes are about round, and no boundary is likely to run along y.
    typical = plane.rule.cov / jnp.prod(plane.rule.roots().diagonal(0, 1, 2), 1)[:, None, None]
    frame = matmul(_TURN.astype(loss.dtype), cholesky_and_inverse(lax.stop_gradient(typical).mean(0))[1])
    (rule, whitening), (truth, true_whitening) = (_in_frame(frame, each) for each in (plane.rule, plane.truth))
    guard = sum(
        nan_if_too_narrow(1 / abs(inverse).max((1, 2)), abs(each.means).max(1) + abs(each.roots).max((1, 2)))
        for each, inverse in lax.stop_gradient(((rule, whitening), (truth, true_whitening)))
    )
    heights = problem.heights() + log_volume(whitening)
    scores = Scores(
        (heights - lax.stop_gradient(heights.max())) / temperature, rule.means, whitening / temperature**0.5
    )
    off_plane = None
    if plane.off_plane is not None:
        # The rule's covariance is then I, so the frame is a rotation.
        off_plane = matmul(plane.off_plane, plane.regressions) / temperature
        off_plane = off_plane.at[..., :2].set(matmul(off_plane[..., :2], frame.T))
    return _Parameters(scores, loss, truth, off_plane), plane.nan_if_invalid + guard


def log_confusion(problem: NormalProblem, zero_one: bool, wanted: Array | bool = True) -> Float[Array, "A J"]:
    """`zero_one` says that the loss is 0-1, but for any reject cost. If not `wanted`, it is -inf at no cost."""
    loss, allowed = usable_costs(problem.priors, jnp.asarray(problem.loss))
    parameters, nan_if_invalid = _parameters(problem, loss)
    cost = problem.loss[-1, 0] if len(loss) > len(problem.priors) else None
    scan_rule = ChowRule(problem.priors > 0, cost) if zero_one else LossMatrixRule.of(loss, allowed)
    values = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(parameters)])
    nan_if_invalid += jnp.where(jnp.isnan(values).any(), jnp.nan, 0)
    settings = _Settings(scan_rule, problem.shares(), wanted & ~jnp.isnan(nan_if_invalid))
    masses = _masses(parameters, lax.stop_gradient(settings))
    return safe_log(jnp.maximum(masses, 0)) + nan_if_invalid + no_second_derivative(values, wanted)
