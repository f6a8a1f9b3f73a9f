"""Tails of a quadratic form Q in normal variables (a generalised chi-square law), by inverting its cumulant function.

With K(s) = log E exp(sQ), and a path that runs upward through the complex plane,

    P(Q > 0)         = 1/(2 pi i) * integral of exp(K(s)) / s
    E min(1, exp(Q)) = 1/(2 pi i) * integral of exp(K(s)) / (s (1 - s))

The path crosses the real axis at the integrand's saddle point and follows its steepest descent, so the terms
of the quadrature do not cancel, and a tail keeps its relative accuracy however small it is. All singularities lie on
the real axis, which the path leaves behind.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Complex, Float

from jbayes.arrays import AnyArray, matmul
from jbayes.evaluation.exact.logspace import both_tails

# Gauss-Legendre panels, each this many times as long as the path before it.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_GROWTH = 1.5
# The sine of the path's greatest angle from the vertical. Past 45 degrees a normal term would grow along it.
_MOST_LEAN = 0.5
# How far from the saddle point the path may start, in widths of the integrand's peak.
_SADDLE_TOLERANCE = 0.1


class QuadraticForm(NamedTuple):
    """The variable whose cumulant function is, with D = I + s matrix,

        K(s) = s drift - log det(D) / 2 + s (s - pivot) vector' inv(D) vector / 2.

    `pivot` 0 gives drift + vector' z - z' matrix z / 2 for standard normal z. `pivot` 1 gives a log-likelihood
    ratio, with no large terms that cancel. `slopes` and `basis` are the eigenvalues and eigenvectors of
    `matrix`. First and second derivatives bypass them, since theirs are infinite where eigenvalues repeat.
    `copies` counts each eigenvalue so many times; `vector` has no part along those that it repeats.
    """

    matrix: Float[Array, "d d"]
    vector: Float[Array, " d"]
    drift: Float[Array, ""]
    pivot: Float[Array, ""]
    slopes: Float[Array, " d"]
    basis: Float[Array, "d d"]
    copies: AnyArray = None

    def plus(self, constant: Array) -> "QuadraticForm":
        return self._replace(drift=self.drift + constant)

    def times(self, sign: Array) -> "QuadraticForm":
        """For a `sign` of 1 or -1."""
        return self._replace(**{name: sign * getattr(self, name) for name in ("matrix", "drift", "pivot", "slopes")})

    def with_rest(self, ratio: Array, copies: Array) -> "QuadraticForm":
        """A log-likelihood ratio with more independent features, whose variances differ by this `ratio`."""
        slope, one = (ratio - 1)[None], jnp.ones_like(ratio)[None]
        return QuadraticForm(
            block_diag(self.matrix, slope),
            jnp.append(self.vector, 0 * one),
            self.drift + copies * jnp.log(ratio) / 2,
            self.pivot,
            jnp.append(self.slopes, slope),
            block_diag(self.basis, one),
            jnp.append(jnp.ones_like(self.slopes), copies),
        )

    def spectrum(self) -> "Spectrum":
        copies = jnp.ones_like(self.slopes) if self.copies is None else self.copies
        return Spectrum(self.slopes, matmul(self.vector, self.basis), self.drift, self.pivot, copies)


class Point(NamedTuple):
    """A real s between 0 and the first singularity, with 1 - s and the diagonal of D free of cancellation."""

    s: Array
    complement: Array
    diagonal: Float[Array, " d"]


class Spectrum(NamedTuple):
    """A form in the basis where its terms are independent."""

    slopes: Float[Array, " d"]
    vector: Float[Array, " d"]
    drift: Array
    pivot: Array
    copies: Float[Array, " d"]

    def origin(self) -> Point:
        return Point(jnp.zeros_like(self.drift), jnp.ones_like(self.drift), jnp.ones_like(self.slopes))

    def point(self, position: Array, barrier: Array) -> Point:
        """Maps all real positions onto the s from 0 to 1 / barrier."""
        nearness = jnp.exp(-position)
        s = 1 / (nearness + barrier)
        return Point(s, s * (nearness + (barrier - 1)), s * (nearness + (barrier + self.slopes)))

    def cumulant(self, at: Point) -> Array:
        shift = jnp.where(self.pivot == 1, -at.complement, at.s - self.pivot)
        return (
            at.s * self.drift
            + 0.5 * (at.s / at.diagonal * shift * self.vector**2 - self.copies * jnp.log(at.diagonal)).sum()
        )

    def mean(self, at: Point) -> Array:
        """K'(s), the mean of Q when its law is tilted by exp(sQ)."""
        inverse = 1 / at.diagonal
        pull = at.s * (1 + inverse) - self.pivot * inverse
        return self.drift + 0.5 * (inverse * (pull * self.vector**2 - self.copies * self.slopes)).sum()

    def tilted(self, at: Point) -> tuple[Array, Array]:
        """The slopes and the squared vector of the tilted form."""
        squares = (self.vector / at.diagonal) ** 2 * (1 + self.pivot * self.slopes) / at.diagonal
        return self.slopes / at.diagonal, squares

    def variance(self, at: Point) -> Array:
        slopes, squares = self.tilted(at)
        return (0.5 * self.copies * slopes**2 + squares).sum()


def _pole_slopes(at: Point, poles: int) -> Array:
    """The w for which the factors s and 1 - s, a step t further on, are proportional to 1 + wt."""
    return jnp.stack([1 / at.s, -1 / at.complement])[:poles]


def saddle(
    spectrum: Spectrum, poles: int, most: float | Array, tolerance: float = _SADDLE_TOLERANCE
) -> tuple[Point, Array]:
    """The s in (0, most) where exp(K(s)) is least, after division by the first `poles` of s and 1 - s.

    Also returns whether the function still falls at the end of the range. Neither result has a gradient.
    """
    spectrum = lax.stop_gradient(spectrum)
    precision = jnp.finfo(spectrum.drift.dtype)
    barrier = jnp.maximum(-spectrum.slopes.min(), 1 / most)
    spread = jnp.sqrt(spectrum.variance(spectrum.origin()))
    natural = -jnp.log(jnp.clip(spread, precision.tiny**0.25, precision.max**0.25))
    reach = math.log(precision.max) / 5
    low, high = jnp.minimum(natural, 0) - reach, jnp.maximum(natural, 0) + reach

    def slope(position: Array) -> Array:
        at = spectrum.point(position, barrier)
        pole_slopes = _pole_slopes(at, poles)
        curvature = spectrum.variance(at) + (pole_slopes**2).sum()
        return (spectrum.mean(at) - pole_slopes.sum()) / jnp.sqrt(jnp.maximum(curvature, precision.tiny))

    def halve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, count = state
        middle = (low + high) / 2
        here = slope(middle)
        return jnp.where(here < tolerance, middle, low), jnp.where(here < -tolerance, high, middle), count + 1

    start, stop, _ = lax.while_loop(
        lambda state: (state[0] < state[1]) & (state[2] < precision.nmant + 10), halve, (low, high, jnp.int32(0))
    )
    return spectrum.point(start, barrier), (stop == high) & (barrier == 0)


class _Peak(NamedTuple):
    """The integrand at s + width * t, relative to its value at s:

    exp(drift t + sum(squares t^2 / (2 (1 + slopes t)) - copies log(1 + slopes t) / 2)) / prod(1 + poles t)
    """

    drift: Array
    slopes: Float[Array, " d"]
    squares: Float[Array, " d"]
    poles: Float[Array, " poles"]
    width: Array
    copies: Float[Array, " d"]

    @staticmethod
    def at(spectrum: Spectrum, point: Point, poles: int) -> "_Peak":
        slopes, squares = spectrum.tilted(point)
        pole_slopes = _pole_slopes(point, poles)
        width = lax.stop_gradient(lax.rsqrt(spectrum.variance(point) + (pole_slopes**2).sum()))
        # A larger slope is rounding noise, in a logarithm so large that the peak's shape no longer matters.
        residual = jnp.clip((spectrum.mean(point) - pole_slopes.sum()) * width, -1, 1)
        slopes, pole_slopes = slopes * width, pole_slopes * width
        copies = spectrum.copies
        drift = residual + pole_slopes.sum() + (copies * slopes).sum() / 2
        return _Peak(drift, slopes, squares * width**2, pole_slopes, width, copies)

    def __call__(self, t: Complex[Array, " n"]) -> Complex[Array, " n"]:
        # Real arithmetic, with the nodes on the last axis, fills the vector units.
        x, y = t.real, t.imag
        real, imaginary = 1 + self.slopes[:, None] * x, self.slopes[:, None] * y
        norm = real**2 + imaginary**2
        shares = self.squares[:, None] / norm
        normal = lax.complex((shares * real).sum(0), -(shares * imaginary).sum(0))
        copies = self.copies[:, None]
        logarithm = lax.complex((copies * jnp.log(norm)).sum(0) / 2, (copies * jnp.arctan2(imaginary, real)).sum(0))
        value = jnp.exp(t * (self.drift + t * normal / 2) - logarithm / 2)
        for pole in self.poles:
            value /= 1 + pole * t
        return value

    def descent(self, t: Complex[Array, ""]) -> Complex[Array, ""]:
        """The direction of steepest descent, kept near the vertical."""
        inverse = 1 / (1 + self.slopes * t)
        terms = inverse * (self.squares * t * (1 + inverse) - self.copies * self.slopes)
        slope = self.drift + terms.sum() / 2 - (self.poles / (1 + self.poles * t)).sum()
        lean = jnp.clip(-slope.real / jnp.maximum(abs(slope), jnp.finfo(t.dtype).tiny), -_MOST_LEAN, _MOST_LEAN)
        return lax.complex(lean, jnp.sqrt(1 - lean**2))


class _Path(NamedTuple):
    """The next panel's start and extent, which is 0 once the rest is negligible, and the integral so far."""

    start: Array
    extent: Array
    total: Array

    @staticmethod
    def first(like: Array) -> "_Path":
        zero = jnp.zeros_like(like)
        return _Path(lax.complex(zero, zero), lax.complex(zero, zero + 1), zero)


def _advance(peak: _Peak, path: _Path) -> tuple[_Path, tuple[Array, Array]]:
    """Integrate over one panel. Also returns its nodes and the terms of its sum."""
    dtype = path.total.dtype
    nodes = path.start + path.extent * ((_NODES + 1) / 2).astype(dtype)
    values = peak(nodes)
    terms = values * path.extent * (_WEIGHTS / 2).astype(dtype)
    end, total = path.start + path.extent, path.total + terms.sum().imag
    eps = jnp.finfo(dtype).eps
    matters = (abs(values[-1]) * abs(end) > 16 * eps) & (abs(end) < 1 / eps)
    extent = jnp.where(matters & (path.extent != 0), _GROWTH * abs(end) * peak.descent(end), 0)
    return _Path(end, lax.stop_gradient(extent), total), (nodes, terms)


def _start(form: QuadraticForm, poles: int) -> tuple[Spectrum, Point, _Peak, Array]:
    spectrum = form.spectrum()
    point, impossible = saddle(spectrum, poles, most=1.0 if poles == 2 else math.inf)
    # The point stays where it is, but higher derivatives need D to follow the slopes.
    moved = point.s * (spectrum.slopes - lax.stop_gradient(spectrum.slopes))
    point = point._replace(diagonal=point.diagonal + moved)
    peak = _Peak.at(spectrum, point, poles)
    stand_in = _Peak(
        jnp.ones_like(peak.drift),
        0 * spectrum.slopes,
        0 * spectrum.slopes + 1,
        jnp.ones_like(peak.poles),
        0 * spectrum.drift + 1,
        peak.copies,
    )
    return spectrum, point, jax.tree.map(functools.partial(jnp.where, impossible), stand_in, peak), impossible


def _finish(spectrum: Spectrum, point: Point, peak: _Peak, total: Array, impossible: Array) -> Array:
    log_height = spectrum.cumulant(point) + jnp.log(abs(_pole_slopes(point, len(peak.poles)))).sum()
    return jnp.where(impossible, -jnp.inf, log_height + jnp.log(total * peak.width / math.pi))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _log_integral(form: QuadraticForm, poles: int) -> Array:
    spectrum, point, peak, impossible = _start(form, poles)
    path = lax.while_loop(lambda path: abs(path.extent) > 0, lambda path: _advance(peak, path)[0], _Path.first(point.s))
    return _finish(spectrum, point, peak, path.total, impossible)


class _Gradient(NamedTuple):
    """By a form's `matrix`, `vector` and `drift`."""

    matrix: Float[Array, "d d"]
    vector: Float[Array, " d"]
    drift: Array

    def along(self, change: QuadraticForm) -> Array:
        return (self.matrix * change.matrix).sum() + (self.vector * change.vector).sum() + self.drift * change.drift

    def turned(self, basis: Array) -> "_Gradient":
        return _Gradient(matmul(matmul(basis, self.matrix), basis.T), matmul(basis, self.vector), self.drift)


class _Quadrature(NamedTuple):
    """The integral's logarithm; its nodes s, their shares of it, and inv(D) and inv(D) vector there, in the basis."""

    value: Array
    s: Complex[Array, " n"]
    weights: Complex[Array, " n"]
    inverse: Complex[Array, "d n"]
    solved: Complex[Array, "d n"]

    @staticmethod
    def of(form: QuadraticForm, poles: int) -> "_Quadrature":
        spectrum, point, peak, impossible = _start(form, poles)
        # Enough panels to reach 1 / eps, even if the path leans all the way.
        panels = math.ceil(-math.log(jnp.finfo(point.s.dtype).eps) / math.log(1 + _GROWTH)) + 3
        path, (nodes, terms) = lax.scan(lambda path, _: _advance(peak, path), _Path.first(point.s), length=panels)
        nodes, weights = nodes.ravel(), jnp.where(impossible, 0, terms.ravel() / path.total)
        s = jnp.where(impossible, 0, point.s + peak.width * nodes)
        inverse = 1 / (jnp.where(impossible, 1, point.diagonal)[:, None] * (1 + peak.slopes[:, None] * nodes))
        value = _finish(spectrum, point, peak, path.total, impossible)
        return _Quadrature(value, s, weights, inverse, inverse * spectrum.vector[:, None])

    def gradient(self, form: QuadraticForm) -> _Gradient:
        """That of K(s), averaged with the weights, in the basis."""
        pulled, scaled = self.s * self.solved, self.weights * self.s
        weighted = pulled * (self.weights * (self.s - form.pivot))
        matrix = jnp.diag(form.spectrum().copies * (self.inverse * scaled).sum(1)) + matmul(weighted, pulled.T)
        return _Gradient(-matrix.imag / 2, weighted.sum(1).imag, scaled.sum().imag)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _value_and_gradient(form: QuadraticForm, poles: int) -> tuple[Array, _Gradient]:
    rule = _Quadrature.of(form, poles)
    return rule.value, rule.gradient(form).turned(form.basis)


@_log_integral.defjvp
def _log_integral_jvp(poles: int, primals: tuple[QuadraticForm], tangents: tuple[QuadraticForm]) -> tuple[Array, Array]:
    value, gradient = _value_and_gradient(*primals, poles)
    return value, gradient.along(*tangents)


@_value_and_gradient.defjvp
def _second_derivative(poles: int, primals: tuple[QuadraticForm], tangents: tuple[QuadraticForm]) -> tuple[Any, Any]:
    """The nodes and the basis stay as they are, while the weights follow K(s), and inv(D) follows the matrix."""
    (form,), (change,) = primals, tangents
    _, s, weights, inverse, solved = rule = _Quadrature.of(form, poles)
    gradient, copies = rule.gradient(form).turned(form.basis), form.spectrum().copies[:, None]
    matrix = matmul(matmul(form.basis.T, (change.matrix + change.matrix.T) / 2), form.basis)
    vector, pushed, shift = matmul(change.vector, form.basis)[:, None], s * matmul(matrix, solved), s - form.pivot
    terms = shift * solved * (vector - pushed / 2) - copies * inverse * jnp.diagonal(matrix)[:, None] / 2
    rise = s * (change.drift + terms.sum(0)) - gradient.along(change)
    reweighted = rule._replace(weights=weights * rise).gradient(form)
    weighted = inverse * (vector - pushed) * (weights * s * shift)
    cross = matmul(weighted, (s * solved).T).imag
    bent = copies * matrix * matmul(s * inverse * weights, (s * inverse).T).imag - cross - cross.T
    second = _Gradient(reweighted.matrix + bent / 2, reweighted.vector + weighted.sum(1).imag, reweighted.drift)
    return (rule.value, gradient), (gradient.along(change), second.turned(form.basis))


def log_tails(form: QuadraticForm) -> tuple[Array, Array]:
    """log P(Q < 0) and log P(Q >= 0)."""
    spectrum = lax.stop_gradient(form).spectrum()
    upper_is_lesser = spectrum.mean(spectrum.origin()) < 0
    sign = jnp.where(upper_is_lesser, 1, -1).astype(form.drift.dtype)
    return both_tails(_log_integral(form.times(sign), 1), upper_is_lesser)


def log_capped_mean(form: QuadraticForm) -> Array:
    """log E min(1, exp(Q)), for a form whose E exp(Q) is finite."""
    return _log_integral(form, 2)
