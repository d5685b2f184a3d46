"""`numpy.typing`, for annotations. `NDArray[fs.float32]` is `fs.Array`, whose type has no dtype."""

from types import GenericAlias as _GenericAlias
from typing import Any as _Any
from typing import TypeVar as _TypeVar

from numpy.typing import ArrayLike, DTypeLike

from fusile._core.array import Array as _Array

__all__ = ["ArrayLike", "DTypeLike", "NDArray"]

_Scalar = _TypeVar("_Scalar")

NDArray: _Any = _GenericAlias(_Array, (_Any, _Scalar))
