"""A loop nest: what one kernel computes, with concrete sizes, before anyone decides how."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from fusile import _dtypes as dt
from fusile._dtypes import DType
from fusile._fusion.operations import ARGMAX, ARGMIN, MAX, MIN, Reducer


class TermKind(enum.Enum):
    """The kinds of term, and what each keeps in `Term.detail`."""

    LOAD = "the number of an access"
    INDEX = "the number of an access, whose position is the value"
    TABLE = "the number of an access, whose buffer is the value"
    CONSTANT = "the number of a constant"
    MAP = "an elementwise operation"
    FOLD = "a reducer, and the numbers of the folds that it runs over; the value is a state"
    REDUCE = "a reducer, which runs over all reduced dimensions; the value is a state"
    CROSS = "a reducer, which runs over all kept dimensions instead; the value is a state"
    JOIN = "the number of a pick; the operands are a place along it, a part, and perhaps the parts before it"
    PART = "which part of a state"


class Term(NamedTuple):
    kind: TermKind
    dtype: DType
    detail: Any
    args: tuple[int, ...] = ()  #: earlier terms


class Output(NamedTuple):
    term: int
    access: int | None  #: None for a term that is there for its effect


class Access(NamedTuple):
    """A strided walk over a buffer, with a stride for every dimension of the nest."""

    slot: int | None  #: names the buffer within the plan; None for a bare index
    dtype: DType
    strides: tuple[int, ...]
    offset: int = 0
    view: int | None = None  #: the number of a view on memory, whose offset is an argument even if it is 0


@dataclass(frozen=True)
class Nest:
    """Every dimension is kept, reduced, folded or picked. Kept and reduced ones are listed slowest first.

    A picked one runs along a part of a join. It has no loop: its position is computed from the others.
    """

    terms: Sequence[Term]
    outputs: Sequence[Output]
    accesses: Sequence[Access]
    constants: Sequence[int]  #: which of the launch's values each constant is
    extents: Sequence[int]
    kept: Sequence[int]
    reduced: Sequence[int]
    folds: Sequence[int]
    wide: bool  #: positions need 64 bits
    picks: Sequence[int] = ()

    def size(self, dims: Iterable[int]) -> int:
        return math.prod(self.extents[dim] for dim in dims)

    @cached_property
    def live(self) -> list[int]:
        return ancestors(self.terms, [output.term for output in self.outputs])

    def live_of(self, *kinds: TermKind) -> dict[int, Term]:
        return {number: self.terms[number] for number in self.live if self.terms[number].kind in kinds}

    @cached_property
    def cost(self) -> int:
        """Roughly how many instructions one element takes, which bounds how far to unroll."""
        return self._cost_of(self.live)

    @property
    def cost_of_reducing(self) -> int:
        """Without what is done only once for each row, if no row is walked again."""
        moving = [output.term for output in self.outputs if self.moves(output, self.reduced)]
        return self._cost_of(ancestors(self.terms, [*self.live_of(TermKind.REDUCE), *moving]))

    def _cost_of(self, numbers: Iterable[int]) -> int:
        terms = [self.terms[term] for term in numbers]
        plain = sum(term.detail.cost if term.kind is TermKind.MAP else 1 for term in terms)
        folds = [self.size(self.folds[i] for i in t.detail[1]) for t in self.live_of(TermKind.FOLD).values()]
        return plain * max(folds, default=1)

    @cached_property
    def loads(self) -> list[Access]:
        return [self.accesses[term.detail] for term in self.live_of(TermKind.LOAD).values()]

    @cached_property
    def stores(self) -> list[Access]:
        return [self.accesses[output.access] for output in self.outputs if output.access is not None]

    @cached_property
    def traffic(self) -> list[Access]:
        """The accesses that go to memory, the stores first."""
        return self.stores + self.loads

    def reads(self, slot: int) -> bool:
        terms = self.live_of(TermKind.LOAD, TermKind.TABLE).values()
        return any(self.accesses[term.detail].slot == slot for term in terms)

    def footprint(self, access: Access) -> int:
        """How many elements an access touches."""
        return self.size(dim for dim, stride in enumerate(access.strides) if stride)

    @cached_property
    def dominant(self) -> Access | None:
        """The access that decides the order of the loops: the largest, and of those the first.

        An operand of a small product may be larger than the result, but says nothing of a loop that it lacks.
        """
        loops = [*self.kept, *self.reduced]
        whole = [access for access in self.traffic if all(access.strides[dim] for dim in loops)]
        return max(whole or self.traffic, key=self.footprint, default=None)

    @cached_property
    def streams(self) -> list[Access]:
        """The accesses that are large enough to matter for bandwidth."""
        largest = max(map(self.footprint, self.traffic), default=0)
        return [access for access in self.traffic if self.footprint(access) * 8 > largest]

    @cached_property
    def itemsize(self) -> int:
        """That of the widest stream."""
        return max((access.dtype.itemsize for access in self.streams), default=4)

    def streaming(self, accesses: Iterable[Access]) -> list[Access]:
        return [access for access in accesses if access in self.streams]

    @property
    def has_effects(self) -> bool:
        return any(output.access is None for output in self.outputs)

    @property
    def reduces_innermost(self) -> bool:
        """Whether memory runs fastest along a reduced dimension."""
        if not self.kept or self.dominant is None:
            return True
        along, across = (abs(self.dominant.strides[dims[-1]]) for dims in (self.reduced, self.kept))
        return along != 0 and (across == 0 or along <= across)

    def transposition(self) -> tuple[int | None, tuple[int, ...]]:
        """A dimension other than the innermost along which large loads run, and those loads."""
        return self.loads_across(self.kept[-1], self.kept[:-1]) if self.kept else (None, ())

    def loads_across(self, inner: int, outer: Sequence[int]) -> tuple[int | None, tuple[int, ...]]:
        """One of `outer` along which large loads run that take long steps along `inner`, and those loads."""
        if not outer or self.folds or self.has_effects:
            return None, ()
        loads = {number: self.accesses[term.detail] for number, term in self.live_of(TermKind.LOAD).items()}
        loads = {t: a for t, a in loads.items() if not any(a.strides[dim] for dim in self.picks)}
        strided = {t: a for t, a in loads.items() if a in self.streams and abs(a.strides[inner]) >= 8}
        across = next((dim for a in strided.values() for dim in outer if abs(a.strides[dim]) == 1), None)
        if across is None or min(self.extents[inner], self.extents[across]) < 16:
            return None, ()
        return across, tuple(term for term, access in strided.items() if abs(access.strides[across]) == 1)

    def moves(self, output: Output, dims: Iterable[int]) -> bool:
        """Whether an output has an element for each position along these dimensions."""
        return output.access is not None and any(self.accesses[output.access].strides[dim] for dim in dims)

    @cached_property
    def crossings(self) -> list[Term]:
        """The reductions down the columns, in a nest that also reduces along its rows."""
        return list(self.live_of(TermKind.CROSS).values())

    @property
    def reductions(self) -> list[Term]:
        """Those along the rows."""
        return list(self.live_of(TermKind.REDUCE).values())

    @property
    def reducers(self) -> list[Reducer]:
        return [term.detail for term in self.reductions]

    @property
    def depends_on_order(self) -> bool:
        """Whether the order of a row's elements can change how a result rounds."""
        inexact = [x for x in self.reductions if dt.kind(x.dtype) in "fc"]
        return any(term.detail not in (MIN, MAX, ARGMIN, ARGMAX) for term in inexact)

    @cached_property
    def revisits(self) -> bool:
        """Whether a row is walked again with the result of a reduction in hand."""
        depth = levels(self.terms)
        return any(depth[out.term] + self.moves(out, self.reduced) > 1 for out in self.outputs)

    def simplified(self) -> Nest:
        """The same nest with its loops in memory order, and neighbours that run on as one merged."""
        extents = list(self.extents)

        def adjoin(outer: int, inner: int) -> bool:
            return all(a.strides[outer] == a.strides[inner] * extents[inner] for a in self.accesses)

        def simplify(dims: Sequence[int]) -> list[int]:
            if len(dims) > 1 and self.dominant is not None:
                strides = self.dominant.strides
                dims = sorted(dims, key=lambda dim: -abs(strides[dim]) or -math.inf)
            merged: list[int] = []
            for dim in dims:
                if merged and adjoin(merged[-1], dim):
                    outer = merged.pop()
                    extents[dim], extents[outer] = extents[dim] * extents[outer], 1
                merged.append(dim)
            return merged

        return replace(self, kept=simplify(self.kept), reduced=simplify(self.reduced), extents=extents)

    def split(self, parts: int, first_slot: int, parts_adjoin: bool) -> tuple[Nest, Nest, dict[int, int]]:
        """Two nests that reduce in two stages, and the bytes of the new slots that lie between them.

        Both have one more dimension, of `parts` positions. The first leaves it for its schedule to
        place, and stores a state for each part of each row. The second reduces over it.
        Where there are crossings, it is they that are split, into parts of each column.
        In the new slots either the parts of a result adjoin, or the results of a part.
        """
        kind, kept, cut = TermKind.REDUCE, self.kept, self.reduced
        if self.crossings:
            kind, kept, cut = TermKind.CROSS, cut, kept
        results = self.size(kept)
        step, part_step = (parts, 1) if parts_adjoin else (1, results)
        strides = [0] * len(self.extents) + [part_step]
        for dim in reversed(kept):
            strides[dim] = step
            step *= self.extents[dim]

        accesses = [access._replace(strides=(*access.strides, 0)) for access in self.accesses]
        first_terms, second_terms = list(self.terms), list(self.terms)
        outputs = [output for output in self.outputs if self.moves(output, cut)]
        sizes: dict[int, int] = {}
        loads: list[Term] = []
        for number, term in self.live_of(kind).items():
            for part, arg in enumerate(term.args):
                dtype, slot = self.terms[arg].dtype, first_slot + len(sizes)
                sizes[slot] = results * parts * dtype.itemsize
                outputs.append(Output(len(first_terms), len(accesses)))
                first_terms.append(Term(TermKind.PART, dtype, part, (number,)))
                loads.append(Term(TermKind.LOAD, dtype, len(accesses)))
                accesses.append(Access(slot, dtype, tuple(strides)))
            # The loads go in front, so their numbers are negative until all terms move up.
            second_terms[number] = term._replace(
                kind=TermKind.REDUCE, args=tuple(-len(loads) + i for i in range(len(term.args)))[::-1]
            )

        count = len(loads)
        moved = [term._replace(args=tuple(arg + count for arg in term.args)) for term in second_terms]
        first = replace(
            self, terms=first_terms, outputs=outputs, accesses=accesses, extents=[*self.extents, parts]
        )
        second = replace(
            first,
            terms=loads[::-1] + moved,
            outputs=[out._replace(term=out.term + count) for out in self.outputs if not self.moves(out, cut)],
            kept=kept,
            reduced=[len(self.extents)],
        )
        return first, second, sizes


def ancestors(terms: Sequence[Term], wanted: Iterable[int], stop: tuple[TermKind, ...] = ()) -> list[int]:
    """The wanted terms and those that they need, in order. The operands of `stop` kinds are left out."""
    needed = set(wanted)
    for number in range(max(needed, default=-1), -1, -1):
        if number in needed and terms[number].kind not in stop:
            needed.update(terms[number].args)
    return sorted(needed)


def levels(terms: Sequence[Term]) -> list[int]:
    """For each term, how many walks over a row must be over before it is known."""
    found: list[int] = []
    for term in terms:
        found.append(max((found[arg] for arg in term.args), default=0) + (term.kind is TermKind.REDUCE))
    return found
