"""The functions that the CPU gets as inlined, branch-free code, so that loops over them vectorize."""

from __future__ import annotations

import inspect
from collections.abc import Callable

from fusile import _dtypes as dt
from fusile._compiler import ir
from fusile._compiler.builder import Builder
from fusile._compiler.llvm import exponential, halves, powers, trigonometric
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType

_MATH: list[Callable[..., Scalar]] = [
    *(exponential.exp, exponential.exp2, exponential.expm1, exponential.erf),
    *(exponential.log, exponential.log2, exponential.log10, exponential.log1p),
    *(exponential.sinh, exponential.cosh, exponential.tanh),
    *(exponential.asinh, exponential.acosh, exponential.atanh),
    *(powers.pow, powers.cbrt, powers.hypot, powers.fmod),
    *(trigonometric.sin, trigonometric.cos, trigonometric.tan),
    *(trigonometric.asin, trigonometric.acos, trigonometric.atan, trigonometric.atan2),
]

#: By the name of a primitive or of a function of C's math library, and the type of the operands.
ROUTINES: dict[tuple[str, DType], Callable[..., Scalar]] = {
    ("float_to_half", dt.float32): halves.float_to_half,
    ("half_to_float", dt.uint16): halves.half_to_float,
    ("float_to_bfloat", dt.float32): halves.float_to_bfloat,
    **{(routine.__name__, dtype): routine for routine in _MATH for dtype in (dt.float32, dt.float64)},
}


def build(name: str, dtype: DType, fuses: bool) -> tuple[ir.Kernel, ir.Operand]:
    """A routine as a kernel whose scalars are the operands, and the operand that holds its result.

    One that has a shorter way on a CPU with FMA takes the keyword `fuses`.
    """
    routine, b = ROUTINES[name, dtype], Builder(name)
    spec = inspect.getfullargspec(routine)
    b.kernel.scalars = [ir.Register(dtype, operand) for operand in spec.args]
    operands = [Scalar(b, dtype, register) for register in b.kernel.scalars]
    result = routine(*operands, **dict.fromkeys(spec.kwonlyargs, fuses))
    return b.finish(), result.operand
