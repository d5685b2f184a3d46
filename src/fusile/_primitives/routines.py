"""A call to one of a device's libraries, as a pending procedure."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from fusile._core.array import Array, own
from fusile._core.primitive import Result
from fusile._dtypes import DType
from fusile._fusion.graph import Node, lock
from fusile._fusion.procedures import dense_node, procedure
from fusile._runtime import Engine, Gemm, Matrix, Memory
from fusile._runtime.protocol import NativeCall, RoutineSpec


class InPlace(NamedTuple):
    """An operand that the routine overwrites. It must be a new array, which nothing else will read."""

    array: Array


def is_offered(spec: RoutineSpec, x: Array) -> bool:
    """Whether the device of `x` has a routine for it."""
    return x._value.engine.backend.routine(spec) is not None


def is_gpu_with_blas(dtype: DType, x: Array) -> bool:
    """Whether the device of `x` is a GPU with a library for products of that dtype."""
    matrix = Matrix(0, 1, 0, False)
    return x._value.engine.limits.gpu and is_offered(Gemm(dtype, 1, 1, 1, 1, matrix, matrix, matrix), x)


def call(spec: RoutineSpec, *operands: Array | InPlace | Result) -> list[Array]:
    """Gives what the routine writes: an array for each `InPlace` and each `Result`. The last is not empty.

    The operands come in the order of the spec, and the routine finds them all in C order.
    """
    inputs, results = [], []
    roles: list[Any] = []
    with lock:  # no write may come between looking through a copy and becoming the reader of its source
        for x in operands:
            if isinstance(x, InPlace):
                node = x.array._value
                assert type(node) is Node
                inputs.append(node)
                results.append((node.shape, node.dtype))
            elif isinstance(x, Result):
                results.append(x[:2])
            else:
                inputs.append(dense_node(x._value))
            roles.append(x if type(x) is Result else type(x))
        params, overwrites = (spec, tuple(roles)), InPlace in roles
        natively = _natively if len(results) == 1 and not overwrites else None
        nodes = procedure(
            _launch, inputs, results, *params, dense=False, overwrites=overwrites, natively=natively
        )
        return list(map(own, nodes))


def allocate(engine: Engine, result: Result) -> Memory:
    return engine.allocate(math.prod(result.shape) * result.dtype.itemsize)


def _natively(engine: Engine, *arguments: Any) -> NativeCall | None:
    *_, spec, _ = arguments
    routine = engine.backend.routine(spec)
    return routine.native if routine else None


def _launch(engine: Engine, *arguments: Any) -> list[Memory]:
    *places, spec, roles = arguments
    reads = [place.memory for place in places]
    given = iter(reads)
    operands = [allocate(engine, role) if isinstance(role, Result) else next(given) for role in roles]
    writes = [memory for memory, role in zip(operands, roles, strict=True) if role is not Array]
    routine = engine.backend.routine(spec)
    assert routine is not None
    engine.call(routine, operands, reads, writes)
    return writes
