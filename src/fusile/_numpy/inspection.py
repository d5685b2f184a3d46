"""Questions about the namespace and about arrays that need no element, and so launch nothing."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy import get_printoptions, iterable, printoptions, set_printoptions

from fusile import _dtypes as dt
from fusile._backends import device_table
from fusile._backends.device_table import Device
from fusile._core import arguments
from fusile._core.arguments import Axes, DeviceLike
from fusile._core.array import SCALARS, Array
from fusile._dtypes import DType
from fusile._fusion.layout import Shape
from fusile._numpy import creation
from fusile._numpy.dtypes import isdtype

__all__ = [
    "__array_namespace_info__",
    "get_printoptions",
    "iscomplexobj",
    "isrealobj",
    "isscalar",
    "iterable",
    "ndim",
    "printoptions",
    "set_printoptions",
    "shape",
    "size",
]


class NamespaceInfo:
    """What the Array API standard lets a program ask about a library."""

    def capabilities(self) -> dict[str, Any]:
        """Which optional parts of the standard are there."""
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": arguments.MOST_AXES,
        }

    def default_device(self) -> Device:
        """Where new arrays go."""
        return device_table.device(None)

    def devices(self) -> tuple[Device, ...]:
        """Every device that can be used."""
        return tuple(device_table.devices())

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        """The dtypes that Python numbers and indices get, which are the same on every device."""
        device_table.device(device)
        return {
            "real floating": dt.float64,
            "complex floating": dt.complex128,
            "integral": dt.int64,
            "indexing": dt.int64,
        }

    def dtypes(self, *, device: DeviceLike = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes that `device` can compute with, by name. It lists no half precision."""
        has_float64 = arguments.engine_of(device).limits.float64
        absent = dt.HALVES if has_float64 else (*dt.HALVES, dt.float64, dt.complex128)
        return {d.name: d for d in dt.ALL if d not in absent and (kind is None or isdtype(d, kind))}


__array_namespace_info__ = NamespaceInfo


def _described(a: Any) -> Any:
    """Something with the shape and dtype of `a`. Host data stays on the host."""
    return creation.operand("shape", a) if creation.holds_arrays(a) else np.asarray(a)


def shape(a: Any) -> Shape:
    """The extent of each axis."""
    return _described(a).shape


def ndim(a: Any) -> int:
    """The number of axes."""
    return len(shape(a))


def size(a: Any, axis: Axes = None) -> int:
    """The number of elements, or their number along `axis`."""
    extents = shape(a)
    return math.prod(extents[i] for i in arguments.as_axes("size", axis, len(extents)))


def isscalar(element: Any) -> bool:
    """Whether it is a number or a string, or a 0-d array that stands where NumPy would give a scalar."""
    return element._mode in SCALARS if isinstance(element, Array) else np.isscalar(element)


def iscomplexobj(x: Any) -> bool:
    """Whether the dtype is complex."""
    return _described(x).dtype.kind == "c"


def isrealobj(x: Any) -> bool:
    """Whether the dtype is not complex."""
    return not iscomplexobj(x)
