"""The waits of Fusile, for asyncio.

Each function launches its work and takes the current stream when it is called, and returns a coroutine that
only waits. So it does not matter which task awaits it, and cancelling ends the wait and not the work.
"""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

import numpy as np

from fusile import _dtypes as dt
from fusile import _runtime, tree
from fusile._core import arguments, taping, transfer
from fusile._core.arguments import DeviceLike
from fusile._core.array import Array, own
from fusile._core.host_data import Host
from fusile._fusion.evaluation import check_dtype
from fusile._fusion.graph import stored
from fusile._native import download_at_hand, launched, upload_at_hand
from fusile._numpy import creation
from fusile._runtime.lanes import Fence
from fusile._runtime.transfers import INLINE_BYTES, start_upload

__all__ = ["asarray", "synchronize", "to_numpy"]


def synchronize(*trees: Any) -> Coroutine[Any, Any, None]:
    """Launches the pending work of the trees. The coroutine waits for it and for the current stream."""
    return _runtime.wait_later(launched(trees))


def to_numpy(tree_: Any, /) -> Coroutine[Any, Any, Any]:
    """Starts copying each array of the tree, as it is now. The coroutine gives the tree with NumPy arrays."""
    if type(tree_) is Array:  # the usual case needs no walk
        taping.refuse_tracked(tree_, "to_numpy")
        started = download_at_hand(tree_)
        return _copy_later(*started) if started else _only_result(transfer.start_download([tree_]))
    arrays = transfer.arrays_to_download(tree_)
    keys, arrival = list(map(id, arrays)), transfer.start_download(arrays)
    frozen = tree.map(lambda leaf: leaf, tree_)  # the caller may change its containers meanwhile

    async def collect() -> Any:
        hosts = dict(zip(keys, await arrival.results_later(), strict=True))
        return tree.map(lambda leaf: hosts.get(id(leaf), leaf), frozen)

    return collect()


def asarray(host: Any, /, dtype: Any = None, *, device: DeviceLike = None) -> Coroutine[Any, Any, Array]:
    """`fs.asarray`, which takes its snapshot now. The coroutine waits where that would block."""
    is_plain = dtype is None and type(host) is np.ndarray
    if is_plain and (x := upload_at_hand(host, arguments.engine_of(device))) is not None:
        return _ready(x)
    if type(host) is not np.ndarray or host.nbytes <= INLINE_BYTES:
        return _ready(creation.asarray(host, dtype, device=device))

    engine, shape = arguments.engine_of(device), host.shape
    dtype = dt.canonical(host.dtype if dtype is None else dtype)
    check_dtype(engine, dtype)
    with np.errstate(all="ignore"):
        upload = start_upload(engine, host.astype(dtype, copy=False))

    async def wrap() -> Array:
        return own(stored(await upload(), dtype, shape))

    return wrap()


async def _copy_later(fence: Fence, pinned: Host) -> Host:
    await fence._wait_later()
    return pinned.copy()


async def _only_result(arrival: transfer.Arrival) -> Any:
    return (await arrival.results_later())[0]


async def _ready(x: Array) -> Array:
    return x


def __dir__() -> list[str]:
    return __all__
