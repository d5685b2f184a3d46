"""Running pending work, and moving arrays between the host and the devices."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusile import _dtypes as dt
from fusile import _runtime, _trees, tree
from fusile._array import arguments, creation, recording
from fusile._array.arguments import DeviceLike
from fusile._array.array import Array, own
from fusile._dtypes import DType
from fusile._fusion._warm import configure, nodes_of
from fusile._fusion.evaluation import check_dtype, evaluate, locate, pending, through_copies
from fusile._fusion.graph import Constant, View, as_view, base_of, lock, stored
from fusile._fusion.layout import Shape, is_contiguous
from fusile._fusion.operations import cast
from fusile._runtime import Engine, Memory
from fusile._runtime._native import wait_if_idle
from fusile._runtime.transfers import Download

__all__ = ["cpu", "eval", "gpu", "synchronize", "to_device", "to_numpy"]

Host: TypeAlias = np.ndarray[Any, Any]

#: A larger tree is downloaded an array at a time, since a copy under way takes pinned memory.
MOST_BYTES_UNDER_WAY = 16 << 20


def eval(*trees: Any) -> None:
    """Launches the pending work of every array in the trees, and returns without waiting for it."""
    evaluate(nodes_of(trees))


def synchronize(*trees: Any) -> None:
    """Launches the pending work of the trees, and waits for it and for the current stream."""
    if trees or not wait_if_idle():
        _runtime.wait(launched(trees))


def launched(trees: tuple[Any, ...]) -> list[Memory]:
    nodes = nodes_of(trees)
    evaluate(nodes)
    return [node.memory for node in nodes if node.memory is not None]


configure(leaves=tree.leaves)


# To the host


class Arrival(NamedTuple):
    """An array's elements on their way to the host."""

    download: Download
    dtype: DType
    shape: Shape

    def result(self) -> Host:
        return self.download.result().view(self.dtype).reshape(self.shape)

    async def result_later(self) -> Host:
        return (await self.download.result_later()).view(self.dtype).reshape(self.shape)


def start_downloads(arrays: Sequence[Array]) -> list[Arrival]:
    """Launches what makes each array contiguous in memory, and its copy to the host."""
    arrivals = []
    with lock:  # a pending copy is read from its source, which no thread may write meanwhile
        views = [_contiguous(x) for x in arrays]
        evaluate([view.base for view in views])
        for view in views:
            memory, size, itemsize = view.base.memory, math.prod(view.shape), view.dtype.itemsize
            assert memory is not None
            download = Download(memory, view.offset * itemsize if size else 0, size * itemsize)
            arrivals.append(Arrival(download, view.dtype, view.shape))
    return arrivals


def _contiguous(x: Array) -> View:
    view = as_view(x._value)
    source = through_copies(view)
    if source.base.memory is not None and is_contiguous(source.shape, source.strides):
        return source
    return view if is_contiguous(view.shape, view.strides) else as_view(recording.detached(x)._value)


def peek(x: Array, what: str) -> Host:
    """The values on the host, for a purpose that has no gradient anyway."""
    _runtime.implicit_transfer(what)
    return start_downloads([x])[0].result()


def read(x: Array, what: str) -> Host:
    """The values on the host, where the user did not call `to_numpy`."""
    recording.refuse_tracked(x, what)
    return peek(x, what)


def arrays_to_download(values: Any) -> list[Array]:
    """The distinct arrays of a tree."""
    arrays = {id(leaf): leaf for leaf in tree.leaves(values) if type(leaf) is Array}
    for x in arrays.values():
        recording.refuse_tracked(x, "to_numpy")
    return list(arrays.values())


def to_numpy(tree_: Any, /) -> Any:
    """The tree with each array copied to a NumPy array. Waits for the device."""
    arrays = arrays_to_download(tree_)
    batches = [arrays]
    if len(arrays) > 1 and sum(x.nbytes for x in arrays) > MOST_BYTES_UNDER_WAY:
        locate([x._value for x in arrays])  # together, so that they can share kernels
        batches = [[x] for x in arrays]
    hosts = {}
    for batch in batches:
        for x, arrival in zip(batch, start_downloads(batch), strict=True):
            hosts[id(x)] = arrival.result()
    return tree.map(lambda leaf: hosts.get(id(leaf), leaf), tree_)


# To a device


def upload(host: Host, engine: Engine) -> Array:
    dtype = dt.canonical(host.dtype)
    check_dtype(engine, dtype)
    if not host.shape:  # one number travels as an argument of whichever kernel reads it
        return own(pending(engine, cast(dtype), (Constant(host.item(), dtype),), dtype, ()))
    return own(stored(engine.upload(host), dtype, host.shape))


def move(x: Array, engine: Engine) -> Array:
    source = x._value.engine
    if source is engine:
        return x
    check_dtype(engine, x.dtype)
    node = base_of((x if x._base is None else recording.detached(x))._value)
    evaluate([node])
    assert node.memory is not None
    result = own(stored(engine.fetch(node.memory), x.dtype, x.shape))
    if recording.is_tracked(x):
        recording.record(result, [x], lambda g, wanted: [move(g, source)])
    return result


def to_device(tree_: Any, device: DeviceLike, /, dtype: Any = None) -> Any:
    """The tree with each array, NumPy's included, on `device`. `dtype` converts the floating ones.

    An array that appears twice moves once and stays shared. A model's buffers keep at least float32.
    """
    engine = arguments.engine_of(device)
    dtype = None if dtype is None else dt.canonical(dtype)
    walked = _trees.walk(tree_)
    _trees.refuse_hidden("to_device", walked, _trees.Use.KEEP)
    roles = walked.roles() if dtype is not None and dtype in dt.HALVES else {}

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, Array | np.ndarray) or leaf.dtype.kind in "OSUMm":
            return leaf
        converts = dtype is not None and dt.kind(dt.canonical(leaf.dtype)) == "f"
        target = dt.float32 if roles.get(id(leaf)) is _trees.Role.BUFFER else dtype
        return creation.asarray(leaf, target if converts else None, device=engine.device)

    return _trees.mapped(place, walked)


def gpu(tree_: Any, /, dtype: Any = None) -> Any:
    """`to_device` for the GPU. Where there is none it warns once, and uses the default device."""
    device = _runtime.device(None)
    if not device._engine.limits.gpu:
        device = next((found for found in _runtime.devices() if found._description.gpu), device)
    if not device._engine.limits.gpu:
        _warn_of_no_gpu()
    return to_device(tree_, device, dtype)


def cpu(tree_: Any, /, dtype: Any = None) -> Any:
    """`to_device` for the CPU."""
    return to_device(tree_, "cpu", dtype)


@cache
def _warn_of_no_gpu() -> None:
    fallback = _runtime.device(None)
    message = f"fs.gpu: no GPU was found, so arrays go to {fallback}. `python -m fusile info` says why."
    warnings.warn(message, RuntimeWarning, stacklevel=3)
