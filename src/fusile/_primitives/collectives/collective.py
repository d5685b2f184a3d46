"""The primitive behind every collective, which takes all the arrays of a tree at once.

Its gradient is that of the sum of all ranks' losses. So the pullback of a collective is another one, in which
every rank takes part even if its own result went unused.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from fusile import _dtypes as dt
from fusile._compiler import ops
from fusile._core import filling, taping, views
from fusile._core.array import Array, own
from fusile._core.elementwise import apply, as_dtype, converted
from fusile._core.primitive import Primitive, Result, Saved, all_mapped, bind
from fusile._dtypes import DType
from fusile._fusion.evaluation import evaluate
from fusile._fusion.graph import Node, base_of, lock
from fusile._fusion.layout import Shape
from fusile._fusion.procedures import dense_node
from fusile._fusion.writes import writable
from fusile._primitives.collectives.agreement import Call
from fusile._primitives.collectives.channel import Channel
from fusile._primitives.collectives.parcels import parcels_for
from fusile._primitives.move import move
from fusile._runtime import Engine
from fusile._runtime.protocol import Collective

Dtypes: TypeAlias = tuple[DType, ...]

_dtype, _shape, _value = map(attrgetter, ("dtype", "shape", "_value"))


class Request(NamedTuple):
    channel: Channel | None  #: None in a world of one
    engine: Engine  #: of the arrays
    spec: Collective  #: with no buffers yet
    call: Call
    aside: bool = False  #: it is to run beside the current stream


def communicate(request: Request, arrays: Sequence[Array]) -> list[Array]:
    """The results, each of its operand's dtype. A reduction goes on in at least 32 bits."""
    dtypes = list(map(_dtype, arrays))
    is_narrow = request.spec.op and any(dtype.itemsize < 4 for dtype in set(dtypes))
    if is_narrow:
        arrays = [x if x.dtype.itemsize >= 4 else converted(x, _widened(x.dtype)) for x in arrays]
    results = _extremes(request, arrays) if request.spec.op in ("min", "max") else _travel(request, arrays)
    return list(map(as_dtype, results, dtypes)) if is_narrow else results


def _widened(dtype: DType) -> DType:
    return dt.float32 if dtype in dt.HALVES else dt.int32


def _travel(request: Request, arrays: Sequence[Array]) -> list[Array]:
    count, home = len(arrays), request.engine
    engine = request.channel.engine if request.channel else home
    if taping.is_tracked(*arrays):
        request = request._replace(call=request.call.qualified("{}, which is differentiated"))
    if engine is not home:
        request, arrays = request._replace(engine=engine), [move(x, engine) for x in arrays]
    if all(0 in x.shape for x in arrays):  # the others may have elements, and this rank must meet them
        arrays = [*arrays, filling.full(engine, (_size(request),), dt.int32, 0)]
    primitive = _extreme if request.spec.op in ("min", "max") else _collective
    results = bind(primitive, *arrays, request=request, dtypes=tuple(map(_dtype, arrays)))[:count]
    return results if engine is home else [move(x, home) for x in results]


def _extremes(request: Request, arrays: Sequence[Array]) -> list[Array]:
    """Libraries drop a NaN or keep it as they please, so flags for them travel too."""
    sign = 1 if request.spec.op == "max" else -1
    floats = [number for number, x in enumerate(arrays) if x.dtype.kind == "f"]
    flags = [converted(apply(ops.isnan, arrays[number]), dt.int32) * sign for number in floats]
    results = _travel(request, [*arrays, *flags])
    for number, flag in zip(floats, results[len(arrays) :], strict=True):
        results[number] = apply(ops.where, flag != 0, math.nan, results[number])
    return results[: len(arrays)]


def _size(request: Request) -> int:
    return request.channel.size if request.channel else 1


def _infer(*arrays: Array, request: Request, dtypes: Dtypes) -> list[Result]:
    return _results(request.spec.kind, _size(request), dtypes, tuple(map(_shape, arrays)))


@lru_cache(maxsize=1024)
def _results(kind: str, size: int, dtypes: Dtypes, shapes: tuple[Shape, ...]) -> list[Result]:
    rows, skipped = (size,) * (kind == "all_gather"), kind == "reduce_scatter"
    return [Result(rows + shape[skipped:], dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _lower(results: list[Result], *arrays: Array, request: Request, dtypes: Dtypes) -> list[Array]:
    channel, engine, spec, call, aside = request
    gathers, scatters = spec.kind == "all_gather", spec.kind == "reduce_scatter"
    receives = spec.kind != "exchange" or spec.source is not None
    made: dict[int, Array] = {}
    if channel is not None:
        parcels = parcels_for(dtypes, tuple(map(_shape, results if scatters else arrays)), engine.limits.gpu)
        spec = spec._replace(buffers=tuple([parcel.buffer(bool(spec.op)) for parcel in parcels]))
        with lock:  # no write may come between looking through a copy and reading its source
            nodes = [x if type(x) is Node and x.memory else dense_node(x) for x in map(_value, arrays)]
            evaluate(nodes)
            memories: list[Any] = [node.memory for node in nodes]
            sources = [parcel.packed(engine, memories, channel.size if scatters else 1) for parcel in parcels]
            targets = [
                engine.allocate(parcel.nbytes * (channel.size if gathers else 1)) for parcel in parcels
            ]
            writes = [*targets, writable(base_of(channel.turn._value))]
            engine.call(channel.routine(spec, call, aside), sources + writes, sources, writes)
        for parcel, target in zip(parcels, targets, strict=True) if receives else ():
            nodes = parcel.unpacked(target, (channel.size,) * gathers)
            made.update(zip(parcel.numbers, map(own, nodes), strict=True))
    elif receives:
        return [_copy(x, result.shape) for x, result in zip(arrays, results, strict=True)]
    return [made[n] if n in made else _zeros(engine, result) for n, result in enumerate(results)]


def _zeros(engine: Engine, result: Result) -> Array:
    return filling.full(engine, result.shape, result.dtype, 0)


def _copy(x: Array, shape: Shape) -> Array:
    return converted(views.as_mutable(taping.untracked(x)).reshape(shape), x.dtype)


def _pullback(
    gs: list[Array | None], wanted: Sequence[bool], saved: Saved, request: Request, dtypes: Dtypes
) -> list[Array | None]:
    channel, engine, spec, call, _ = request
    back = Request(channel, engine, _transposed(spec), call.qualified("the gradient of {}"))
    numbers = [number for number, dtype in enumerate(dtypes) if dtype in taping.DIFFERENTIABLE]
    results = _results(spec.kind, _size(request), dtypes, tuple(saved.shapes))
    pulled = communicate(back, [_zeros(engine, results[n]) if (g := gs[n]) is None else g for n in numbers])
    if spec.op in ("min", "max"):  # the ranks that hold the extreme share its cotangent
        best = [saved.results[n] for n in numbers]
        if spec.kind == "reduce_scatter":
            best = communicate(back, best)
        hits = [converted(saved.operands[n] == y, y.dtype) for n, y in zip(numbers, best, strict=True)]
        counts = communicate(back._replace(spec=Collective("all_reduce", op="sum")), hits)
        pulled = [
            apply(ops.where, hit != 0, g / n, 0) for g, hit, n in zip(pulled, hits, counts, strict=True)
        ]
    if spec.kind == "broadcast" and channel is not None:
        pulled = [apply(ops.where, channel.rank == spec.source, g, 0) for g in pulled]
    return list(map(dict(zip(numbers, pulled, strict=True)).get, range(len(gs))))


def _transposed(spec: Collective) -> Collective:
    match spec.kind:
        case "all_gather":
            return Collective("reduce_scatter", op="sum")
        case "reduce_scatter":
            return Collective("all_gather")
        case "exchange":
            return Collective("exchange", to=spec.source, source=spec.to)
    return Collective("all_reduce", op="sum")


def _batch(
    primitive: Primitive, mapped: Sequence[bool], *arrays: Array, request: Request, dtypes: Dtypes
) -> list[Array]:
    """The axis of the ranks stays the first."""
    wholes, kind = all_mapped(mapped, arrays), request.spec.kind
    call = request.call.qualified(f"{{}}, for a batch of {len(wholes[0])}")
    if kind == "reduce_scatter":
        wholes = [views.moved(x, [1], [0]) for x in wholes]
    results = bind(primitive, *wholes, request=request._replace(call=call), dtypes=dtypes)
    return [views.moved(x, [1], [0]) for x in results] if kind == "all_gather" else results


_collective = Primitive("collective", _infer, _lower, _pullback, need=taping.Need.TURN, batch=_batch)
_extreme = dataclasses.replace(_collective, saves=("operands", "results"))
