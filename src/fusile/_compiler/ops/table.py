"""Every elementwise op: its NumPy reference, its dtypes, its code for each kind, and its slopes.

The dtypes are those of the reference's loops unless an entry says otherwise. Complex slopes are plain
derivatives, with no conjugation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.op import Code, IrCode, Op, Typing, chained
from fusile._compiler.ops import complexes, floats, integers, portable, promotion, slopes

_LN2, _LN10 = math.log(2), math.log(10)
_Formula = Callable[..., Any] | None
_Codes = Mapping[str, Code]


def _op(
    name: str, reference: Any, code: _Codes, *formulas: _Formula, typing: Typing | None = None, **options: Any
) -> Op:
    """It has an operand for each formula or, where there are none, for each that the reference takes."""
    arity = len(formulas) or reference.nin
    return Op(name, arity, typing or promotion.like(reference), reference, code, formulas, **options)


_internal = partial(_op, typing=promotion.common, public=False)


def _call(name: str) -> Code:
    return lambda b, *operands: b.call(name, *operands)


def _constant(value: bool) -> Code:
    return lambda b, x: b.constant(value, dt.bool_)


def _same(b: Any, x: Any) -> Any:
    return x


def _one() -> int:
    return 1


# Arithmetic

add = _op(
    "add",
    np.add,
    {"b": IrCode("or"), "iuf": IrCode("add"), "c": complexes.by_parts("add")},
    _one,
    _one,
)
subtract = _op(
    "subtract", np.subtract, {"iuf": IrCode("sub"), "c": complexes.by_parts("subtract")}, _one, lambda: -1
)
multiply = _op(
    "multiply",
    np.multiply,
    {"b": IrCode("and"), "iuf": IrCode("mul"), "c": complexes.multiply},
    lambda xp, g, y: chained(xp, g, y),
    lambda xp, g, x: chained(xp, g, x),
)
divide = _op(
    "divide",
    np.divide,
    {"f": IrCode("div"), "c": complexes.divide},
    lambda y: 1 / y,
    lambda y, out: -out / y,
    cost=8,
)
floor_divide = _op(
    "floor_divide", np.floor_divide, {"iu": integers.floor_divide, "f": floats.floor_divide}, cost=40
)
remainder = _op(
    "remainder",
    np.remainder,
    {"iu": integers.remainder, "f": floats.remainder},
    _one,
    lambda x, y: -(x // y),
    cost=40,
)
fmod = _op(
    "fmod",
    np.fmod,
    {"iu": integers.fmod, "f": _call("fmod")},
    _one,
    lambda xp, x, y, out: xp.rint((out - x) / y),
    cost=40,
)
pow = _op(
    "pow",
    np.power,
    {"iu": integers.power, "f": _call("pow"), "c": complexes.power},
    slopes.power_in_base,
    slopes.power_in_exponent,
    cost=60,
    simplifies=(int, float),
)
negative = _op(
    "negative", np.negative, {"iuf": IrCode("neg"), "c": complexes.by_parts("negative")}, lambda: -1
)
positive = _op("positive", np.positive, {"iufc": _same}, _one, widens=False)
square = _op("square", np.square, {"iufc": lambda b, x: x * x}, lambda x: 2 * x)
reciprocal = _op(
    "reciprocal",
    np.reciprocal,
    {"iu": integers.reciprocal, "fc": lambda b, x: 1 / x},
    lambda out: -out * out,
    cost=8,
)
abs = _op(
    "abs",
    np.absolute,
    {"bu": _same, "i": integers.absolute, "f": _call("fabs"), "c": lambda b, z: b.hypot(z.real, z.imag)},
    lambda xp, x: xp.conj(xp.sign(x)) if x.dtype.kind == "c" else xp.sign(x),
)
fabs = _op("fabs", np.fabs, {"f": _call("fabs")}, lambda xp, x: xp.sign(x))
sign = _op("sign", np.sign, {"iu": integers.sign, "f": floats.sign, "c": complexes.sign}, slopes.sign)
gcd = _op("gcd", np.gcd, {"iu": integers.gcd}, cost=200)
lcm = _op("lcm", np.lcm, {"iu": integers.lcm}, cost=200)

# Complex numbers

real = _op("real", np.real, {"biufc": lambda b, z: z.real}, _one, typing=promotion.part)
imag = _op("imag", np.imag, {"biufc": lambda b, z: z.imag}, lambda: -1j, typing=promotion.part)
conj = _op(
    "conj",
    np.conjugate,
    {"iuf": _same, "c": lambda b, z: b.complex(z.real, -z.imag)},
    lambda xp, g: xp.conj(g),
)

complex_from = _internal(
    "complex_from",
    np.vectorize(complex),
    {"f": lambda b, x, y: b.complex(x, y)},
    _one,
    lambda: 1j,
    typing=promotion.assembly,
)

# Comparing and choosing


def _comparison(name: str, primitive: str, swap: bool = False) -> Op:
    def ordered(compare: Code) -> Code:
        return lambda b, x, y: compare(b, *((y, x) if swap else (x, y)), primitive)

    code = {"biuf": ordered(integers.compare), "c": ordered(complexes.compare)}
    return _op(name, getattr(np, name), code, typing=promotion.comparison, simplifies=(int,))


def _extreme(name: str, primitive: str, skips_nan: bool = False) -> Op:
    def beats(x: Any, y: Any) -> Any:
        return x > y if primitive == "max" else x < y

    def keeps_first(b: Any, x: Any, y: Any) -> Any:
        return b.select((x >= y if primitive == "max" else x <= y) | b.isnan(y if skips_nan else x), x, y)

    def share(xp: Any, g: Any, x: Any, y: Any) -> Any:
        return slopes.share(xp, g, beats(x, y) | (y != y) if skips_nan else beats(x, y), x == y)

    on_bools = IrCode("or" if primitive == "max" else "and")
    code: dict[str, Code] = {"b": on_bools, "iu": IrCode(primitive), "fc": keeps_first}
    return _op(name, getattr(np, name), code, share, lambda xp, g, x, y: share(xp, g, y, x))


equal = _comparison("equal", "eq")
not_equal = _comparison("not_equal", "ne")
less = _comparison("less", "lt")
less_equal = _comparison("less_equal", "le")
greater = _comparison("greater", "lt", swap=True)
greater_equal = _comparison("greater_equal", "le", swap=True)
maximum = _extreme("maximum", "max")
minimum = _extreme("minimum", "min")
fmax = _extreme("fmax", "max", skips_nan=True)
fmin = _extreme("fmin", "min", skips_nan=True)
where = _op(
    "where",
    np.where,
    {"biufc": lambda b, condition, x, y: b.select(condition, x, y)},
    None,
    lambda xp, g, x: xp.where(x, g, 0),
    lambda xp, g, x: xp.where(x, 0, g),
    typing=promotion.choice,
    widens=False,
)
heaviside = _op(
    "heaviside", np.heaviside, {"f": floats.heaviside}, None, lambda xp, g, x: xp.where(x == 0, g, 0)
)

# Logic and bits

logical_and = _op("logical_and", np.logical_and, {"b": IrCode("and")}, typing=promotion.logical)
logical_or = _op("logical_or", np.logical_or, {"b": IrCode("or")}, typing=promotion.logical)
logical_xor = _op("logical_xor", np.logical_xor, {"b": IrCode("xor")}, typing=promotion.logical)
logical_not = _op("logical_not", np.logical_not, {"b": IrCode("not")}, typing=promotion.logical)
bitwise_and = _op("bitwise_and", np.bitwise_and, {"biu": IrCode("and")})
bitwise_or = _op("bitwise_or", np.bitwise_or, {"biu": IrCode("or")})
bitwise_xor = _op("bitwise_xor", np.bitwise_xor, {"biu": IrCode("xor")})
bitwise_invert = _op("bitwise_invert", np.invert, {"biu": IrCode("not")})
bitwise_left_shift = _op("bitwise_left_shift", np.left_shift, {"iu": integers.shift("shl")})
bitwise_right_shift = _op("bitwise_right_shift", np.right_shift, {"iu": integers.shift("shr")})
bitwise_count = _op("bitwise_count", np.bitwise_count, {"iu": integers.bitwise_count})

# The anatomy of floats

isnan = _op("isnan", np.isnan, {"biu": _constant(False), "fc": lambda b, x: x != x})
isinf = _op(
    "isinf",
    np.isinf,
    {
        "biu": _constant(False),
        "f": lambda b, x: b.abs(x) == math.inf,
        "c": lambda b, z: b.isinf(z.real) | b.isinf(z.imag),
    },
)
isfinite = _op(
    "isfinite",
    np.isfinite,
    {
        "biu": _constant(True),
        "f": lambda b, x: b.abs(x) < math.inf,
        "c": lambda b, z: b.isfinite(z.real) & b.isfinite(z.imag),
    },
)
signbit = _op("signbit", np.signbit, {"f": floats.signbit})
copysign = _op(
    "copysign", np.copysign, {"f": _call("copysign")}, lambda xp, x, y: xp.sign(x) * xp.copysign(1, y), None
)
nextafter = _op("nextafter", np.nextafter, {"f": floats.nextafter}, _one, None, cost=12, widens=False)
ldexp = _op("ldexp", np.ldexp, {"i": floats.ldexp}, lambda xp, g, y: xp.ldexp(g, y), None, cost=20)
floor = _op("floor", np.floor, {"biu": _same, "f": _call("floor")})
ceil = _op("ceil", np.ceil, {"biu": _same, "f": _call("ceil")})
trunc = _op("trunc", np.trunc, {"biu": _same, "f": _call("trunc")})
rint = _op("rint", np.rint, {"f": _call("rint"), "c": complexes.by_parts("rint")})
round = _op("round", np.round, {"iu": _same, "fc": lambda b, x: b.rint(x)}, None, typing=promotion.rounding)

# Elementary functions


def _function(
    name: str, reference: np.ufunc, on_complex: Code | None, *formulas: _Formula, cost: int = 25
) -> Op:
    """An op whose real code is the C function of the same name."""
    code = {"f": _call(name), "c": on_complex} if on_complex else {"f": _call(name)}
    return _op(name, reference, code, *formulas, cost=cost, widens=False)


def _logarithm(base: float) -> Code:
    return lambda b, z: complexes.scaled(b, b.log(z), 1 / math.log(base))


sqrt = _function("sqrt", np.sqrt, complexes.sqrt, lambda out: 0.5 / out, cost=8)
cbrt = _function("cbrt", np.cbrt, None, lambda out: 1 / (3 * out * out))
exp = _function("exp", np.exp, complexes.exp, lambda out: out, cost=12)
exp2 = _function("exp2", np.exp2, lambda b, z: b.exp(complexes.scaled(b, z, _LN2)), lambda out: out * _LN2)
expm1 = _function("expm1", np.expm1, complexes.expm1, lambda xp, x: xp.exp(x))
log = _function("log", np.log, complexes.log, lambda x: 1 / x)
log2 = _function("log2", np.log2, _logarithm(2), lambda x: 1 / (x * _LN2))
log10 = _function("log10", np.log10, _logarithm(10), lambda x: (1 / _LN10) / x)
log1p = _function("log1p", np.log1p, complexes.log1p, lambda x: 1 / (1 + x))
sin = _function("sin", np.sin, complexes.mirrored(complexes.sinh), lambda xp, x: xp.cos(x))
cos = _function("cos", np.cos, complexes.cos, lambda xp, x: -xp.sin(x))
tan = _function("tan", np.tan, complexes.mirrored(complexes.tanh), lambda out: 1 + out * out)
sinh = _function("sinh", np.sinh, complexes.sinh, lambda xp, x: xp.cosh(x))
cosh = _function("cosh", np.cosh, complexes.cosh, lambda xp, x: xp.sinh(x))
tanh = _function("tanh", np.tanh, complexes.tanh, lambda xp, x, out: xp.tanh_slope(x, out))
asin = _function("asin", np.arcsin, complexes.asin, lambda xp, x: 1 / xp.sqrt(xp.one_minus_square(x)))
acos = _function("acos", np.arccos, complexes.acos, lambda xp, x: -1 / xp.sqrt(xp.one_minus_square(x)))
atan = _function(
    "atan", np.arctan, complexes.mirrored(complexes.atanh), lambda xp, x: slopes.asinh(xp, x) ** 2
)
asinh = _function("asinh", np.arcsinh, complexes.mirrored(complexes.asin), slopes.asinh)
acosh = _function("acosh", np.arccosh, complexes.acosh, lambda xp, x: 1 / (xp.sqrt(x - 1) * xp.sqrt(x + 1)))
atanh = _function("atanh", np.arctanh, complexes.atanh, lambda xp, x: 1 / xp.one_minus_square(x))
atan2 = _function("atan2", np.arctan2, None, slopes.turn, lambda xp, x, y: -slopes.turn(xp, y, x))
hypot = _op(
    "hypot",
    np.hypot,
    {"f": floats.hypot},
    lambda xp, x, y: xp.leg_ratio(x, y),
    lambda xp, x, y: xp.leg_ratio(y, x),
    cost=25,
)
logaddexp = _op(
    "logaddexp",
    np.logaddexp,
    {"f": floats.logaddexp},
    lambda xp, x, y: xp.sigmoid(xp.lead(x, y)),
    lambda xp, x, y: xp.sigmoid(xp.lead(y, x)),
    cost=45,
)
logaddexp2 = _op(
    "logaddexp2",
    np.logaddexp2,
    {"f": floats.logaddexp2},
    lambda xp, x, y: xp.sigmoid(xp.lead(x, y) * _LN2),
    lambda xp, x, y: xp.sigmoid(xp.lead(y, x) * _LN2),
    cost=45,
)
deg2rad = _op("deg2rad", np.deg2rad, {"f": lambda b, x: x * (math.pi / 180)}, lambda: math.pi / 180)
rad2deg = _op("rad2deg", np.rad2deg, {"f": lambda b, x: x * (180 / math.pi)}, lambda: 180 / math.pi)

# Special functions, which NumPy lacks: the `math` module is their reference


def _special(name: str, c_name: str, formula: _Formula, **options: Any) -> Op:
    reference = np.vectorize(getattr(math, name), otypes=[float])
    return _op(name, reference, {"f": _call(c_name)}, formula, typing=promotion.like(np.cbrt), **options)


erf = _special("erf", "erf", lambda xp, x: 2 / math.sqrt(math.pi) * xp.exp(-x * x), cost=25)
erfc = _special("erfc", "erfc", lambda xp, x: -2 / math.sqrt(math.pi) * xp.exp(-x * x), cost=50)
lgamma = _special("lgamma", "lgamma", slopes.digamma, cost=100, public=False)
gamma = _special("gamma", "tgamma", lambda xp, x, out: out * slopes.digamma(xp, x), cost=100, public=False)

# The library's own ops

#: A cotangent or a tangent times a slope. Zero times anything is zero.
chain = _internal(
    "chain",
    lambda g, slope: np.where(g == 0, 0, g * slope),
    {"biufc": lambda b, g, slope: b.select(g == 0, 0, g * slope)},
    lambda xp, g, y: chained(xp, g, y),
    lambda xp, g, x: xp.chain_both(g, x),
)
#: The product of two cotangents or tangents, in which a zero on either side wins.
chain_both = _internal(
    "chain_both",
    lambda g, h: np.where((g == 0) | (h == 0), 0, g * h),
    {"biufc": lambda b, g, h: b.select((g == 0) | (h == 0), 0, g * h)},
    lambda xp, g, y: xp.chain_both(g, y),
    lambda xp, g, x: xp.chain_both(g, x),
)
#: `x * y + z`, rounded once where the device can.
multiply_add = _internal(
    "multiply_add",
    lambda x, y, z: x * y + z,
    {"biu": lambda b, x, y, z: x * y + z, "f": IrCode("fma"), "c": complexes.multiply_add},
    lambda y: y,
    lambda x: x,
    _one,
)
one = _internal("one", np.ones_like, {"biufc": lambda b, x: b.constant(1, x.dtype)}, None)
cube = _internal("cube", lambda x: x**3, {"iufc": lambda b, x: x * x * x}, lambda x: 3 * x * x)

#: These two round alike on every device, for random numbers. The logarithm is of positive normal numbers
#: only.
portable_exp = _internal("portable_exp", lambda x: np.exp(x), {"f": portable.exp}, lambda out: out, cost=30)
portable_log = _internal("portable_log", lambda x: np.log(x), {"f": portable.log}, lambda x: 1 / x, cost=30)

# Functions whose formulas would overflow or cancel in their tails, and more so once differentiated. The slope
# of each is a product of such ops, so derivatives of every order keep their tails too.

sigmoid = _internal(
    "sigmoid",
    lambda x: 1 / (1 + np.exp(-x)),
    {"fc": floats.sigmoid},
    lambda xp, x: xp.sigmoid_slope(x),
    typing=promotion.like(np.exp),
    cost=20,
)
sigmoid_slope = _internal(
    "sigmoid_slope",
    lambda x: (0.5 / np.cosh(x / 2)) ** 2,
    {"fc": floats.sigmoid_slope},
    lambda xp, x, out: -out * xp.tanh(0.5 * x),
    cost=20,
)
#: `1 - y**2`, for `y = tanh(x)` only. It is a function of `y`, and `x` restores the digits that `y` has lost.
tanh_slope = _internal(
    "tanh_slope", lambda x, y: 1 - y * y, {"fc": floats.tanh_slope}, None, lambda y: -2 * y, cost=15
)
one_minus_square = _internal(
    "one_minus_square", lambda x: (1 - x) * (1 + x), {"fc": lambda b, x: (1 - x) * (1 + x)}, lambda x: -2 * x
)
#: The chance that a standard normal number is below `x`.
normal_cdf = _internal(
    "normal_cdf",
    lambda x: erfc.reference(-x * math.sqrt(0.5)) / 2,
    {"f": floats.normal_cdf},
    slopes.normal_density,
    typing=promotion.like(np.cbrt),
    cost=25,
)
#: `x * y`, for a gate `y` that rises from 0 to 1 with `x`, at least as fast as the sigmoid.
gated = _internal(
    "gated",
    lambda x, y: np.where(y == 0, 0, x * y),
    {"fc": lambda b, x, y: b.chain(y, x)},
    slopes.gated_in_x,
    slopes.gated_in_gate,
)
#: `x - y`, where equal infinities tie.
lead = _internal(
    "lead",
    lambda x, y: np.where(x == y, 0, x - y),
    {"fc": lambda b, x, y: b.select(x == y, 0, x - y)},
    _one,
    lambda: -1,
)
#: `x / hypot(x, y)`, and 0 at the origin like the slope of `abs`.
leg_ratio = _internal(
    "leg_ratio",
    lambda x, y: np.sin(np.arctan2(x, np.abs(y))),
    {"f": floats.leg_ratio},
    lambda xp, x, y: xp.leg_ratio(y, x) * slopes.turn(xp, x, y),
    lambda xp, x, y, out: -out * slopes.turn(xp, x, y),
    typing=promotion.like(np.hypot),
    cost=35,
)


def _safe_scale(size: Any, floor: Any) -> Any:
    least, greatest, step = floats.safe_sizes(size.dtype)
    return np.where(size > greatest, 1 / step, np.where((size < least) & (floor < least), step, 1))


#: A power of two, mostly 1, that brings the greater of two sizes to where squares can be summed.
safe_scale = _internal(
    "safe_scale", _safe_scale, {"f": floats.safe_scale}, None, None, typing=promotion.like(np.hypot)
)
