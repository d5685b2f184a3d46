"""Builtins and functions of `math`, written in the kernel language. They are inlined like a user's."""

from __future__ import annotations

import builtins
import cmath
import math
from typing import Any

import numpy as np


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is not None:
        x = np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def _sum(values: Any, start: Any = 0) -> Any:
    for value in values:
        start = start + value
    return start


def _prod(values: Any, *, start: Any = 1) -> Any:
    for value in values:
        start = start * value
    return start


def _any(values: Any) -> bool:
    found = False
    for value in values:
        found |= bool(value)
    return found


def _all(values: Any) -> bool:
    holds = True
    for value in values:
        holds &= bool(value)
    return holds


def _divmod(x: Any, y: Any) -> Any:
    return x // y, x % y


def _hypot(*coordinates: Any) -> Any:
    length = math.fabs(coordinates[0]) if coordinates else 0.0
    for coordinate in coordinates[1:]:
        length = np.hypot(length, math.fabs(coordinate))
    return length


def _dist(p: Any, q: Any) -> Any:
    differences: Any = ()
    for a, b in zip(p, q, strict=True):
        differences += (a - b,)
    return _hypot(*differences)


def _gcd(*integers: Any) -> Any:
    result = 0
    for integer in integers:
        result = np.gcd(result, int(integer | 0))
    return result


def _lcm(*integers: Any) -> Any:
    result = 1
    for integer in integers:
        result = np.lcm(result, int(integer | 0))
    return result


def _isqrt(n: Any) -> Any:
    if n < 0:
        raise ValueError("isqrt() of a negative number")
    root = int(math.sqrt(n))
    return root - 1 if root * root > n else root


def _perm(n: Any, k: Any = None) -> Any:
    if k is None:
        k = n
    if n < 0 or k < 0:
        raise ValueError("a count cannot be negative")
    result = 1
    for i in range(k):
        result *= int(n) - i
    return result


def _comb(n: Any, k: Any) -> Any:
    if n < 0 or k < 0:
        raise ValueError("a count cannot be negative")
    result = int(k <= n)
    for i in range(min(int(k), int(n) - int(k))):
        result = result * (int(n) - i) // (i + 1)
    return result


def _modf(x: Any) -> Any:
    whole = math.copysign(np.trunc(x), x)
    return math.copysign(0 if math.isinf(x) else x - whole, x), whole


def _frexp(x: Any) -> Any:
    exponent = 0
    if x != 0 and math.isfinite(x):
        exponent = math.floor(math.log2(math.fabs(x)))
        # The logarithm of a number next to a power of two may round across it.
        rough = math.fabs(math.ldexp(x, -exponent))
        exponent += int(rough >= 1) + int(rough >= 2)
    return math.ldexp(x, -exponent), exponent


def _remainder(x: Any, y: Any) -> Any:
    """IEEE 754's: from the nearest multiple, and from the even one at a tie."""
    y = math.fabs(y)
    rest = math.fmod(math.fabs(x), y)
    odd = math.fmod(math.fabs(x), 2 * y) >= y
    if rest > y - rest or (rest == y - rest and odd):
        rest -= y
    return rest * math.copysign(1, x)


def _ulp(x: Any) -> Any:
    x = math.fabs(x)
    if math.isinf(x):
        return x
    above = math.nextafter(x, math.inf)
    return x - math.nextafter(x, 0) if math.isinf(above) else above - x


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-09, abs_tol: Any = 0.0) -> Any:
    return a == b or (math.isfinite(a - b) and abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol))


def _phase(z: Any) -> Any:
    return math.atan2(z.imag, z.real)


REPLACEMENTS: dict[Any, Any] = {
    builtins.sum: _sum,
    builtins.any: _any,
    builtins.all: _all,
    builtins.divmod: _divmod,
    math.prod: _prod,
    math.hypot: _hypot,
    math.dist: _dist,
    math.gcd: _gcd,
    math.lcm: _lcm,
    math.isqrt: _isqrt,
    math.factorial: _perm,
    math.perm: _perm,
    math.comb: _comb,
    math.modf: _modf,
    math.frexp: _frexp,
    math.remainder: _remainder,
    math.ulp: _ulp,
    math.isclose: _isclose,
    cmath.phase: _phase,
}
