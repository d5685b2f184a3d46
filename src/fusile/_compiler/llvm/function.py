"""Prints the statements of one function. A register that one dominating statement assigns becomes an SSA
value; any other gets a stack slot, which LLVM promotes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

from fusile import _dtypes as dt
from fusile._compiler import flow, ir, text
from fusile._compiler.llvm import rare
from fusile._compiler.llvm.instructions import TYPES, Instructions, literal
from fusile._dtypes import DType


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
                        self.assign(target, self.let(f"load {TYPES[buffer.dtype]}, {address}{self.access()}"))
                case ir.Store(buffer, index, operands):
                    addresses = self.addresses(buffer, index, len(operands))
                    for operand, address in zip(operands, addresses, strict=True):
                        self.do(f"store {self.typed(operand)}, {address}{self.access()}")
                case ir.Position(target, kind, axis):
                    self.assign(target, self.convert(self.positions[kind, axis], dt.uint32, target.dtype))
                case ir.Atomic():
                    self.atomic(statement)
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
            return [*hints, unroll]
        hints.append(hint("parallel_accesses", self._independent[-1]))
        if loop.unroll:
            hints.append(hint("interleave.count", f"i32 {loop.unroll}"))
        if loop.unroll == 1 and self.module.masks_lanes:  # it spares two more copies of the body, for the end
            hints.append(hint("vectorize.predicate.enable", "i1 true"))
        return [*hints, hint("unroll.disable")]  # or a short loop is unrolled before the vectorizer sees it
