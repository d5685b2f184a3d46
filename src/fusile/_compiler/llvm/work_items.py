"""Turns what one work-item runs into what one thread runs for a whole group.

The kernel is cut into regions. Each starts at the top or just after a barrier, and holds all the code that
an item can reach from there before its next barrier. A region runs as a loop over the items, and the barrier
where they stopped picks the next region. So a kernel with no barrier is one plain loop.

A register that lives across a barrier is computed again if positions and arguments determine it, kept once
if it counts a loop of the whole group, and otherwise kept in an array with a place for each item.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusile import _dtypes as dt
from fusile._compiler import flow, ir
from fusile._dtypes import DType

#: The most items in a group of a kernel that has barriers and does not state its group.
MAX_GROUP = 1024

_FINISHED = ir.Literal(dt.int32, -1)


def serialize(kernel: ir.Kernel) -> ir.Kernel:
    """The same kernel with no `Barrier` and no "local_id", to be run once for each group."""
    return _GroupLoops(kernel).serialized()


def _move(target: ir.Register, value: ir.Operand) -> ir.Compute:
    return ir.Compute(target, "move" if target.dtype is value.dtype else "convert", (value,))


def _compute(body: list[ir.Statement], primitive: str, dtype: DType, *args: ir.Operand) -> ir.Register:
    target = ir.Register(dtype)
    body.append(ir.Compute(target, primitive, args))
    return target


def _index(value: int) -> ir.Literal:
    return ir.Literal(dt.int64, value)


class _GroupLoops:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.capacity = math.prod(kernel.group) if kernel.group else MAX_GROUP
        self.ids = [ir.Register(dt.int64, f"local_{axis}") for axis in "xyz"]
        self.sizes = [ir.Register(dt.int64, f"size_{axis}") for axis in "xyz"]
        self.item = ir.Register(dt.int64, "item")
        self.stopped_at = ir.Register(dt.int32, "stopped_at")

        body = flow.pruned(kernel.body)
        self.sources = flow.definitions(body)
        # An item that assigns to an argument must not change it for the next item.
        self.scalars = [replace(s) if s in self.sources else s for s in kernel.scalars]
        copies = [
            _move(s, given) for s, given in zip(kernel.scalars, self.scalars, strict=True) if s is not given
        ]
        self.recipes: dict[ir.Register, ir.Statement] = {}
        self.uniform = set(self.scalars)
        self.held: dict[ir.Register, ir.Register] = {}  # the group's copy of each of its counters
        self.arrays: dict[ir.Register | ir.Buffer, ir.Buffer] = {}  # what has a place for each item
        self.barriers: list[ir.Barrier] = []
        if self.capacity == 1:
            body = flow.rewrite(body, lambda s: () if isinstance(s, ir.Barrier) else (s,))
        elif flow.contains(body, ir.Barrier):
            self.find_recipes(body)
            body = flow.rewrite(body, self.open_loop)
            self.barriers = [s for s in ir.walk(body) if isinstance(s, ir.Barrier)]
        self.body = [*copies, *body]

    def serialized(self) -> ir.Kernel:
        regions = [self.region(start) for start in (None, *self.barriers)]
        if self.barriers:
            self.allocate(regions[1:])
        body: list[ir.Statement] = [ir.Position(size, "group_size", i) for i, size in enumerate(self.sizes)]
        body += self.over_items(regions[0], first=True)
        if self.barriers:
            dispatch = ir.Loop()
            finished = _compute(dispatch.body, "eq", dt.bool_, self.stopped_at, _FINISHED)
            dispatch.body.append(ir.If(finished, [ir.Leave(dispatch)]))
            for number, region in enumerate(regions[1:]):
                is_next = _compute(
                    dispatch.body, "eq", dt.bool_, self.stopped_at, ir.Literal(dt.int32, number)
                )
                dispatch.body.append(ir.If(is_next, self.over_items(region, first=False)))
            body.append(dispatch)
        scratch = [buffer for buffer in self.kernel.scratch if buffer not in self.arrays]
        return replace(
            self.kernel, body=body, scalars=self.scalars, scratch=[*scratch, *self.arrays.values()]
        )

    # Cutting at barriers

    def open_loop(self, statement: ir.Statement) -> list[ir.Statement]:
        """Spells out the counting of a loop with a barrier, so that a region can start in its middle."""
        if not isinstance(statement, ir.For) or not flow.contains(statement.body, ir.Barrier):
            return [statement]
        counter, loop = statement.counter, ir.Loop()
        is_uniform = all(
            isinstance(x, ir.Literal) or x in self.uniform for x in (statement.start, statement.step)
        )
        if is_uniform and len(self.sources[counter]) == 1:
            self.held[counter] = replace(counter)
        finished = _compute(loop.body, "le", dt.bool_, statement.stop, counter)
        loop.body.append(ir.If(finished, [ir.Leave(loop)]))
        loop.body += flow.rewrite(statement.body, lambda s: (s,), {statement: loop})
        loop.body.append(ir.Compute(counter, "add", (counter, statement.step)))
        return [_move(counter, statement.start), loop]

    def region(self, start: ir.Barrier | None) -> ir.Block:
        region = ir.Block()

        def stop_at_barrier(statement: ir.Statement) -> Sequence[ir.Statement]:
            if not isinstance(statement, ir.Barrier):
                return [statement]
            number = ir.Literal(dt.int32, self.barriers.index(statement))
            return [_move(self.stopped_at, number), ir.Leave(region)]

        onward = self.body if start is None else _after(start, self.body)
        region.body = _reachable(flow.rewrite(onward, stop_at_barrier))
        return region

    # Values that outlive a region

    def find_recipes(self, body: Sequence[ir.Statement]) -> None:
        for statement in ir.walk(body):
            if not isinstance(statement, ir.Position | ir.Compute):
                continue
            target, inputs = statement.target, flow.reads(statement)
            if len(self.sources[target]) > 1 or target in self.kernel.scalars:
                continue
            if isinstance(statement, ir.Compute):
                may_trap = statement.primitive in ("div", "rem") and statement.args[1] in inputs
                if may_trap or not all(x in self.recipes or x in self.uniform for x in inputs):
                    continue
            self.recipes[target] = statement
            is_local_id = isinstance(statement, ir.Position) and statement.kind == "local_id"
            if not is_local_id and self.uniform.issuperset(inputs):
                self.uniform.add(target)

    def allocate(self, regions: Sequence[ir.Block]) -> None:
        for buffer in self.kernel.scratch:
            if buffer.space == "local":
                self.arrays[buffer] = replace(buffer, length=buffer.length * self.capacity)
        for region in regions:
            for register in flow.exposed(region.body, [*self.scalars, *self.recipes, *self.held]):
                word = dt.uint8 if register.dtype is dt.bool_ else register.dtype
                self.arrays[register] = ir.Buffer(word, "shared", register.name, self.capacity)

    def restore(self, region: ir.Block, first: bool) -> list[ir.Statement]:
        """Gives a value to whatever `region` may read, so that nothing is carried from item to item."""
        pending = flow.exposed(region.body, [*self.scalars, *self.held])
        body: list[ir.Statement] = []
        repeated: set[ir.Register] = set()
        for register in pending:
            if register in self.recipes:
                if register not in repeated:
                    repeated.add(register)
                    pending += [x for x in flow.reads(self.recipes[register]) if x in self.recipes]
            elif first:
                body.append(_move(register, ir.Literal(register.dtype, 0)))
            else:
                word = ir.Register(self.arrays[register].dtype)
                body += [ir.Load((word,), self.arrays[register], self.item), _move(register, word)]
        return body + [recipe for register, recipe in self.recipes.items() if register in repeated]

    def save(self, statement: ir.Statement) -> Iterator[ir.Statement]:
        yield statement
        for register in flow.writes(statement):
            if register in self.arrays:
                word = ir.Register(self.arrays[register].dtype)
                yield _move(word, register)
                yield ir.Store(self.arrays[register], self.item, (word,))

    # The loop over items

    def over_items(self, region: ir.Block, first: bool) -> list[ir.Statement]:
        x, y, z = self.ids
        body: list[ir.Statement] = []
        if self.barriers:
            row = _compute(body, "add", dt.int64, _compute(body, "mul", dt.int64, z, self.sizes[1]), y)
            body.append(
                ir.Compute(self.item, "add", (_compute(body, "mul", dt.int64, row, self.sizes[0]), x))
            )
            body.append(_move(self.stopped_at, _FINISHED))
        body += [_move(counter, held) for counter, held in self.held.items()]
        body += self.restore(region, first)
        body += flow.rewrite([region], self.save) if self.arrays else [region]

        independent = not any(map(self.links_items, ir.walk(body)))
        body = flow.rewrite(body, self.for_one_item)
        for axis, (counter, size) in enumerate(zip(self.ids, self.sizes, strict=True)):
            if self.kernel.group and self.kernel.group[axis] == 1:
                body = [_move(counter, _index(0)), *body]
            else:
                stop = _index(self.kernel.group[axis]) if self.kernel.group else size
                body = [ir.For(counter, _index(0), stop, _index(1), independent, body=body)]
                independent = False
        return body + [_move(held, counter) for counter, held in self.held.items()]

    def links_items(self, statement: ir.Statement) -> bool:
        """Whether items that run one after another may meet in the memory that `statement` writes."""
        if isinstance(statement, ir.Store):
            return statement.buffer.space == "local" and statement.buffer not in self.arrays
        fault_table = self.kernel.buffers[-1] if self.kernel.faults else None
        return isinstance(statement, ir.Atomic) and statement.buffer is not fault_table

    def for_one_item(self, statement: ir.Statement) -> list[ir.Statement]:
        if isinstance(statement, ir.Position) and statement.kind == "local_id":
            return [_move(statement.target, self.ids[statement.axis])]
        if isinstance(statement, ir.Atomic) and statement.buffer.space == "shared":
            return _unlocked(statement)
        if isinstance(statement, ir.Load | ir.Store) and statement.buffer in self.arrays:
            body: list[ir.Statement] = []
            start = _compute(body, "mul", dt.int64, self.item, _index(statement.buffer.length))
            index = _compute(
                body, "add", dt.int64, start, _compute(body, "convert", dt.int64, statement.index)
            )
            return [*body, replace(statement, buffer=self.arrays[statement.buffer], index=index)]
        return [statement]


def _after(barrier: ir.Barrier, body: Sequence[ir.Statement]) -> list[ir.Statement]:
    """The rest of `body`, for an item that stands at a barrier somewhere inside it."""
    place = next(i for i, statement in enumerate(body) if barrier in ir.walk([statement]))
    holder, rest = body[place], list(body[place + 1 :])
    if isinstance(holder, ir.If):
        return _after(barrier, holder.body if barrier in ir.walk(holder.body) else holder.otherwise) + rest
    if isinstance(holder, ir.Block | ir.Loop):
        remainder = ir.Block()
        remainder.body = flow.rewrite(_after(barrier, holder.body), lambda s: (s,), {holder: remainder})
        if isinstance(holder, ir.Loop):
            remainder.body.append(holder)
        return [remainder, *rest]
    return rest


def _reachable(body: list[ir.Statement]) -> list[ir.Statement]:
    """Drops, in place, whatever follows a `Leave`."""
    for place, statement in enumerate(body):
        if isinstance(statement, ir.Leave):
            del body[place + 1 :]
        elif isinstance(statement, ir.If | flow.Scope):
            _reachable(statement.body)
            if isinstance(statement, ir.If):
                _reachable(statement.otherwise)
    return body


def _unlocked(atomic: ir.Atomic) -> list[ir.Statement]:
    """An atomic on memory that only this thread can see."""
    dtype, word = atomic.target.dtype, ir.Register(atomic.buffer.dtype)
    body: list[ir.Statement] = [ir.Load((word,), atomic.buffer, atomic.index)]
    old = _compute(body, "bitcast", dtype, word)
    new = atomic.args[-1]
    if atomic.kind == "cas":
        new = _compute(body, "select", dtype, _compute(body, "eq", dt.bool_, old, atomic.args[0]), new, old)
    elif atomic.kind != "exchange":
        new = _compute(body, atomic.kind, dtype, old, new)
    stored = _compute(body, "bitcast", word.dtype, new)
    return [*body, ir.Store(atomic.buffer, atomic.index, (stored,)), _move(atomic.target, old)]
