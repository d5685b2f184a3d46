"""Every operation that is not elementwise is a `Primitive`, and `bind` is the one way to apply it.

    running_sum = Primitive("running sum", infer=like_operand, lower=launch_scan, pullback=sum_to_the_end)
    y = bind(running_sum, x, axis=0)

Operands are arrays on one device. All else travels as keywords, which each of the rules receives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from fusile._core import batching, filling, taping, views
from fusile._core.array import Array, owner_of
from fusile._core.recipes import constant_types, repeatable_lowering
from fusile._core.stand_ins import Stage
from fusile._core.taping import edge_to, save, tapes
from fusile._dtypes import DType
from fusile._fusion import members
from fusile._fusion.graph import as_view
from fusile._fusion.layout import Layout, Shape
from fusile._fusion.members import Batches
from fusile._runtime import Engine
from fusile._sizes import pinned

_shape = attrgetter("shape")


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
    #: not called for results that all have no elements. Array operations in it take `untracked` operands.
    lower: Callable[..., Any]

    #: `pullback(g, wanted, saved, **params)` gives a cotangent or None for each operand. `g` is the result's
    #: cotangent, or for several results a list with None for zero. `wanted` says which operands need theirs.
    #: It is written in array operations, so that it fuses and can be differentiated in its turn.
    pullback: Callable[..., Sequence[Array | taping.Sparse | None]] | None = None

    #: What the pullback reads. "other" is each of two operands if the other is tracked, as a product needs.
    saves: tuple[Literal["operands", "other", "indices", "results"], ...] = ()

    #: What the pullback does with `g`, if that is more than computing with it.
    need: taping.Need | None = None

    #: It changes its first operand, and gives nothing. `infer` describes the elements that it writes. The
    #: pullback gets the cotangent of that operand's whole owner, and turns it into that of the old contents.
    writes: bool = False

    #: What the lowering depends on, besides the params and the dtypes. With "shapes" it becomes part of the
    #: recipe of any function that binds it. With "layouts" it reads its operands where `evaluation.origin`
    #: finds them, and has recipes of its own. With neither, its Python runs at every call.
    depends_on: Literal["shapes", "layouts"] | None = None

    #: `batch(primitive, mapped, *operands, **params)` applies it to all members of a batch. They lie along
    #: the first axis of the operands that are `mapped`, and of the results. A lowering that only adds nodes
    #: and writes needs no rule, and a rule may leave a case to it by giving None.
    batch: Callable[..., Any] | None = None


constant_types.add(Primitive)


class Saved:
    """What a pullback knows of its call. Only `saves` fills `results` and `operands`, which may hold None."""

    __slots__ = ("batches", "operands", "params", "place", "primitive", "results", "shapes")

    operands: list[Any]
    results: list[Array]
    place: Layout  #: of a written operand within its owner
    batches: Batches  #: of the operands and results

    def __init__(self, primitive: Primitive, operands: Sequence[Array], params: dict[str, Any]) -> None:
        self.primitive, self.params = primitive, params
        self.shapes = list(map(_shape, operands))
        saves = primitive.saves
        if "operands" in saves:
            self.operands = list(map(save, operands))
        elif "other" in saves:
            a, b = operands
            self.operands = [edge_to(b) and save(a), edge_to(a) and save(b)]
        elif "indices" in saves:
            self.operands = [None if x.dtype in taping.DIFFERENTIABLE else save(x) for x in operands]

    def __call__(self, g: Any, wanted: Sequence[bool]) -> Sequence[Array | taping.Sparse | None]:
        if not self.batches <= members.within.batches:  # a rule may take a gradient, or call `fs.jit`
            with members.entering(self.batches):
                return self(g, wanted)
        pulled = self.primitive.pullback(g, wanted, self, **self.params)  # type: ignore[misc]
        if type(pulled) is Array or True in wanted[len(pulled) :]:
            raise TypeError(
                f"the pullback of {self.primitive.name} must give a list that covers its operands"
            )
        return pulled


def bind(primitive: Primitive, *operands: Array, **params: Any) -> Any:
    """Applies a primitive. Gives an array, a list of them where `infer` gives a list, or None for a write."""
    saved = None
    if tapes and any(map(edge_to, operands)):
        # Tapes outside a batch record the call on its wholes. A shared weight's gradient is then one product.
        batches = batching.batches_of(operands)
        are_outside = batches and all(batches.isdisjoint(tape.batches) for tape in taping.tapes_of(operands))
        if are_outside and (out := _by_rule(primitive, params, operands, batches)) is not None:
            return out
        if primitive.pullback is None:
            _refuse_gradient(primitive, primitive.infer(*operands, **params))
        else:
            saved = Saved(primitive, operands, params)  # before a write can change the operands

    if primitive.depends_on == "shapes" or not operands:
        out = _lower(primitive, params, operands)
    elif type(stage := operands[0]._value.engine) is Stage:
        out = _lower_later(stage, primitive, params, operands)
    elif primitive.depends_on == "layouts":
        out = _lower_by_recipe(primitive, tuple(params.items()), *operands)
    else:
        out = _lower(primitive, params, operands)

    if saved is None:
        return out
    saved.batches = batches
    if primitive.writes:
        view, owner = as_view(operands[0]._value), owner_of(operands[0])
        saved.place = view.shape, view.strides, view.offset
        taping.record(owner, [owner, *operands[1:]], saved, taping.Need.OWNERSHIP)
    else:
        if type(out) is list and (batches := batches | batching.batches_of(out)):
            out, saved.batches = [batching.spread(x, batches) for x in out], batches
        taping.record(out, operands, saved, primitive.need)
        if "results" in primitive.saves:
            saved.results = [save(out)] if type(out) is Array else list(map(save, out))
    return out


def _lower(primitive: Primitive, params: dict[str, Any], operands: Sequence[Array]) -> Any:
    result = primitive.infer(*operands, **params)
    if isinstance(result, Result):
        if 0 in result.shape:
            return None if primitive.writes else _empty(result, operands)
    elif result and 0 in result[0].shape and all(0 in each.shape for each in result):
        return _empty(result, operands)
    out = None
    if primitive.batch and (batches := batching.batches_of(operands)):
        out = _by_rule(primitive, params, list(map(taping.untracked, operands)), batches)
    if out is None:
        out = primitive.lower(result, *operands, **params)
    if type(result) is Result and not primitive.writes:
        assert (out.shape, out.dtype) == result[:2], f"{primitive.name} is not lowered to what it infers"
    return out


def _by_rule(
    primitive: Primitive, params: dict[str, Any], operands: Sequence[Array], batches: Batches
) -> Any:
    """For the innermost batch. The rule binds again, which takes care of the others."""
    if primitive.batch is None:
        return None
    if 0 in members.sizes_of(batches):  # there is no member to have a value
        return _empty(primitive.infer(*operands, **params), operands)
    batch = members.in_order(batches)[-1]
    mapped = [batch in batching.batches_in(x) for x in operands]
    wholes = [
        batching.joined(x, batch) if is_mapped else x for x, is_mapped in zip(operands, mapped, strict=True)
    ]
    out = primitive.batch(primitive, mapped, *wholes, **params)
    if type(out) is list:
        return [batching.split(x, batch) for x in out]
    return None if out is None else batching.split(out, batch)


def _empty(result: Result | list[Result], operands: Sequence[Array]) -> Any:
    if isinstance(result, list):
        return [_empty(each, operands) for each in result]
    return filling.full(result.engine or operands[0]._value.engine, result.shape, result.dtype, 0)


def _lower_plainly(primitive: Primitive, params: tuple[tuple[str, Any], ...], *operands: Array) -> Any:
    return _lower(primitive, dict(params), operands)


_lower_by_recipe = repeatable_lowering(_lower_plainly)


def _lower_later(
    stage: Stage, primitive: Primitive, params: dict[str, Any], operands: Sequence[Array]
) -> Any:
    """In a rehearsal. No result may be 0-d, since only the lowering knows if that stands for a scalar."""
    result = primitive.infer(*operands, **params)
    results = [result] if isinstance(result, Result) else result
    if (
        primitive.writes
        or not results
        or any(not each.shape or each.engine not in (None, stage) for each in results)
    ):
        stage.refuse()
    function = _lower_by_recipe if primitive.depends_on else _lower_plainly
    arrays = stage.call_later(function, (primitive, pinned(tuple(params.items()))), operands, results)
    return arrays[0] if isinstance(result, Result) else arrays


def _refuse_gradient(primitive: Primitive, result: Result | list[Result]) -> None:
    results = [result] if isinstance(result, Result) else result
    if any(each.dtype in taping.DIFFERENTIABLE for each in results):
        raise TypeError(f"{primitive.name} has no derivative. Use fs.stop_gradient or fs.custom_vjp.")


def like_operand(x: Array, *others: Array, **params: Any) -> Result:
    """The `infer` of a primitive whose result is like its first operand."""
    return Result(x.shape, x.dtype)


def with_leading_axis(primitive: Primitive, mapped: Sequence[bool], *operands: Array, **params: Any) -> Any:
    """The `batch` of a primitive that takes any leading axes, and counts an `axis` from the first."""
    if "axis" in params:
        params["axis"] += 1
    return bind(primitive, *all_mapped(mapped, operands), **params)


def all_mapped(mapped: Sequence[bool], operands: Sequence[Array]) -> list[Array]:
    """The operands of a batching rule, with those that the members share repeated for each."""
    size = operands[list(mapped).index(True)].shape[0]
    pairs = zip(operands, mapped, strict=True)
    return [x if is_mapped else views.repeated(x, (size, *x.shape)) for x, is_mapped in pairs]


def lined_up(mapped: Sequence[bool], operands: Sequence[Array]) -> list[Array]:
    """The operands of a batching rule, with axes added so that they broadcast as their members do."""
    pairs = list(zip(operands, mapped, strict=True))
    rank = max(x.ndim - is_mapped for x, is_mapped in pairs)
    return [views.expanded(x, range(1, 2 + rank - x.ndim)) if is_mapped else x for x, is_mapped in pairs]
