"""Elementwise operations on arrays and numbers. Each checks its operands and adds one pending node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._compiler.op import Op, Type, Typed
from fusile._core import arguments, taping
from fusile._core.array import SCALARS, Array, Mode, own
from fusile._core.filling import constant
from fusile._core.shortcuts import shortcut
from fusile._dtypes import DType
from fusile._fusion.evaluation import pending, pending_check
from fusile._fusion.layout import Shape
from fusile._fusion.operations import cast
from fusile._native import record_slopes
from fusile._runtime import Engine
from fusile._sizes import Size, pinned

_tapes = taping.tapes


def apply_slowly(op: Op, *given: Any) -> Array:
    engine, shape = common_place(op.name, given)
    operands: Sequence[Any] = given
    if op.simplifies:
        op, operands = ops.simplify(op, pinned(given))
    typed = _resolved(op, operands)
    args = [
        x._value if type(x) is Array else constant(x, d) for x, d in zip(operands, typed.inputs, strict=True)
    ]
    node = (pending_check if typed.check else pending)(engine, typed, tuple(args), typed.output, shape)
    result = own(node, op is not ops.where)
    if _tapes:
        record_slopes(typed, result, *operands)
    return result


def typed_for(op: Op, *given: Any) -> Typed | None:
    """What the C extension applies to all the operands, or to the first alone. None leaves it to Python."""
    if len(given) != op.arity:
        return None
    simpler, operands = ops.simplify(op, [np.bool_(x) if type(x) is bool else x for x in given])
    typed = _resolved(simpler, operands) if simpler is op or len(operands) == 1 else None
    return None if typed is None or typed.check else typed  # Python notes whose fault it would be


def _resolved(op: Op, operands: Sequence[Any]) -> Typed:
    typed = op.resolve(tuple([type_of(x) for x in operands]))
    if typed.output is dt.bool_ and typed.inputs[0].kind in "iu":  # a weak integer may not fit a narrow dtype
        return op.resolve(tuple([x.dtype if type(x) is Array else type_of(x) for x in operands]))
    return typed


#: `apply(op, *operands)`: an op of the table on arrays, Python numbers and NumPy scalars.
apply = shortcut("apply_named")(apply_slowly)


def common_place(name: str, operands: Sequence[Any]) -> tuple[Engine, Shape]:
    """The device of the arrays among the operands, and the shape that they broadcast to."""
    engine: Engine | None = None
    shape: Shape = ()
    for x in operands:
        if type(x) is Array:
            value = x._value
            if engine is None:
                engine, shape = value.engine, value.shape
            elif value.engine is not engine:
                raise arguments.mixed_devices(name, engine, value.engine)
            elif value.shape != shape:
                shape = arguments.broadcast(name, shape, value.shape)
    return engine or arguments.engine_of(None), shape


def type_of(x: Any) -> Type:
    """The type of a prepared operand, for promotion."""
    if type(x) is Array:
        return x._value.dtype if x._mode is not Mode.WEAK else float if x.dtype is dt.float64 else int
    return dt.canonical(x.dtype) if isinstance(x, np.generic) else int if type(x) is Size else type(x)


def abs_squared(x: Array) -> Array:
    """Not through `abs`, which would leave no curvature at zero."""
    return x.real**2 + x.imag**2 if x.dtype in dt.COMPLEX else x * x


def converted(x: Array, dtype: DType, shape: Shape | None = None) -> Array:
    """A new array with the elements of `x`, broadcast to `shape`."""
    value = x._value
    node = pending(value.engine, cast(dtype), (value,), dtype, value.shape if shape is None else shape)
    result = own(node, x._mode in SCALARS)
    if _tapes and taping.is_tracked(x):
        taping.record(result, [x], taping.pass_through)
    return result


def as_dtype(x: Array, dtype: DType) -> Array:
    return x if x._value.dtype is dtype else converted(x, dtype)
