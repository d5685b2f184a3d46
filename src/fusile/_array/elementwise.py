"""Elementwise operations on arrays. Each checks its operands and adds one pending node."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._array import arguments, creation, host_data, recording, slopes, transfer
from fusile._array.arguments import DeviceLike
from fusile._array.array import SCALARS, Array, Mode, own
from fusile._compiler import ops
from fusile._compiler.op import Op, Type
from fusile._dtypes import DType
from fusile._fusion._warm import Apply, configure
from fusile._fusion.evaluation import pending
from fusile._fusion.graph import Constant
from fusile._fusion.layout import Shape
from fusile._fusion.operations import cast
from fusile._runtime import Engine

__all__ = ["astype", "copy"]

PLAIN = frozenset([Array, float, int, complex])
_tapes = recording.tapes


def operate(op: Op, a: Any, b: Any) -> Array:
    """A binary operator."""
    if op is ops.multiply and (_repeats(a, b) or _repeats(b, a)):
        return NotImplemented
    return as_operator(op, a, b) if arguments.is_operand(a) and arguments.is_operand(b) else NotImplemented


def as_operator(op: Op, *operands: Any) -> Array:
    """Python's operators make a weak float of weak operands. NumPy's functions do not."""
    result = apply(op, *operands)
    if result._mode is Mode.SCALAR and result.dtype is dt.float64 and all(map(_is_weak, operands)):
        result._mode = Mode.WEAK
    return result


def _is_weak(x: Any) -> bool:
    return x._mode is Mode.WEAK if type(x) is Array else type(x) in (int, float)


def compare(op: Op, x: Array, other: Any) -> Array:
    """`==` or `!=`. Left to Python, an object that knows no arrays would give one plain `False`."""
    if arguments.is_operand(other):
        return apply(op, x, other)
    is_equal = op is ops.equal
    answer = getattr(type(other), "__eq__" if is_equal else "__ne__")(other, x)
    if answer is not NotImplemented:
        return answer
    if isinstance(other, numbers.Number) or np.ndim(other):
        return apply(op, x, other)
    return creation.full_like(x, not is_equal, dt.bool_)


def _repeats(items: Any, count: Any) -> bool:
    """`[0] * labels.max()` is a longer list in NumPy, whose integer scalars leave it to Python."""
    return isinstance(items, list | tuple) and count._mode in SCALARS and count.dtype.kind in "iu"


def _apply(op: Op, *given: Any) -> Array:
    operands: Sequence[Any]
    engine, shape, operands = prepare(op.name, given)
    if op.simplifies:
        op, operands = ops.simplify(op, operands)
    typed = op.resolve(tuple([type_of(x) for x in operands]))
    args = tuple(
        [
            x._value if type(x) is Array else constant(x, d)
            for x, d in zip(operands, typed.inputs, strict=True)
        ]
    )
    result = own(pending(engine, typed, args, typed.output, shape), op is not ops.where)
    if _tapes:
        slopes.record(typed, result, *operands)
    return result


#: `apply(op, *operands)`: an op of the table on arrays, numbers and whatever `asarray` takes.
apply = Apply(None, _apply)


def prepare(name: str, operands: Sequence[Any]) -> tuple[Engine, Shape, tuple[Any, ...]]:
    """The device, the broadcast shape, and the operands as arrays, Python numbers or NumPy scalars."""
    engine, shape, plain = None, None, True
    for x in operands:
        if type(x) is Array:
            value = x._value
            if engine is None:
                engine, shape = value.engine, value.shape
            elif value.engine is not engine:
                raise arguments.mixed_devices(name, engine, value.engine)
            elif value.shape != shape and shape is not None:
                shape = arguments.broadcast(name, shape, value.shape)
        elif type(x) not in PLAIN and not isinstance(x, np.generic):
            plain = False
    if not plain:
        return prepare(name, [_adopt(name, x, engine) for x in operands])
    return engine or arguments.engine_of(None), shape or (), tuple(operands)


def _adopt(name: str, x: Any, engine: Engine | None) -> Any:
    if isinstance(x, Array | np.generic):
        return x
    if isinstance(x, bool) or (isinstance(x, np.ndarray) and not x.shape):
        return host_data.as_numpy(name, x)[()]
    if isinstance(x, int):
        return int(x)
    if isinstance(x, float):
        return float(x)
    if isinstance(x, complex):
        return complex(x)
    return creation.implicit(name, x, engine)


def type_of(x: Any) -> Type:
    """The type of a prepared operand, for promotion."""
    if type(x) is Array:
        return float if x._mode is Mode.WEAK else x._value.dtype
    return dt.canonical(x.dtype) if isinstance(x, np.generic) else type(x)


def constant(x: Any, dtype: DType) -> Constant:
    """A number that is about to be used as `dtype`. A NumPy scalar is converted as an array would be."""
    if isinstance(x, np.generic):
        if x.dtype != dtype:
            # `catch_warnings` is not safe in threads, and makes Python forget which warnings it has shown.
            drops_imaginary = x.dtype.kind == "c" and dtype.kind not in "bc"
            with np.errstate(all="ignore"):
                x = (x.real if drops_imaginary else x).astype(dtype)
        x = x.item()
    return Constant(x, dtype)


configure(constant=constant)


def abs_squared(x: Array) -> Array:
    """Not through `abs`, which would leave no curvature at zero."""
    return x.real**2 + x.imag**2 if x.dtype in dt.COMPLEX else x * x


def copy(a: Any) -> Array:
    """A copy in C order. It is made only when one of the two is written, or is asked for."""
    x = creation.operand("copy", a)
    return converted(x, x.dtype)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: DeviceLike = None) -> Array:
    """The elements converted to `dtype` as NumPy's unsafe cast does it."""
    x, dtype = creation.operand("astype", x), dt.canonical(dtype)
    if x.dtype in dt.COMPLEX and dtype not in dt.COMPLEX and dtype is not dt.bool_:
        message = f"astype: converting {x.dtype} to {dtype} discards the imaginary part"
        warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=2)
    if copy or dtype is not x.dtype:
        x = converted(x, dtype)
    return x if device is None else transfer.move(x, arguments.engine_of(device))


def converted(x: Array, dtype: DType, shape: Shape | None = None) -> Array:
    """A new array with the elements of `x`, broadcast to `shape`."""
    value = x._value
    node = pending(value.engine, cast(dtype), (value,), dtype, value.shape if shape is None else shape)
    result = own(node, x._mode in SCALARS)
    if _tapes and recording.is_tracked(x):
        recording.record(result, [x], recording.pass_through)
    return result


def as_dtype(x: Array, dtype: DType) -> Array:
    return x if x._value.dtype is dtype else converted(x, dtype)
