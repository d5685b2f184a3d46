"""Whole matrices of derivatives. The function runs once, and `vmap` takes its linear part over a basis."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from fusile import _dtypes as dt
from fusile import _trees
from fusile._algorithms.groups import position_type
from fusile._core import filling
from fusile._core.array import Array
from fusile._transforms.autodiff.transforms import Forward, of_chosen
from fusile._transforms.vmap import vmap

__all__ = ["hessian", "jacfwd", "jacrev"]

Function = Callable[..., Any]

#: For each leaf of the result and of the arguments, the derivative of the one in the other.
Blocks = list[list[Array | None]]


def jacrev(
    f: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """A function that gives the Jacobian of `f`, by rows. It suits few results of many arguments.

    It is a tree like the result, with a tree like the argument at each leaf. A block has the axes of its
    result, and then those of its argument. `holomorphic` promises that of a complex function. `allow_int`
    changes nothing: an integer's block is always None.
    """
    return _jacobian("jacrev", _by_rows, f, argnums, has_aux, holomorphic)


def jacfwd(
    f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """Like `jacrev`, but by columns. It suits many results of few arguments."""
    return _jacobian("jacfwd", _by_columns, f, argnums, has_aux, holomorphic)


def hessian(
    f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """A function that gives the second derivatives of `f`: the Jacobian of its Jacobian."""
    return jacrev(jacrev(f, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)


def _jacobian(
    name: str,
    find: Callable[[Forward], Blocks],
    f: Function,
    argnums: int | Sequence[int],
    has_aux: bool,
    holomorphic: bool,
) -> Function:
    choose = of_chosen(name, f, argnums)

    @functools.wraps(f, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        forward = Forward(name, *choose(args, kwargs), has_aux)
        _check_dtypes(name, forward, holomorphic)
        rows = [forward.structure.build(row) for row in find(forward)]
        rows = [row[0] for row in rows] if isinstance(argnums, int) else rows
        blocks = _trees.flatten(forward.value)[1].build(rows)
        return (blocks, forward.aux) if has_aux else blocks

    return jacobian


def _check_dtypes(name: str, forward: Forward, holomorphic: bool) -> None:
    inputs, outputs = (
        [x.dtype for x in each if x is not None] for each in (forward.inputs, forward.outputs())
    )
    if holomorphic:
        if not set(dt.COMPLEX).issuperset(inputs + outputs):
            raise TypeError(f"{name}: with holomorphic=True the arguments and the results must be complex")
    elif found := [dtype for dtype in (outputs if name == "jacrev" else inputs) if dtype in dt.COMPLEX]:
        raise TypeError(
            f"{name}: {found[0]} has no real basis. Pass holomorphic=True, or take the real and imaginary "
            "parts apart."
        )


def _by_rows(forward: Forward) -> Blocks:
    def pull(seeds: list[Array | None]) -> list[Array | None]:
        return forward.structure.pick(forward.pull(seeds, forward.records))

    outputs = forward.outputs()
    if len(outputs) == 1 and outputs[0] is not None and outputs[0].shape == ():  # a gradient
        return [pull([_basis(outputs)[0][0]])]
    return _on_basis(pull, outputs, len(forward.inputs), False)


def _by_columns(forward: Forward) -> Blocks:
    outputs = forward.outputs()
    columns = _on_basis(forward.pushforward(), forward.inputs, len(outputs), True)
    return [[column[row] for column in columns] for row in range(len(outputs))]


def _on_basis(linear: Function, leaves: list[Array | None], count: int, last: bool) -> Blocks:
    """For each leaf, the `count` results of `linear` for all its elements, on the first or `last` axes."""
    keys = [id(x) if last else place for place, x in enumerate(leaves)]  # tied arguments move together
    distinct = {key: x for key, x in zip(keys, leaves, strict=True) if x is not None}
    blocks: dict[int, list[Array | None]] = {}
    if distinct:
        basis = dict(zip(distinct, _basis(list(distinct.values())), strict=True))
        stacks = vmap(linear, out_axes=-last)([basis.get(key) for key in keys])
        ends = itertools.pairwise(itertools.accumulate((x.size for x in distinct.values()), initial=0))
        for (key, x), (start, stop) in zip(distinct.items(), ends, strict=True):
            blocks[key] = [None if y is None else _block(y, start, stop, x.shape, last) for y in stacks]
    return [blocks.get(key, [None] * count) for key in keys]


def _block(stack: Array, start: int, stop: int, shape: tuple[int, ...], last: bool) -> Array:
    if last:
        return stack[..., start:stop].reshape(stack.shape[:-1] + shape).copy()
    return stack[start:stop].reshape(shape + stack.shape[1:]).copy()


def _basis(leaves: list[Any]) -> list[Array]:
    """A pending identity matrix, with its columns shared out among the leaves."""
    total, start, parts = sum(x.size for x in leaves), 0, []
    index = position_type(total)
    for x in leaves:
        rows = filling.iota(x._value.engine, (total,) + (1,) * x.ndim, index)
        parts.append((rows - start == filling.iota(x._value.engine, x.shape, index)).astype(x.dtype))
        start += x.size
    return parts
