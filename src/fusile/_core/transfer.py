"""Running pending work, and copying arrays to and from the host."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from fusile import _dtypes as dt
from fusile import _runtime, tree
from fusile._core import taping
from fusile._core.array import SCALARS, Array, own
from fusile._core.host_data import Host
from fusile._core.shortcuts import shortcut
from fusile._dtypes import DType
from fusile._fusion import members
from fusile._fusion.evaluation import check_dtype, evaluate, locate, pending, pending_copy, through_copies
from fusile._fusion.graph import Constant, Node, View, as_view, base_of, lock, stored
from fusile._fusion.layout import Shape, is_contiguous
from fusile._fusion.operations import cast
from fusile._native import download_at_hand, launch, launched, upload_at_hand, wait_if_idle
from fusile._runtime import Engine, Memory, transfers
from fusile._runtime.streams import hand_over
from fusile._runtime.transfers import Download

__all__ = ["eval", "synchronize", "to_numpy"]


#: A larger tree is downloaded an array at a time, since a copy under way takes pinned memory.
MOST_BYTES_UNDER_WAY = 16 << 20

_INSTEAD_OF_READING = "Write fs.where in place of `if`, and fs.while_loop in place of `while`, or return it."


@shortcut("launch")
def eval(*trees: Any) -> None:
    """Launches the pending work of every array in the trees, and returns without waiting for it."""
    launch(*trees)


def synchronize(*trees: Any) -> None:
    """Launches the pending work of the trees, and waits for it and for the current stream."""
    if trees or not wait_if_idle():
        _runtime.wait(launched(trees))


# To the host


class Arrival(NamedTuple):
    """The elements of some arrays on their way to the host."""

    download: Download
    forms: list[tuple[DType, Shape]]

    def results(self) -> list[Host]:
        return self._formed(self.download.results())

    async def results_later(self) -> list[Host]:
        return self._formed(await self.download.results_later())

    def _formed(self, copies: list[Host]) -> list[Host]:
        return [x.view(dtype).reshape(shape) for x, (dtype, shape) in zip(copies, self.forms, strict=True)]


def start_download(arrays: Sequence[Array]) -> Arrival:
    """Launches what makes each array contiguous in memory, and its copy to the host."""
    # A pending copy is read from its source, which no thread may write meanwhile.
    return lock.restartably(_start_download, arrays)


def _start_download(arrays: Sequence[Array]) -> Arrival:
    views = [_contiguous(x) for x in arrays]
    evaluate([view.base for view in views])
    return Arrival(Download(*map(_span, views)), [(view.dtype, view.shape) for view in views])


class LateArrival:
    """`start_download` for an event loop that cannot wait for memory. Another thread launches the rest."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        is_stored = [_is_dense_in_memory(through_copies(x._value)) for x in arrays]
        self._early = lock.attempt(start_download, list(compress(arrays, is_stored)))
        self._is_early = is_stored if self._early else [False] * len(arrays)
        late = [x for x, is_early in zip(arrays, self._is_early, strict=True) if not is_early]
        snapshots = [snapshot(x) for x in late]
        dense = [x for x in late if is_contiguous(x.shape, as_view(x._value).strides)]

        def start() -> Arrival:
            launch(*dense)  # their snapshots then take no memory, unless they have been written
            return start_download(snapshots)

        self._late = hand_over(start)

    async def results_later(self) -> list[Host]:
        late = iter(await (await self._late.result_later()).results_later())
        early = iter(await self._early.results_later() if self._early else ())
        return [next(early if is_early else late) for is_early in self._is_early]


def snapshot(x: Array) -> Array:
    """A pending copy that does not count towards the bounds on graphs, so that making it launches nothing."""
    value = x._value
    if base_of(value).exposed or not x.size:  # neither can stay pending
        return own(pending_copy(value))
    return own(Node(value.engine, cast(x.dtype), (value,), x.dtype, x.shape))


def _is_dense_in_memory(view: View) -> bool:
    return view.base.memory is not None and is_contiguous(view.shape, view.strides)


def _span(view: View) -> tuple[Memory, int, int]:
    memory, size, itemsize = view.base.memory, math.prod(view.shape), view.dtype.itemsize
    assert memory is not None
    return memory, view.offset * itemsize if size else 0, size * itemsize


def _contiguous(x: Array) -> View:
    view = as_view(x._value)
    members.refuse(view.base, "reading a value", _INSTEAD_OF_READING)
    source = through_copies(view)
    if _is_dense_in_memory(source):
        return source
    return view if is_contiguous(view.shape, view.strides) else as_view(taping.detached(x)._value)


def _download(x: Array) -> Host:
    if (started := download_at_hand(x)) is None:
        return start_download([x]).results()[0]
    fence, pinned = started
    fence.wait()
    return pinned.copy()


def peek(x: Array, what: str) -> Host:
    """The values on the host, for a purpose that has no gradient anyway."""
    _runtime.implicit_transfer(what)
    return _download(x)


def read(x: Array, what: str) -> Host:
    """The values on the host, where the user did not call `to_numpy`."""
    taping.refuse_tracked(x, what)
    return peek(x, what)


def read_all(values: Any, what: str) -> Any:
    """`read` of each array in nested tuples, lists and dicts. One that stands for a scalar becomes that."""
    if type(values) is Array:
        return read(values, what)[() if values._mode in SCALARS else ...]
    if type(values) is dict:
        return {key: read_all(value, what) for key, value in values.items()}
    return type(values)(read_all(x, what) for x in values) if type(values) in (tuple, list) else values


def arrays_to_download(values: Any) -> list[Array]:
    """The distinct arrays of a tree."""
    arrays = {id(leaf): leaf for leaf in tree.leaves(values) if type(leaf) is Array}
    for x in arrays.values():
        taping.refuse_tracked(x, "to_numpy")
    return list(arrays.values())


def to_numpy(tree_: Any, /) -> Any:
    """The tree with each array copied to a NumPy array. Waits for the device."""
    if type(tree_) is Array:  # the usual case needs no walk
        taping.refuse_tracked(tree_, "to_numpy")
        return _download(tree_)
    arrays = arrays_to_download(tree_)
    batches = [arrays]
    if len(arrays) > 1 and sum(x.nbytes for x in arrays) > MOST_BYTES_UNDER_WAY:
        locate([x._value for x in arrays])  # together, so that they can share kernels
        batches = [[x] for x in arrays]
    hosts: dict[int, Host] = {}
    for batch in batches:
        hosts.update(zip(map(id, batch), start_download(batch).results(), strict=True))
    return tree.map(lambda leaf: hosts.get(id(leaf), leaf), tree_)


# To a device


def upload(host: Host, engine: Engine) -> Array:
    if (x := upload_at_hand(host, engine)) is not None:
        return x
    dtype = _dtype_on(engine, host)
    if not host.shape:  # one number travels as an argument of whichever kernel reads it
        return own(pending(engine, cast(dtype), (Constant(host.item(), dtype),), dtype, ()))
    return own(stored(engine.upload(host), dtype, host.shape))


def start_upload(host: Host, engine: Engine) -> Coroutine[Any, Any, Array]:
    """`upload` for an event loop. It takes the snapshot now."""
    if not host.shape:
        return ready(upload(host, engine))
    if (x := lock.attempt(partial(upload_at_hand, host), engine)) is not None:
        return ready(x)
    dtype = _dtype_on(engine, host)
    return _stored_later(transfers.start_upload(engine, host.astype(dtype, copy=False)), dtype, host.shape)


def _dtype_on(engine: Engine, host: Host) -> DType:
    dtype = dt.canonical(host.dtype)
    check_dtype(engine, dtype)
    return dtype


async def ready(x: Array) -> Array:
    return x


async def _stored_later(finish: Callable[[], Awaitable[Memory]], dtype: DType, shape: Shape) -> Array:
    return own(stored(await finish(), dtype, shape))
