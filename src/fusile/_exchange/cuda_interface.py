"""`__cuda_array_interface__`, version 3, both ways. Its strides count bytes."""

from __future__ import annotations

from typing import Any

from fusile import _dtypes as dt
from fusile._core import arguments, filling
from fusile._core.array import Array
from fusile._exchange import memory
from fusile._fusion.layout import is_contiguous
from fusile._runtime.protocol import DeviceType
from fusile._runtime.sharing import DEFAULT_STREAM


def describe(x: Array) -> dict[str, Any]:
    """Version 3 of the CUDA array interface. Only arrays on a CUDA device have it."""
    # Consumers look for the attribute, and try another way if it is missing.
    if x._value.engine.backend.dlpack_type is not DeviceType.CUDA:
        raise AttributeError(f"an array on {x.device} has no __cuda_array_interface__")
    if x.dtype is dt.bfloat16:
        raise AttributeError("__cuda_array_interface__ has no code for bfloat16. Use from_dlpack.")
    region = memory.lend(x, "__cuda_array_interface__", DEFAULT_STREAM)
    return {
        "version": 3,
        "shape": x.shape,
        "typestr": x.dtype.str,
        "data": (region.address, region.read_only),
        "strides": None if is_contiguous(x.shape, region.strides) else x.strides,
        "stream": DEFAULT_STREAM,
    }


def import_array(x: Any) -> Array | None:
    interface = getattr(x, "__cuda_array_interface__", None)
    if interface is None:
        return None
    dtype, shape = dt.canonical(interface["typestr"]), tuple(interface["shape"])
    strides, stream = interface.get("strides") or (), interface.get("stream")
    if interface.get("mask") is not None:
        raise BufferError("asarray: a masked CUDA array cannot be shared. Fill it first.")
    if interface["typestr"].startswith(">") or any(stride % dtype.itemsize for stride in strides):
        raise BufferError(
            f"asarray: cannot share {interface['typestr']} with strides {strides}. Copy it first."
        )
    if stream == 0:
        raise ValueError("asarray: 0 names no stream in __cuda_array_interface__. The default stream is 1.")

    engine = arguments.engine_of("cuda")
    if 0 in shape:
        return filling.empty(engine, shape, dtype)
    address, read_only = interface["data"]
    foreign = engine.backend.foreign_streams
    assert foreign
    engine = arguments.engine_of(f"cuda:{foreign.device_holding(address)}")
    steps = memory.strides_or_dense(shape, tuple(stride // dtype.itemsize for stride in strides))
    return memory.borrow(engine, memory.Region(address, dtype, shape, steps, read_only), x, stream, False)
