"""The IR's types, literals and primitives in LLVM's assembly language."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from fusile import _dtypes as dt
from fusile._compiler import ir, text
from fusile._dtypes import DType

TYPES = {
    dt.bool_: "i1",
    **{dtype: f"i{8 * dtype.itemsize}" for dtype in (*dt.SIGNED, *dt.UNSIGNED)},
    dt.float32: "float",
    dt.float64: "double",
}

#: For floats, signed integers, and unsigned integers or bools.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
}
_INTRINSICS = {
    "fma": ("fmuladd", "", ""),
    "min": ("", "smin", "umin"),
    "max": ("", "smax", "umax"),
    "popcount": ("", "ctpop", "ctpop"),
}
_COLUMNS = {"f": 0, "i": 1, "u": 2, "b": 2}


def literal(constant: ir.Literal) -> str:
    if constant.dtype is dt.bool_:
        return "true" if constant.value else "false"
    if constant.dtype.kind == "f":
        return "0x" + struct.pack(">d", constant.value).hex()  # float32 too is written as a double
    return str(int(constant.value))


def libm_name(function: str, dtype: DType) -> str:
    return f"{function}f" if dtype is dt.float32 else function


class Instructions:
    """A growing list of instructions. Values are the text that names them."""

    def __init__(self, declarations: dict[str, None]) -> None:
        self.declarations = declarations  #: what the module has to hold besides, in order
        self.names = text.Names()
        self.lines: list[str] = []

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def let(self, instruction: str, hint: str = "") -> str:
        name = f"%{self.names.fresh(hint)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def call(self, function: str, result: DType, dtype: DType, args: Sequence[str]) -> str:
        arguments = ", ".join(f"{TYPES[dtype]} {arg}" for arg in args)
        return self.let(f"call {TYPES[result]} @{function}({arguments})")

    def external(self, function: str, dtype: DType, args: Sequence[str]) -> str:
        """Calls a pure function that is defined elsewhere."""
        self.declare(function, dtype, len(args))
        return self.call(function, dtype, dtype, args)

    def declare(self, function: str, dtype: DType, arity: int) -> None:
        signature = f"{TYPES[dtype]} @{function}({', '.join([TYPES[dtype]] * arity)})"
        self.declarations[f"declare {signature} nounwind willreturn memory(none)"] = None

    def intrinsic(self, name: str, dtype: DType, args: Sequence[str]) -> str:
        suffix = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else TYPES[dtype]
        return self.external(f"llvm.{name}.{suffix}", dtype, args)

    def primitive(self, name: str, result: DType, dtype: DType, args: Sequence[str], hint: str = "") -> str:
        """One of `ir.PRIMITIVES` whose last operand has the type `dtype`."""
        kind, first = TYPES[dtype], args[0]
        if name in ("div", "rem") and dtype.kind != "f" and dtype.itemsize <= 4 and args[1][0] == "%":
            return self._divided_as_floats(name, dtype, args)  # LLVM does better with a known divisor
        if name == "reciprocal":
            return self.let(f"fdiv {kind} 1.0, {first}", hint)
        if name in _BINARY:
            return self.let(f"{_BINARY[name][_COLUMNS[dtype.kind]]} {kind} {first}, {args[1]}", hint)
        if name in ("min", "max") and dtype.kind == "f":  # the intrinsics order zeros, at some cost
            beats = self.let(f"fcmp {'ole' if name == 'min' else 'oge'} {kind} {first}, {args[1]}")
            stays = self.let(f"or i1 {beats}, {self.primitive('ne', dt.bool_, dtype, [first, first])}")
            return self.primitive("select", result, dtype, [stays, *args], hint)
        if name in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[name][_COLUMNS[dtype.kind]], dtype, args)
        match name:
            case "move":
                return first
            case "convert":
                return self.convert(first, dtype, result)
            case "select":
                return self.let(f"select i1 {first}, {kind} {args[1]}, {kind} {args[2]}", hint)
            case "bitcast":
                return self.let(f"bitcast {kind} {first} to {TYPES[result]}", hint)
            case "neg":
                return self.let(
                    f"fneg {kind} {first}" if dtype.kind == "f" else f"sub {kind} 0, {first}", hint
                )
            case "not":
                return self.let(f"xor {kind} {first}, -1", hint)
            case "mulhi":
                bits = 8 * dtype.itemsize
                wide = f"i{2 * bits}"
                a, b = (self.let(f"zext {kind} {arg} to {wide}") for arg in args)
                product = self.let(f"mul {wide} {a}, {b}")
                high = self.let(f"lshr {wide} {product}, {bits}")
                return self.let(f"trunc {wide} {high} to {kind}", hint)
            case "float_to_half":
                half = self.let(f"fptrunc float {first} to half")
                return self.let(f"bitcast half {half} to i16", hint)
            case "half_to_float":
                half = self.let(f"bitcast i16 {first} to half")
                return self.let(f"fpext half {half} to float", hint)
            case "bfloat_to_float":
                high = self.let(f"shl i32 {self.convert(first, dtype, dt.uint32)}, 16")
                return self.let(f"bitcast i32 {high} to float", hint)
        raise ValueError(f"{name} is not an instruction")

    def _divided_as_floats(self, name: str, dtype: DType, args: Sequence[str]) -> str:
        """Only floats divide a vector at a time. With room for the operands, no quotient rounds to whole."""
        real = dt.float64 if dtype.itemsize == 4 else dt.float32
        ratio = self.primitive("div", real, real, [self.convert(arg, dtype, real) for arg in args])
        quotient = self.convert(ratio, real, dtype)
        if name == "div":
            return quotient
        multiple = self.primitive("mul", dtype, dtype, [quotient, args[1]])
        return self.primitive("sub", dtype, dtype, [args[0], multiple])

    def convert(self, value: str, source: DType, target: DType) -> str:
        old, new = TYPES[source], TYPES[target]
        if old == new:
            return value
        if target is dt.bool_:
            return self.primitive("ne", target, source, [value, literal(ir.Literal(source, 0))])
        widens = source is dt.bool_ or target.itemsize > source.itemsize
        if source.kind == "f" and target.kind != "f":
            # Out of range the instruction gives poison, where the IR promises some value.
            integer = self.let(f"{'fptosi' if target.kind == 'i' else 'fptoui'} {old} {value} to {new}")
            return self.let(f"freeze {new} {integer}")
        if source.kind == "f":
            opcode = "fpext" if widens else "fptrunc"
        elif target.kind == "f":
            opcode = "sitofp" if source.kind == "i" else "uitofp"
        else:
            opcode = "trunc" if not widens else "sext" if source.kind == "i" else "zext"
        return self.let(f"{opcode} {old} {value} to {new}")
