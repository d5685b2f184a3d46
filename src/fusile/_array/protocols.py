"""The methods through which other libraries talk to an array. `_interop` fills in the hooks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from typing import Any, SupportsIndex

hooks: dict[str, Callable[..., Any]] = {}


class Protocols:
    __slots__ = ()

    def __array_ufunc__(self, ufunc: Any, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        return hooks["ufunc"](ufunc, method, inputs, kwargs)

    def __array_function__(self, func: Any, types: Collection[type], args: Any, kwargs: Any) -> Any:
        return hooks["function"](self, func, types, args, kwargs)

    def __dlpack__(
        self,
        /,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule, for another library's `from_dlpack`."""
        return hooks["dlpack"](self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        """DLPack's code for the kind of device, and the device's number."""
        return hooks["dlpack_device"](self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Version 3 of the CUDA array interface. Only arrays on a CUDA device have it."""
        return hooks["cuda_interface"](self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return hooks["pickle"](self, int(protocol))

    def __copy__(self: Any) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.__copy__()

    def __dask_tokenize__(self) -> Hashable:
        return hooks["dask_token"](self)

    def __sizeof__(self: Any) -> int:
        """It counts the elements, so that Dask can weigh a chunk."""
        return object.__sizeof__(self) + self.nbytes
