"""JAX's elementwise primitives on LLVM values, with XLA's results for NaN, infinity and numbers out of range."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbayes.engine.backends.fused.ir import BOOL, Value
from jbayes.engine.backends.threefry import threefry

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4
# erfc(x) is 0 in float64 from here on.
_ERFC_END, ERFC_PIVOT = 27.5, 3.0
UINT64 = np.dtype(np.uint64)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, with the constant term first."""
    return functools.reduce(
        lambda total, each: total * x + each, coefficients[-3::-1], x * coefficients[-1] + coefficients[-2]
    )


def _bits(x: Value) -> Value:
    return x.cast("bitcast", np.dtype(f"i{x.dtype.itemsize}"))


def _negated(x: Value) -> Value:
    return x.code.pure(f"fneg {x}", x.dtype, x.lanes) if x.dtype.kind == "f" else 0 - x


def _absolute(x: Value) -> Value:
    return x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).where(0 - x, x)


def _extreme(beats: Callable[[Value, Any], Value], a: Any, b: Any) -> Value:
    a, b = (a if isinstance(a, Value) else b).code.alike(a, b)
    # A comparison with NaN chooses b, so only a needs a test, and a constant needs none.
    a, b = (a, b) if b.name[0] == "%" else (b, a)
    chosen = beats(a, b).where(a, b)
    return a.differs(a).where(a, chosen) if a.dtype.kind == "f" else chosen


maximum, minimum = functools.partial(_extreme, operator.gt), functools.partial(_extreme, operator.lt)


def convert(x: Value, dtype: np.dtype) -> Value:
    """Floats saturate to integers, and NaN becomes 0."""
    if dtype == x.dtype or dtype == BOOL:
        return x if dtype == x.dtype else x.differs(0)
    sign, grows = "s" if x.dtype.kind == "i" else "u", dtype.itemsize > x.dtype.itemsize or x.dtype == BOOL
    if dtype.kind == "f":
        return x.cast(f"{sign}itofp" if x.dtype.kind != "f" else "fpext" if grows else "fptrunc", dtype)
    if x.dtype.kind != "f":
        same = dtype.itemsize == x.dtype.itemsize and not grows
        return x.cast("bitcast" if same else "trunc" if not grows else "sext" if sign == "s" else "zext", dtype)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    whole = (x < least).where(least, x).cast("fptosi" if least else "fptoui", dtype)
    return x.differs(x).where(0, (x >= most + 1).where(most, whole))


def _shift(instruction: str, x: Value, by: Value) -> Value:
    bits = 8 * x.dtype.itemsize
    beyond = x >> (bits - 1) if instruction == "ashr" else 0
    return ((by >= 0) & (by < bits)).where(x.code.binary(instruction, x, by), beyond)


def _power(x: Value, n: int) -> Value:
    if n < 2:
        return x if n == 1 else x.code.constant(1, x.dtype) if n == 0 else 1 / _power(x, -n)
    return _power(x * x, n // 2) * x if n % 2 else _power(x * x, n // 2)


def _exp_series(x: Value) -> Value:
    """(exp(x) - 1) / x, for |x| up to ln(2) / 2."""
    return _polynomial(x, [1 / math.factorial(k + 1) for k in range(7 if x.dtype.itemsize == 4 else 13)])


def _exp(x: Value) -> Value:
    """2^n exp(r) for x = n ln 2 + r. A result below the normal numbers is 0."""
    info = np.finfo(x.dtype)
    # Adding this rounds to a whole number, and leaves that number in the low bits.
    rounder = 1.5 * 2**info.nmant
    shifted = x * math.log2(math.e) + rounder
    n = shifted - rounder
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    result = (_bits(_exp_series(r) * r + 1) + (_bits(shifted) << info.nmant)).cast("bitcast", x.dtype)
    low, high = (np.nextafter(x.dtype.type(math.log(end)), x.dtype.type(0)) for end in (info.tiny, info.max))
    return (x < low).where(0, (x <= high).where(result, x * np.inf))


def _log(x: Value) -> Value:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)) for x = 2^n m, with m between 1 / sqrt(2) and sqrt(2)."""
    info = np.finfo(x.dtype)
    subnormal = x < info.tiny
    bits = _bits(subnormal.where(x * 2**info.nmant, x))
    exponent = (bits - int(x.dtype.type(0.5**0.5).view(bits.dtype))) >> info.nmant
    f = (bits - (exponent << info.nmant)).cast("bitcast", x.dtype) - 1
    n = convert(subnormal.where(exponent - info.nmant, exponent), x.dtype)
    s = f / (f + 2)
    rest = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(4 if x.dtype.itemsize == 4 else 10)])
    result = n * _LN2_HIGH + (f - s * (f - rest) + n * _LN2_LOW)
    edge = x.equals(0).where(-np.inf, (x < 0).where(np.nan, x))
    return ((x > 0) & (x < np.inf)).where(result, edge)


def _log1p(x: Value) -> Value:
    """The second term is what the rounding of 1 + x lost."""
    u = x + 1
    return _log(u) + ((u > 0) & (u < np.inf)).where((x - (u - 1)) / u, 0)


@functools.cache
def erfc_series(degree: int) -> list[float]:
    """(x + p) exp(x²) erfc(x) in powers of t = (x - p) / (x + p), in which it is smooth up to infinity."""
    from scipy.special import erfcx

    def scaled(t: np.ndarray) -> Any:
        return 2 * ERFC_PIVOT / (1 - t) * erfcx(ERFC_PIVOT * (1 + t) / (1 - t))

    return np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(scaled, degree)).tolist()


def _erfc(x: Value) -> Value:
    size = minimum(_absolute(x), _ERFC_END)
    inverse = 1 / (size + ERFC_PIVOT)
    series = _polynomial((size - ERFC_PIVOT) * inverse, erfc_series(11 if x.dtype.itemsize == 4 else 23))
    tail = _exp(_negated(size * size)) * (series * inverse)
    return (x < 0).where(2 - tail, tail)


def _rank(x: Value) -> Value:
    """Numbers that compare as sorting does, with NaN beyond the infinities."""
    return (_bits(x) < 0).where(_bits(x) ^ np.iinfo(_bits(x).dtype).max, _bits(x)) if x.dtype.kind == "f" else x


def _select(which: Value, *cases: Value) -> Value:
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = (which if which.dtype == BOOL else which >= number).where(case, chosen)
    return chosen


def _threefry(*words: Value) -> Value:
    """Its two words are the halves of a uint64."""
    low, high = threefry(words, lambda x, by: x.code.binary("lshr", x, by))
    return convert(low, UINT64) | convert(high, UINT64) << 32


class Operation(NamedTuple):
    # Takes the operands, and then the values of the primitive's `options`.
    write: Callable[..., Value]
    # The NumPy kinds that its last operand may have.
    kinds: str = "biuf"
    # About how many instructions it takes.
    cost: int = 1
    options: tuple[str, ...] = ()


OPERATIONS = {
    "add": Operation(operator.add, "iuf"),
    "add_any": Operation(operator.add, "iuf"),
    "sub": Operation(operator.sub, "iuf"),
    "mul": Operation(operator.mul, "iuf"),
    "div": Operation(operator.truediv, "f", 2),
    "neg": Operation(_negated, "iuf"),
    "abs": Operation(_absolute, "if"),
    "sign": Operation(lambda x: (x > 0).where(1, (x < 0).where(-1, x)), "if", 4),
    "max": Operation(maximum, cost=3),
    "min": Operation(minimum, cost=3),
    "clamp": Operation(lambda low, x, high: minimum(maximum(x, low), high), cost=4),
    "square": Operation(lambda x: x * x, "iuf"),
    "integer_pow": Operation(_power, "iuf", options=("y",)),
    "sqrt": Operation(lambda x: x.intrinsic("sqrt"), "f", 4),
    "rsqrt": Operation(lambda x: 1 / x.intrinsic("sqrt"), "f", 6),
    "floor": Operation(lambda x: x.intrinsic("floor"), "f"),
    "ceil": Operation(lambda x: x.intrinsic("ceil"), "f"),
    "round": Operation(lambda x, even: x.intrinsic("rint" if even else "round"), "f", options=("rounding_method",)),
    "exp": Operation(_exp, "f", 20),
    "expm1": Operation(lambda x: (_absolute(x) < 0.34).where(_exp_series(x) * x, _exp(x) - 1), "f", 30),
    "logistic": Operation(lambda x: 1 / (_exp(_negated(x)) + 1), "f", 24),
    "log": Operation(_log, "f", 30),
    "log1p": Operation(_log1p, "f", 38),
    "erfc": Operation(_erfc, "f", 50),
    "is_finite": Operation(lambda x: _absolute(x) < np.inf, "f"),
    "eq": Operation(Value.equals),
    "ne": Operation(Value.differs),
    **{name: Operation(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "lt_to": Operation(lambda a, b: _rank(a) < _rank(b), cost=5),
    "le_to": Operation(lambda a, b: _rank(a) <= _rank(b), cost=5),
    "and": Operation(operator.and_, "biu"),
    "or": Operation(operator.or_, "biu"),
    "xor": Operation(operator.xor, "biu"),
    "not": Operation(lambda x: x ^ -1, "biu"),
    "shift_left": Operation(functools.partial(_shift, "shl"), "iu"),
    "shift_right_logical": Operation(functools.partial(_shift, "lshr"), "iu"),
    "shift_right_arithmetic": Operation(functools.partial(_shift, "ashr"), "iu"),
    "select_n": Operation(_select),
    "convert_element_type": Operation(convert, options=("new_dtype",)),
    "bitcast_convert_type": Operation(lambda x, dtype: x.cast("bitcast", dtype), "iuf", 0, ("new_dtype",)),
    "threefry2x32": Operation(_threefry, "u", 80),
    "copy": Operation(lambda x: x, cost=0),
}
