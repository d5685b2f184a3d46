"""The waits of Fusile, for asyncio.

Each function launches its work and takes the current stream when it is called, and returns a coroutine that
only waits. So it does not matter which task awaits it, and cancelling ends the wait and not the work.
Where launching would have to wait for memory, another thread does that part.
"""

from __future__ import annotations

import copy
from collections.abc import Coroutine
from functools import partial
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile import _runtime, tree
from fusile._core import arguments, host_data, taping, transfer
from fusile._core.arguments import DeviceLike
from fusile._core.array import Array
from fusile._core.host_data import Host
from fusile._native import download_at_hand, launched
from fusile._numpy import creation
from fusile._runtime import Memory, Stream, submitting
from fusile._runtime.lanes import Fence
from fusile._runtime.streams import hand_over
from fusile._runtime.workers import Job

__all__ = ["asarray", "synchronize", "to_numpy"]


def synchronize(*trees: Any) -> Coroutine[Any, Any, None]:
    """Launches the pending work of the trees. The coroutine waits for it and for the current stream."""
    memories = submitting.attempt(launched, trees) if trees else []
    if memories is not None:
        return _runtime.wait_later(memories)
    launching = hand_over(partial(launched, tuple(tree.leaves(trees))))
    return _wait_once_launched(launching, _runtime.current_stream())


def to_numpy(tree_: Any, /) -> Coroutine[Any, Any, Any]:
    """Starts copying each array of the tree, as it is now. The coroutine gives the tree with NumPy arrays."""
    if type(tree_) is Array:  # the usual case needs no walk
        taping.refuse_tracked(tree_, "to_numpy")
        started = submitting.attempt(download_at_hand, tree_)
        return _copy_later(*started) if started else _only_result(_start_download([tree_]))
    arrays = transfer.arrays_to_download(tree_)
    keys, arrival = list(map(id, arrays)), _start_download(arrays)
    frozen = tree.map(lambda leaf: leaf, tree_)  # the caller may change its containers meanwhile

    async def collect() -> Any:
        hosts = dict(zip(keys, await arrival.results_later(), strict=True))
        return tree.map(lambda leaf: hosts.get(id(leaf), leaf), frozen)

    return collect()


def asarray(host: Any, /, dtype: Any = None, *, device: DeviceLike = None) -> Coroutine[Any, Any, Array]:
    """`fs.asarray`, which takes its snapshot now. The coroutine waits where that would block."""
    if dtype is not None or type(host) is not np.ndarray:
        convert = partial(creation.asarray, dtype=dtype, device=device)
        if creation.holds_arrays(host):
            if (x := submitting.attempt(convert, host)) is not None:
                return transfer.ready(x)
            if _needs_no_change(host, dtype, device) or taping.is_tracked(*tree.leaves(host)):
                return transfer.ready(convert(host))  # a snapshot would be another array, with no gradient
            return hand_over(partial(convert, tree.map(_snapshot, host))).result_later()
        if (foreign := creation.on_a_device(host, None)) is not None:
            return transfer.ready(convert(foreign))
        host = host_data.as_numpy("asarray", host, None if dtype is None else dt.canonical(dtype))
    return transfer.start_upload(host, arguments.engine_of(device))


def _needs_no_change(x: Any, dtype: Any, device: DeviceLike) -> bool:
    return (
        type(x) is Array
        and (dtype is None or dt.canonical(dtype) is x.dtype)
        and (device is None or arguments.engine_of(device) is x._value.engine)
    )


def _snapshot(leaf: Any) -> Any:
    return transfer.snapshot(leaf) if type(leaf) is Array else copy.deepcopy(leaf)


def _start_download(arrays: list[Array]) -> transfer.Arrival | transfer.LateArrival:
    return submitting.attempt(transfer.start_download, arrays) or transfer.LateArrival(arrays)


async def _wait_once_launched(launching: Job[list[Memory]], stream: Stream) -> None:
    memories = await launching.result_later()
    with stream:
        waiting = _runtime.wait_later(memories)
    await waiting


async def _copy_later(fence: Fence, pinned: Host) -> Host:
    await fence._wait_later()
    return pinned.copy()


async def _only_result(arrival: transfer.Arrival | transfer.LateArrival) -> Any:
    return (await arrival.results_later())[0]


def __dir__() -> list[str]:
    return __all__
