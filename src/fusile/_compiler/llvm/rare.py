"""Calls on a rare path, which do not keep the loop around them from vectorizing.

The vectorizer accepts a call under a condition if it is shown a masked version for its width. Ours test the
whole mask at once, and only then go lane by lane. The toolchain inlines the test and drops the unused widths.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusile._compiler.llvm.instructions import TYPES, Instructions, libm_name
from fusile._dtypes import DType

_WIDTHS = (2, 4, 8, 16)

_MASKED = """\
define hidden {vector} @{name}.{n}({vectors}, <{n} x i1> %mask) alwaysinline nounwind {{
  %lanes = bitcast <{n} x i1> %mask to i{n}
  %none = icmp eq i{n} %lanes, 0
  br i1 %none, label %fast, label %slow, !prof !{{!"branch_weights", i32 2000, i32 1}}
fast:
  ret {vector} poison
slow:
  %results = call {vector} @{name}.{n}.by_lane({vectors}, i{n} %lanes)
  ret {vector} %results
}}

define hidden {vector} @{name}.{n}.by_lane({vectors}, i{n} %lanes) noinline optnone nounwind {{
start:
  br label %next
next:
  %left = phi i{n} [%lanes, %start], [%rest, %next]
  %so_far = phi {vector} [poison, %start], [%results, %next]
  %lane = call i{n} @llvm.cttz.i{n}(i{n} %left, i1 true)
{extractions}
  %result = call {kind} @{name}({scalars})
  %results = insertelement {vector} %so_far, {kind} %result, i{n} %lane
  %lower = sub i{n} %left, 1
  %rest = and i{n} %left, %lower
  %none = icmp eq i{n} %rest, 0
  br i1 %none, label %done, label %next
done:
  ret {vector} %results
}}"""

_LIBRARY = """\
define hidden {kind} @{name}({parameters}) noinline nounwind {{
  %result = call {kind} @{function}({parameters})
  ret {kind} %result
}}"""

_FAULT = """\
define hidden i64 @record_fault(i64 %address, i64 %number{details}) noinline optnone nounwind {{
  %record = inttoptr i64 %address to ptr
  %word = trunc i64 %number to i32
  %claim = cmpxchg ptr %record, i32 0, i32 %word monotonic monotonic
  %is_first = extractvalue {{i32, i1}} %claim, 1
  br i1 %is_first, label %write, label %done
write:{stores}
  br label %done
done:
  ret i64 0
}}"""

_DETAIL = """
  %at{0} = getelementptr i64, ptr %record, i64 {0}
  store i64 %detail{0}, ptr %at{0}, align 4"""


def library_call(code: Instructions, function: str, dtype: DType, args: Sequence[str]) -> str:
    """The instruction that calls a function of C's math library."""
    function, kind = libm_name(function, dtype), TYPES[dtype]
    name = f"rarely.{function}"  # under its own name, LLVM would know it well enough to call it in every lane
    code.declare(function, dtype, len(args))
    parameters = ", ".join(f"{kind} %x{i}" for i in range(len(args)))
    code.declarations[_LIBRARY.format(name=name, kind=kind, function=function, parameters=parameters)] = None
    return _call(code, name, kind, args, "memory(none)")


def fault_call(code: Instructions, address: str, number: int, details: Sequence[str]) -> str:
    """The instruction that records a fault at an address. All in a module must have equally many details."""
    places = range(1, len(details) + 1)
    parameters = "".join(f", i64 %detail{place}" for place in places)
    code.declarations[_FAULT.format(details=parameters, stores="".join(map(_DETAIL.format, places)))] = None
    return _call(
        code, "record_fault", "i64", [address, str(number), *details], "memory(inaccessiblemem: readwrite)"
    )


def count_checks(source: str) -> int:
    """About how many places of a module can record a fault."""
    return source.count("call i64 @record_fault(")


def _call(code: Instructions, name: str, kind: str, args: Sequence[str], effects: str) -> str:
    places = range(len(args))
    for n in _WIDTHS:
        vector = f"<{n} x {kind}>"
        masked = _MASKED.format(
            name=name,
            n=n,
            kind=kind,
            vector=vector,
            vectors=", ".join(f"{vector} %all{i}" for i in places),
            scalars=", ".join(f"{kind} %one{i}" for i in places),
            extractions="\n".join(f"  %one{i} = extractelement {vector} %all{i}, i{n} %lane" for i in places),
        )
        code.declarations.update({f"declare i{n} @llvm.cttz.i{n}(i{n}, i1)": None, masked: None})
    versions = ",".join(f"_ZGV_LLVM_M{n}{'v' * len(args)}_{name}({name}.{n})" for n in _WIDTHS)
    arguments = ", ".join(f"{kind} {arg}" for arg in args)
    attributes = f'cold nounwind willreturn {effects} "vector-function-abi-variant"="{versions}"'
    return f"call {kind} @{name}({arguments}) {attributes}"
