"""A rare call into the C library that does not keep a loop from vectorizing.

`rescue(x, estimate)` gives the estimate unless x is huge. To the vectorizer it is an opaque function with
a vector version of each width. These test all lanes at once, and the toolchain inlines them afterwards.
"""

from __future__ import annotations

from fusile._compiler import ir
from fusile._compiler.llvm.instructions import TYPES, Instructions, libm_name, literal
from fusile._dtypes import DType

_WIDTHS = (2, 4, 8, 16)

_SCALAR = """\
declare {t} @{libm}({t}) nounwind willreturn memory(none)

define hidden {t} @{name}({t} %x, {t} %estimate) noinline nounwind willreturn memory(none) {{
  %size = call {t} @llvm.fabs.f{bits}({t} %x)
  %huge = fcmp ogt {t} %size, {limit}
  br i1 %huge, label %slow, label %fast
fast:
  ret {t} %estimate
slow:
  %exact = call {t} @{libm}({t} %x) nobuiltin
  ret {t} %exact
}}"""

_VECTOR = """\
define hidden {v} @{name}.{n}({v} %x, {v} %estimate) alwaysinline nounwind willreturn memory(none) {{
start:
  %size = call {v} @llvm.fabs.v{n}f{bits}({v} %x)
  %huge = fcmp ogt {v} %size, <{limits}>
  %lanes = bitcast <{n} x i1> %huge to i{n}
  %none = icmp eq i{n} %lanes, 0
  br i1 %none, label %fast, label %slow, !prof !{{!"branch_weights", i32 2000, i32 1}}
fast:
  ret {v} %estimate
slow:
  %lane = phi i32 [0, %start], [%next, %slow]
  %so_far = phi {v} [%estimate, %start], [%mended, %slow]
  %one = extractelement {v} %x, i32 %lane
  %guess = extractelement {v} %so_far, i32 %lane
  %exact = call {t} @{name}({t} %one, {t} %guess)
  %mended = insertelement {v} %so_far, {t} %exact, i32 %lane
  %next = add i32 %lane, 1
  %more = icmp ult i32 %next, {n}
  br i1 %more, label %slow, label %done, !llvm.loop {rolled}
done:
  ret {v} %mended
}}"""


def rescued(
    code: Instructions, function: str, dtype: DType, x: str, estimate: str, limit: float, rolled: str
) -> str:
    """`estimate`, or the C library's `function(x)` where |x| > limit. `rolled` is metadata against unrolling."""
    name, kind, bound = f"rescue.{function}.{dtype}", TYPES[dtype], literal(ir.Literal(dtype, limit))
    common = {"name": name, "t": kind, "bits": 8 * dtype.itemsize}
    code.declare("llvm.fabs.f{bits}".format(**common), dtype, 1)
    code.declarations[_SCALAR.format(libm=libm_name(function, dtype), limit=bound, **common)] = None
    for n in _WIDTHS:
        vector, limits = f"<{n} x {kind}>", ", ".join([f"{kind} {bound}"] * n)
        code.declarations[f"declare {vector} @llvm.fabs.v{n}f{common['bits']}({vector})"] = None
        code.declarations[_VECTOR.format(n=n, v=vector, limits=limits, rolled=rolled, **common)] = None
    versions = ",".join(f"_ZGV_LLVM_N{n}vv_{name}({name}.{n})" for n in _WIDTHS)
    return code.call(name, dtype, dtype, [x, estimate], f' "vector-function-abi-variant"="{versions}"')
