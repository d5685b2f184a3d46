"""The op table's public entries under their names, written out so that type checkers and editors see them.

`where`, `round`, `real` and `imag` are not here: as in NumPy, they are ordinary functions.
"""

from fusile._compiler import ops as _ops
from fusile._numpy.ufunc import Ufunc as _Ufunc

# Arithmetic

add = _Ufunc(_ops.add, "`x1 + x2`.")
subtract = _Ufunc(_ops.subtract, "`x1 - x2`.")
multiply = _Ufunc(_ops.multiply, "`x1 * x2`.")
divide = _Ufunc(_ops.divide, "`x1 / x2`, in floating point.")
floor_divide = _Ufunc(_ops.floor_divide, "`x1 // x2`. An integer divided by 0 is 0.")
remainder = _Ufunc(_ops.remainder, "`x1 % x2`, which has the sign of `x2`.")
fmod = _Ufunc(_ops.fmod, "The remainder that has the sign of `x1`, as in C.")
pow = _Ufunc(_ops.pow, "`x1 ** x2`.")
negative = _Ufunc(_ops.negative, "`-x`.")
positive = _Ufunc(_ops.positive, "`+x`.")
square = _Ufunc(_ops.square, "`x * x`.")
reciprocal = _Ufunc(_ops.reciprocal, "`1 / x`, in the dtype of `x`.")
abs = _Ufunc(_ops.abs, "The magnitude, which is real.")
fabs = _Ufunc(_ops.fabs, "The magnitude of a real number, in floating point.")
sign = _Ufunc(_ops.sign, "`x / abs(x)`, and 0 at 0.")
gcd = _Ufunc(_ops.gcd, "The greatest common divisor.")
lcm = _Ufunc(_ops.lcm, "The least common multiple.")
conj = _Ufunc(_ops.conj, "The complex conjugate.")

# Comparing and choosing

equal = _Ufunc(_ops.equal, "`x1 == x2`.")
not_equal = _Ufunc(_ops.not_equal, "`x1 != x2`.")
less = _Ufunc(_ops.less, "`x1 < x2`.")
less_equal = _Ufunc(_ops.less_equal, "`x1 <= x2`.")
greater = _Ufunc(_ops.greater, "`x1 > x2`.")
greater_equal = _Ufunc(_ops.greater_equal, "`x1 >= x2`.")
maximum = _Ufunc(_ops.maximum, "The greater operand, or NaN if either is NaN.")
minimum = _Ufunc(_ops.minimum, "The lesser operand, or NaN if either is NaN.")
fmax = _Ufunc(_ops.fmax, "The greater operand. A number wins over NaN.")
fmin = _Ufunc(_ops.fmin, "The lesser operand. A number wins over NaN.")
heaviside = _Ufunc(_ops.heaviside, "A step from 0 to 1 where `x1` passes 0, at which it is `x2`.")

# Logic and bits

logical_and = _Ufunc(_ops.logical_and, "Whether neither operand is zero.")
logical_or = _Ufunc(_ops.logical_or, "Whether either operand is not zero.")
logical_xor = _Ufunc(_ops.logical_xor, "Whether exactly one operand is not zero.")
logical_not = _Ufunc(_ops.logical_not, "Whether `x` is zero.")
bitwise_and = _Ufunc(_ops.bitwise_and, "`x1 & x2`.")
bitwise_or = _Ufunc(_ops.bitwise_or, "`x1 | x2`.")
bitwise_xor = _Ufunc(_ops.bitwise_xor, "`x1 ^ x2`.")
bitwise_invert = _Ufunc(_ops.bitwise_invert, "`~x`.")
bitwise_left_shift = _Ufunc(_ops.bitwise_left_shift, "`x1 << x2`.")
bitwise_right_shift = _Ufunc(_ops.bitwise_right_shift, "`x1 >> x2`.")
bitwise_count = _Ufunc(_ops.bitwise_count, "The number of bits that are set in `abs(x)`.")

# The anatomy of floats

isnan = _Ufunc(_ops.isnan, "Whether `x` is NaN.")
isinf = _Ufunc(_ops.isinf, "Whether `x` is infinite.")
isfinite = _Ufunc(_ops.isfinite, "Whether `x` is neither infinite nor NaN.")
signbit = _Ufunc(_ops.signbit, "Whether the sign bit is set, as it is in -0.0.")
copysign = _Ufunc(_ops.copysign, "The magnitude of `x1` with the sign of `x2`.")
nextafter = _Ufunc(_ops.nextafter, "The float next to `x1` in the direction of `x2`.")
ldexp = _Ufunc(_ops.ldexp, "`x1 * 2 ** x2`, for an integer `x2`.")
floor = _Ufunc(_ops.floor, "The greatest whole number that is not above `x`.")
ceil = _Ufunc(_ops.ceil, "The least whole number that is not below `x`.")
trunc = _Ufunc(_ops.trunc, "`x` rounded towards zero.")
rint = _Ufunc(_ops.rint, "The nearest whole number, in floating point. Halves go to the even one.")

# Elementary functions

sqrt = _Ufunc(_ops.sqrt, "The square root.")
cbrt = _Ufunc(_ops.cbrt, "The cube root.")
exp = _Ufunc(_ops.exp, "`e ** x`.")
exp2 = _Ufunc(_ops.exp2, "`2 ** x`.")
expm1 = _Ufunc(_ops.expm1, "`exp(x) - 1`, accurate near 0.")
log = _Ufunc(_ops.log, "The natural logarithm.")
log2 = _Ufunc(_ops.log2, "The logarithm to base 2.")
log10 = _Ufunc(_ops.log10, "The logarithm to base 10.")
log1p = _Ufunc(_ops.log1p, "`log(1 + x)`, accurate near 0.")
sin = _Ufunc(_ops.sin, "The sine of an angle in radians.")
cos = _Ufunc(_ops.cos, "The cosine of an angle in radians.")
tan = _Ufunc(_ops.tan, "The tangent of an angle in radians.")
sinh = _Ufunc(_ops.sinh, "The hyperbolic sine.")
cosh = _Ufunc(_ops.cosh, "The hyperbolic cosine.")
tanh = _Ufunc(_ops.tanh, "The hyperbolic tangent.")
asin = _Ufunc(_ops.asin, "The inverse sine, from -pi/2 to pi/2.")
acos = _Ufunc(_ops.acos, "The inverse cosine, from 0 to pi.")
atan = _Ufunc(_ops.atan, "The inverse tangent, from -pi/2 to pi/2.")
asinh = _Ufunc(_ops.asinh, "The inverse hyperbolic sine.")
acosh = _Ufunc(_ops.acosh, "The inverse hyperbolic cosine.")
atanh = _Ufunc(_ops.atanh, "The inverse hyperbolic tangent.")
atan2 = _Ufunc(_ops.atan2, "The angle of the point with ordinate `x1` and abscissa `x2`, from -pi to pi.")
hypot = _Ufunc(_ops.hypot, "`sqrt(x1**2 + x2**2)`, with no overflow on the way.")
logaddexp = _Ufunc(_ops.logaddexp, "`log(exp(x1) + exp(x2))`, with no overflow on the way.")
logaddexp2 = _Ufunc(_ops.logaddexp2, "`log2(2**x1 + 2**x2)`, with no overflow on the way.")
deg2rad = _Ufunc(_ops.deg2rad, "Degrees as radians.")
rad2deg = _Ufunc(_ops.rad2deg, "Radians as degrees.")
erf = _Ufunc(_ops.erf, "The error function.")
erfc = _Ufunc(_ops.erfc, "`1 - erf(x)`, accurate for large `x`.")
