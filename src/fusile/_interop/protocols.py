"""The methods through which other libraries talk to an array."""

from __future__ import annotations

from typing import Any

from fusile._core.array import attach
from fusile._exchange import cuda_interface, dlpack
from fusile._interop import dask_chunks, dispatch, pickling


@attach
class Protocols:
    __array_ufunc__, __array_function__ = dispatch.call_ufunc, dispatch.call_function
    __dlpack__, __dlpack_device__ = dlpack.export, dlpack.device_of
    __cuda_array_interface__ = property(cuda_interface.describe)
    __reduce_ex__ = pickling.reduce
    __dask_tokenize__ = dask_chunks.tokenize

    def __copy__(self: Any) -> Any:
        return self.copy()

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        return self.__copy__()

    def __sizeof__(self: Any) -> int:
        """It counts the elements, so that Dask can weigh a chunk."""
        return object.__sizeof__(self) + self.nbytes
