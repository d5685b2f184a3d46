"""`numpy.emath`: results are complex where real ones would be NaN. To find that out, each call waits."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

import fusile as _fs
from fusile import _dtypes
from fusile._numpy import creation as _creation

__all__ = ["arccos", "arcsin", "arctanh", "log", "log2", "log10", "logn", "power", "sqrt"]


def _complex_if(is_outside: _Callable[[_fs.Array], _fs.Array], given: _Any) -> _fs.Array:
    x = _creation.operand("emath", given)
    if not ((x.imag == 0) & is_outside(x.real)).any():
        return x
    return x.astype(_dtypes.complex64 if x.dtype.char in "bBhHfF" else _dtypes.complex128)


def _extended(function: _Any, is_outside: _Callable[[_fs.Array], _fs.Array]) -> _Callable[[_Any], _fs.Array]:
    def extended(x: _Any) -> _fs.Array:
        return function(_complex_if(is_outside, x))

    extended.__name__ = extended.__qualname__ = function.__name__.replace("a", "arc", 1)
    extended.__doc__ = f"`{extended.__name__}`, in complex numbers if any element is outside its real domain."
    return extended


sqrt, log, log2, log10 = (_extended(f, lambda x: x < 0) for f in (_fs.sqrt, _fs.log, _fs.log2, _fs.log10))
arccos, arcsin, arctanh = (_extended(f, lambda x: abs(x) > 1) for f in (_fs.acos, _fs.asin, _fs.atanh))


def logn(n: _Any, x: _Any) -> _fs.Array:
    """The logarithm of `x` to the base `n`."""
    n, x = _creation.operands("logn", n, x)
    return log(x) / log(n)


def power(x: _Any, p: _Any) -> _fs.Array:
    """`x ** p`, in complex numbers if any of `x` is negative, and in floats if any of `p` is."""
    x, p = _creation.operands("power", x, p)
    return _complex_if(lambda x: x < 0, x) ** (p * 1.0 if (p.real < 0).any() else p)
