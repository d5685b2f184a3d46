"""Every operation that is not elementwise is a `Primitive`, and `bind` is the one way to apply it.

    running_sum = Primitive("running sum", infer=like_operand, lower=launch_scan, pullback=sum_to_the_end)
    y = bind(running_sum, x, axis=0)

Operands are arrays on one device. All else travels as keywords, which each of the rules receives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fusile._core import filling, taping
from fusile._core.array import Array, owner_of
from fusile._dtypes import DType
from fusile._fusion.evaluation import check_dtype
from fusile._fusion.graph import as_view
from fusile._fusion.layout import Layout, Shape
from fusile._runtime import Engine


class Result(NamedTuple):
    shape: Shape
    dtype: DType
    engine: Engine | None = None  #: if it is not the first operand's


@dataclass(frozen=True, eq=False, slots=True)
class Primitive:
    name: str

    #: `infer(*operands, **params)` gives a `Result`, or a list of them. It raises for operands that do not
    #: fit. An operation that only has effects, as a user's kernel does, gives an empty list.
    infer: Callable[..., Result | list[Result]]

    #: `lower(result, *operands, **params)` gives a new array for each result, built of pending nodes. It is
    #: not called for results that all have no elements. Array operations in it take `detached` operands.
    lower: Callable[..., Any]

    #: `pullback(g, wanted, saved, **params)` gives a cotangent or None for each operand. `g` is the result's
    #: cotangent, or for several results a list with None for zero. `wanted` says which operands need theirs.
    #: It is written in array operations, so that it fuses and can be differentiated in its turn.
    pullback: Callable[..., Sequence[Array | taping.Sparse | None]] | None = None

    #: What the pullback reads. "others" is each operand for which another one is tracked, as a product needs.
    saves: tuple[Literal["operands", "others", "indices", "results"], ...] = ()

    #: What the pullback does with `g`, if that is more than computing with it.
    need: taping.Need | None = None

    #: It changes its first operand, and gives nothing. `infer` describes the elements that it writes. The
    #: pullback gets the cotangent of that operand's whole owner, and turns it into that of the old contents.
    writes: bool = False

    #: `batch(axes, *operands, **params)` applies it to a batch along those axes, and gives the results with
    #: their batch axes. No transform asks for it yet.
    batch: Callable[..., Any] | None = None


class Saved:
    """What a pullback knows of its call. `operands` has None for those that were not saved."""

    __slots__ = ("operands", "params", "place", "primitive", "results", "shapes")

    operands: list[Any]
    results: list[Array]
    place: Layout  #: of a written operand within its owner

    def __init__(self, primitive: Primitive, operands: Sequence[Array], params: dict[str, Any]) -> None:
        self.primitive, self.params = primitive, params
        self.shapes = [x.shape for x in operands]
        saves = primitive.saves
        if "operands" in saves:
            self.operands = [taping.save(x) for x in operands]
        elif "others" in saves:
            tracked = [taping.edge_to(x) is not None for x in operands]
            count = sum(tracked)
            self.operands = [
                taping.save(x) if count > own else None for x, own in zip(operands, tracked, strict=True)
            ]
        elif "indices" in saves:
            self.operands = [
                None if taping.is_differentiable(x.dtype) else taping.detached(x) for x in operands
            ]

    def __call__(self, g: Any, wanted: Sequence[bool]) -> Sequence[Array | taping.Sparse | None]:
        return self.primitive.pullback(g, wanted, self, **self.params)  # type: ignore[misc]


def bind(primitive: Primitive, *operands: Array, **params: Any) -> Any:
    """Applies a primitive. Gives an array, a list of them where `infer` gives a list, or None for a write."""
    result = primitive.infer(*operands, **params)
    results = [result] if isinstance(result, Result) else result
    is_empty = bool(results)
    for shape, dtype, engine in results:
        check_dtype(engine or operands[0]._value.engine, dtype)
        is_empty = is_empty and 0 in shape
    if primitive.writes and is_empty:
        return None

    saved = None
    if taping.tapes and taping.is_tracked(*operands):
        if primitive.pullback is not None:
            saved = Saved(primitive, operands, params)  # before a write can change the operands
        elif any(taping.is_differentiable(dtype) for _, dtype, _ in results):
            raise TypeError(f"{primitive.name} has no derivative. Use fs.stop_gradient or fs.custom_vjp.")

    if is_empty:
        arrays = [
            filling.empty(engine or operands[0]._value.engine, shape, dtype)
            for shape, dtype, engine in results
        ]
        out: Any = arrays[0] if results is not result else arrays
    else:
        out = primitive.lower(result, *operands, **params)

    if saved is None:
        return out
    if primitive.writes:
        view, owner = as_view(operands[0]._value), owner_of(operands[0])
        saved.place = view.shape, view.strides, view.offset
        taping.record(owner, [owner, *operands[1:]], saved, taping.Need.OWNERSHIP)
    else:
        taping.record(out, operands, saved, primitive.need)
        if "results" in primitive.saves:
            saved.results = [taping.save(x) for x in (out if results is result else [out])]
    return out


def like_operand(x: Array, *others: Array, **params: Any) -> Result:
    """The `infer` of a primitive whose result is like its first operand."""
    return Result(x.shape, x.dtype)
