"""DLPack 1, both ways. The capsules themselves are the C extension's."""

from __future__ import annotations

from typing import Any, NamedTuple

from fusile import _dtypes as dt
from fusile import _native
from fusile._backends import device_table
from fusile._core import arguments, host_data, taping
from fusile._core.arguments import DeviceLike
from fusile._core.array import Array
from fusile._exchange import memory
from fusile._fusion.layout import Shape
from fusile._primitives.move import move
from fusile._runtime.protocol import DeviceType
from fusile._runtime.sharing import DEFAULT_STREAM

VERSION = (1, 0)
READ_ONLY, COPIED = 1, 2
NO_ORDER = -1


class Tensor(NamedTuple):
    address: int
    device: tuple[int, int]
    dtype: tuple[int, int, int]  #: the code of its kind, its bits and its lanes
    shape: Shape
    strides: Shape
    flags: int


HOST = (DeviceType.CPU, 0)
_KINDS = {
    DeviceType.CPU: "cpu",
    DeviceType.CUDA_HOST: "cpu",
    DeviceType.CUDA: "cuda",
    DeviceType.CUDA_MANAGED: "cuda",
}
_KIND_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_CODES = {d: (4 if d is dt.bfloat16 else _KIND_CODES[dt.kind(d)], 8 * d.itemsize, 1) for d in dt.ALL}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Array:
    """Another library's array, on the same memory and so on the same device.

    Another `device` takes a copy. `copy=True` always makes one, and with `copy=False` it is a `BufferError`.
    """
    host_data.refuse_mask("from_dlpack", x)
    found = x[...] if type(x) is Array else _borrow(x, may_copy=copy is not False)
    if device is not None and device_table.device(device) is not found.device:
        if copy is False:
            raise BufferError(f"from_dlpack: going from {found.device} to {device} needs a copy")
        return move(found, arguments.engine_of(device))
    return found.copy() if copy else found


def import_from_gpu(x: Any) -> Array | None:
    """For `asarray`, which takes a snapshot of host data rather than share it."""
    try:
        on_gpu = hasattr(x, "__dlpack_device__") and _KINDS.get(x.__dlpack_device__()[0]) == "cuda"
    except (BufferError, TypeError):  # it cannot be shared at all, as an Arrow array with gaps cannot
        return None
    return _borrow(x, may_copy=False) if on_gpu else None


def _borrow(x: Any, may_copy: bool) -> Array:
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: a {type(x).__name__} has no __dlpack__ method. Use fs.asarray.")
    kind = _KINDS.get(x.__dlpack_device__()[0])
    if kind is None:
        capsule = x.__dlpack__(max_version=VERSION, dl_device=HOST, copy=None if may_copy else False)
    else:
        # Every use of shared memory follows the default stream, so that is the one to make ready.
        stream = {"stream": DEFAULT_STREAM} if kind == "cuda" else {}
        try:
            capsule = x.__dlpack__(**stream, max_version=VERSION, copy=None if may_copy else False)
        except TypeError:  # a producer from before DLPack 1
            capsule = x.__dlpack__(**stream)
    owner, fields = _native.import_tensor(capsule)
    tensor = Tensor(*fields)
    if tensor.dtype not in _DTYPES:
        raise BufferError(f"from_dlpack: no dtype of Fusile's has the code, bits and lanes {tensor.dtype}")
    device_type, number = tensor.device
    engine = arguments.engine_of(f"cuda:{number}" if _KINDS[DeviceType(device_type)] == "cuda" else "cpu")
    dtype = _DTYPES[tensor.dtype]
    strides = memory.strides_or_dense(tensor.shape, tuple(_signed(s, dtype.itemsize) for s in tensor.strides))
    read_only = bool(tensor.flags & READ_ONLY)
    region = memory.Region(tensor.address, dtype, tensor.shape, strides, read_only)
    return memory.borrow(engine, region, owner, None, may_copy)


def _signed(stride: int, itemsize: int) -> int:
    """CuPy divides a negative byte stride as if it were unsigned, which works out only modulo 2**64."""
    return ((stride * itemsize + 2**63) % 2**64 - 2**63) // itemsize


def device_of(x: Array) -> tuple[DeviceType, int]:
    """DLPack's code for the kind of device, and the device's number."""
    return x._value.engine.backend.dlpack_type, x.device._index


def export(
    x: Array,
    /,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A DLPack capsule, for another library's `from_dlpack`."""
    taping.refuse_tracked(x, "__dlpack__")
    target = device_of(x) if dl_device is None else tuple(dl_device)
    if target[0] not in (DeviceType.CPU, DeviceType.CUDA):
        raise BufferError(
            f"__dlpack__: only CPU and CUDA memory can be shared, and this array is on {x.device}. "
            'Ask for a copy, as in numpy.from_dlpack(x, device="cpu").'
        )
    on_cuda = target[0] == DeviceType.CUDA
    consumer = _consumer_stream(stream, on_cuda)
    versioned = max_version is not None and max_version[0] >= VERSION[0]

    if target != device_of(x):
        if copy is False:
            raise BufferError(f"__dlpack__: going from {x.device} to the device {target} needs a copy")
        lent = move(x, arguments.engine_of(f"cuda:{target[1]}" if on_cuda else "cpu"))
    elif memory.is_read_only(x) and not versioned:
        if copy is False:
            raise BufferError("__dlpack__: the array is read-only, which takes DLPack 1 or a copy to respect")
        lent = x.copy()
    else:
        # A negative stride makes PyTorch abort the process, so it goes only to those who insist.
        lent = x.copy() if copy or (copy is None and min(x.strides, default=0) < 0) else x

    region = memory.lend(lent, "__dlpack__", consumer)
    flags = READ_ONLY * region.read_only | COPIED * (lent is not x)
    tensor = Tensor(region.address, device_of(lent), _CODES[x.dtype], x.shape, region.strides, flags)
    return _native.export_tensor(lent, tensor, versioned)


def _consumer_stream(stream: int | None, on_cuda: bool) -> int | None:
    """The CUDA stream to make wait, or None if there is none or it is not known."""
    if stream is None:
        return DEFAULT_STREAM if on_cuda else None
    if not on_cuda:
        raise ValueError(f"__dlpack__: the CPU has no streams, so stream must be None, not {stream!r}")
    if not isinstance(stream, int):
        raise TypeError(f"__dlpack__: stream is an integer or None, not {stream!r}")
    if stream == 0 or stream < NO_ORDER:
        raise ValueError(f"__dlpack__: {stream} names no stream. The default stream is 1, or None.")
    return None if stream == NO_ORDER else stream
