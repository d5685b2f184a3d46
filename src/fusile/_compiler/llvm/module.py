"""Prints a kernel as an LLVM module, whose function `entry` runs a range of groups.

    void entry(const void *args, const uint32_t shape[6], uint64_t first, uint64_t last)

`args` holds the buffers' addresses and then the scalars' bytes. `shape` is the grid and then the group.
Groups are numbered with x varying fastest.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from fusile import _dtypes as dt
from fusile._compiler import flow, ir, text
from fusile._compiler.llvm import rare, routines
from fusile._compiler.llvm.function import Function
from fusile._compiler.llvm.instructions import TYPES, Instructions, libm_name
from fusile._compiler.llvm.work_items import serialize
from fusile._compiler.pointer import CACHE_LINE
from fusile._dtypes import DType
from fusile._integers import round_up

ENTRY = "entry"

_EXACT = frozenset(["fabs", "sqrt", "floor", "ceil", "trunc", "rint", "copysign"])
_STACK_BYTES = 128 << 10  # more scratch memory than this comes from the heap
_ATTRIBUTES = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'

_RUN_GROUPS = """\
define void @{entry}(ptr %args, ptr %shape, i64 %first, i64 %last) nounwind optnone noinline {{
start:
{pointers}
  br label %test
test:
  %group = phi i64 [%first, %start], [%next, %run]
  %more = icmp ult i64 %group, %last
  br i1 %more, label %run, label %done
run:
  call void @{name}({arguments})
  %next = add i64 %group, 1
  br label %test
done:
  ret void
}}"""


def translate(
    kernel: ir.Kernel, *, converts_half: bool, masks_lanes: bool = False, fuses: bool = False
) -> str:
    """The module's text. The CPU may convert float16 itself, leave out lanes at no cost, and have FMA."""
    module = _ModuleWriter(converts_half, masks_lanes, fuses)
    functions = module.kernel(serialize(kernel))
    nodes = [f"!{number} = {node}" for number, node in enumerate(module.nodes)]
    return "\n\n".join([*functions, *module.declarations, "\n".join(nodes)]) + "\n"


class _ModuleWriter:
    def __init__(self, converts_half: bool, masks_lanes: bool = False, fuses: bool = False) -> None:
        self.converts_half = converts_half
        self.masks_lanes = masks_lanes
        self.fuses = fuses
        self.declarations: dict[str, None] = {}
        self.nodes: list[str] = []
        self._shared_nodes: dict[tuple[str, ...], str] = {}

    def node(self, *items: str, distinct: bool = False) -> str:
        """A metadata node. A distinct one with items describes a loop, and starts with itself."""
        name = f"!{len(self.nodes)}"
        if distinct:
            self.nodes.append(f"distinct !{{{', '.join((name, *items) if items else ())}}}")
        elif self._shared_nodes.setdefault(items, name) == name:
            self.nodes.append(f"!{{{', '.join(items)}}}")
        return name if distinct else self._shared_nodes[items]

    def string(self, data: bytes) -> str:
        name, content = f"@text{len(self.declarations)}", text.escaped(data + b"\0", "\\{:02X}")
        self.declarations[f'{name} = private constant [{len(data) + 1} x i8] c"{content}"'] = None
        return name

    def apply(self, code: Instructions, name: str, dtype: DType, args: Sequence[str]) -> str | None:
        """Calls the function that stands for a primitive or a math function. None if it is an instruction."""
        is_native = self.converts_half and name in ("float_to_half", "half_to_float")
        if (name, dtype) in routines.ROUTINES and not is_native:
            symbol, result, needed = _routine(name, dtype, self.fuses)
            self.declarations.update(needed)
            return code.call(symbol, result, dtype, args)
        if name in ir.PRIMITIVES:
            return None
        if name in _EXACT:
            return code.intrinsic(name, dtype, args)
        return code.external(libm_name(name, dtype), dtype, args)

    def kernel(self, kernel: ir.Kernel) -> list[str]:
        """The function for one group, and the entry. They are two, as only parameters can be `noalias`."""
        code = Function(self, kernel)
        pointer = "ptr" if kernel.aliased else "ptr noalias"
        parameters = [f"{pointer} %{code.names[buffer]}" for buffer in kernel.buffers]
        heap = _allocate(code, kernel.scratch)
        for scalar, offset in zip(kernel.scalars, flow.scalar_offsets(kernel.scalars), strict=False):
            address = code.let(f"getelementptr i8, ptr %args, i64 {8 * len(kernel.buffers) + offset}")
            code.assign(scalar, code.let(f"load {TYPES[scalar.dtype]}, ptr {address}, align 1", scalar.name))
        _locate(code, kernel.group)
        code.statements(kernel.body)
        for block in heap:
            code.do(f"call void @free(ptr {block})")

        name = f"fs_{text.identifier(kernel.name)}"
        common = ["ptr %args", "ptr %shape", "i64 %group"]
        head = f"define hidden void @{name}({', '.join(parameters + common)}) noinline {_ATTRIBUTES} {{"
        numbers = range(len(kernel.buffers))
        entry = _RUN_GROUPS.format(
            entry=ENTRY,
            name=name,
            pointers="\n".join(
                f"  %at{i} = getelementptr ptr, ptr %args, i64 {i}\n  %buffer{i} = load ptr, ptr %at{i}"
                for i in numbers
            ),
            arguments=", ".join([f"ptr %buffer{i}" for i in numbers] + common),
        )
        return ["\n".join([head, *code.lines, "  ret void", "}"]), entry]


def _allocate(code: Function, scratch: Sequence[ir.Buffer]) -> list[str]:
    """Defines the addresses of the scratch buffers, and gives those that have to be freed."""
    heap, room = [], _STACK_BYTES
    for buffer in sorted(scratch, key=lambda buffer: buffer.length):
        name, size = f"%{code.names[buffer]}", buffer.length * buffer.dtype.itemsize
        if size <= room:
            room -= size
            code.do(f"{name} = alloca [{buffer.length} x {TYPES[buffer.dtype]}], align {CACHE_LINE}")
        else:
            code.declarations["declare noalias ptr @aligned_alloc(i64, i64)\ndeclare void @free(ptr)"] = None
            code.do(f"{name} = call ptr @aligned_alloc(i64 {CACHE_LINE}, i64 {round_up(size, CACHE_LINE)})")
            heap.append(name)
    return heap


def _locate(code: Function, group: tuple[int, int, int] | None) -> None:
    """Works out the group's place in the grid."""

    def extent(i: int) -> str:
        return code.let(f"load i32, ptr {code.let(f'getelementptr i32, ptr %shape, i64 {i}')}")

    rest = "%group"
    for axis in range(3):
        code.positions["group_size", axis] = str(group[axis]) if group else extent(3 + axis)
        count = code.positions["group_count", axis] = extent(axis)
        wide = code.convert(count, dt.uint32, dt.uint64)
        place = code.let(f"urem i64 {rest}, {wide}")
        code.positions["group_id", axis] = code.convert(place, dt.uint64, dt.uint32)
        rest = code.let(f"udiv i64 {rest}, {wide}")


class _InsideRoutine(_ModuleWriter):
    """Here a math function means the C library's, for the operands that the routine can't handle."""

    def apply(self, code: Instructions, name: str, dtype: DType, args: Sequence[str]) -> str | None:
        if (name, dtype) in routines.ROUTINES:
            return code.let(rare.library_call(code, name, dtype, args))
        return super().apply(code, name, dtype, args)


@cache
def _routine(name: str, dtype: DType, fuses: bool) -> tuple[str, DType, dict[str, None]]:
    """The symbol of one of our own functions, the type of its result, and the text that defines it."""
    kernel, result = routines.build(name, dtype, fuses)
    code = Function(_InsideRoutine(converts_half=False), kernel)
    code.values.update({scalar: f"%{code.names[scalar]}" for scalar in kernel.scalars})
    parameters = ", ".join(map(code.typed, kernel.scalars))
    code.statements(kernel.body)
    code.do(f"ret {code.typed(result)}")
    symbol = f"{name}.{dtype}"
    head = f"define internal {TYPES[result.dtype]} @{symbol}({parameters}) alwaysinline nounwind {{"
    return symbol, result.dtype, {**code.declarations, "\n".join([head, *code.lines, "}"]): None}
