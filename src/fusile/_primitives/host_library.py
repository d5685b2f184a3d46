"""NumPy's compiled functions as pending procedures.

They run on the CPU device's own memory, in the order of its stream. No other device offers them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from fusile._core.array import Array, own
from fusile._core.primitive import Result
from fusile._dtypes import DType
from fusile._fusion.evaluation import through_copies
from fusile._fusion.graph import lock
from fusile._fusion.layout import Layout, c_strides
from fusile._fusion.procedures import procedure
from fusile._primitives import routines
from fusile._runtime import Engine, Memory
from fusile._runtime.protocol import HostFunction, Routine


def run(spec: HostFunction, inputs: Sequence[Array], results: Sequence[Result]) -> list[Array]:
    """The results of the function, whose operands are the inputs and then the results."""
    with lock:  # no write may come between looking through a copy and becoming the reader of its source
        views = [through_copies(x._value) for x in inputs]
        dtypes = tuple([x.dtype for x in inputs])
        nodes = procedure(_launch, views, results, spec, dtypes, tuple(results), dense=False)
    return [own(node) for node in nodes]


def _launch(engine: Engine, *arguments: Any) -> list[Memory]:
    *places, spec, dtypes, results = arguments
    reads, writes = [x.memory for x in places], [routines.allocate(engine, x) for x in results]
    routine = _routine(engine, spec, tuple(zip(dtypes, [x.layout for x in places], strict=True)), results)
    engine.call(routine, reads + writes, reads, writes)
    return writes


@lru_cache(maxsize=1024)
def _routine(
    engine: Engine, spec: HostFunction, inputs: tuple[tuple[DType, Layout], ...], results: tuple[Result, ...]
) -> Routine:
    outputs = [(x.dtype, (x.shape, c_strides(x.shape), 0)) for x in results]
    routine = engine.backend.routine(spec._replace(layouts=(*inputs, *outputs)))
    assert routine is not None
    return routine
