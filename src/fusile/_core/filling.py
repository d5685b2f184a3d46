"""New arrays that read no others. A filled or counting one is pending, and takes no memory until it must."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusile._core.array import Array, own
from fusile._dtypes import DType
from fusile._fusion.evaluation import pending
from fusile._fusion.graph import Constant, stored
from fusile._fusion.layout import Shape
from fusile._fusion.operations import Special, cast
from fusile._runtime import Engine


def empty(engine: Engine, shape: Shape, dtype: DType) -> Array:
    return own(stored(engine.allocate(math.prod(shape) * dtype.itemsize), dtype, shape))


def full(engine: Engine, shape: Shape, dtype: DType, number: Any) -> Array:
    return own(pending(engine, cast(dtype), (constant(number, dtype),), dtype, shape))


def iota(engine: Engine, shape: Shape, dtype: DType) -> Array:
    """Each element is its own position in C order."""
    return own(pending(engine, Special.IOTA, (), dtype, shape))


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
