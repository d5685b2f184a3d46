"""Who works on one matrix: a work-item, part or all of a group, or as many groups as each step can use.

A method is a function of a `Team` and of matrices, which it slices and hands to steps. A step is a function
of a `Crew`, which builds its code. A crew is itself a team that puts all the steps into one kernel, and
`Launches` is one that launches a kernel for each. So a method is written once for matrices of any size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from operator import and_
from typing import Any, NamedTuple, TypeAlias

from numpy.linalg import LinAlgError

from fusile import _dtypes as dt
from fusile._algorithms.factorizations.arithmetic import larger
from fusile._algorithms.factorizations.matrix import Index, Matrix, least
from fusile._algorithms.groups import launch
from fusile._compiler import ir, ops
from fusile._compiler.builder import Builder
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._integers import ceil_div
from fusile._runtime import Engine

Step: TypeAlias = Callable[..., Any]
Term: TypeAlias = Callable[[Index], Scalar]

#: One launch makes so many turns of an iteration, since a driver may end a kernel that runs for seconds.
TURNS_A_LAUNCH = 32


class Style(NamedTuple):
    """How a crew's code is built."""

    index_type: DType
    lanes: int  #: its work-items
    crews: int = 1  #: in its group. They share their barriers
    widens: bool = False  #: it works in double precision wherever that takes no more of the device's memory
    unrolls: bool = False  #: loops of known length are written out
    hint: int = 1  #: `For.unroll` of loops over elements. With 0, a whole method compiles five times slower

    def working(self, dtype: DType) -> DType:
        return ops.result_type(dtype, dt.float64) if self.widens and dtype.kind in "fc" else dtype


class Team:
    """Each step sees all that the steps before it wrote. This team runs none, and notes what room they need.

    A step's arguments are matrices, indices, and options that are no integers.
    """

    def __init__(self) -> None:
        self.rooms: list[tuple[int, int, DType]] = []

    def matrix(self, rows: Index, columns: Index, dtype: DType) -> Matrix:
        """Room to work in. It may be of a more precise dtype."""
        self.rooms.append((rows, columns, dtype))
        return Matrix(None, dtype, 0, rows, columns, 0, 0)

    def range(self, start: Index, stop: Index) -> Iterable[Index]:
        return ()

    def backwards(self, stop: Index) -> Iterator[Index]:
        for i in self.range(0, stop):
            yield stop - 1 - i

    def run(self, step: Step, *arguments: Any) -> None:
        """`step(crew, *arguments)`."""

    def map(self, step: Step, count: Index, *arguments: Any) -> None:
        """`step(crew, j, *arguments)` for each j below the count, in any order."""

    def parts(self, rows: Index) -> int:
        """How many crews it takes to give each item one of the rows."""
        return 1

    def iterate(self, step: Step, most: Index, parts: int, *arguments: Any) -> None:
        """`step(crew, part, *arguments)` for each part, until it gives true or has run about `most` times."""


class Crew(Team):
    """The work-items that build a step together: one, some of a group, or all of it."""

    def __init__(self, b: Builder, style: Style, room: Callable[..., Matrix] | None = None) -> None:
        self.b, self.lanes, self._style, self._room = b, style.lanes, style, room
        self._item: Index = b.position("local_id") if self.lanes > 1 else 0
        self.lane: Index = self._item & (self.lanes - 1) if style.crews > 1 else self._item
        #: Each item by itself.
        self.solo: Crew = Crew(b, style._replace(lanes=1, crews=1)) if self.lanes > 1 else self

    def matrix(self, rows: Index, columns: Index, dtype: DType) -> Matrix:
        assert self._room is not None
        return self._room(rows, columns, dtype)

    def range(self, start: Index, stop: Index, step: int = 1, unroll: int = 1) -> Iterator[Index]:
        """A loop that every item runs in full."""
        if self._style.unrolls and type(start) is type(stop) is int:
            yield from range(start, stop)
        else:
            with self.b.range(start, stop, step, unroll=unroll) as i:
                yield i

    def run(self, step: Step, *arguments: Any) -> None:
        step(self, *arguments)
        self.sync()

    def map(self, step: Step, count: Index, *arguments: Any) -> None:
        for j in self.each(0, count):
            step(self.solo, j, *arguments)
        self.sync()

    def iterate(self, step: Step, most: Index, parts: int, *arguments: Any) -> None:
        _repeat(self, 0, step, most, *arguments)

    # Within a step

    def each(self, start: Index, stop: Index) -> Iterator[Index]:
        """A loop whose turns the items share."""
        return self.range(start + self.lane, stop, self.lanes, self._style.hint)

    def first(self) -> AbstractContextManager[Any]:
        """What one item does for all."""
        return self.b.when(self.lane == 0) if self.lanes > 1 else nullcontext()

    def sync(self) -> None:
        if self.lanes > 1:
            self.b.barrier()

    def in_every_crew(self, condition: Scalar) -> Scalar:
        """It waits for the whole group. Another barrier must come before the next call."""
        if self._style.crews == 1:
            self.sync()
            return condition
        votes = self.b.shared(dt.int32, self._style.crews, "votes")
        with self.first():
            votes[self._item // self.lanes] = condition
        self.sync()
        return reduce(and_, [votes[i] for i in range(self._style.crews)]) != 0

    def index(self, i: Index) -> Scalar:
        return self.b.astype(i, self.b.index)

    def fail(self, condition: Scalar, message: str) -> None:
        with self.b.when(condition):
            self.b.fault(lambda details: LinAlgError(message))

    def exchange(self, x: Matrix, i: Scalar) -> None:
        """Swaps a vector's first element with another. One item does it."""
        if self._style.unrolls:  # an index that is not known would take the matrix out of its registers
            for other in range(1, x.rows):
                top, low = x[0], x[other]
                x[0], x[other] = self.b.select(i == other, low, top), self.b.select(i == other, top, low)
        else:
            x[0], x[i] = x[i], x[0]

    def sum(self, start: Index, stop: Index, term: Term, dtype: DType) -> Scalar:
        zero = self.b.constant(0, self._style.working(dtype))
        (total,) = self._reduce(start, stop, lambda i: [term(i)], lambda x, y: [x[0] + y[0]], [zero])
        return total.astype(dtype)

    def largest(self, start: Index, stop: Index, term: Term, dtype: DType) -> Scalar:
        """Of terms that are not negative. A NaN wins."""
        zero = self.b.constant(0, dt.real_part(dtype))
        return self._reduce(start, stop, lambda i: [term(i)], lambda x, y: [larger(x[0], y[0])], [zero])[0]

    def place_of_largest(self, count: Index, term: Term, dtype: DType) -> Scalar:
        """Of terms that are not negative. A NaN counts as infinite."""
        b = self.b

        def candidate(i: Index) -> list[Scalar]:
            value = term(i)
            return [b.select(b.isnan(value), float("inf"), value), self.index(i)]

        def better(old: Sequence[Scalar], new: Sequence[Scalar]) -> list[Scalar]:
            wins = new[0] > old[0]
            return [b.select(wins, x, y) for x, y in zip(new, old, strict=True)]

        zeros = [b.constant(0, dt.real_part(dtype)), self.index(0)]
        return self._reduce(0, count, candidate, better, zeros)[1]

    def _reduce(
        self, start: Index, stop: Index, term: Step, merge: Step, zeros: list[Scalar]
    ) -> list[Scalar]:
        """Every item gets the result, and by then all of them have computed their terms."""
        state = [self.b.variable(zero) for zero in zeros]

        def take(values: list[Scalar]) -> None:
            for variable, value in zip(state, merge(state, values), strict=True):
                variable.set(value)

        for i in self.each(start, stop):
            take(term(i))
        if self.lanes == 1:
            return [variable.get() for variable in state]
        items = self.lanes * self._style.crews
        cells = [self.b.shared(zero.dtype, items + self._style.crews, "partial") for zero in zeros]
        total = items + self._item // self.lanes if self._style.crews > 1 else items
        for cell, variable in zip(cells, state, strict=True):
            cell[self._item] = variable
        self.sync()
        with self.first():
            for lane in self.range(1, least(stop - start, self.lanes), unroll=self._style.hint):
                take([cell[self._item + lane] for cell in cells])
            for cell, variable in zip(cells, state, strict=True):
                cell[total] = variable
        self.sync()
        return [cell[total] for cell in cells]


def _repeat(crew: Crew, part: Index, step: Step, most: Index, *arguments: Any) -> None:
    b = crew.b
    with b.block() as turns, b.range(0, most), b.when(crew.in_every_crew(step(crew, part, *arguments))):
        b.leave(turns)


class Launches(Team):
    """Launches each step for the whole batch, with a group for each column that the step maps."""

    def __init__(self, engine: Engine, batch: int, style: Style) -> None:
        self._engine, self._batch, self._style = engine, batch, style._replace(hint=0)

    def matrix(self, rows: Index, columns: Index, dtype: DType) -> Matrix:
        height = rows | 1  # or the elements of a row may all share a set of the cache
        memory = self._engine.allocate(self._batch * height * columns * dtype.itemsize)
        return Matrix((memory, height * columns), dtype, 0, rows, columns, 1, height)

    def range(self, start: Index, stop: Index) -> Iterable[Index]:
        return range(start, stop)

    def run(self, step: Step, *arguments: Any) -> None:
        self.map(_once, 1, step, *arguments)

    def parts(self, rows: Index) -> int:
        return max(1, min(ceil_div(rows, self._style.lanes), self._engine.limits.cores // self._batch))

    def iterate(self, step: Step, most: Index, parts: int, *arguments: Any) -> None:
        for _ in range(0, most, TURNS_A_LAUNCH):
            self.map(_repeat, parts, step, TURNS_A_LAUNCH, *arguments)

    def map(self, step: Step, count: Index, *arguments: Any) -> None:
        kinds: list[Any] = []
        memories, numbers = [], [count]
        for x in arguments:
            if type(x) is Matrix:
                kinds.append(_Window(x.dtype, x.conjugated, x.down == 1))
                memories.append(x.store[0])
                numbers += x.store[1], x.start, x.rows, x.columns, x.down, x.across
            elif type(x) is int:
                kinds.append(int)
                numbers.append(x)
            else:
                kinds.append(x)
        if count:
            variant = step, self._style, *kinds
            launch(self._engine, _build_step, variant, self._batch * count, memories, *numbers, whole=False)


class _Window(NamedTuple):
    dtype: DType
    conjugated: bool
    has_dense_columns: bool


def _once(crew: Crew, j: Index, step: Step, *arguments: Any) -> None:
    step(crew, *arguments)


def _build_step(variant: tuple[Any, ...]) -> ir.Kernel:
    step, style, *kinds = variant
    index = style.index_type
    name = (kinds[0] if step in (_once, _repeat) else step).__name__.strip("_")
    b = Builder(name, index=index, group=(style.lanes, 1, 1))
    group, count = b.position("group_id"), b.parameter(index, "count")
    member = group // count

    def argument(kind: Any) -> Any:
        if type(kind) is not _Window:
            return b.parameter(index) if kind is int else kind
        stride, start, rows, columns, down, across = [b.parameter(index) for _ in range(6)]
        window = start + member * stride, rows, columns, 1 if kind.has_dense_columns else down, across
        return Matrix(b.buffer(kind.dtype), kind.dtype, *window, kind.conjugated)

    step(Crew(b, style), group - member * count, *map(argument, kinds))
    b.kernel.aliased = True
    for buffer in b.kernel.buffers if b.kernel.faults else ():
        buffer.written = True  # so that the fault marks all that is computed from them
    return b.finish()
