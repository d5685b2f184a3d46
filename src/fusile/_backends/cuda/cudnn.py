"""cuDNN's graph API: describing a computation, making a plan for it, and running that.

It is called through ctypes, which lets go of the GIL. NVIDIA's Python front end keeps it while a plan is
made, which stops an event loop for most of a second, and imports PyTorch wherever that is installed.
The numbers are those of `cudnn_graph.h`.
"""

from __future__ import annotations

import ctypes
import enum
import math
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from ctypes import byref, c_bool, c_float, c_int, c_int64, c_void_p
from functools import cache, lru_cache
from typing import Any, NamedTuple

from fusile import _dtypes as dt
from fusile._backends.cuda.driver import loading
from fusile._dtypes import DType
from fusile._errors import DeviceError, OutOfMemoryError
from fusile._native import CudnnPlan
from fusile._runtime.protocol import ROW_ALIGNMENT, Strided

DATA_TYPES = {dt.float32: 0, dt.float16: 2, dt.int32: 4, dt.bfloat16: 9, dt.bool_: 11}
POINTWISE_MODES = {
    "+": 0,
    "*": 1,
    "/": 6,
    "-": 9,
    "exp": 13,
    "log": 15,
    ">=": 303,
    "index": 501,
    "where": 601,
}
REDUCTION_MODES = {"sum": 0, "max": 3}
CROSS_CORRELATION = 1
BEST_GUESSES, FALLBACKS = 3, 2
ALLOCATION_FAILED = 4003, 4004
MOST_CHOICES, MOST_NOTES, MOST_ADDRESSES = 64, 16, 64


class Note(enum.IntEnum):
    """What a kernel may do to the numbers."""

    TENSOR_CORES, ROUNDS_INPUTS, ROUNDS_SUMS, FOURIER, UNREPEATABLE, WINOGRAD = range(6)


#: The types of attributes: cuDNN's number for each, and what holds a value.
HANDLE, DATA_TYPE, BOOLEAN = (0, c_void_p), (1, c_int), (2, c_bool)
INTEGER, FLOAT = (3, c_int64), (4, c_float)
POINTER, CONVOLUTION_MODE, HEURISTIC_MODE, NOTE = (6, c_void_p), (7, c_int), (8, c_int), (11, c_int)
POINTWISE_MODE, DESCRIPTOR, REDUCTION_MODE = (14, c_int), (15, c_void_p), (18, c_int)


def _convolution_step(first: int, *tensors: str) -> dict[str, Any]:
    fields = {"alpha": FLOAT, "beta": FLOAT} | dict.fromkeys(("how", *tensors), DESCRIPTOR)
    return {name: (first + place, kind) for place, (name, kind) in enumerate(fields.items())}


def _parts(**numbers: int) -> dict[str, Any]:
    return {name: (number, DESCRIPTOR) for name, number in numbers.items()}


#: For each kind of descriptor its number, and the number and the type of each attribute.
KINDS: dict[str, tuple[int, dict[str, Any]]] = {
    "tensor": (17, {
        "alignment": (900, INTEGER), "dtype": (901, DATA_TYPE), "shape": (902, INTEGER),
        "strides": (903, INTEGER), "number": (906, INTEGER), "virtual": (907, BOOLEAN),
        "on_host": (908, BOOLEAN),
    }),
    "pointwise": (0, {"mode": (0, POINTWISE_MODE), "dtype": (1, DATA_TYPE), "axis": (9, INTEGER)}),
    "pointwise step": (13, _parts(how=750, a=751, b=752, out=753, c=758)),
    "product": (18, {"dtype": (1500, DATA_TYPE)}),
    "product step": (19, _parts(a=1520, b=1521, out=1522, how=1523)),
    "reduction": (21, {"mode": (1600, REDUCTION_MODE), "dtype": (1601, DATA_TYPE)}),
    "reduction step": (22, _parts(a=1610, out=1611, how=1612)),
    "reshape step": (31, _parts(a=2200, out=2201)),
    "convolution": (1, {
        "dtype": (100, DATA_TYPE), "mode": (101, CONVOLUTION_MODE), "dilation": (102, INTEGER),
        "stride": (103, INTEGER), "after": (104, INTEGER), "before": (105, INTEGER), "rank": (106, INTEGER),
    }),
    "output step": (10, _convolution_step(700, "filters", "images", "output")),
    "images step": (12, _convolution_step(706, "filters", "images", "output")),
    "filters step": (11, _convolution_step(712, "filters", "images", "output")),
    "graph": (15, {"handle": (800, HANDLE), "steps": (801, DESCRIPTOR)}),
    "heuristics": (4, {"mode": (200, HEURISTIC_MODE), **_parts(graph=201, choices=202)}),
    "choice": (3, _parts(engine=300)),
    "engine": (2, {"notes": (1303, NOTE)}),
    "plan": (5, {"handle": (400, HANDLE), "workspace": (402, INTEGER), **_parts(choice=401)}),
    "addresses": (16, {
        "numbers": (1000, INTEGER), "addresses": (1001, POINTER), "workspace": (1003, POINTER),
    }),
}  # fmt: skip


@cache
def library() -> ctypes.CDLL:
    # It looks for the first two by name, and so finds those that are loaded.
    with loading("NVRTC"), loading("cuBLAS"), loading("cuDNN") as path:
        cudnn = ctypes.CDLL(path)
    cudnn.cudnnBackendSetAttribute.argtypes = c_void_p, c_int, c_int, c_int64, c_void_p
    cudnn.cudnnBackendGetAttribute.argtypes = c_void_p, c_int, c_int, c_int64, c_void_p, c_void_p
    cudnn.cudnnSetStream.argtypes = c_void_p, c_void_p
    return cudnn


def check(status: int) -> None:
    if status:
        reason = ctypes.create_string_buffer(1024)
        library().cudnnGetLastErrorString(reason, ctypes.c_size_t(len(reason)))
        kind = OutOfMemoryError if status in ALLOCATION_FAILED else DeviceError
        raise kind(f"cuDNN failed with status {status}: {reason.value.decode(errors='replace')}")


class Descriptor(c_void_p):
    """With attributes it is finished. Without any it is for cuDNN to fill."""

    def __init__(self, kind: str, **attributes: Any) -> None:
        cudnn, (number, self._fields) = library(), KINDS[kind]
        self._attributes = attributes  # cuDNN may point to the descriptors among them
        self._destroy = cudnn.cudnnBackendDestroyDescriptor
        check(cudnn.cudnnBackendCreateDescriptor(number, byref(self)))
        for name, value in attributes.items():
            attribute, (type_number, c_type) = self._fields[name]
            values = value if isinstance(value, tuple | list) else [value]
            array = (c_type * len(values))(*values)
            check(cudnn.cudnnBackendSetAttribute(self, attribute, type_number, len(values), array))
        if attributes:
            check(cudnn.cudnnBackendFinalize(self))

    def __del__(self) -> None:
        if self.value:
            self._destroy(self)

    def get(self, name: str, places: Sequence[Any]) -> list[Any]:
        """The values of an attribute, as many as fit in `places`: zeros, or descriptors to fill."""
        attribute, (type_number, c_type) = self._fields[name]
        array, count = (c_type * len(places))(*places), c_int64()
        check(
            library().cudnnBackendGetAttribute(self, attribute, type_number, len(places), byref(count), array)
        )
        return list((places if isinstance(places[0], Descriptor) else array)[: count.value])


class Tensor(NamedTuple):
    descriptor: Descriptor
    layout: Strided


def dense(dtype: DType, shape: Sequence[int]) -> Strided:
    return Strided(dtype, tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def transposed(x: Strided) -> Strided:
    (*batch, m, n), (*steps, down, across) = x.shape, x.strides
    return Strided(x.dtype, (*batch, n, m), (*steps, across, down))


class Graph:
    """Steps that compute in float32. A result that is given no tensor to go to is never stored."""

    def __init__(self) -> None:
        self.steps: list[Descriptor] = []
        self.operands: list[int] = []
        self.constants: dict[int, c_float] = {}
        self._count = 0

    def _tensor(self, x: Strided, **flags: bool) -> Tensor:
        self._count += 1
        layout = {"dtype": DATA_TYPES[x.dtype], "shape": x.shape, "strides": x.strides}
        return Tensor(Descriptor("tensor", number=self._count, alignment=ROW_ALIGNMENT, **layout, **flags), x)

    def operand(self, x: Strided) -> Tensor:
        self.operands.append(self._count + 1)
        return self._tensor(x)

    def constant(self, value: float) -> Tensor:
        self.constants[self._count + 1] = c_float(value)
        return self._tensor(dense(dt.float32, (1, 1, 1, 1)), on_host=True)

    def addresses(self, workspace: int, *operands: int) -> Descriptor:
        """What a run is given. The operands come in the order in which they were added."""
        addresses = [*operands, *map(ctypes.addressof, self.constants.values())]
        numbers = [*self.operands, *self.constants]
        assert len(addresses) == len(numbers)
        return Descriptor("addresses", numbers=numbers, addresses=addresses, workspace=workspace)

    def _step(self, kind: str, out: Tensor | Strided, *operands: Tensor, **how: Any) -> Tensor:
        out = out if isinstance(out, Tensor) else self._tensor(out, virtual=True)
        parts = {name: x.descriptor for name, x in zip("abc", operands, strict=False)}
        if how:
            parts["how"] = Descriptor(kind, **how)
        self.steps.append(Descriptor(f"{kind} step", out=out.descriptor, **parts))
        return out

    def map(self, mode: str, *operands: Tensor, out: Tensor | DType = dt.float32, **axis: int) -> Tensor:
        """The others broadcast to the first operand. The condition of "where" is the last."""
        result = out if isinstance(out, Tensor) else dense(out, operands[0].layout.shape)
        dtype = DATA_TYPES[dt.bool_ if mode == ">=" else dt.float32]
        return self._step("pointwise", result, *operands, mode=POINTWISE_MODES[mode], dtype=dtype, **axis)

    def product(self, a: Tensor, b: Tensor, out: Tensor | DType = dt.float32) -> Tensor:
        result = out if isinstance(out, Tensor) else dense(out, (*a.layout.shape[:-1], b.layout.shape[-1]))
        return self._step("product", result, a, b, dtype=DATA_TYPES[dt.float32])

    def reduce(self, mode: str, x: Tensor, out: Tensor | None = None) -> Tensor:
        """To the shape of `out`, or else along the last axis."""
        result = out or dense(dt.float32, (*x.layout.shape[:-1], 1))
        return self._step("reduction", result, x, mode=REDUCTION_MODES[mode], dtype=DATA_TYPES[dt.float32])

    def transpose(self, x: Tensor, dtype: DType) -> Tensor:
        return self._step("reshape", transposed(x.layout)._replace(dtype=dtype), x)


class Plan:
    """cuDNN's first choice that works. Timing its choices would give other bits from one process to the next.

    Plans share no kernel cache: with one, cuDNN 9.19 runs attention with the shapes of an earlier plan.
    """

    def __init__(self, handle: c_void_p, graph: Graph, unwanted: Set[Note], preferred: Set[Note]) -> None:
        self._handle, self._steps = handle, Descriptor("graph", handle=handle, steps=graph.steps)
        for choice in self._choices(unwanted, preferred):
            with suppress(DeviceError):
                self._descriptor = Descriptor("plan", handle=handle, choice=choice)
                break
        else:
            raise DeviceError("none of cuDNN's choices works")
        (self.workspace_bytes,) = self._descriptor.get("workspace", [0])
        # Describing them takes as long as the run, and a program keeps using the same few.
        self._addresses = lru_cache(MOST_ADDRESSES)(graph.addresses)
        self._graph = graph

    def hand_to(self, code: CudnnPlan, results: int) -> None:
        """Lets the warm path launch it, for as long as it lives. The last operands are the `results`."""
        operands, constants = self._graph.operands, self._graph.constants
        numbers = [*operands[-results:], *operands[:-results], *constants]
        pointers = self._handle.value or 0, self._descriptor.value or 0
        code.written = (1 << results) - 1
        addresses = list(map(ctypes.addressof, constants.values()))
        code.hold(library()._name, *pointers, self.workspace_bytes, numbers, addresses)

    def _choices(self, unwanted: Set[Note], preferred: Set[Note]) -> Iterator[Descriptor]:
        for mode in BEST_GUESSES, FALLBACKS:
            heuristics = Descriptor("heuristics", graph=self._steps, mode=mode)
            others = []
            for choice in heuristics.get("choices", [Descriptor("choice") for _ in range(MOST_CHOICES)]):
                (engine,) = choice.get("engine", [Descriptor("engine")])
                notes = set(engine.get("notes", [0] * MOST_NOTES))
                if not unwanted.isdisjoint(notes):
                    continue
                if preferred <= notes:
                    yield choice
                else:
                    others.append(choice)
            yield from others

    def run(self, stream: int, workspace: int, *addresses: int) -> None:
        cudnn, given = library(), self._addresses(workspace, *addresses)
        check(
            cudnn.cudnnSetStream(self._handle, stream)
            or cudnn.cudnnBackendExecute(self._handle, self._descriptor, given)
        )


def new_handle() -> c_void_p:
    handle = c_void_p()
    check(library().cudnnCreate(byref(handle)))
    return handle
