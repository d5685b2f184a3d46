"""Prints a kernel as CUDA C or OpenCL C, one line for each statement.

Equal kernels give equal text, which keys the disk cache. The text includes no header. NVRTC has to be told
`--fmad=false`; in OpenCL a pragma says the same.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import flow, ir, text
from fusile._compiler.c_dialects import DIALECTS, Dialect
from fusile._dtypes import DType

#: With more checks than this, a copy of the code that records a fault at each doubles the time to compile.
MOST_INLINE_FAULTS = 64

_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_INFIX = {
    **_WRAPPING,
    **{"div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^", "shr": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<="},
}


def translate(kernel: ir.Kernel, dialect: str) -> str:
    """The source of `kernel` in the dialect "cuda", "hopper" or "opencl".

    Its parameters are the buffers and then the scalars. In OpenCL the scalars, if any, are one struct,
    padded to a multiple of 8 bytes.
    """
    return _Printer(kernel, DIALECTS[dialect]()).source()


def entry_name(name: str) -> str:
    """The name of the function that `translate` defines for a kernel of this name."""
    return f"fs_{text.identifier(name) or 'kernel'}"


class _Printer:
    def __init__(self, kernel: ir.Kernel, dialect: Dialect) -> None:
        self.kernel = kernel
        self.dialect = dialect
        self.is_early = kernel.early and dialect.starts_early
        self.type = cache(dialect.type)
        self.names = text.Names()
        self.lines: list[str] = []
        self.indent = "    "
        self.declared = dict.fromkeys(kernel.scalars)
        self.loop: ir.Loop | ir.For | None = None  # the innermost
        self.labels: dict[flow.Scope, str] = {}

    def source(self) -> str:
        kernel, dialect = self.kernel, self.dialect
        body = flow.pruned(dialect.adapted(kernel.body))
        self.lines += dialect.signature(kernel, entry_name(kernel.name), self.parameters(body), self.names)
        if self.is_early:
            first = "admit_next_kernel" if flow.contains(body, ir.Await) else "await_earlier_kernels"
            self.line(f"{dialect.helper(first)}();")
        for buffer in kernel.scratch:
            space = f"{dialect.shared.format(buffer.alignment)} " if buffer.space == "shared" else ""
            self.line(f"{space}{self.type(buffer.dtype)} {self.names[buffer]}[{max(buffer.length, 1)}];")
        for register in flow.exposed(body, kernel.scalars):
            self.assign(register, "0")
        for statement in body:
            self.statement(statement)
        return "\n".join([*dialect.preamble, "", *self.lines, "}", ""])

    def parameters(self, body: Sequence[ir.Statement]) -> list[str]:
        statements = ir.walk(body)
        written = {s.buffer for s in statements if type(s) is ir.Store or type(s) is ir.Atomic}
        # Compilers move accesses through a restricted pointer across barriers.
        cooperates = ir.Barrier in map(type, statements)
        # They also take restricted memory to be constant from the start, and so load it ahead of any wait.
        waits = self.is_early
        parameters = []
        for buffer in self.kernel.buffers:
            constant = not self.kernel.aliased and buffer not in written
            exclusive = not waits and (constant or not (self.kernel.aliased or cooperates))
            pointer = self.pointer(buffer, self.type(buffer.dtype), constant)
            restrict = f"{self.dialect.restrict} " if exclusive else ""
            parameters.append(f"{pointer}{restrict}{self.names[buffer]}")
        return parameters

    # Statements

    def line(self, line: str) -> None:
        self.lines.append(self.indent + line)

    def target(self, register: ir.Register) -> str:
        if register in self.declared:
            return self.names[register]
        self.declared[register] = None
        return f"{self.type(register.dtype)} {self.names[register]}"

    def assign(self, register: ir.Register, value: str) -> None:
        self.lines.append(f"{self.indent}{self.target(register)} = {value};")

    def nested(self, opening: str, body: Sequence[ir.Statement]) -> None:
        self.line(opening)
        indent, declared = self.indent, len(self.declared)
        self.indent = indent + "    "
        for statement in body:
            self.statement(statement)
        self.indent = indent
        flow.truncate(self.declared, declared)

    def statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Compute():
                self.assign(statement.target, self.expression(statement))
            case ir.Load():
                self.load(statement)
            case ir.Store():
                self.store(statement)
            case ir.Call(target, function, (x,), rough=True) if f"rough_{function}" in self.dialect.helpers:
                self.assign(target, f"{self.dialect.helper(f'rough_{function}')}({self.value(x)})")
            case ir.Call(target, function, args):
                self.assign(target, self.call(function, args))
            case ir.Position(target, kind, axis):
                known = self.kernel.group and kind == "group_size" and str(self.kernel.group[axis])
                self.assign(target, known or self.dialect.position(kind, axis))
            case ir.Atomic():
                self.atomic(statement)
            case ir.Shuffle(target, value, lane):
                word = f"(int){self.value(value)}" if value.dtype.itemsize < 4 else self.value(value)
                self.assign(
                    target, self.dialect.shuffle(word, lane if isinstance(lane, int) else self.value(lane))
                )
            case ir.Ballot(target, flag):
                self.assign(target, self.dialect.ballot(self.value(flag)))
            case ir.Peek(target, buffer, index, group):
                peek = self.dialect.helper("peek")
                self.assign(target, f"{peek}(&{self.element(buffer, index)}, {self.value(group)})")
            case ir.Instruction():
                self.instruction(statement)
            case ir.Barrier(cluster):
                self.line(f"{self.dialect.helper('sync_cluster')}();" if cluster else self.dialect.barrier)
            case ir.LoadHint():
                self.line(self.dialect.fence)
            case ir.Await():
                if self.is_early:
                    self.line(f"{self.dialect.helper('await_earlier_kernels')}();")
            case ir.Print():
                self.print(statement)
            case ir.Comment():
                self.line(f"// {text.comment(statement.text)}")
            case ir.If(condition, body, otherwise):
                self.nested(f"if ({self.value(condition)}) {{", body)
                if otherwise:
                    self.nested("} else {", otherwise)
                self.line("}")
            case ir.Leave(scope):
                self.leave(scope)
            case ir.FaultBlock() if len(self.kernel.faults) > MOST_INLINE_FAULTS:
                self.fault(statement)
            case ir.Block() | ir.Loop() | ir.For():
                self.scope(statement)
            case _:
                raise ValueError(f"only the CPU has {type(statement).__name__}")

    def instruction(self, instruction: ir.Instruction) -> None:
        for target in instruction.targets:
            if target not in self.declared:
                self.line(f"{self.target(target)};")
        places = [f"&{self.element(*place)}" for place in instruction.places]
        arguments = [*map(self.value, instruction.targets), *places, *map(self.value, instruction.args)]
        self.line(f"{self.dialect.helper(instruction.name)}({', '.join(arguments)});")

    def fault(self, fault: ir.FaultBlock) -> None:
        function = self.dialect.fault_recorder(len(fault.details))
        if function is None:
            return self.scope(fault)
        place = [self.names[self.kernel.buffers[-1]], self.names[self.kernel.scalars[-1]]]
        self.line(f"{function}({', '.join([*place, f'{fault.number}u', *map(self.value, fault.details)])});")

    def scope(self, scope: flow.Scope) -> None:
        outer, declared = self.loop, len(self.declared)
        opening = "{"
        if isinstance(scope, ir.Loop):
            opening = f"\n{self.indent}    ".join(["for (;;) {", *self.dialect.keep_loop * scope.may_not_end])
        if isinstance(scope, ir.For):
            if scope.unroll:
                self.line(f"#pragma unroll {scope.unroll}")
            start, stop, step = map(self.value, (scope.start, scope.stop, scope.step))
            counter = self.names[scope.counter]
            opening = (
                f"for ({self.target(scope.counter)} = {start}; {counter} < {stop}; {counter} += {step}) {{"
            )
        if not isinstance(scope, ir.Block):
            self.loop = scope
        self.nested(opening, scope.body)
        self.line("}")
        self.loop = outer
        flow.truncate(self.declared, declared)
        if scope in self.labels:
            self.line(f"{self.labels[scope]}:;")

    def leave(self, scope: flow.Scope) -> None:
        if scope is self.loop:
            self.line("break;")
        elif self.loop is not None and scope is self.loop.body[-1]:
            self.line("continue;")
        else:
            self.line(f"goto {self.labels.setdefault(scope, f'done{len(self.labels) + 1}')};")

    def print(self, statement: ir.Print) -> None:
        for template, operands in text.printf_calls(statement.pieces, self.dialect.long):
            arguments = ['"' + text.escaped(template, "\\{:03o}") + '"']
            for operand in operands:
                is_wide = operand.dtype.kind == "f" or operand.dtype is dt.uint64
                arguments.append(self.value(operand) if is_wide else self.cast(operand, dt.int64))
            self.line(f"printf({', '.join(arguments)});")

    # Memory

    def pointer(self, buffer: ir.Buffer, element: str, constant: bool = False) -> str:
        return f"{self.dialect.spaces[buffer.space]}{'const ' if constant else ''}{element} *"

    def element(self, buffer: ir.Buffer, index: ir.Operand, offset: int = 0) -> str:
        return f"{self.names[buffer]}[{self.value(index)}{f' + {offset}' if offset else ''}]"

    def packing(self, buffer: ir.Buffer, count: int) -> tuple[DType, int, str]:
        """How neighbours move in one access: the dtype of the words, their number, and the type of them all.

        Narrow integers travel in 32-bit words, because compilers split vectors of more than four lanes.
        """
        size = count * buffer.dtype.itemsize
        # OpenCL lets only vectors and chars stand for other types, so two shorts can't be one plain word.
        is_plain = buffer.dtype.itemsize >= 4 or (buffer.dtype.itemsize, count) == (2, 2)
        word = buffer.dtype if is_plain else dt.WORDS[min(size, 4)]
        words = size // word.itemsize
        return word, words, self.dialect.vector(word, words) if words > 1 else self.type(word)

    def load(self, load: ir.Load) -> None:
        buffer, targets = load.buffer, load.targets
        if len(targets) == 1 or buffer.space == "local":
            for offset, target in enumerate(targets):
                self.assign(target, self.element(buffer, load.index, offset))
            return
        _, words, whole = self.packing(buffer, len(targets))
        pack = self.names.fresh()
        self.line(
            f"{whole} {pack} = *({self.pointer(buffer, whole, True)})&{self.element(buffer, load.index)};"
        )
        for i, target in enumerate(targets):
            lane, place = divmod(i, len(targets) // words)
            word = f"{pack}.{'xyzw'[lane]}" if words > 1 else pack
            self.assign(
                target, self.dialect.part(word, buffer.dtype, place) if words < len(targets) else word
            )

    def store(self, store: ir.Store) -> None:
        buffer, values = store.buffer, store.values
        if len(values) == 1 or buffer.space == "local":
            for offset, value in enumerate(values):
                self.line(f"{self.element(buffer, store.index, offset)} = {self.value(value)};")
            return
        word, words, whole = self.packing(buffer, len(values))
        share = len(values) // words
        parts = [self.joined(values[i : i + share], word) for i in range(0, len(values), share)]
        pack = f"{self.dialect.constructor.format(whole)}({', '.join(parts)})" if words > 1 else parts[0]
        self.line(f"*({self.pointer(buffer, whole)})&{self.element(buffer, store.index)} = {pack};")

    def joined(self, values: Sequence[ir.Operand], word: DType) -> str:
        """The word that holds `values`, the first of them lowest."""
        if len(values) == 1:
            return self.value(values[0])
        size = values[0].dtype.itemsize
        return " | ".join(
            f"({self.type(word)}){self.cast(value, dt.WORDS[size])} << {8 * size * place}"
            for place, value in enumerate(values)
        )

    def atomic(self, atomic: ir.Atomic) -> None:
        dtype, buffer = atomic.target.dtype, atomic.buffer
        # Where only the bits matter, the unsigned function is the one that both dialects have.
        is_arithmetic = atomic.kind in ("min", "max") or (atomic.kind == "add" and dtype.kind == "f")
        word = dtype if is_arithmetic else dt.WORDS[dtype.itemsize]
        address = f"&{self.element(buffer, atomic.index)}"
        if word is not buffer.dtype:
            address = f"({self.pointer(buffer, self.type(word))}){address}"
        values = [self.bitcast(self.value(value), value.dtype, word) for value in atomic.args]
        old = f"{self.dialect.atomic(atomic.kind, word, buffer.space)}({', '.join([address, *values])})"
        self.assign(atomic.target, self.bitcast(old, word, dtype))

    # Expressions

    def value(self, operand: ir.Operand) -> str:
        if isinstance(operand, ir.Register):
            return self.names[operand]
        dtype, value = operand.dtype, operand.value
        if dtype is dt.bool_:
            return "true" if value else "false"
        if dtype.kind == "f":
            self.type(dtype)  # a literal may be all that needs the type
            if math.isfinite(value):
                exact = repr(float(value))
                return exact if dtype is dt.float64 else min(exact, f"{value:#.9g}", key=len) + "f"
            word = dt.WORDS[dtype.itemsize]
            bits = np.array(value, dtype).view(word).item()
            return self.dialect.bitcast(f"{bits:#x}{self.suffix(word)}", word, dtype)
        if dtype.itemsize >= 4 and value == -(1 << 8 * dtype.itemsize - 1):
            return f"({int(value) + 1}{self.suffix(dtype)} - 1)"  # its magnitude is no literal of the type
        return f"{int(value)}{self.suffix(dtype)}"

    def suffix(self, dtype: DType) -> str:
        sign = "u" if dtype.kind == "u" and dtype.itemsize >= 4 else ""
        return sign + self.dialect.long if dtype.itemsize == 8 else sign

    def cast(self, operand: ir.Operand, dtype: DType) -> str:
        return self.value(operand) if operand.dtype is dtype else f"({self.type(dtype)}){self.value(operand)}"

    def bitcast(self, value: str, source: DType, target: DType) -> str:
        if source is target:
            return value
        if "f" in (source.kind, target.kind):
            return self.dialect.bitcast(value, source, target)
        return f"({self.type(target)}){value}"

    def call(self, function: str, args: Sequence[ir.Operand]) -> str:
        return f"{self.dialect.function(function, args[0].dtype)}({', '.join(map(self.value, args))})"

    def expression(self, compute: ir.Compute) -> str:
        primitive, args, dtype = compute.primitive, compute.args, compute.args[0].dtype
        first, *rest = map(self.value, args)
        if dtype.kind in "iu" and (primitive in _WRAPPING or primitive == "neg"):
            # Only unsigned arithmetic may overflow, and narrow unsigned types would be promoted to int.
            first = self.cast(args[0], dt.WORDS[max(dtype.itemsize, 4)])
        if primitive in _INFIX:
            return f"{first} {_INFIX[primitive]} {rest[0]}"
        match primitive:
            case "move":
                return first
            case "convert":
                return self.cast(args[0], compute.target.dtype)
            case "bitcast":
                return self.bitcast(first, dtype, compute.target.dtype)
            case "select":
                return f"{first} ? {rest[0]} : {rest[1]}"
            case "min" | "max" if dtype is dt.float32 and f"float_{primitive}" in self.dialect.helpers:
                primitive = f"float_{primitive}"
            case "min" | "max":
                nan = f" || {first} != {first}" if dtype.kind == "f" else ""
                return f"{first} {'<' if primitive == 'min' else '>'} {rest[0]}{nan} ? {first} : {rest[0]}"
            case "reciprocal" if dtype is not dt.float32 or primitive not in self.dialect.helpers:
                return f"1 / {first}"
            case "neg":
                return f"-({first})" if first.startswith("-") else f"-{first}"
            case "not":
                return f"!{first}" if dtype is dt.bool_ else f"~{first}"
            case "popcount":
                unsigned = self.cast(args[0], dt.WORDS[dtype.itemsize])
                return f"{self.dialect.function(primitive, dtype)}({unsigned})"
            case "conceal":
                primitive += str(max(8 * dtype.itemsize, 16))
                if dtype is dt.int8:  # its sign would be widened
                    first = self.cast(args[0], dt.uint8)
            case "fma" | "mulhi":
                return self.call(primitive, args)
        return f"{self.dialect.helper(primitive)}({', '.join([first, *rest])})"
