"""The methods through which other libraries talk to an array."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any, SupportsIndex

from fusile._core.array import attach
from fusile._exchange import cuda_interface, dlpack
from fusile._interop import dask_chunks, dispatch, pickling


@attach
class Protocols:
    def __array_ufunc__(self: Any, ufunc: Any, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch.call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self: Any, func: Any, types: Collection[type], args: Any, kwargs: Any) -> Any:
        return dispatch.call_function(self, func, types, args, kwargs)

    def __dlpack__(
        self: Any,
        /,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule, for another library's `from_dlpack`."""
        return dlpack.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        """DLPack's code for the kind of device, and the device's number."""
        return dlpack.device_of(self)

    @property
    def __cuda_array_interface__(self: Any) -> dict[str, Any]:
        """Version 3 of the CUDA array interface. Only arrays on a CUDA device have it."""
        return cuda_interface.describe(self)

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> tuple[Any, ...]:
        return pickling.reduce(self, int(protocol))

    def __copy__(self: Any) -> Any:
        return self.copy()

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        return self.__copy__()

    def __dask_tokenize__(self: Any) -> Hashable:
        return dask_chunks.tokenize(self)

    def __sizeof__(self: Any) -> int:
        """It counts the elements, so that Dask can weigh a chunk."""
        return object.__sizeof__(self) + self.nbytes
