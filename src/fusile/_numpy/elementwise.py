"""Elementwise operations on all that NumPy takes for an array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler.op import Op
from fusile._core import arguments, host_data
from fusile._core.arguments import DeviceLike
from fusile._core.array import Array
from fusile._core.elementwise import apply_slowly, common_place, converted
from fusile._core.recipes import repeatable
from fusile._core.shortcuts import shortcut
from fusile._frames import warn_at_users_line
from fusile._fusion.layout import Shape
from fusile._numpy import creation
from fusile._primitives.move import move
from fusile._runtime import Engine
from fusile._sizes import Size

__all__ = ["astype", "copy"]

PLAIN = frozenset([Array, float, int, complex, Size])


def _apply(op: Op, *given: Any) -> Array:
    return apply_slowly(op, *_adopted(op.name, given))


#: `apply(op, *operands)`: an op of the table on arrays, numbers and whatever `asarray` takes.
apply = shortcut("apply_named")(_apply)


def prepare(name: str, operands: Sequence[Any]) -> tuple[Engine, Shape, tuple[Any, ...]]:
    """The device, the broadcast shape, and the operands as arrays, Python numbers or NumPy scalars."""
    operands = _adopted(name, operands)
    return *common_place(name, operands), tuple(operands)


def _adopted(name: str, operands: Sequence[Any]) -> Sequence[Any]:
    if PLAIN.issuperset(map(type, operands)):
        return operands
    engine = creation.engine_among(operands)
    return [_adopt(name, x, engine) for x in operands]


def _adopt(name: str, x: Any, engine: Engine | None) -> Any:
    if isinstance(x, Array | np.generic | Size):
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


@repeatable
def copy(a: Any, order: str = "C") -> Array:
    """A copy, in C order unless `order` is "F". It is made only when one of the two is written or needed."""
    x = creation.operand("copy", a)
    if order in ("C", "K", "A") or not arguments.is_fortran("copy", order) or x.ndim < 2:
        return converted(x, x.dtype)
    return converted(x.T, x.dtype).T


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: DeviceLike = None) -> Array:
    """The elements converted to `dtype` as NumPy's unsafe cast does it."""
    x, dtype = creation.operand("astype", x), dt.canonical(dtype)
    if x.dtype in dt.COMPLEX and dtype not in dt.COMPLEX and dtype is not dt.bool_:
        message = f"astype: converting {x.dtype} to {dtype} discards the imaginary part"
        x._value.engine.perform(warn_at_users_line, (message, np.exceptions.ComplexWarning))
    if copy or dtype is not x.dtype:
        x = converted(x, dtype)
    return x if device is None else move(x, arguments.engine_of(device))
