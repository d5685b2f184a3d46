"""Writes the IR for a spec's terms at the points that a schedule asks for.

A schedule decides which work-item visits which point. Everything else is here: addresses, vector
accesses, unrolled folds, and computing nothing twice.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

from fusile import _dtypes as dt
from fusile._compiler import batches, ir
from fusile._compiler.builder import Builder
from fusile._compiler.pointer import ACCESS_BYTES, Pointer
from fusile._compiler.scalar import Scalar
from fusile._dtypes import DType
from fusile._fusion.nest import Output, TermKind, ancestors, levels
from fusile._fusion.operations import DOT, Cast, Reducer
from fusile._fusion.spec import Geometry, Spec
from fusile._integers import power_above

#: An op of this many instructions is likely to have a branch, for its rare cases.
BRANCHING_COST = 8

#: More loaded values than this are not worth their registers.
MOST_PINNED = 32

#: The terms that compute their operands themselves, at other points.
_NESTING = TermKind.FOLD, TermKind.JOIN


class Coordinate:
    """A place along one axis. In a pack, it is `lane` steps after `first` in the fastest dimension."""

    __slots__ = ("_first", "flat", "lane", "packed")

    def __init__(self, flat: Scalar | int, first: Coordinate | None = None, lane: int = 0) -> None:
        self.flat = flat
        self.lane = lane
        self.packed = False
        self._first = first

    @property
    def first(self) -> Coordinate:
        return self._first or self


def pack(flat: Scalar | int, width: int) -> list[Coordinate]:
    """`width` neighbours, which accesses that are aligned move together."""
    first = Coordinate(flat)
    first.packed = width > 1
    return [first, *[Coordinate(flat, first, lane) for lane in range(1, width)]]


Point: TypeAlias = tuple[Coordinate, ...]

ORIGIN = Coordinate(0)


class Patch(NamedTuple):
    """An argument that is one of the launch's values."""

    value: int


#: Gives an argument from a geometry: a number or a `Patch`. It is pickled, so its function is no lambda.
Formula: TypeAlias = partial[Any]


class Template(NamedTuple):
    """A kernel, and how its arguments follow from a geometry."""

    kernel: ir.Kernel
    buffers: list[int]
    scalars: list[Formula]


class Window(NamedTuple):
    """A copy of the blocks that an access covers, from some position along the first axis on."""

    copy: Pointer
    first: Scalar
    size: Scalar | int  #: of a block


class Pass(NamedTuple):
    """What one walk over a row does."""

    reductions: list[int]
    crossings: list[int]
    outputs: list[Output]

    def terms(self, spec: Spec) -> list[int]:
        operands = [arg for number in self.reductions + self.crossings for arg in spec.terms[number].args]
        return operands + [output.term for output in self.outputs]


class Emitter:
    def __init__(self, spec: Spec, group: int, index: DType | None = None, rows: Sequence[int] = ()) -> None:
        """`rows` are the axes along which the result of a reduction differs."""
        self.spec = spec
        self.group = group
        self.load_windows: dict[int, Window] = {}  #: by access
        self.store_windows: dict[int, Window] = {}
        self.live = ancestors(spec.terms, [output.term for output in spec.outputs])
        if index is None:
            index = dt.int64 if spec.wide else dt.int32
        self.builder = Builder(self._name(), index=index, group=(group, 1, 1))
        self._template = Template(self.builder.kernel, [], [])
        self._arguments: dict[str, Any] = {}
        self._orders: dict[tuple[int, ...], list[int]] = {}
        self.fold_positions = [[Coordinate(i) for i in range(extent)] for extent in spec.folds]
        self._first_pick = len(spec.ranks) + len(spec.folds)
        self._moving = [
            [a for a, row in enumerate(p.strides) if any(s != 0 for s in row)] for p in spec.patterns
        ]
        self._axes: list[tuple[int, ...]] = []
        for term in spec.terms:
            axes = {axis for arg in term.args for axis in self._axes[arg]}
            if term.kind in (TermKind.LOAD, TermKind.INDEX):
                axes.update(self._moving[term.detail])
            elif term.kind is TermKind.FOLD:
                axes -= {len(spec.ranks) + fold for fold in term.detail[1]}
            elif term.kind is TermKind.JOIN:
                axes.discard(self._first_pick + term.detail)
            elif term.kind is TermKind.REDUCE:
                axes = set(rows)
            self._axes.append(tuple(sorted(axes)))
        if any(output.access is None for output in spec.outputs):  # an effect happens at each point
            self._axes[spec.outputs[0].term] = tuple(range(len(spec.ranks)))

    def finish(self) -> Template:
        self.builder.finish()
        return self._template

    def _name(self) -> str:
        names: dict[str, None] = {}
        for term in (self.spec.terms[number] for number in self.live):
            if term.kind in (TermKind.MAP, TermKind.REDUCE, TermKind.CROSS, TermKind.FOLD):
                names[(term.detail[0] if term.kind is TermKind.FOLD else term.detail).name] = None
        return "_".join([name for name in names if name != "copy"][:6]) or "copy"

    # Arguments

    def _argument(self, name: str, dtype: DType, *formulas: Formula) -> Scalar:
        if name not in self._arguments:
            self._arguments[name] = self.builder.parameter(dtype, name)
            self._template.scalars.extend(formulas)
        return self._arguments[name]

    def size(self, name: str) -> Scalar:
        """A number that the schedule chose for the launch."""
        return self._argument(name, self.builder.index, partial(_size, name))

    def extent(self, axis: int) -> Scalar:
        return self._argument(f"extent{axis}", self.builder.index, partial(Geometry.size, axis=axis))

    def pointer(self, access: int) -> Pointer:
        pattern = self.spec.patterns[access]
        name = f"array{pattern.buffer}"
        if name not in self._arguments:
            assert pattern.buffer is not None
            self._arguments[name] = self.builder.buffer(pattern.dtype, name)
            self._template.buffers.append(pattern.buffer)
        return self._arguments[name]

    def _constant(self, number: int, dtype: DType) -> Scalar:
        parts = range(2 if dtype in dt.COMPLEX else 1)
        return self._argument(f"scalar{number}", dtype, *[partial(_patch, number, part) for part in parts])

    # Addresses

    def _coordinates(self, axis: int, flat: Scalar) -> list[Scalar]:
        coordinates = []
        for dim in range(self.spec.ranks[axis] - 1, 0, -1):
            flat, rest = self.divide(flat, f"{axis}_{dim}", partial(_extent_of, axis, dim))
            coordinates.append(rest)
        return [flat, *reversed(coordinates)]

    def divide(self, n: Scalar, name: str, divisor: partial[int] | None = None) -> tuple[Scalar, Scalar]:
        """Quotient and remainder of n >= 0, by multiplying and shifting (Granlund and Montgomery, 1994).

        By default the divisor is the `size` of that name.
        """
        b, divisor = self.builder, divisor or partial(_size, name)
        unsigned = dt.uint64 if b.index is dt.int64 else dt.uint32
        multiplier = self._argument(f"magic{name}", unsigned, partial(_magic, divisor, 8 * unsigned.itemsize))
        shift = self._argument(f"shift{name}", unsigned, partial(_shift, divisor))
        wide = n.astype(unsigned)
        quotient = b.primitive("shr", b.primitive("mulhi", wide, multiplier) + wide, shift).astype(b.index)
        # A subtraction would count as a negation, which `c_negations` hides at the cost of an instruction.
        return quotient, n + quotient * self._argument(f"negated{name}", b.index, partial(_negated, divisor))

    def divide_by(self, n: Scalar, divisor: int) -> tuple[Scalar, Scalar]:
        """The same for a known divisor, and n below 2**32."""
        b, unsigned = self.builder, n.astype(dt.uint32)
        quotient, rest = (b.primitive(part, unsigned, divisor).astype(b.index) for part in ("div", "rem"))
        return quotient, rest

    def _stride(self, access: int, axis: int, dim: int) -> Scalar | int:
        known = self.spec.patterns[access].strides[axis][dim]
        if known is not None:
            return known
        name = f"stride{access}_{axis}_{dim}"
        return self._argument(name, self.builder.index, partial(_stride_of, access, axis, dim))

    def _along(self, access: int, axis: int, position: Coordinate) -> Any:
        """How far a position along one axis takes an access."""
        b, count = self.builder, len(self.spec.patterns[access].strides[axis])

        def make() -> Any:
            if position.lane:
                step = _times(position.lane, self._stride(access, axis, count - 1))
                return self._along(access, axis, position.first) + step
            coordinates: Sequence[Any] = [position.flat]
            if count > 1:
                coordinates = b.once(
                    (axis, position), lambda: self._coordinates(axis, b.astype(position.flat, b.index))
                )
            return _total(_times(c, self._stride(access, axis, dim)) for dim, c in enumerate(coordinates))

        return b.once(("along", access, axis, position), make)

    def address(self, access: int, point: Point) -> Scalar:
        """Axes that the point leaves out are at their origin."""
        b, pattern = self.builder, self.spec.patterns[access]
        parts = [self._along(pattern.like, a, point[a]) for a in self._moving[access] if a < len(point)]
        if pattern.has_offset:
            parts.append(self._argument(f"offset{access}", b.index, partial(_offset_of, access)))
        return b.astype(_total(parts), b.index)

    def _place(self, access: int, point: Point, windows: dict[int, Window]) -> tuple[Pointer, Scalar]:
        if access not in windows:
            return self.pointer(access), self.address(access, point)
        copy, first, size = windows[access]
        like = self.spec.patterns[access].like
        within = [self._along(like, axis, point[axis]) for axis in self._moving[access] if axis]
        return copy, _total([(point[0].flat - first) * size, *within])

    # Values

    def needed(self, wanted: Sequence[int]) -> list[int]:
        """The wanted terms and those that they need outside folds, joins and reductions, in order."""
        key = tuple(wanted)
        if key not in self._orders:
            self._orders[key] = ancestors(self.spec.terms, wanted, stop=(*_NESTING, TermKind.REDUCE))
        return self._orders[key]

    def values(
        self, wanted: Sequence[int], point: Point, states: Callable[[int], Any] | None = None
    ) -> list[Any]:
        """The wanted terms at a point. `states` gives the result of a reduction there."""
        point = self._whole(point)
        known: dict[int, Any] = {}
        for number in self.needed(wanted):
            term = self.spec.terms[number]
            if term.kind is TermKind.REDUCE:
                assert states is not None
                known[number] = states(number)
                continue
            args = [] if term.kind in _NESTING else [known[arg] for arg in term.args]
            known[number] = self.builder.once(
                self._identity(number, point), partial(self._compute, number, args, point, states)
            )
        return [known[number] for number in wanted]

    def compute_together(self, wanted: Sequence[int], points: Sequence[Point]) -> None:
        """Of what the wanted terms need, computes each op that `batches` has at all the points at once."""
        b = self.builder
        for number in self.needed(wanted):
            kind, dtype, op, args = self.spec.terms[number]
            if kind is TermKind.MAP and dtype is dt.float32 and op.name in batches.FUNCTIONS:
                distinct = list({self._identity(number, x): x for x in map(self._whole, points)}.values())
                operands = [[b.astype(x, dtype) for x in self.values(args, point)] for point in distinct]
                results = batches.FUNCTIONS[op.name](b, *zip(*operands, strict=True))
                for point, result in zip(distinct, results, strict=True):
                    self.provide(number, point, result)

    def _whole(self, point: Point) -> Point:
        return point + (ORIGIN,) * (self._first_pick + self.spec.picks - len(point))

    def _identity(self, term: int, point: Point) -> tuple[Any, ...]:
        return ("term", term, *map(point.__getitem__, self._axes[term]))

    def provide(self, term: int, point: Point, value: Scalar) -> None:
        """Supplies a term's value at a point, for a schedule that has a better way to get it."""
        self.builder.once(self._identity(term, self._whole(point)), lambda: value)

    def unfolded(self, terms: Iterable[int], point: Point) -> Iterable[tuple[int, Point]]:
        """Each term at a point, once for each position along the folds that it moves with."""
        for term in terms:
            folds = enumerate(self.fold_positions, start=len(point))
            for rest in itertools.product(*[x if axis in self._axes[term] else x[:1] for axis, x in folds]):
                yield term, (*point, *rest)

    def loads(self, wanted: Sequence[int], along: Sequence[int] = ()) -> list[int]:
        """The loads that the wanted terms need outside folds and reductions, and that move `along` axes."""
        loads = [number for number in self.needed(wanted) if self.spec.terms[number].kind is TermKind.LOAD]
        return [number for number in loads if set(along) <= set(self._axes[number])]

    def independent(self, wanted: Sequence[int], loads: Iterable[int]) -> list[int]:
        """The terms that the wanted ones need, and that can be computed without these loads."""
        needed, waiting = self.needed(wanted), set(loads)
        for number in needed:
            term = self.spec.terms[number]
            if term.kind is not TermKind.REDUCE and not waiting.isdisjoint(term.args):
                waiting.add(number)
        return [number for number in needed if number not in waiting]

    def load_invariants(self, wanted: Sequence[int], point: Point, axis: int) -> None:
        """Makes, ahead of a loop along `axis`, the loads that do not move with it."""
        self.values([number for number in self.loads(wanted) if axis not in self._axes[number]], point)

    def _compute(
        self, number: int, args: list[Any], point: Point, states: Callable[[int], Any] | None
    ) -> Any:
        kind, dtype, detail, operands = self.spec.terms[number]
        b = self.builder
        if kind is TermKind.MAP:
            return detail.emit(b, args)
        if kind is TermKind.LOAD:
            return self._load(detail, point)
        if kind is TermKind.CONSTANT:
            return self._constant(detail, dtype)
        if kind is TermKind.PART:
            return args[0][detail]
        if kind is TermKind.INDEX:
            return self._index(detail, point).astype(dtype)
        if kind is TermKind.TABLE:
            return self.pointer(detail)
        if kind is TermKind.JOIN:
            return self._joined(self._first_pick + detail, operands, point, states)
        reducer, folds = detail
        points = []
        for positions in itertools.product(*[self.fold_positions[fold] for fold in folds]):
            inner = list(point)
            for fold, position in zip(folds, positions, strict=True):
                inner[len(self.spec.ranks) + fold] = position
            points.append(tuple(inner))
        return self.merged(reducer, operands, self.values(operands, points[0], states), points[1:], states)

    def _joined(
        self, axis: int, operands: Sequence[int], point: Point, states: Callable[[int], Any] | None
    ) -> Scalar:
        """Outside a part, its last element is computed and dropped, so that no load waits for a branch."""
        b, (index, part, *earlier) = self.builder, operands
        access, unsigned = self.spec.terms[index].detail, dt.WORDS[b.index.itemsize]
        places = self._shared(access, point)

        def locate() -> tuple[Scalar, Coordinate]:
            place = self.address(access, places)
            nearest = b.minimum(place.astype(unsigned), (self.extent(axis) - 1).astype(unsigned))
            return place >= 0, Coordinate(nearest.astype(b.index))

        has_begun, position = b.once(("join", axis, *[places[a] for a in self._moving[access]]), locate)
        (value,) = self.values([part], (*point[:axis], position, *point[axis + 1 :]), states)
        return b.select(has_begun, value, *self.values(earlier, point, states)) if earlier else value

    def merged(
        self,
        reducer: Reducer,
        operands: Sequence[int],
        state: Sequence[Scalar],
        points: Iterable[Point],
        states: Callable[[int], Any] | None = None,
    ) -> Sequence[Scalar]:
        """The state of a reduction, with its operands at these points merged in."""
        b, factors = self.builder, self._factors(*operands) if reducer is DOT else ()
        for point in points:
            if factors:
                x, y = (b.astype(factor, state[0].dtype) for factor in self.values(factors, point, states))
                state = [b.multiply_add(x, y, *state)]
            else:
                state = reducer.merge(b, state, self.values(operands, point, states))
        return state

    def _factors(self, term: int) -> tuple[int, ...]:
        """The two terms that this one is the product of, if this kernel multiplies them."""
        kind, _, detail, args = self.spec.terms[term]
        return () if kind is not TermKind.MAP else self._factors(*args) if isinstance(detail, Cast) else args

    def _index(self, access: int, point: Point) -> Scalar:
        """In an aligned pack, a compiler is shown that the lanes differ only in their low bits.

        It then computes a function of the other bits once, such as a block of random words.
        """
        pattern = self.spec.patterns[access]
        axis, width = pattern.vector_axis, pattern.vector_width
        position = point[axis]
        if not position.first.packed or not 1 < width <= ACCESS_BYTES // pattern.dtype.itemsize:
            return self.address(access, point)
        first = self.address(access, (*point[:axis], position.first, *point[axis + 1 :]))
        return first & -width | position.lane

    def _shared(self, access: int, point: Point) -> Point:
        """The first point of the packs within which the access stands still."""
        places = zip(point, self.spec.patterns[access].strides, strict=True)
        return tuple([place.first if strides[-1] == 0 else place for place, strides in places])

    def _load(self, access: int, point: Point) -> Scalar:
        pattern = self.spec.patterns[access]
        axis, width = pattern.vector_axis, pattern.vector_width
        position, lane, places = point[axis], 0, list(point)
        if width > 1 and axis >= len(self.spec.ranks):
            assert isinstance(position.flat, int)
            lane = position.flat % width
            places[axis] = self.fold_positions[axis - len(self.spec.ranks)][position.flat - lane]
        elif width > 1 and position.first.packed:
            lane, places[axis] = position.lane, position.first
        else:
            width = 1
        point = self._shared(access, tuple(places))
        key = ("load", access, *[point[moving] for moving in self._moving[access]])

        def load() -> list[Scalar]:
            pointer, address = self._place(access, point, self.load_windows)
            return pointer.load(address, width)

        return self.builder.once(key, load)[lane]

    def store(self, output: Output, points: Sequence[Point], values: Sequence[Scalar]) -> None:
        """Stores at one point, or at the points of one pack or fold."""
        if output.access is None:
            return
        pattern = self.spec.patterns[output.access]
        axis, width = pattern.vector_axis, pattern.vector_width
        if len(points) % width or axis >= len(points[0]) or points[0][axis] is points[-1][axis]:
            width = 1
        for lane in range(0, len(points), width):
            pointer, address = self._place(output.access, points[lane], self.store_windows)
            pointer.store(address, values[lane : lane + width])

    def compute_and_store(
        self,
        outputs: Sequence[Output],
        packs: Sequence[Sequence[Point]],
        states: Callable[[int], Any] | None = None,
    ) -> None:
        """All loads come first, so that they are in flight together, and an output may overwrite one."""
        terms = [output.term for output in outputs]
        loads = self.loads(terms)
        for point in itertools.chain(*packs):
            self.values(loads, point)
        self.pin_loads(len(loads) * sum(map(len, packs)))
        results = [[self.values(terms, point, states) for point in points] for points in packs]
        for points, rows in zip(packs, results, strict=True):
            for output, values in zip(outputs, zip(*rows, strict=True), strict=True):
                self.store(output, points, values)

    def pin_loads(self, count: int) -> None:
        """A division or a math function ends in a branch, behind which a load would wait for memory alone."""
        if self.group > 1 and 1 < count <= MOST_PINNED and self._branches:
            self.builder.add_statement(ir.LoadHint())

    @cached_property
    def _branches(self) -> bool:
        terms = (self.spec.terms[number] for number in self.live)
        return any(term.kind is TermKind.MAP and term.detail.cost >= BRANCHING_COST for term in terms)

    # Reductions

    def passes(self, reduced: Iterable[int]) -> tuple[list[Pass], list[Output]]:
        """The walks over a row along the `reduced` axes, and the outputs that have one element a row."""
        terms, depth, axes = self.spec.terms, levels(self.spec.terms), set(reduced)
        passes = [Pass([], [], []) for _ in range(max(depth) + 1)]
        for number in self.live:
            if terms[number].kind is TermKind.REDUCE:
                passes[depth[number] - 1].reductions.append(number)
            elif terms[number].kind is TermKind.CROSS:
                passes[depth[number]].crossings.append(number)
        per_row = []
        for output in self.spec.outputs:
            if output.access is None or axes.isdisjoint(self._moving[output.access]):
                per_row.append(output)
            elif output not in self.column_outputs:
                passes[depth[output.term]].outputs.append(output)
        return [each for each in passes if any(each)], per_row

    @cached_property
    def column_outputs(self) -> list[Output]:
        """Those that are part of a crossing's state."""
        terms = self.spec.terms
        return [
            o for o in self.spec.outputs if any(terms[a].kind is TermKind.CROSS for a in terms[o.term].args)
        ]

    def identity(self, reduction: int) -> list[Scalar]:
        term = self.spec.terms[reduction]
        dtypes = [self.spec.terms[arg].dtype for arg in term.args]
        values = term.detail.identity(dtypes)
        return [self.builder.constant(value, dtype) for value, dtype in zip(values, dtypes, strict=True)]


def _size(name: str, geometry: Geometry) -> int:
    return geometry.sizes[name]


def _patch(number: int, part: int, geometry: Geometry) -> Patch:
    return Patch(geometry.nest.constants[number] + part)


def _stride_of(access: int, axis: int, dim: int, geometry: Geometry) -> int:
    return geometry.strides[access][axis][dim]


def _offset_of(access: int, geometry: Geometry) -> int:
    return geometry.nest.accesses[access].offset


def _magic(divisor: partial[int], bits: int, geometry: Geometry) -> int:
    d = divisor(geometry)
    return ((power_above(d) - d) << bits) // d + 1


def _shift(divisor: partial[int], geometry: Geometry) -> int:
    return (divisor(geometry) - 1).bit_length()


def _negated(divisor: partial[int], geometry: Geometry) -> int:
    return -divisor(geometry)


def _extent_of(axis: int, dim: int, geometry: Geometry) -> int:
    return geometry.extents[axis][dim]


def _times(a: Any, b: Any) -> Any:
    for known, other in ((a, b), (b, a)):
        if isinstance(known, int) and known in (0, 1):
            return other if known else 0
    return a * b


def _total(parts: Iterable[Any]) -> Any:
    """The sum with the known numbers last, where a compiler folds them into the instruction."""
    known, total = 0, None
    for part in parts:
        if isinstance(part, int):
            known += part
        else:
            total = part if total is None else total + part
    return known if total is None else total + known if known else total
