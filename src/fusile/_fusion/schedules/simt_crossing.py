"""Reductions along rows and down columns in one reading, as the gradient of a layer norm needs.

One wave of groups loops over all the rows. An item always has the same columns, so it keeps their running
states in registers, and stores them at the end as one part of each column. A second kernel combines them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusile._compiler.scalar import Scalar
from fusile._fusion.emitter import ORIGIN, Coordinate, Pass, Template
from fusile._fusion.nest import Nest, TermKind
from fusile._fusion.schedules.decision import FirstStage, Schedule
from fusile._fusion.schedules.running import Running
from fusile._fusion.schedules.simt_map import group_size, pack_width
from fusile._fusion.schedules.simt_reduce import REGISTERS, fits_registers, in_registers, words
from fusile._fusion.schedules.simt_rows import PARTS, REDUCED, ROWS, RowKernel, RowOptions, Totals
from fusile._fusion.spec import Spec, separate
from fusile._integers import power_above
from fusile._runtime import Limits

#: What an item needs besides its elements and states, for the compiler to overlap their arithmetic.
WORKING_REGISTERS = 56

#: The most groups that a multiprocessor of any recent GPU holds.
MOST_GROUPS = 16

#: Fewer work-items on a multiprocessor cannot hide the latency of their arithmetic.
FEWEST_ITEMS = 384

#: With fewer rows to a part, writing the parts and reading them again would cost about what is saved.
FEWEST_ROWS = 8

#: Packs of this width may leave fewer places beyond the end of a row, and arithmetic is the limit.
NARROW_PACK = 4

SHORTEST_ROW = 32
SMALLEST_GROUP = 32


class Wave(NamedTuple):
    options: RowOptions
    resident: int  #: groups on each multiprocessor

    def parts(self, limits: Limits) -> int:
        """Into how many parts each column is cut."""
        return limits.cores * self.resident * self.options.rows


def _wave(nest: Nest, limits: Limits) -> Wave | None:
    """The largest share of a row for an item that fits, since a row's exchanges cost the same for any."""
    length = nest.size(nest.reduced)
    if length < SHORTEST_ROW or nest.folds or nest.has_effects or not nest.reduces_innermost:
        return None
    loads = [load for load in nest.loads if any(load.strides[dim] for dim in nest.reduced)]
    held = [load.dtype for load in loads + nest.streaming(loads)]
    held += [nest.terms[arg].dtype for crossing in nest.crossings for arg in crossing.args]
    widest = pack_width(nest, [nest.kept, nest.reduced], REDUCED)
    for share in (16, 8, 4) if length > 64 else (8, 4):
        lanes = power_above(length) // share
        group = max(lanes, SMALLEST_GROUP)
        widths = min(widest, share), min(widest, NARROW_PACK)
        ways = [in_registers(nest, limits, width, lanes, group // lanes) for width in widths]
        options = min(ways, key=lambda way: way.items * way.width)
        if (elements := options.items * options.width) == 16 and length <= 256:
            continue  # so short a row gets the largest share only where narrow packs cut it down
        resident = min(REGISTERS // (group * (words(held) * elements + WORKING_REGISTERS)), MOST_GROUPS)
        # With no warps, the compiler may not fit a large group's registers.
        may_fit = resident * group >= FEWEST_ITEMS and group <= group_size(
            limits, 512 if limits.warp else 256
        )
        if may_fit and fits_registers(nest, options):
            # A multiprocessor's four quarters each have their own registers.
            wave = Wave(options, resident * group // 128 * 128 // group)
            return wave if nest.size(nest.kept) >= FEWEST_ROWS * wave.parts(limits) else None
    return None


def suits(nest: Nest, limits: Limits) -> bool:
    return _wave(nest, limits) is not None


def first_stage(nest: Nest, limits: Limits, first_slot: int) -> FirstStage:
    wave = _wave(nest, limits)
    assert wave is not None
    first, second, sizes = nest.split(wave.parts(limits), first_slot, parts_adjoin=False)
    axes = [first.kept, first.reduced, second.reduced]
    spec, geometry = separate(first, axes, {}, REDUCED, wave.options.width)
    return FirstStage(
        Schedule(_build, wave, spec, geometry, (limits.cores * wave.resident, 1, 1)), second, sizes
    )


def _build(spec: Spec, wave: Wave) -> Template:
    template = _CrossingKernel(spec, wave.options).build()
    template.kernel.resident = wave.resident
    return template


class _CrossingKernel(RowKernel):
    def build(self) -> Template:
        b, emitter, terms = self.b, self.emitter, self.spec.terms
        self.take_columns(self.lane * self.width, emitter.extent(REDUCED))
        self.columns = [column for columns, _ in self.packs for column in columns]
        crossings = [number for number in emitter.live if terms[number].kind is TermKind.CROSS]
        self.running: Totals = {
            (column, number): Running(emitter, number, "running")
            for column, number in itertools.product(self.columns, crossings)
        }
        top = self.group * self.options.rows
        self._loop_over_rows(top, emitter.extent(PARTS))

        part = Coordinate(top + self.place)
        for columns, inside in self.packs:
            with b.provided(inside):
                for output in emitter.column_outputs:
                    _, _, which, (crossing,) = terms[output.term]
                    values = [self.running[column, crossing].state[which] for column in columns]
                    emitter.store(output, [(ORIGIN, column, part) for column in columns], values)
        return emitter.finish()

    def _loop_over_rows(self, first: Scalar, step: Scalar) -> None:
        """Each turn loads the next one's rows. There are too few items to hide the latency otherwise."""
        b, emitter = self.b, self.emitter
        places = list(itertools.product(self.streams, self.columns))

        def fetch(top: Scalar) -> list[Scalar]:
            self.take_rows(top)
            return [self.values([load], self.rows[0], column)[0] for load, column in places]

        ahead = [b.variable(value, name="ahead") for value in fetch(first)]
        with b.range(first, emitter.extent(ROWS), step, unroll=1) as top:
            fetched = [variable.get() for variable in ahead]
            for variable, value in zip(ahead, fetch(top + step), strict=True):
                variable.set(value)
            self.take_rows(top)
            for (load, column), value in zip(places, fetched, strict=True):
                emitter.provide(load, (self.rows[0], column), value)
            self.walk()
            if any(self.turns.values()):
                b.barrier()  # the next turn begins with the buffers that this one has ended with

    def accumulate(
        self, each: Pass, columns: Sequence[Coordinate], inside: Scalar | None, totals: Totals
    ) -> None:
        for number, column in itertools.product(each.crossings, columns):
            running = self.running[column, number]
            element = self.values(running.operands, self.rows[0], column)
            running.add([element], None if self.options.rows == 1 else self.has_row)
        super().accumulate(each, columns, inside, totals)
