"""How a special function becomes an op, and what their formulas share.

An op fuses, runs in users' kernels and has exact slopes. Its code gets a builder and operands of one dtype,
float32 or float64. It computes every case and selects one, which lets a CPU use its vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.builder import Builder
from fusile._compiler.op import Code, Op, Type
from fusile._compiler.ops.floats import horner
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._numpy.ufunc import Ufunc

Fit: TypeAlias = tuple[float, Mapping[DType, Sequence[float]]]


class SpecialFunction(Ufunc):
    """An elementwise function of real numbers. Its result is float32 or float64."""

    __module__ = "fusile.scipy.special"


def float_type(name: str, types: Sequence[Type]) -> DType:
    """The common dtype, but float32 for half precision and float64 for integers."""
    common = ops.result_type(*types)
    if common in dt.COMPLEX:
        raise TypeError(f"{name}: complex numbers are not supported. Use SciPy, with fs.to_numpy.")
    return dt.widened(dt.inexact(common))


def _typing(op: Op, types: tuple[Type, ...]) -> tuple[DType, ...]:
    return (float_type(op.name.removeprefix("special_"), types),) * (len(types) + 1)


def op(*slopes: Callable[..., Any] | None, cost: int = 50) -> Callable[[Code], Op]:
    """Declares the op `special_<name>`, by which name slopes find it, from its code."""

    def declare(code: Code) -> Op:
        name = f"special_{code.__name__.lstrip('_')}"
        return Op(name, len(slopes), _typing, None, {"f": code}, slopes, cost=cost, public=False)

    return declare


def function(*slopes: Callable[..., Any] | None, cost: int = 50) -> Callable[[Code], SpecialFunction]:
    """Declares an op, and gives its public function."""
    return lambda code: SpecialFunction(op(*slopes, cost=cost)(code), str(code.__doc__), code.__name__)


def fitted(fit: Fit, x: Scalar) -> Scalar:
    centre, coefficients = fit
    return horner(x - centre, coefficients[x.dtype])


def cases(b: Builder, *choices: tuple[Scalar, Any], otherwise: Scalar) -> Scalar:
    """The value beside the first condition that holds."""
    for condition, value in reversed(choices):
        otherwise = b.select(condition, value, otherwise)
    return otherwise


def series(x: Any, coefficients: Sequence[float]) -> Any:
    """A polynomial, lowest power first, in a slope's formula."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
