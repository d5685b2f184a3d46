"""Decides which nodes get memory, and which of those share a kernel.

First every node that must be stored is traced alone, and whatever cannot be inlined into it is
stored as well. Long reductions always are. Then kernels are merged wherever their loops agree, which
is how a softmax becomes one kernel, and what was stored only for a merged reader is dropped again.
Last, reductions down columns join a kernel that walks the rows of the same data.

A procedure reads and writes memory, so its operands and results are stored, unless it absorbs the kernel that
gives its last operand or the first that reads its result.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from fusile._fusion import schedules
from fusile._fusion.absorption import Pair
from fusile._fusion.flat import Entry
from fusile._fusion.nest import Nest
from fusile._fusion.operations import Procedure, Reduction, Sibling, Special, check_of
from fusile._fusion.tracer import Cut, GraphFacts, Traced, is_fold, trace
from fusile._runtime import Engine, Limits

#: Compile time and register pressure grow faster than the gain beyond these.
MOST_TERMS = 512
MOST_ARGUMENT_BYTES = 4000
MOST_UNRELATED_ACCESSES = 32

#: Each merge traces the whole kernel again. These keep that work linear in the size of the graph.
MERGE_ATTEMPTS = 3
MOST_MEMBERS = 32

#: How far back a kernel looks for another of its shape.
NEIGHBOURS = 64


@dataclass(eq=False)
class Group:
    members: list[Entry]
    traced: Traced
    columnar: frozenset[Entry]  #: the members that have an element for each column, not each row

    @property
    def reads(self) -> set[Entry]:
        return self.traced.reads

    @cached_property
    def touched(self) -> set[Entry]:
        """What it reads or computes in bulk: a kernel that shares some saves traffic by merging."""
        nest = self.traced.nest
        rows = nest.size(nest.kept)
        entries = (*self.members, *self.traced.reads, *self.traced.inlined)
        return {entry for entry in entries if entry.size >= rows}

    @cached_property
    def checks(self) -> set[Hashable]:
        """The ways in which it can fault."""
        entries = (*self.members, *self.traced.inlined)
        return {(check, *entry.args) for entry in entries if (check := check_of(entry.op))}


class Results(NamedTuple):
    """Those of one procedure, with the procedure's own node first."""

    members: list[Entry]
    reads: set[Entry]
    launch: schedules.Schedule | None = None  #: if it has absorbed a kernel, whose members follow its own


class Unit(NamedTuple):
    """What a plan does in one go, and the nodes that have their values afterwards."""

    work: Nest | Results
    members: list[Entry]


def partition(
    entries: Sequence[Entry], wanted: Set[Entry], facts: GraphFacts, engine: Engine
) -> tuple[list[Unit], set[Entry]]:
    """The units in the order in which they run, and the nodes whose memory outlives the plan."""
    limits = engine.limits
    results = {*wanted, *(e for e in entries if isinstance(e.op, Reduction) and not is_fold(e))}
    for entry in entries:
        if isinstance(entry.op, Procedure | Sibling):
            results |= {entry, *(arg.source for arg in entry.args if arg.source.op is not Special.STORED)}
    partitioner = _Partitioner(entries, set(results), facts, limits)
    groups = _absorb_sources(partitioner.singles(), wanted, results, engine)
    if len(groups) > 1:
        groups = partitioner.merged(groups, _related, by_data=True)
        groups = partitioner.merged(groups, _alike, by_data=False)
    if len(groups) > 1 and limits.simt:
        groups = partitioner.merged(groups, partial(_crossing, limits), by_data=True)

    needed = results.union(*(group.reads for group in groups))
    groups = _absorb_readers(groups, wanted, needed, results, engine)
    return [
        Unit(_trimmed(g, needed, limits) if isinstance(g, Group) else g, g.members) for g in groups
    ], results


class _Absorbing:
    """Groups in the order in which they run, with gaps where one has been absorbed."""

    def __init__(self, groups: Sequence[Group | Results]) -> None:
        self.groups = dict(enumerate(groups))
        self.procedures = [(place, g) for place, g in self.groups.items() if isinstance(g, Results)]
        self.readers: dict[Entry, set[int]] = defaultdict(set)
        for place, group in enumerate(groups if self.procedures else ()):
            for entry in group.reads:
                self.readers[entry].add(place)

    def join(self, early: int, late: int, both: Results) -> None:
        for entry in self.groups.pop(early).reads:
            self.readers[entry] = self.readers[entry] - {early} | {late}
        self.groups[late] = both


def _absorb_sources(
    groups: list[Group | Results], wanted: Set[Entry], results: set[Entry], engine: Engine
) -> list[Group | Results]:
    """Before any merging, which would join the like operands of several procedures."""
    order, places = _Absorbing(groups), {group.members[0]: place for place, group in enumerate(groups)}
    for place, late in order.procedures:
        entry = late.members[0]
        if not entry.op.absorbs_source or (operand := entry.args[-1].source) not in places:
            continue
        early = groups[places[operand]]
        if not isinstance(early, Group) or operand in wanted or len(order.readers[operand]) > 1:
            continue
        pair = Pair.of(engine, early.traced.nest.simplified(), entry, is_kept=True)
        if launch := entry.op.absorbs_source(pair, *entry.op.params):
            order.join(places[operand], place, Results([entry], late.reads - {operand} | early.reads, launch))
            results.remove(operand)
    return [*order.groups.values()]


def _absorb_readers(
    groups: list[Group | Results], wanted: Set[Entry], needed: Set[Entry], results: set[Entry], engine: Engine
) -> list[Group | Results]:
    order = _Absorbing(groups)
    for place, early in reversed(order.procedures):
        entry, readers = early.members[0], order.readers[early.members[0]]
        if not entry.op.absorbs_reader or early.launch or not readers:
            continue
        if not isinstance(late := order.groups[min(readers)], Group):
            continue
        is_kept = entry in wanted or len(readers) > 1
        pair = Pair.of(engine, _trimmed(late, needed, engine.limits), entry, is_kept)
        if launch := entry.op.absorbs_reader(pair, *entry.op.params):
            order.join(place, min(readers), Results([entry, *late.members], early.reads | late.reads, launch))
            results -= set() if is_kept else {entry}
    return [*order.groups.values()]


def _trimmed(group: Group, needed: Set[Entry], limits: Limits) -> Nest:
    nest = group.traced.nest
    outputs = [out for member, out in zip(group.members, nest.outputs, strict=True) if member in needed]
    trimmed = replace(nest, outputs=outputs).simplified()
    # A crossing has one schedule only, which may be counting on the loop order that an output gave it.
    return nest.simplified() if nest.crossings and not schedules.suits(trimmed, limits) else trimmed


#: Gives None for two groups that are not worth merging, and else the members that would be columnar.
Proposal = Callable[[Group, Group], frozenset[Entry] | None]


def _related(early: Group, late: Group) -> frozenset[Entry] | None:
    late_inputs = {*late.traced.reads, *late.traced.inlined}
    is_apart = early.traced.reads.isdisjoint(late.touched) and early.touched.isdisjoint(late_inputs)
    return None if is_apart else frozenset()


def _alike(early: Group, late: Group) -> frozenset[Entry] | None:
    a, b = early.traced.nest, late.traced.nest
    fits = a.extents == b.extents and len(a.accesses) + len(b.accesses) <= MOST_UNRELATED_ACCESSES
    return frozenset() if fits else None


def _crossing(limits: Limits, early: Group, late: Group) -> frozenset[Entry] | None:
    """A column's result is known only after every row, so nothing else in the kernel may need it."""
    if _related(early, late) is None:
        return None
    for rows, columns in ((early, late), (late, early)):
        if not columns.columnar and schedules.may_cross(rows.traced.nest, columns.traced.nest, limits):
            width = rows.traced.nest.size(rows.traced.nest.reduced)
            columnar = rows.columnar.union(m for m in columns.members if m.size == width)
            if columnar.isdisjoint(late.traced.reads):
                return columnar
    return None


class _Order:
    """Groups in the order in which they run, with gaps, and which of them are worth trying to merge."""

    def __init__(self, by_data: bool) -> None:
        """Unless it goes `by_data` that they share, only neighbours are tried."""
        self.groups: list[Group | Results | None] = []
        self._by_data = by_data
        self._places: list[int] = []  #: of the groups, in order
        self._readers: dict[Entry, set[int]] = defaultdict(set)
        self._touchers: dict[Entry, set[int]] = defaultdict(set)

    def put(self, place: int, group: Group | Results | None) -> None:
        if place == len(self.groups):
            self.groups.append(None)
            self._places.append(place)
        elif group is None:
            del self._places[bisect_left(self._places, place)]
        for each, change in ((self.groups[place], set.discard), (group, set.add)):
            if self._by_data and isinstance(each, Group):
                for entry in each.reads:
                    change(self._readers[entry], place)
                for entry in each.touched:
                    change(self._touchers[entry], place)
        self.groups[place] = group

    def candidates(self, place: int, late: Group) -> list[int]:
        """Earlier places, the nearest first."""
        if not self._by_data:
            end = bisect_left(self._places, place)
            return self._places[max(end - NEIGHBOURS, 0) : end][::-1]
        found = set().union(
            *[self._readers.get(entry, ()) for entry in late.touched],
            *[self._touchers.get(entry, ()) for entry in (*late.reads, *late.traced.inlined)],
        )
        return sorted([number for number in found if number < place], reverse=True)


class _Partitioner:
    def __init__(
        self, entries: Sequence[Entry], stored: set[Entry], facts: GraphFacts, limits: Limits
    ) -> None:
        self.entries = sorted(entries, key=lambda entry: entry.rank)
        self.stored = stored
        self.facts = replace(facts, stored=stored)
        self.limits = limits

    def singles(self) -> list[Group | Results]:
        """A kernel for each stored node that no procedure gives, producers first."""
        procedures: dict[Entry, Results] = {}
        for entry in self.entries:
            if isinstance(entry.op, Procedure):
                procedures[entry] = Results([entry], {arg.source for arg in entry.args})
            elif isinstance(entry.op, Sibling):
                procedures[entry.args[0]].members.append(entry)
        computed = [e for e in self.entries if not isinstance(e.op, Procedure | Sibling)]
        groups: dict[Entry, Group] = {}
        for entry in self.entries:
            self._count_cost(entry)
        while waiting := [e for e in computed if e in self.stored and e not in groups]:
            for entry in reversed(waiting):
                try:
                    groups[entry] = self._group([entry])
                except Cut as cut:
                    assert cut.entry not in self.stored
                    added = {cut.entry, *self._row_folds(cut.entry)}
                    self.stored |= added
                    for above in self._recount_costs(added):
                        if above in groups and not added.isdisjoint(groups[above].traced.inlined):
                            del groups[above]
        return [found for entry in self.entries if (found := groups.get(entry) or procedures.get(entry))]

    def _row_folds(self, entry: Entry) -> set[Entry]:
        """The short reductions that `entry` is a function of, if something as large as their rows is stored.

        Only as members can they give a merged kernel its rows, as for `x / sqrt(sum(x * x))`.
        """
        below, folds = [entry], set()
        for node in below:
            if is_fold(node):
                folds.add(node)
            else:
                below += [
                    a for a in node.args if a.shape == entry.shape and a not in self.stored and a not in below
                ]
        sizes = {node.size for node in self.stored} if folds else ()
        return {fold for fold in folds if fold.args[0].size in sizes}

    def merged(
        self, groups: Iterable[Group | Results], proposal: Proposal, by_data: bool
    ) -> list[Group | Results]:
        order = _Order(by_data)
        for place, group in enumerate(groups):
            order.put(place, group)
            found: int | None = place
            while found is not None:
                found = self._merge_back(order, found, proposal)
        return [group for group in order.groups if group]

    def _merge_back(self, order: _Order, place: int, proposal: Proposal) -> int | None:
        """Merges the group at `place` with an earlier one, and says where the result went."""
        late = order.groups[place]
        if not isinstance(late, Group):
            return None
        attempts = 0
        for number in order.candidates(place, late):
            early = order.groups[number]
            if not isinstance(early, Group) or (columnar := proposal(early, late)) is None:
                continue
            if _fail_apart(early, late):
                continue
            # The merged kernel takes the place of one of the two; the other must be free to move there.
            between = [group for group in order.groups[number + 1 : place] if group]
            can_sink = not any(_depends(other, early) for other in between)
            if not can_sink and any(_depends(late, other) for other in between):
                continue
            try:
                both = self._group(early.members + late.members, columnar)
            except Cut:
                attempts += 1
                if attempts == MERGE_ATTEMPTS:
                    break
            else:
                stays, goes = (place, number) if can_sink else (number, place)
                order.put(goes, None)
                order.put(stays, both)
                return stays
        return None

    def _group(self, members: list[Entry], columnar: frozenset[Entry] = frozenset()) -> Group:
        if len(members) > (1 if self.facts.effect in members else MOST_MEMBERS):
            raise Cut(members[0])
        traced = trace(members, columnar, self.facts, may_share=self.limits.simt)
        if traced.counts_on_sharing and schedules.repeats_components(traced.nest):
            traced = trace(members, columnar, self.facts, may_share=False)
        if len(members) > 1:
            nest = traced.nest
            if self._too_large(nest) or (
                nest.reduced and not schedules.suits(nest.simplified(), self.limits)
            ):
                raise Cut(members[0])
        elif traced.inlined and self._too_large(traced.nest):
            raise Cut(traced.inlined[len(traced.inlined) // 2])
        return Group(members, traced, columnar)

    def _too_large(self, nest: Nest) -> bool:
        index = 8 if nest.wide or not self.limits.simt else 4
        strides = sum(1 + sum(stride not in (0, 1) for stride in access.strides) for access in nest.accesses)
        buffers = len({access.slot for access in nest.accesses})
        constants = 16 * len(nest.constants)  # the widest; narrower ones may be padded
        size = 8 * buffers + constants + index * (strides + 3 * len(nest.extents)) + 96
        return len(nest.terms) > MOST_TERMS or size > min(self.limits.argument_bytes, MOST_ARGUMENT_BYTES)

    def _count_cost(self, entry: Entry) -> None:
        costs = self.facts.costs
        below = sum([costs[arg.source] for arg in set(entry.args) if arg.source not in self.stored])
        if isinstance(entry.op, Special | Procedure | Sibling):
            costs[entry] = below + (entry.op is Special.STORED)
        elif isinstance(entry.op, Reduction):
            costs[entry] = (below + 1) * entry.length
        else:
            costs[entry] = below + entry.op.cost

    def _recount_costs(self, added: set[Entry]) -> set[Entry]:
        """Of all that could inline nodes which are to be stored instead. Gives those."""
        found: set[Entry] = set()
        waiting = list(added)
        for entry in waiting:
            fresh = [reader for reader in self._readers[entry] if reader not in found]
            found.update(fresh)
            waiting += [reader for reader in fresh if reader not in self.stored]
        for entry in sorted(found, key=lambda entry: entry.rank):
            self._count_cost(entry)
        return found

    @cached_property
    def _readers(self) -> dict[Entry, set[Entry]]:
        readers = defaultdict(set)
        for entry in self.entries:
            for arg in entry.args:
                readers[arg.source].add(entry)
        return readers


def _fail_apart(early: Group, late: Group) -> bool:
    """A launch has one fault, for all its results that can have any. One must not cost another its value."""
    return bool(early.checks and late.checks) and early.checks != late.checks and not _depends(late, early)


def _depends(late: Group | Results, early: Group | Results) -> bool:
    """A write goes last, since any other kernel of the plan may read what it overwrites."""
    return not late.reads.isdisjoint(early.members) or any(m.op is Special.WRITE for m in late.members)
