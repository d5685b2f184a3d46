"""NumPy's compiled routines as operations on arrays.

They run on the CPU device's own memory, in the order of its stream. A device that has no such library of
its own borrows the CPU's, and says so.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusile import _runtime
from fusile._backends import device_table
from fusile._core import access, arguments
from fusile._core.array import Array, own
from fusile._dtypes import DType
from fusile._frames import warn_at_users_line
from fusile._fusion.graph import lock, stored
from fusile._fusion.layout import Shape
from fusile._primitives.move import move
from fusile._runtime.protocol import BRIEF_PRODUCT, Routine


def run(
    name: str,
    routine: Callable[..., Any],
    inputs: Sequence[Array],
    results: Sequence[tuple[Shape, DType]],
    work: int,
) -> list[Array]:
    """Calls `routine(*inputs, *outputs)` on NumPy arrays. `work` is roughly its number of multiplications."""
    engine = inputs[0]._value.engine
    if not engine.backend.host_memory:
        _announce(name, engine.device)
        host = arguments.engine_of("cpu")
        outputs = run(name, routine, [move(x, host) for x in inputs], results, work)
        return [move(output, engine) for output in outputs]

    memories = [engine.allocate(math.prod(shape) * dtype.itemsize) for shape, dtype in results]

    def call(queue: object, *handles: Any) -> None:
        views = [np.ndarray(buffer=handle, **layout) for handle, layout in zip(handles, layouts, strict=True)]
        with np.errstate(all="ignore"):
            routine(*views)

    with lock:
        places = access.for_reading(*inputs)
        layouts = [_layout(x, place) for x, place in zip(inputs, places, strict=True)]
        layouts += [{"shape": shape, "dtype": dtype} for shape, dtype in results]
        sources = [place.memory for place in places]
        engine.call(Routine(name, call, brief=work <= BRIEF_PRODUCT), sources + memories, sources, memories)
    return [
        own(stored(memory, dtype, shape)) for memory, (shape, dtype) in zip(memories, results, strict=True)
    ]


def _layout(x: Array, place: access.Place) -> dict[str, Any]:
    strides = tuple(stride * x.itemsize for stride in place.strides)
    return {"shape": x.shape, "dtype": x.dtype, "offset": place.offset * x.itemsize, "strides": strides}


def _announce(name: str, device: device_table.Device) -> None:
    _runtime.implicit_transfer(f"{name} on {device}")
    warn_at_users_line(
        f"{name} runs on the host: {device} has no library for it, so the data is copied there and back. "
        'Use a "cuda" or the "cpu" device to avoid the copies.'
    )
