"""Preparing batches and moving them to the device while earlier ones are used."""

from __future__ import annotations

import contextvars
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import fusile as fs
from fusile import Array, tree
from fusile._core.arguments import DeviceLike
from fusile._runtime import recorder

_END = object()


def prefetch(
    batches: Iterable[Any], device: DeviceLike = None, dtype: Any = None, *, ahead: int = 2
) -> Generator[Any, None, None]:
    """Each of the trees in `batches`, as `fs.to_device` gives it, made up to `ahead` batches early.

    Another thread takes the batches and uploads them on its own stream. So they should draw from a random
    generator of their own. An error in making a batch is raised when that batch's turn comes.
    """
    if ahead < 1:
        raise ValueError(f"prefetch: ahead must be at least 1, not {ahead}")
    if recorder.is_inside_jit():
        raise RuntimeError("prefetch: a replay would miss the other thread's work. Loop outside fs.jit.")
    return _prefetched(iter(batches), fs.device(device), dtype, ahead, contextvars.copy_context())


def _prefetched(
    batches: Iterator[Any], device: fs.Device, dtype: Any, ahead: int, context: contextvars.Context
) -> Generator[Any, None, None]:
    def take() -> Any:
        if (batch := next(batches, _END)) is not _END:
            batch = fs.to_device(tree.map(_on_host, batch), device, dtype)
            fs.eval(batch)
        return batch

    worker = ThreadPoolExecutor(1, "fusile-prefetch")
    try:
        coming = deque(worker.submit(context.run, take) for _ in range(ahead))
        while (batch := coming.popleft().result()) is not _END:
            coming.append(worker.submit(context.run, take))
            yield batch
    finally:
        worker.shutdown(cancel_futures=True)  # it waits, so that the caller may use `batches` again


def _on_host(leaf: Any) -> Any:
    """A PyTorch loader's tensors would otherwise be passed over."""
    return (
        np.asarray(leaf) if hasattr(leaf, "__dlpack__") and not isinstance(leaf, Array | np.ndarray) else leaf
    )
