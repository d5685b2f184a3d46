"""Turns nodes that are to be stored into the loop nest of one kernel, inlining what they read.

Every node is asked for along a *walk*: a step through its C-order positions for each loop of the nest,
and a start. Walks travel from consumers to producers, through broadcasts, views and reductions, until
they reach memory, where they become strided accesses. So a view or a reshape of a pending expression
costs nothing, and no kernel divides to find an element.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from fusile import _dtypes as dt
from fusile._dtypes import DType
from fusile._fusion.flat import Entry
from fusile._fusion.layout import Misfit, Shape, broadcast_strides, c_strides, compose, may_overlap
from fusile._fusion.nest import Access, Nest, Output, Term, TermKind
from fusile._fusion.operations import FEW_ROWS, FOLD_LIMIT, Join, Reduction, Special, cast, in_order_up_to

#: Below this, every position and every loop bound fits an int32, with room for a group to overshoot.
NARROW_LIMIT = (1 << 31) - (1 << 24)

#: A node is stored for its readers when recomputing it would take this many more instructions.
RECOMPUTE_LIMIT = 1 << 24

#: Fewer instructions than this are hidden by the time that an element takes to move.
COSTLY = 16

#: On a GPU, up to this many results of a row can share what is computed for each element, as a force's do.
COMPONENTS = 4


class Cut(Exception):
    """The nodes make no kernel unless `entry` is stored by an earlier one."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry


class AxisWalk(NamedTuple):
    steps: Shape  #: with no zeros at the end, since folds add dimensions as they are met
    start: int = 0


_STILL = AxisWalk(())


@dataclass
class GraphFacts:
    """What the tracer needs to know of the whole graph."""

    stored: Set[Entry]  #: pending nodes that get memory of their own
    costs: dict[Entry, int]  #: instructions to compute one element from what is in memory
    effect: Entry | None  #: the root that is run for its effect


class Traced(NamedTuple):
    nest: Nest  #: its outputs are the members, in order
    reads: set[Entry]
    inlined: list[Entry]
    counts_on_sharing: bool  #: something is inlined only because a row's `COMPONENTS` would share it


def trace(members: Sequence[Entry], columnar: Set[Entry], facts: GraphFacts, may_share: bool) -> Traced:
    """Raises `Cut` if the members cannot share a kernel as things stand.

    The `columnar` ones have an element for each column of the others' rows.
    """
    dims = _domain([member for member in members if member not in columnar])
    while True:
        try:
            return _Tracer(members, columnar, facts, dims, may_share).run()
        except Misfit as misfit:
            extent, reduced = dims[misfit.dim]
            dims[misfit.dim : misfit.dim + 1] = [(extent // misfit.inner, reduced), (misfit.inner, reduced)]


def is_fold(entry: Entry) -> bool:
    if not isinstance(entry.op, Reduction) or (length := entry.length) > FOLD_LIMIT:
        return False
    return length <= in_order_up_to(entry.op.reducer) or entry.size > FEW_ROWS


def _domain(members: Sequence[Entry]) -> list[tuple[int, bool]]:
    """The extent of each loop, and whether it is reduced."""
    sizes = {member.size for member in members}
    reductions = [member for member in members if isinstance(member.op, Reduction)]
    long = [member for member in reductions if not is_fold(member)]
    if not long and len(sizes) == 1:
        return [(extent, False) for extent in members[0].shape if extent != 1]
    anchors = long or [member for member in reductions if member.args[0].size == max(sizes)]
    if not anchors:
        raise Cut(members[0])
    shape, axes = anchors[0].args[0].shape, anchors[0].op.axes
    return [(extent, axis in axes) for axis, extent in enumerate(shape) if extent != 1]


class _Request(NamedTuple):
    """How one node is computed along one walk."""

    operands: list[tuple[Entry, AxisWalk]]
    position: AxisWalk | None = None  #: within a reduction
    folds: tuple[int, ...] | None = None  #: None for a reduction over the nest's own dimensions
    picks: Sequence[tuple[int, AxisWalk]] = ()  #: for each part of a join, a pick and the place along it


class _Tracer:
    def __init__(
        self,
        members: Sequence[Entry],
        columnar: Set[Entry],
        facts: GraphFacts,
        dims: Sequence[tuple[int, bool]],
        may_share: bool,
    ) -> None:
        self.members = members
        self.columnar = columnar
        self.facts = facts
        self.extents = [extent for extent, _ in dims]
        self.rank = len(dims)
        self.kept = [dim for dim, (_, reduced) in enumerate(dims) if not reduced]
        self.reduced = [dim for dim, (_, reduced) in enumerate(dims) if reduced]
        short = [dim for dim in self.kept if self.extents[dim] <= COMPONENTS]
        self.shared = short if may_share and self.reduced and len(short) == 1 else []
        self.counts_on_sharing = False
        self.full = self._dense(range(self.rank))
        self.row = self._dense(self.kept)
        self.folds: list[int] = []
        self.picks: list[int] = []
        self.requests: dict[Entry, dict[AxisWalk, _Request]] = {}
        self.terms: dict[Term, int] = {}
        self.accesses: dict[Access, int] = {}
        self.constants: dict[int, int] = {}
        self.reads: set[Entry] = set()
        self.written: tuple[Entry, AxisWalk] | None = None

    def run(self) -> Traced:
        own = {member: self._own_walk(member) for member in self.members}
        self._send_walks(own)
        entries = list(self.requests)
        touched = [*entries, *self.reads, *([self.written[0].source] if self.written else [])]
        words = [2 * entry.size if entry.dtype in dt.COMPLEX else entry.size for entry in touched]
        wide = any(count > NARROW_LIMIT for count in (*words, self._size(range(self.rank))))
        self.index_type = dt.int64 if wide else dt.int32

        made: dict[tuple[Entry, AxisWalk], int] = {}
        for entry in reversed(entries):
            for walk, request in self.requests[entry].items():
                made[entry, walk] = self._term(entry, walk, request, made)
        outputs = [
            Output(made[member, walk], self._destination(member, walk)) for member, walk in own.items()
        ]
        rank = len(self.extents)
        nest = Nest(
            terms=list(self.terms),
            outputs=outputs,
            accesses=[
                Access(slot, dtype, strides + (0,) * (rank - len(strides)), offset, view)
                for slot, dtype, strides, offset, view in self.accesses
            ],
            constants=list(self.constants),
            extents=self.extents,
            kept=self.kept,
            reduced=self.reduced,
            folds=self.folds,
            wide=wide,
            picks=self.picks,
        )
        inlined = [entry for entry in entries if entry not in own]
        return Traced(nest, self.reads, inlined, self.counts_on_sharing)

    # From consumers to producers

    def _own_walk(self, member: Entry) -> AxisWalk:
        size = member.size
        if member in self.columnar:
            if size == self._size(self.reduced):
                return self._dense(self.reduced)
        elif size == self._size(self.kept):
            return self.row
        elif size == self._size(range(self.rank)):
            return self.full
        raise Cut(member)

    def _send_walks(self, own: dict[Entry, AxisWalk]) -> None:
        wanted = {member: {walk: None} for member, walk in own.items()}
        queue = sorted((-member.rank, member) for member in own)
        while queue:
            _, entry = heapq.heappop(queue)
            walks = list(wanted[entry])
            if len(walks) > 1 if entry in own else self._better_stored(entry, walks):
                raise Cut(entry)
            self.requests[entry] = {walk: self._request(entry, walk, entry in own) for walk in walks}
            for request in self.requests[entry].values():
                for arg, walk in request.operands:
                    source = arg.source
                    if source.op is Special.CONSTANT:
                        continue
                    if source.op is Special.STORED or (source in self.facts.stored and source not in own):
                        self.reads.add(source)
                        continue
                    if source not in wanted:
                        heapq.heappush(queue, (-source.rank, source))
                    wanted.setdefault(source, {})[walk] = None

    def _better_stored(self, entry: Entry, walks: Sequence[AxisWalk]) -> bool:
        if isinstance(entry.op, Join):  # only the schedules of maps know picks
            return walks != [self.full] or bool(self.reduced)
        if walks == [self.full] and not isinstance(entry.op, Reduction):
            return False
        is_too_costly = self._is_too_costly(entry, walks, [])
        if is_too_costly and self.shared and not self._is_too_costly(entry, walks, self.shared):
            self.counts_on_sharing = True
            return False
        return is_too_costly

    def _is_too_costly(self, entry: Entry, walks: Sequence[AxisWalk], shared: Sequence[int]) -> bool:
        """To compute again at each use, where the results along the `shared` dimensions make one use."""
        size, cost, work = entry.size, self.facts.costs[entry], 0
        for walk in walks:
            moving = [dim for dim, step in enumerate(walk.steps) if step and dim not in self.picks]
            per_row = not any(dim in self.reduced for dim in moving)
            loops = self.kept if per_row else [dim for dim in range(self.rank) if dim not in shared]
            work += self._size({*loops, *moving})
        if is_fold(entry):
            unrolled = max(self._size([dim for dim in self.folds if dim < len(walk.steps)]) for walk in walks)
            return work >= 2 * size or unrolled * entry.length > 4 * FOLD_LIMIT
        if len(walks) > 2 and cost > 1 and work >= 2 * size:
            return True  # stencils of stencils would otherwise grow without bound
        least = COSTLY // 2 if work >= 64 * size else COSTLY  # storing so few elements is nearly free
        if shared and work <= 2 * size:
            least = 4 * COSTLY
        return work >= 2 * size and cost >= least and (work - size) * cost > RECOMPUTE_LIMIT

    def _request(self, entry: Entry, walk: AxisWalk, is_member: bool) -> _Request:
        if isinstance(entry.op, Reduction):
            return self._reduction(entry, walk, is_member)
        if isinstance(entry.op, Join):
            return self._join(entry, walk)
        operands = [(arg, self._operand(entry, walk, entry.shape, arg)) for arg in entry.args]
        if entry.op is Special.WRITE:
            self.written = operands.pop(0)
        return _Request(operands)

    def _join(self, entry: Entry, walk: AxisWalk) -> _Request:
        """Each part is walked like the whole, but along the joined axis by a dimension of its own."""
        shape, axis = entry.shape, len(entry.shape) + entry.op.axis
        place = self._through(entry, walk, shape, _dense_over(shape, [axis]))
        operands, picks = [], []
        for part in entry.args:
            own = (*shape[:axis], part.shape[entry.op.axis], *shape[axis + 1 :])
            strides = c_strides(own)
            outer = self._through(entry, walk, shape, (*strides[:axis], 0, *strides[axis + 1 :]))
            steps = outer.steps + (0,) * (len(self.extents) - len(outer.steps)) + (strides[axis],)
            picks.append((len(self.picks), place))
            self.picks.append(len(self.extents))
            self.extents.append(own[axis])
            operands.append((part, self._operand(entry, _walk(steps, outer.start), own, part)))
            place = place._replace(start=place.start - own[axis])
        return _Request(operands, picks=picks)

    def _reduction(self, entry: Entry, walk: AxisWalk, is_member: bool) -> _Request:
        (arg,), axes = entry.args, entry.op.axes
        shape = arg.shape
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        spans_domain = is_member and self.reduced and math.prod(shape) == self._size(range(self.rank))
        rows = _dense_over(shape, kept)
        per_result = entry in self.columnar or walk == self.row
        if spans_domain and per_result and walk == self._through(entry, self.full, shape, rows):
            index = self._through(entry, self.full, shape, _dense_over(shape, axes))
            return _Request([(arg, self._operand(entry, self.full, shape, arg))], index)
        if not is_fold(entry):
            raise Cut(entry)

        strides = c_strides(shape)
        outer = self._through(entry, walk, tuple(shape[a] for a in kept), tuple(strides[a] for a in kept))
        folded = [axis for axis in axes if shape[axis] != 1]
        first = len(self.extents)
        self.extents += [shape[axis] for axis in folded]
        steps = outer.steps + (0,) * (first - len(outer.steps)) + tuple(strides[axis] for axis in folded)
        inner = self._operand(entry, _walk(steps, outer.start), shape, arg)
        dims = range(first, len(self.extents))
        self.folds += dims
        return _Request([(arg, inner)], self._dense(dims), tuple(map(self.folds.index, dims)))

    def _operand(self, entry: Entry, walk: AxisWalk, shape: Shape, arg: Entry) -> AxisWalk:
        """The walk over the source of `arg` that goes with a walk over `shape`, to which it broadcasts."""
        if arg.shape == shape and arg.op is not Special.VIEW:
            return walk
        if not arg.shape:
            return AxisWalk((), arg.offset) if arg.op is Special.VIEW else _STILL
        steps, start = self._through(entry, walk, shape, broadcast_strides(arg.shape, arg.strides, shape))
        return AxisWalk(steps, start + arg.offset)

    def _through(self, entry: Entry, walk: AxisWalk, shape: Shape, strides: Shape) -> AxisWalk:
        try:
            return _walk(*compose(self.extents, walk.steps, walk.start, shape, strides))
        except Misfit as misfit:
            if misfit.inner and misfit.dim < self.rank:
                raise
            raise Cut(entry) from None

    # From producers to consumers

    def _term(
        self, entry: Entry, walk: AxisWalk, request: _Request, made: dict[tuple[Entry, AxisWalk], int]
    ) -> int:
        args = tuple([
            made[arg.source, along] if arg.source in self.requests else self._leaf(arg, along)
            for arg, along in request.operands
        ])  # fmt: skip
        if entry.op is Special.WRITE:
            return args[0]
        if entry.op is Special.IOTA:
            return self._cast(self._index(walk), entry.dtype)
        if request.picks:
            earlier: tuple[int, ...] = ()
            for arg, (pick, place) in zip(args, request.picks, strict=True):
                operands = self._index(place), self._cast(arg, entry.dtype), *earlier
                earlier = (self._add(TermKind.JOIN, entry.dtype, pick, operands),)
            return earlier[0]
        if request.position is None:
            return self._add(TermKind.MAP, entry.dtype, entry.op, args)

        reducer, dtype = entry.op.reducer, entry.op.accumulator
        state = (self._cast(args[0], dtype), *([self._index(request.position)] if reducer.indexed else []))
        if request.folds is None:
            whole = self._add(
                TermKind.CROSS if entry in self.columnar else TermKind.REDUCE, dtype, reducer, state
            )
        else:
            whole = self._add(TermKind.FOLD, dtype, (reducer, request.folds), state)
        result = self._add(
            TermKind.PART, self.index_type if reducer.indexed else dtype, len(state) - 1, (whole,)
        )
        return self._cast(result, entry.dtype)

    def _leaf(self, arg: Entry, walk: AxisWalk) -> int:
        if arg.op is Special.CONSTANT:
            assert arg.value is not None
            return self._add(
                TermKind.CONSTANT, arg.dtype, self.constants.setdefault(arg.value, len(self.constants))
            )
        if self._races_with_the_write(arg, walk):
            raise Cut(next(entry for entry in self.requests if entry.op is Special.WRITE).args[1].source)
        return self._add(
            TermKind.TABLE if arg.op is Special.TABLE else TermKind.LOAD, arg.dtype, self._access(arg, walk)
        )

    def _races_with_the_write(self, arg: Entry, walk: AxisWalk) -> bool:
        """One item may read what another writes, unless each reads just the element that it writes."""
        if not self.written or arg.source is not self.written[0].source or not self.rank:
            return False
        target, written = self.written
        if arg.op is Special.TABLE:
            return True
        return walk != written and may_overlap(*[(x.shape, x.strides, x.offset) for x in (arg, target)])

    def _destination(self, member: Entry, walk: AxisWalk) -> int | None:
        if member is self.facts.effect:
            return None
        if member.op is Special.WRITE and self.written:
            return self._access(*self.written)
        return self._access(member, walk)

    def _access(self, arg: Entry, walk: AxisWalk) -> int:
        view = arg.number if arg.op is Special.VIEW and arg.source.op is Special.STORED else None
        access = Access(arg.source.number, arg.dtype, walk.steps, walk.start, view)
        return self.accesses.setdefault(access, len(self.accesses))

    def _index(self, walk: AxisWalk) -> int:
        access = Access(None, self.index_type, walk.steps, walk.start)
        return self._add(
            TermKind.INDEX, self.index_type, self.accesses.setdefault(access, len(self.accesses))
        )

    def _cast(self, term: int, dtype: DType) -> int:
        return self._add(TermKind.MAP, dtype, cast(dtype), (term,))

    def _add(self, kind: TermKind, dtype: DType, detail: object, args: tuple[int, ...] = ()) -> int:
        return self.terms.setdefault(Term(kind, dtype, detail, args), len(self.terms))

    def _size(self, dims: Sequence[int] | Set[int]) -> int:
        return math.prod([self.extents[dim] for dim in dims])

    def _dense(self, dims: Sequence[int]) -> AxisWalk:
        return _walk(_dense_over(self.extents, dims))


def _dense_over(shape: Sequence[int], axes: Sequence[int]) -> Shape:
    """Strides that count through `axes` in C order, and stand still along the others."""
    dense = dict(zip(axes, c_strides(tuple(shape[axis] for axis in axes)), strict=True))
    return tuple(dense.get(axis, 0) for axis in range(len(shape)))


def _walk(steps: Shape, start: int = 0) -> AxisWalk:
    while steps and not steps[-1]:
        steps = steps[:-1]
    return AxisWalk(steps, start)
