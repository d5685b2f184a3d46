"""Prints the statements of one function. A register that one dominating statement assigns becomes an SSA
value; any other gets a stack slot, which LLVM promotes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Protocol

from fusile import _dtypes as dt
from fusile._compiler import flow, ir, text
from fusile._compiler.llvm import rare
from fusile._compiler.llvm.instructions import TYPES, Instructions, literal
from fusile._dtypes import DType

#: The rounds of a transposition: how far apart the lines of a pair are, and the lanes that each then takes.
_SHUFFLES = (
    (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
    (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
    (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
)


class EnclosingModule(Protocol):
    """What a function needs from the module around it."""

    declarations: dict[str, None]
    masks_lanes: bool

    def node(self, *items: str, distinct: bool = False) -> str: ...
    def string(self, data: bytes) -> str: ...
    def apply(self, code: Instructions, name: str, dtype: DType, args: Sequence[str]) -> str | None: ...


class Function(Instructions):
    def __init__(self, module: EnclosingModule, kernel: ir.Kernel) -> None:
        super().__init__(module.declarations)
        self.module = module
        self.kernel = kernel
        self.values: dict[ir.Register, str] = {}
        self.positions: dict[tuple[str, int], str] = {}  #: as int32
        self._exits: dict[flow.Scope, str] = {}
        self._independent: list[str] = []  # the access groups of the enclosing independent loops
        self._slots: dict[ir.Register, str] = {}
        unset = flow.exposed(kernel.body, kernel.scalars)
        reassigned = [
            register
            for register, sources in flow.definitions(kernel.body).items()
            if len(sources) > 1 or isinstance(sources[0], ir.For)
        ]
        for register in dict.fromkeys(unset + reassigned):
            self._slots[register] = self.let(f"alloca {TYPES[register.dtype]}", register.name)
        for register in unset:
            self.assign(register, literal(ir.Literal(register.dtype, 0)))

    def value(self, operand: ir.Operand) -> str:
        if isinstance(operand, ir.Literal):
            return literal(operand)
        if operand in self._slots:
            return self.let(f"load {TYPES[operand.dtype]}, ptr {self._slots[operand]}")
        return self.values[operand]

    def typed(self, operand: ir.Operand) -> str:
        return f"{TYPES[operand.dtype]} {self.value(operand)}"

    def assign(self, register: ir.Register, value: str) -> None:
        if register in self._slots:
            self.do(f"store {TYPES[register.dtype]} {value}, ptr {self._slots[register]}")
        else:
            self.values[register] = value

    def statements(self, body: Sequence[ir.Statement]) -> None:
        for statement in body:
            match statement:
                case ir.Compute(target, name, args) | ir.Call(target, name, args):
                    dtype, values = args[-1].dtype, [self.value(arg) for arg in args]
                    value = self.module.apply(self, name, dtype, values)
                    self.assign(
                        target, value or self.primitive(name, target.dtype, dtype, values, target.name)
                    )
                case ir.Load(targets, buffer, index):
                    addresses = self.addresses(buffer, index, len(targets))
                    for target, address in zip(targets, addresses, strict=True):
                        self.assign(target, self.load(target, buffer, address))
                case ir.Store(buffer, index, operands):
                    addresses = self.addresses(buffer, index, len(operands))
                    for operand, address in zip(operands, addresses, strict=True):
                        self.do(f"store {self.typed(operand)}, {address}{self.access()}")
                case ir.Position(target, kind, axis):
                    self.assign(target, self.convert(self.positions[kind, axis], dt.uint32, target.dtype))
                case ir.Atomic():
                    self.atomic(statement)
                case ir.Turn():
                    self.turn(statement)
                case ir.Prefetch():
                    self.prefetch(statement)
                case ir.NativeGroup():
                    self.native_group(statement)
                case ir.Print():
                    self.print(statement)
                case ir.Comment():
                    self.do(f"; {text.comment(statement.text)}")
                case ir.If():
                    self.branch(statement)
                case ir.FaultBlock():
                    self.fault(statement)
                case ir.Block() | ir.Loop() | ir.For():
                    self.scope(statement)
                case ir.Leave(scope):
                    self.jump(self._exits[scope], self.names.fresh("unreachable"))
                case _:
                    raise ValueError(f"the CPU has no {type(statement).__name__}")

    # Memory

    def addresses(self, buffer: ir.Buffer, index: ir.Operand, count: int) -> list[str]:
        step = f"getelementptr inbounds {TYPES[buffer.dtype]}, ptr"
        offset = self.convert(self.value(index), index.dtype, dt.int64)
        first = self.let(f"{step} %{self.names[buffer]}, i64 {offset}")
        return [f"ptr {self.let(f'{step} {first}, i64 {i}') if i else first}" for i in range(count)]

    def load(self, target: ir.Register, buffer: ir.Buffer, address: str) -> str:
        """LLVM would mask a store that may put back what was loaded, which is slow on AMD's cores."""
        value = self.let(f"load {TYPES[buffer.dtype]}, {address}{self.access()}")
        is_hidden = buffer.written and target in self._choices
        return self.let(f"freeze {TYPES[buffer.dtype]} {value}") if is_hidden else value

    @cached_property
    def _choices(self) -> set[ir.Operand]:
        computed = [s for s in ir.walk(self.kernel.body) if isinstance(s, ir.Compute)]
        return {arg for s in computed if s.primitive in ("select", "min", "max") for arg in s.args}

    def turn(self, square: ir.Turn) -> None:
        """In 24 shuffles. For the same from single elements, LLVM finds a way with about 80."""
        kind, alignment = f"<8 x {TYPES[square.source.dtype]}>", f"align {square.source.dtype.itemsize}"
        sources = [self.addresses(square.source, index, 1)[0] for index in square.source_lines]
        lines = [self.let(f"load {kind}, {address}, {alignment}") for address in sources]
        for bit, *masks in _SHUFFLES:
            for i in (i for i in range(8) if not i & bit):
                pair = f"shufflevector {kind} {lines[i]}, {kind} {lines[i + bit]}, <8 x i32>"
                lines[i], lines[i + bit] = (
                    self.let(f"{pair} <{', '.join(f'i32 {n}' for n in mask)}>") for mask in masks
                )
        for column in reversed(range(8)):
            (address,) = self.addresses(square.target, square.target_lines[column], 1)
            self.do(f"store {kind} {lines[(0, 2, 1, 3, 4, 6, 5, 7)[column]]}, {address}, {alignment}")

    def prefetch(self, hint: ir.Prefetch) -> None:
        self.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        kind, buffer = TYPES[hint.buffer.dtype], self.names[hint.buffer]
        address = self.let(f"getelementptr {kind}, ptr %{buffer}, {self.typed(hint.index)}")
        self.do(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 2, i32 1)")

    def access(self) -> str:
        groups = self._independent
        if not groups:
            return ""
        return f", !llvm.access.group {groups[0] if len(groups) == 1 else self.module.node(*groups)}"

    def atomic(self, atomic: ir.Atomic) -> None:
        dtype, kind = atomic.target.dtype, atomic.kind
        operands = ", ".join([*self.addresses(atomic.buffer, atomic.index, 1), *map(self.typed, atomic.args)])
        if kind == "cas":
            pair = self.let(f"cmpxchg {operands} monotonic monotonic")
            self.assign(atomic.target, self.let(f"extractvalue {{{TYPES[dtype]}, i1}} {pair}, 0"))
            return
        if kind == "exchange":
            kind = "xchg"
        elif dtype.kind == "f" or (dtype.kind == "u" and kind in ("min", "max")):
            kind = dtype.kind + kind
        self.assign(atomic.target, self.let(f"atomicrmw {kind} {operands} monotonic"))

    @cached_property
    def _most_details(self) -> int:
        return max(len(s.details) for s in ir.walk(self.kernel.body) if isinstance(s, ir.FaultBlock))

    def fault(self, fault: ir.FaultBlock) -> None:
        (record,) = self.addresses(self.kernel.buffers[-1], self.kernel.scalars[-1], 1)
        details = [*map(self.value, fault.details), *["0"] * (self._most_details - len(fault.details))]
        self.let(
            rare.fault_call(self, self.let(f"ptrtoint {record} to i64"), fault.number, details)
            + self.access()
        )

    def print(self, statement: ir.Print) -> None:
        self.declarations["declare i32 @printf(ptr, ...)\ndeclare i32 @fflush(ptr)"] = None
        for template, operands in text.printf_calls(statement.pieces, "ll"):
            arguments = [f"ptr {self.module.string(template)}"]
            for operand in operands:
                wide = dt.float64 if operand.dtype.kind == "f" else dt.int64
                arguments.append(f"{TYPES[wide]} {self.convert(self.value(operand), operand.dtype, wide)}")
            self.let(f"call i32 (ptr, ...) @printf({', '.join(arguments)})")
        self.let("call i32 @fflush(ptr null)")

    def native_group(self, call: ir.NativeGroup) -> None:
        """The group is the last of a grid that ends with it."""
        pointers = [f"ptr %{self.names[buffer]}" for buffer in call.buffers]
        extents = [self.let(f"add i64 {self.value(index)}, 1") for index in call.place]
        narrow = [f"i32 {self.convert(extent, dt.int64, dt.int32)}" for extent in extents]
        arguments, shape = (
            self.record([*pointers, *map(self.typed, call.numbers)]),
            self.record(narrow + ["i32 1"] * 3),
        )
        last = reduce(lambda x, y: self.let(f"mul i64 {x}, {y}"), extents)
        entry, first = self.let(f"inttoptr {self.typed(call.entry)} to ptr"), self.let(f"sub i64 {last}, 1")
        self.do(f"call void {entry}(ptr {arguments}, ptr {shape}, i64 {first}, i64 {last}) nounwind")

    def record(self, fields: Sequence[str]) -> str:
        """The address of a struct that holds these typed values."""
        kind, name = (
            f"{{{', '.join(field.split()[0] for field in fields)}}}",
            f"%{self.names.fresh('record')}",
        )
        self.lines.insert(0, f"  {name} = alloca {kind}")  # in a loop, it would grow the stack
        for i, field in enumerate(fields):
            self.do(f"store {field}, ptr {self.let(f'getelementptr {kind}, ptr {name}, i32 0, i32 {i}')}")
        return name

    # Control flow

    def jump(self, target: str, label: str, hints: str = "") -> None:
        """Ends the current block with a jump to `target`, and opens the block `label`."""
        self.lines += [f"  br label %{target}{hints}", f"{label}:"]

    def fork(self, condition: str, yes: str, no: str) -> None:
        self.lines += [f"  br i1 {condition}, label %{yes}, label %{no}", f"{yes}:"]

    def branch(self, branch: ir.If) -> None:
        yes, no, end = map(self.names.fresh, ("then", "else", "end"))
        self.fork(self.value(branch.condition), yes, no)
        self.statements(branch.body)
        self.jump(end, no)
        self.statements(branch.otherwise)
        self.jump(end, end)

    def scope(self, scope: flow.Scope) -> None:
        done = self._exits[scope] = self.names.fresh("done")
        if isinstance(scope, ir.For):
            self.count(scope, done)
            return
        again = done
        if isinstance(scope, ir.Loop):
            again = self.names.fresh("loop")
            self.jump(again, again)
            if scope.may_not_end:  # with no effect in it, the call of the whole kernel could be dropped
                self.declarations["declare void @llvm.sideeffect()"] = None
                self.do("call void @llvm.sideeffect()")
        self.statements(scope.body)
        self.jump(again, done)

    def count(self, loop: ir.For, done: str) -> None:
        counter, test = loop.counter, self.names.fresh("loop")
        self.assign(counter, self.value(loop.start))
        self.jump(test, test)
        more = self.primitive("lt", dt.bool_, counter.dtype, [self.value(counter), self.value(loop.stop)])
        self.fork(more, self.names.fresh("body"), done)
        if loop.independent:
            self._independent.append(self.module.node(distinct=True))
        self.statements(loop.body)
        no_wrap = "nsw" if counter.dtype.kind == "i" else "nuw"
        self.assign(counter, self.let(f"add {no_wrap} {self.typed(counter)}, {self.value(loop.step)}"))
        self.jump(test, done, f", !llvm.loop {self.module.node(*self.hints(loop), distinct=True)}")
        if loop.independent:
            self._independent.pop()

    def hints(self, loop: ir.For) -> list[str]:
        """The loop's metadata. None of it demands vectorizing: that would let LLVM reorder float sums."""

        def hint(name: str, *values: str) -> str:
            return self.module.node(f'!"llvm.loop.{name}"', *values)

        hints = [hint("mustprogress")]
        if not loop.independent:
            unroll = (
                hint("unroll.count", f"i32 {loop.unroll}") if loop.unroll else hint("unroll.runtime.disable")
            )
            if loop.unroll == 1:  # its body may spell out vectors, and LLVM would gather across its turns
                hints.append(hint("vectorize.enable", "i1 false"))
            return [*hints, unroll]
        hints.append(hint("parallel_accesses", self._independent[-1]))
        if loop.unroll:
            hints.append(hint("interleave.count", f"i32 {loop.unroll}"))
        if loop.unroll == 1 and self.module.masks_lanes:  # it spares two more copies of the body, for the end
            hints.append(hint("vectorize.predicate.enable", "i1 true"))
        return [*hints, hint("unroll.disable")]  # or a short loop is unrolled before the vectorizer sees it
