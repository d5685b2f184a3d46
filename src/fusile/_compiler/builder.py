"""Builds a kernel from code that reads like the kernel.

    b = Builder("scale")
    out, x = b.buffer(float32, "out"), b.buffer(float32, "x")
    n, factor = b.parameter(b.index, "n"), b.parameter(float32, "factor")
    i = b.global_id()
    with b.when(i < n):
        out[i] = b.tanh(x[i] * factor)
    kernel = b.finish()

A builder is also an op namespace: `b.tanh` is the entry of the op table, with NumPy's promotion.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fusile import _dtypes as dt
from fusile._compiler import ir, ops
from fusile._compiler.op import OPS, Type, Typed
from fusile._compiler.pointer import Pointer, stored_as
from fusile._compiler.scalar import Scalar, Variable
from fusile._dtypes import DType, Number

T = TypeVar("T")

_COMPARISONS = frozenset(["eq", "ne", "lt", "le"])


def parameter_type(dtype: DType) -> DType:
    """What a scalar argument travels as. A complex number travels as two of these."""
    if dt.kind(dtype) in "fc":
        return dt.widened(dt.real_part(dtype))
    return dtype if dtype.itemsize >= 4 else dt.int32


class Builder:
    def __init__(
        self, name: str, *, index: DType = dt.int32, group: tuple[int, int, int] | None = None, warp: int = 0
    ) -> None:
        self.kernel = ir.Kernel(name, group=group)
        self.index = index
        self.warp = warp  #: of the device's limits, for `subgroups`
        self._body = self.kernel.body
        self._scopes: list[dict[Hashable, Any]] = [{}]
        self._fault_table = Pointer(self, dt.uint32, ir.Buffer(dt.uint32, "global", "faults"))
        self._fault_record = ir.Register(dt.uint32, "fault_record")

    def finish(self) -> ir.Kernel:
        if self.kernel.faults:
            self.kernel.buffers.append(self._fault_table.buffer)
            self.kernel.scalars.append(self._fault_record)
        return self.kernel

    # Arguments and storage

    def buffer(self, dtype: DType, name: str = "") -> Pointer:
        """The next array argument."""
        buffer = ir.Buffer(stored_as(dtype), "global", name)
        self.kernel.buffers.append(buffer)
        return Pointer(self, dtype, buffer)

    def parameter(self, dtype: DType, name: str = "") -> Scalar:
        """The next scalar argument. It may be declared at any point, and used in any scope."""
        registers = [ir.Register(parameter_type(dtype), name) for _ in range(1 + (dtype.kind == "c"))]
        self.kernel.scalars += registers
        if dtype in dt.HALVES:  # rounding it again shows a printer that 16 bits hold it
            rounding: list[ir.Statement] = []
            with self.inside(rounding, None):
                value = self.astype(Scalar(self, dt.float32, *registers), dtype)
            self.kernel.body[:0] = rounding
            return value
        if dt.kind(dtype) in "fc" or registers[0].dtype is dtype:
            return Scalar(self, dtype, *registers)
        narrow = ir.Register(dtype, name)
        if dtype is dt.bool_:
            self.kernel.body.insert(0, ir.Compute(narrow, "ne", (registers[0], ir.Literal(dt.int32, 0))))
        else:
            self.kernel.body.insert(0, ir.Compute(narrow, "convert", (registers[0],)))
        return Scalar(self, dtype, narrow)

    def shared(self, dtype: DType, length: int, name: str = "") -> Pointer:
        return self._scratch("shared", dtype, length, name)

    def local(self, dtype: DType, length: int, name: str = "") -> Pointer:
        return self._scratch("local", dtype, length, name)

    def _scratch(self, space: str, dtype: DType, length: int, name: str) -> Pointer:
        word = stored_as(dtype)
        buffer = ir.Buffer(word, space, name, length * dtype.itemsize // word.itemsize)
        self.kernel.scratch.append(buffer)
        return Pointer(self, dtype, buffer)

    def constant(self, value: Number, dtype: DType) -> Scalar:
        if type(value) is int and dtype.kind in "iu" and 0 <= value < 128:  # spares most calls NumPy's check
            return Scalar(self, dtype, ir.Literal(dtype, value))
        exact = dt.convert(value, dtype)
        register = dt.widened(dt.real_part(dtype))
        if isinstance(exact, complex):
            return Scalar(self, dtype, ir.Literal(register, exact.real), ir.Literal(register, exact.imag))
        return Scalar(self, dtype, ir.Literal(register, exact))

    def variable(self, value: Any, dtype: DType | None = None, name: str = "") -> Variable:
        initial = value if dtype is None else self.astype(value, dtype)
        variable = Variable(self, initial.dtype, *[ir.Register(part.dtype, name) for part in initial.parts])
        variable.set(initial)
        return variable

    # Ops

    def __getattr__(self, name: str) -> Callable[..., Scalar]:
        if name not in OPS:
            raise AttributeError(name)
        return partial(self.apply, name)

    def apply(self, name: str, *operands: Any) -> Scalar:
        """An op of the table, on scalars and on Python's and NumPy's numbers."""
        op, simpler = ops.simplify(OPS[name], operands)
        return self.emit(op.resolve(tuple(map(_type_of, simpler))), simpler)

    def emit(self, typed: Typed, operands: Sequence[Any]) -> Scalar:
        if typed.primitive:  # most are, and building a kernel is most of a first call from the disk cache
            dtype = typed.output
            args = [self.astype(operand, dtype).parts[0] for operand in operands]
            return Scalar(self, dtype, self.compute(typed.primitive, dtype, *args))
        values = []
        for operand, dtype in zip(operands, typed.inputs, strict=True):
            value = self.astype(operand, dtype)
            if typed.op.widens and (dtype is dt.float16 or dtype is dt.bfloat16):
                value = Scalar(self, dt.float32, *value.parts)
            values.append(value)
        result = self.astype(typed.op.code[dt.kind(typed.inputs[-1])](self, *values), typed.output)
        for operand in operands:
            # Ops such as `real` hand back their operand's register, which a later assignment would change.
            if isinstance(operand, Variable) and not set(operand.parts).isdisjoint(result.parts):
                return Variable(self, result.dtype, *result.parts).get()
        return result

    def primitive(self, name: str, *operands: Any, dtype: DType | None = None) -> Scalar:
        """One of `ir.PRIMITIVES`, with no promotion: Python numbers take the type of the last scalar."""
        common = next(x.dtype for x in reversed(operands) if isinstance(x, Scalar))
        args = [(x if isinstance(x, Scalar) else self.constant(x, common)).operand for x in operands]
        dtype = dt.bool_ if name in _COMPARISONS else common if dtype is None else dtype
        return Scalar(self, dtype, self.compute(name, dtype, *args))

    def call(self, function: str, *operands: Any) -> Scalar:
        """A function of C's math library, in the type of the first operand."""
        dtype = operands[0].dtype
        target = ir.Register(dt.widened(dtype))
        args = tuple(self.astype(x, dtype).operand for x in operands)
        self.add_statement(ir.Call(target, function, args, rough=dtype in dt.HALVES))
        return self.astype(Scalar(self, target.dtype, target), dtype)

    def select(self, condition: Scalar, yes: Any, no: Any) -> Scalar:
        """`where` with no promotion and no rounding: both choices have one dtype, or one is a number."""
        dtype = (yes if isinstance(yes, Scalar) else no).dtype
        pairs = zip(self.astype(yes, dtype).parts, self.astype(no, dtype).parts, strict=True)
        return Scalar(
            self, dtype, *[self.compute("select", a.dtype, condition.operand, a, b) for a, b in pairs]
        )

    def complex(self, real: Scalar, imag: Any) -> Scalar:
        dtype = dt.complex64 if real.dtype is dt.float32 else dt.complex128
        return Scalar(self, dtype, real.operand, self.astype(imag, real.dtype).operand)

    def compute(self, primitive: str, dtype: DType, *args: ir.Operand) -> ir.Operand:
        """The raw statement, but for integer identities, which index arithmetic is full of."""
        if primitive in ("add", "mul") and ir.Literal in map(type, args) and dtype.kind != "f":
            for known, other in (args, args[::-1]):
                if isinstance(known, ir.Literal) and known.value == (primitive == "mul"):
                    if isinstance(other, ir.Literal):
                        return other
                    primitive, args = "move", (other,)  # `other` may be a variable
                    break
        target = ir.Register(dtype)
        self._body.append(ir.Compute(target, primitive, args))
        return target

    def add_statement(self, statement: ir.Statement) -> None:
        self._body.append(statement)

    # Conversions

    def astype(self, value: Any, dtype: DType) -> Scalar:
        """NumPy's unsafe cast."""
        if not isinstance(value, Scalar):
            if not isinstance(value, np.generic):
                return self.constant(value, dtype)
            value = self.constant(value.item(), dt.canonical(value.dtype))
        if value.dtype is dtype:
            return value
        if dtype is dt.bool_:
            flags = [self.compute("ne", dtype, part, ir.Literal(part.dtype, 0)) for part in value.parts]
            return Scalar(self, dtype, flags[0] if len(flags) == 1 else self.compute("or", dtype, *flags))
        if dtype.kind == "c":
            part = dt.real_part(dtype)
            imag = self.astype(value.imag, part) if len(value.parts) == 2 else 0
            return self.complex(self.astype(value.real, part), imag)
        operand = value.parts[0]
        if dtype is dt.float16 and operand.dtype is dt.float64:
            operand = self._round_to_odd(value.real)
        register = dt.widened(dtype)
        if operand.dtype is not register:
            operand = self.compute("convert", register, operand)
        if dtype is not register:
            operand = self.from_half_bits(self.to_half_bits(operand, dtype), dtype)
        return Scalar(self, dtype, operand)

    def to_half_bits(self, value: ir.Operand, dtype: DType) -> ir.Operand:
        return self.compute("float_to_half" if dtype is dt.float16 else "float_to_bfloat", dt.uint16, value)

    def from_half_bits(self, bits: ir.Operand, dtype: DType) -> ir.Operand:
        return self.compute("half_to_float" if dtype is dt.float16 else "bfloat_to_float", dt.float32, bits)

    def _round_to_odd(self, value: Scalar) -> ir.Operand:
        """float64 to float32 such that rounding once more, to float16, equals rounding straight there."""
        nearest = self.astype(value, dt.float32)
        back = self.astype(nearest, dt.float64)
        too_far = self.primitive("lt", self.call("fabs", value), self.call("fabs", back))
        bits = self.primitive("bitcast", nearest, dtype=dt.uint32)
        truncated = self.primitive("sub", bits, self.astype(too_far, dt.uint32))
        odd = self.primitive("or", truncated, self.astype(self.primitive("ne", back, value), dt.uint32))
        return self.primitive("bitcast", odd, dtype=dt.float32).operand

    # Control flow

    @contextmanager
    def inside(self, body: list[ir.Statement], result: T) -> Iterator[T]:
        outer, self._body = self._body, body
        self._scopes.append({})
        try:
            yield result
        finally:
            self._scopes.pop()
            self._body = outer

    def provided(self, condition: Scalar | None) -> AbstractContextManager[Any]:
        """`when`, where None stands for a condition that is known to hold."""
        return nullcontext() if condition is None else self.when(condition)

    def when(self, condition: Scalar) -> AbstractContextManager[ir.If]:
        branch = ir.If(condition.operand)
        self.add_statement(branch)
        return self.inside(branch.body, branch)

    def otherwise(self, branch: ir.If) -> AbstractContextManager[None]:
        return self.inside(branch.otherwise, None)

    def range(
        self, start: Any, stop: Any, step: Any = 1, *, independent: bool = False, unroll: int = 0
    ) -> AbstractContextManager[Scalar]:
        """A counted loop in the kernel's index type."""
        counter = ir.Register(self.index, "i")
        first, last, stride = (self.astype(bound, self.index).operand for bound in (start, stop, step))
        loop = ir.For(counter, first, last, stride, independent, unroll)
        self.add_statement(loop)
        return self.inside(loop.body, Scalar(self, self.index, counter))

    def loop(self, may_not_end: bool = False) -> AbstractContextManager[ir.Loop]:
        loop = ir.Loop(may_not_end=may_not_end)
        self.add_statement(loop)
        return self.inside(loop.body, loop)

    def block(self) -> AbstractContextManager[ir.Block]:
        block = ir.Block()
        self.add_statement(block)
        return self.inside(block.body, block)

    def leave(self, scope: ir.Block | ir.Loop | ir.For) -> None:
        self.add_statement(ir.Leave(scope))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for this key in this scope or an enclosing one, else what it gives now."""
        for scope in reversed(self._scopes):
            if key in scope:
                return scope[key]
        made = self._scopes[-1][key] = make()
        return made

    # Work-items

    def position(self, kind: str, axis: int = 0) -> Scalar:
        target = ir.Register(self.index, kind)
        self.add_statement(ir.Position(target, kind, axis))
        return Scalar(self, self.index, target)

    def global_id(self, axis: int = 0) -> Scalar:
        size = self.kernel.group[axis] if self.kernel.group else self.position("group_size", axis)
        return self.position("group_id", axis) * size + self.position("local_id", axis)

    def barrier(self, *, cluster: bool = False) -> None:
        self.add_statement(ir.Barrier(cluster))

    def shuffle(self, value: Scalar, lane: Scalar | int) -> Scalar:
        targets = [ir.Register(part.dtype) for part in value.parts]
        for target, part in zip(targets, value.parts, strict=True):
            self.add_statement(ir.Shuffle(target, part, lane.operand if isinstance(lane, Scalar) else lane))
        return Scalar(self, value.dtype, *targets)

    def fault(self, site: ir.FaultSite, *details: Any) -> None:
        """Records a fault with up to 15 integers, unless the launch has one already. The item goes on."""
        self.kernel.faults.append(site)
        table, record = self._fault_table, Scalar(self, dt.uint32, self._fault_record)
        wides = [self.astype(detail, dt.int64) for detail in details]
        fault = ir.FaultBlock(number=len(self.kernel.faults), details=tuple(wide.operand for wide in wides))
        self.add_statement(fault)
        with self.inside(fault.body, None), self.when(table.atomic("cas", record, 0, fault.number) == 0):
            # In 64 bits the places are one address plus constants, and take no registers from the fast path.
            start = record.astype(dt.int64)
            for i, wide in enumerate(wides, start=1):
                table.store(start + 2 * i, [wide, wide >> 32])


def _type_of(operand: Any) -> Type:
    if isinstance(operand, Scalar):
        return operand.dtype
    if isinstance(operand, np.generic | bool):
        return dt.canonical(type(operand))
    return type(operand)
