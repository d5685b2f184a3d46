"""Averaging gradients while the backward pass goes on.

The loss gets copies of the parameters, whose pullback averages. Afterwards the tape shows where each was
first used, which is where the backward pass will be done with it. There a record is put in for each bucket,
which takes the cotangents early and sends them off on another stream. The pullback has only to collect.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from fusile import _dtypes as dt
from fusile import _trees
from fusile._core import filling, taping
from fusile._core.array import Array, Mode
from fusile._core.elementwise import as_dtype
from fusile._dtypes import DType
from fusile._primitives.collectives.collective import communicate
from fusile._runtime.protocol import Collective
from fusile.distributed._leaves import call_of, check_device

if TYPE_CHECKING:
    from fusile.distributed._world import World

_Function = TypeVar("_Function", bound=Callable[..., Any])

_TITLE = "the gradients of data_parallel"
_SUM = Collective("all_reduce", op="sum")


def mean(total: Array, count: int, dtype: DType) -> Array:
    """Of arrays of that dtype."""
    share = total / count
    if dtype in dt.HALVES:
        share = share.astype(dtype)
    return share if share.ndim else share[...]


def data_parallel(world: World, loss: _Function, bucket_bytes: int) -> _Function:
    @functools.wraps(loss, updated=())
    def averaging(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        walked = _trees.walk(model)
        tracked = {id(x): (name, x) for name, x in walked.named().items() if taping.is_tracked(x)}
        if not tracked:
            return loss(model, *args, **kwargs)
        parameters = dict(tracked.values())
        check_device("data_parallel", tuple(parameters), [*parameters.values()], world.device._engine)

        copies = [taping.detached(x) for x in parameters.values()]
        buckets = _Buckets(world, parameters, bucket_bytes)
        taping.record(copies, [*parameters.values()], buckets.collect, taping.Need.TURN)
        for copy in copies:
            copy._mode = Mode.DIFFERENTIATED
        records = taping.tapes_of(copies)[-1].records
        start, by_id = len(records), dict(zip(tracked, copies, strict=True))
        lent = _trees.LentModules(walked, [by_id.get(id(leaf), leaf) for leaf in walked.leaves])
        result = loss(lent.copy, *args, **kwargs)
        lent.give_back()
        buckets.put_on_tape(records, start, [copy._variable for copy in copies])
        return result

    return cast(_Function, averaging)


class _Buckets:
    """They follow from the model alone, last parameters first, so ranks agree whichever they have used."""

    def __init__(self, world: World, parameters: dict[str, Array], bucket_bytes: int) -> None:
        self._world = world
        self._traits = [(name, x.dtype, x.shape) for name, x in parameters.items()]
        self._buckets: list[list[int]] = [[]]
        filled = 0
        for number, x in reversed([*enumerate(parameters.values())]):
            if filled >= bucket_bytes and self._buckets[-1]:
                self._buckets.append([])
                filled = 0
            self._buckets[-1].append(number)
            filled += x.nbytes
        self._totals: dict[int, Array] = {}  #: those that this pass has sent for

    def put_on_tape(self, records: list[taping.Record], start: int, variables: list[Any]) -> None:
        """Each bucket but the last goes when the pass is done with it, and with those before it."""
        first_uses: dict[taping.Variable, int] = {}
        for place in range(start, len(records)) if len(self._buckets) > 1 else ():
            for edge in filter(None, records[place][1]):
                first_uses.setdefault(edge[0], place)
        place = len(records)
        for bucket in self._buckets[:-1]:
            outputs = [variables[number] for number in bucket]
            place = min(place, *[first_uses.get(variable, place) for variable in outputs])
            records.insert(
                place, (outputs, [], functools.partial(self._send_early, bucket), taping.Need.TURN)
            )

    def _send_early(self, bucket: list[int], gs: list[Array | None], wanted: Sequence[bool]) -> list[Array]:
        self._send(bucket, gs, aside=True)
        return []

    def _send(self, bucket: list[int], gs: list[Array | None], aside: bool) -> None:
        """Nothing reads the totals before the pass has ended, since that would make its stream wait."""
        traits, engine = [self._traits[number] for number in bucket], self._world.device._engine
        summands = [
            filling.full(engine, shape, dt.widened(dtype), 0) if g is None else as_dtype(g, dt.widened(dtype))
            for g, (_, dtype, shape) in zip(gs, traits, strict=True)
        ]
        totals = communicate(
            self._world._request(_SUM, call_of(_TITLE, *zip(*traits, strict=True)), aside), summands
        )
        self._totals.update(zip(bucket, totals, strict=True))

    def collect(self, gs: list[Array | None], wanted: Sequence[bool]) -> list[Array]:
        for bucket in self._buckets:
            if bucket[0] not in self._totals:
                self._send(bucket, [gs[number] for number in bucket], aside=False)
        totals, self._totals, size = self._totals, {}, self._world.size
        return [mean(totals[number], size, dtype) for number, (_, dtype, _) in enumerate(self._traits)]
