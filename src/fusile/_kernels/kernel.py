"""Users' kernels: compiled once for each signature, and submitted at the line of the call."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from typing import Any, TypeAlias, overload

from fusile import _dtypes as dt
from fusile._compiler import ir
from fusile._compiler.builder import Builder, parameter_type
from fusile._compiler.frontend.translation import narrow_floats, translate
from fusile._compiler.frontend.translator import WorkItemAxes
from fusile._compiler.frontend.values import Computed, Span, Value
from fusile._compiler.scalar import Scalar
from fusile._compiler.typed_function import Cell, Storage, Term, TypedFunction
from fusile._core import arguments, mirrors, taping
from fusile._core.array import Array, check_writable
from fusile._core.primitive import Primitive, Result, bind
from fusile._dtypes import DType
from fusile._errors import CompileError, KernelArgumentError, LaunchError
from fusile._frames import users_line
from fusile._fusion import boundary, members, writes
from fusile._fusion.evaluation import check_dtype, evaluate
from fusile._fusion.graph import Node, lock
from fusile._integers import round_up
from fusile._kernels.arguments import CallSignature
from fusile._kernels.binding import NARROW
from fusile._kernels.function import DeviceFunction
from fusile._kernels.geometry import CPU_GROUP, Form, WorkItems, geometry_of, work_items
from fusile._native import any_overlap, nodes_of
from fusile._primitives.write import refresh_mirrors
from fusile._runtime import Engine, Program

_POSITIONS = ("global_id", "local_id", "group_id", "group_size")
_memory = attrgetter("memory")


class _Variant:
    def __init__(self, name: str, call: CallSignature, items: WorkItems, bounds_check: bool) -> None:
        self.name = name
        self.form = form = items.form
        self.index = dt.int32 if form.narrow else dt.int64
        self.positions: dict[Cell, tuple[str, int]] = {}
        done = translate(
            call.function, call.arguments, grid=self._grid(call, items), bounds_check=bounds_check
        )
        self.cooperative = done.cooperative
        self.shared = [term for term in done.live if isinstance(term, Storage) and term.space == "shared"]
        self.passed = {storage: passed for storage, passed in call.arrays.items() if storage in done.live}
        self.written = [i for i, storage in enumerate(self.passed) if storage in done.written]
        self.swept = {
            i: done.swept[storage] for i, storage in enumerate(self.passed) if storage in done.swept
        }
        self.sizes = [call.inputs[f"size[{axis}]"].cell for axis in range(form.rank)]
        used: set[Term] = {*done.live, *self.sizes}
        numbers = {spelling: source.cell for spelling, source in call.inputs.items() if source.cell in used}
        narrow_floats(done.steps, (), numbers.values())
        self.numbers = list(numbers.values())
        self.function = TypedFunction(name, [*self.passed, *self.numbers, *self.positions], done.steps, [])

        words = [
            (word, cell.dtype) for text, cell in numbers.items() for word in _words(call, text, cell.dtype)
        ]
        self.pack = struct.Struct("@" + "".join(parameter_type(dtype).char for _, dtype in words)).pack
        arrays = [passed.variable for passed in self.passed.values()]
        self.fetch = call.finish(done.assumptions, arrays, [word for word, _ in words])
        self.programs: dict[tuple[Engine, bool, bool], Program] = {}

    def _grid(self, call: CallSignature, items: WorkItems) -> WorkItemAxes:
        rank, group, narrow = items.form
        values: dict[str, list[Value]] = {kind: [int(kind == "group_size")] * 3 for kind in _POSITIONS}
        for axis in range(rank):
            size = call.extent(f"size[{axis}]", items.size[axis], narrow, f"size{axis}")
            most, width = NARROW if narrow else 1 << 62, group[axis] if group else CPU_GROUP
            spans: list[Span] = [
                (0, most - 1),
                (0, width - 1),
                (0, (most - 1) // (width if group else 1)),
                (1, width),
            ]
            for kind, span in zip(_POSITIONS, spans, strict=True):
                self.positions[cell := Cell(self.index, f"{kind}{axis}")] = kind, axis
                values[kind][axis] = Computed(
                    cell, int, span, dict.fromkeys(size.limits, -1) if kind == "global_id" else {}
                )
            if group:
                values["group_size"][axis] = width
        return WorkItemAxes(rank, group is not None, *[tuple(values[kind]) for kind in _POSITIONS])

    def build(self, engine: Engine, aliased: bool, folded: bool) -> Program:
        b = Builder(self.name, index=self.index, group=self.form.group, warp=engine.limits.warp)
        b.kernel.aliased = aliased
        pointers = [b.buffer(storage.dtype, storage.name) for storage in self.passed]
        numbers = {cell: b.parameter(cell.dtype, cell.name) for cell in self.numbers}
        sizes = [numbers[cell] for cell in self.sizes]
        positions = _positions(b, self.form, sizes, folded)
        inside = [index < size for index, size in zip(positions["global_id"], sizes, strict=True)]
        with nullcontext() if self.cooperative else b.when(functools.reduce(b.bitwise_and, inside)):
            places = [positions[kind][axis] for kind, axis in self.positions.values()]
            self.function.emit(b, [*pointers, *numbers.values(), *places])
        kernel = b.finish()
        self._check(kernel, engine)
        program = self.programs[engine, aliased, folded] = engine.program(kernel)
        return program

    def _check(self, kernel: ir.Kernel, engine: Engine) -> None:
        limits, buffers = engine.limits, [buffer for buffer in kernel.scratch if buffer.space == "shared"]
        shared = sum(round_up(buffer.length * buffer.dtype.itemsize, 16) for buffer in buffers)
        if shared > limits.shared_bytes:
            remedy = "arrays" if len(buffers) == len(self.shared) else "groups, whose subgroups need some too"
            error = CompileError(
                f"{self.name} needs {shared} bytes of shared memory, and {engine.device} has "
                f"{limits.shared_bytes}. Use smaller {remedy}."
            )
            raise max(self.shared, key=attrgetter("nbytes")).origin.mark(error) if self.shared else error
        if 8 * (len(kernel.buffers) + len(kernel.scalars)) > limits.argument_bytes:
            raise KernelArgumentError(
                f"{self.name} reads {len(kernel.buffers)} arrays and {len(kernel.scalars)} numbers, more "
                f"than {engine.device} takes in one launch. Put them in one array."
            )
        for register in kernel.scalars:
            check_dtype(engine, register.dtype)


def _words(call: CallSignature, number: str, dtype: DType) -> list[str]:
    """Expressions for what a number travels as."""
    if dtype is dt.float32:  # packing rounds it, but refuses to overflow
        rounded = f"{call.constant(dt.convert)}({number}, {call.constant(dtype)})"
        return [f"{number} if abs({number}) < 1e38 else {rounded}"]
    return [f"{number}.real", f"{number}.imag"] if dtype.kind == "c" else [number]


def _positions(b: Builder, form: Form, sizes: list[Scalar], folded: bool) -> dict[str, list[Any]]:
    axes = range(form.rank)
    widths: list[Any] = [form.group[axis] if form.group else b.position("group_size", axis) for axis in axes]
    places = [b.position("local_id", axis) for axis in axes]
    groups = [b.position("group_id", axis) for axis in axes]
    for axis in axes[:-1] if folded else ():
        count = (sizes[axis] - 1) // widths[axis] + 1
        groups[axis : axis + 2] = groups[axis] % count, groups[axis] // count
    indices = [group * width + place for group, width, place in zip(groups, widths, places, strict=True)]
    return dict(zip(_POSITIONS, (indices, places, groups, widths), strict=True))


def _covers(items: WorkItems, axes: tuple[int, ...], array: Array, node: Node) -> bool:
    """Whether a store by each item at its own position replaces everything in the array's memory."""
    reached = all(items.size[axis] >= extent for axis, extent in zip(axes, array.shape, strict=True))
    return reached and len(set(axes)) == len(axes) and array.size == math.prod(node.shape)


#: A compiled kernel, how many work-items run it, and its numbers packed.
_Call: TypeAlias = tuple[_Variant, WorkItems, bytes]


def _infer(*arrays: Array, call: _Call) -> list[Result]:
    variant = call[0]
    if taping.tapes:
        for array, passed in zip(arrays, variant.passed.values(), strict=True):
            passed.refuse_tracked(array, variant.name)
    for i in variant.written:
        check_writable(arrays[i])
    return []


def _lower(results: list[Result], *arrays: Array, call: _Call) -> None:
    """It runs at its line, after whatever expects the old contents of the arrays that it writes."""
    variant, items, scalars = call
    nodes = nodes_of(*arrays)
    engine = nodes[0].engine if nodes else arguments.engine_of(None)
    for node in nodes:
        members.refuse(node, variant.name, "Launch it on the whole batch, or use fs.elementwise.")
        if node.engine is not engine:
            raise arguments.mixed_devices(variant.name, engine, node.engine)
    grid, group, folded = geometry_of(items, engine, variant.cooperative)
    if 0 in grid:
        return
    with lock:
        memories = [*map(_memory, nodes)]
        if not all(memories):
            evaluate(nodes)
            memories = [*map(_memory, nodes)]
        aliased = len(set(memories)) < len(memories) or any_overlap(memories, memories)
        flavour = engine, aliased, folded
        program = variant.programs.get(flavour) or variant.build(*flavour)
        for i in variant.written:
            if nodes[i].readers or boundary.active:
                writes.writable(nodes[i])
            nodes[i].note_write()
        overwritten = 0
        for i, axes in variant.swept.items():
            # It matters only to an array that a fault may have marked, or may mark before a replay.
            if (
                (memories[i].mark is not None or boundary.active)
                and not aliased
                and _covers(items, axes, arrays[i], nodes[i])
            ):
                overwritten |= 1 << i
        engine.launch(program, grid, group, memories, scalars, overwritten)
        if mirrors.live:
            for i in variant.written:
                refresh_mirrors(nodes[i])


_run = Primitive("kernel", _infer, _lower)


class Kernel(DeviceFunction[_Variant]):
    """A function that every work-item of a launch runs."""

    def __call__(self, /, *args: Any, size: Any, group: Any = None, **keywords: Any) -> None:
        """Runs exactly `size` work-items, an integer or up to three, in groups of `group`."""
        try:
            items = work_items(size, group)
            key = (items.form, len(args), *keywords)
            variant, (arrays, numbers) = self._find(key, args, keywords, items.size) or self._keep(
                key, self._compile(args, keywords, items), args, keywords, items.size
            )
            bind(_run, *arrays, call=(variant, items, variant.pack(*numbers)))
        except LaunchError as error:
            raise self._at_caller(error).with_traceback(None) from None

    def _compile(self, args: tuple[Any, ...], keywords: dict[str, Any], items: WorkItems) -> _Variant:
        call = CallSignature(self._function, args, keywords, broadcasts=False)
        return _Variant(self.__name__.strip("<>"), call, items, self._bounds_check)

    def _at_caller(self, error: LaunchError) -> LaunchError:
        if hasattr(error, "lineno"):
            return error
        return LaunchError(f"{self.__name__}: {error}\n{users_line()}")


@overload
def kernel(function: Callable[..., Any], /, *, bounds_check: bool = True) -> Kernel: ...
@overload
def kernel(*, bounds_check: bool = True) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, bounds_check: bool = True) -> Any:
    """Makes a kernel of a function, to be launched as `k(*args, size=n_or_tuple, group=None)`.

    Each work-item runs the function, finds its place with `fs.simt`, and writes to arrays. An index out of
    range raises `fs.KernelError`. With `bounds_check=False` it is undefined behaviour instead.
    """
    if function is None:
        return functools.partial(kernel, bounds_check=bounds_check)
    return Kernel(function, bounds_check)
