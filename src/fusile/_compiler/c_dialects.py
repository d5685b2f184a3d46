"""Everything that CUDA C and OpenCL C spell differently. A dialect object serves one translation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import ClassVar

from fusile import _dtypes as dt
from fusile._compiler import c_constants, c_halves, c_negations, c_tensor_cores, flow, ir
from fusile._compiler.text import Names
from fusile._dtypes import DType

#: OpenCL's names, which are also the stems of CUDA's vector types.
_TYPES = {
    dt.bool_: "bool",
    dt.int8: "char",
    dt.int16: "short",
    dt.int32: "int",
    dt.int64: "long",
    dt.uint8: "uchar",
    dt.uint16: "ushort",
    dt.uint32: "uint",
    dt.uint64: "ulong",
    dt.float32: "float",
    dt.float64: "double",
}

_ROUND_TO_BFLOAT = "x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16"

#: For each width: the type, its kind of register, and PTX that leaves each byte in place. See `c_negations`.
_STAY = "prmt.b32 w, w, 0, 0x3210;"
_CONCEALING = {
    "conceal16": ("short", "h", "{.reg .b32 w; mov.b32 w, {%1, %1}; " + _STAY + " mov.b32 {%0, _}, w;}"),
    "conceal32": ("int", "r", "prmt.b32 %0, %1, 0, 0x3210;"),
    "conceal64": ("long", "l", "{.reg .b32 w, v; mov.b64 {w, v}, %1; " + _STAY + " mov.b64 %0, {w, v};}"),
}

# In global memory, PTX's `atom.add.f32` flushes subnormal operands and results to zero. From 2 ** -100 on,
# a term is too large to notice a subnormal, and too coarse to leave one when it cancels.
_FLUSHING_IS_HARMLESS = "!(fabs(x) < 7.9e-31f)"

_CUDA_HELPERS = {
    "add_to_global_float": f"""\
static __device__ inline float add_to_global_float(float *address, float x) {{
    if ({_FLUSHING_IS_HARMLESS}) return atomicAdd(address, x);
    uint expected, sum, found = *(volatile uint *)address;
    do {{
        expected = found;
        sum = __float_as_uint(__uint_as_float(expected) + x);
    }} while (sum != expected && (found = atomicCAS((uint *)address, expected, sum)) != expected);
    return __uint_as_float(found);
}}""",
    "float_to_half": """\
static __device__ inline ushort float_to_half(float x) {
    ushort bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}""",
    "half_to_float": """\
static __device__ inline float half_to_float(ushort bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}""",
    "float_to_bfloat": f"""\
static __device__ inline ushort float_to_bfloat(float x) {{
#if __CUDA_ARCH__ >= 800
    ushort bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    uint bits = __float_as_uint(x);
    return {_ROUND_TO_BFLOAT};
#endif
}}""",
    "bfloat_to_float": """\
static __device__ inline float bfloat_to_float(ushort bits) {
    float x;
    asm("mov.b32 %0, {0, %1};" : "=f"(x) : "h"(bits));
    return x;
}""",
    # One Newton step is enough for the quotient to round to the right half. The remainder is NaN where
    # an operand is special, and the estimate is then exact. Quotients with one divisor share its reciprocal.
    "half_div": """\
static __device__ inline ushort half_div(ushort x, ushort y) {
    float a = half_to_float(x), b = half_to_float(y), reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b));
    float estimate = a * reciprocal, remainder = fmaf(-b, estimate, a);
    return float_to_half(fabsf(remainder) > 0 ? fmaf(remainder, reciprocal, estimate) : estimate);
}""",
    # What a division does wherever its divisor is far from the ends of the range.
    "reciprocal": """\
static __device__ inline float reciprocal(float x) {
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
    return fmaf(estimate, fmaf(-x, estimate, 1), estimate);
}""",
    # The same for a square root.
    "root": """\
static __device__ inline void root(float &result, float x) {
    float inverse;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    float estimate = x * inverse;
    result = fmaf(fmaf(-estimate, estimate, x), 0.5f * inverse, estimate);
}""",
    # Small whole and half exponents take a fraction of the instructions of `pow`. `low` carries what the
    # products round away, and means nothing once they have reached zero or infinity.
    "power": """\
#define FOR_EACH _Pragma("unroll") for (int i = 0; i < N; i++)
template <int N, typename T> static __device__ inline void powers(T *x, T y) {
    T size = fabs(y), base[N], rest[N], high[N], low[N];
    if (!(size >= 1 && size < 32 && 2 * y == rint(2 * y))) {
#pragma unroll 1
        for (int turn = 0; turn < N; turn++) {
            T last = pow(x[0], y);
            FOR_EACH x[i] = i + 1 < N ? x[i + 1] : last;
        }
        return;
    }
    int whole = (int)size;
    FOR_EACH base[i] = x[i], rest[i] = 0;
    if (y < 0) FOR_EACH base[i] = 1 / x[i], rest[i] = base[i] * fma(-base[i], x[i], (T)1);
    FOR_EACH high[i] = base[i], low[i] = rest[i];
#pragma unroll 1
    for (int bit = 0x40000000 >> __clz(whole); bit; bit >>= 1) {
        FOR_EACH {
            T next = high[i] * high[i];
            low[i] = fma(2 * high[i], low[i], fma(high[i], high[i], -next));
            high[i] = next;
        }
        if (whole & bit) FOR_EACH {
            T next = high[i] * base[i];
            low[i] = fma(low[i], base[i], fma(high[i], rest[i], fma(high[i], base[i], -next)));
            high[i] = next;
        }
    }
    FOR_EACH if (fabs(low[i]) < fabs(high[i])) high[i] += low[i];
    if (size != whole) FOR_EACH {
        T root = isinf(x[i]) ? fabs(x[i]) : sqrt(x[i]);
        high[i] = fabs(y < 0 ? high[i] / root : high[i] * root);
    }
    FOR_EACH x[i] = high[i];
}
template <typename T> static __device__ inline T power(T x, T y) {
    powers<1>(&x, y);
    return x;
}""",
    "four_powers": """\
static __device__ inline void four_powers(float *x, float y) {
    powers<4>(x, y);
}""",
    # The instruction flushes subnormals, which bfloat16 has. The square of a root reaches them.
    "rough_exp": """\
static __device__ inline float rough_exp(float x) {
    float root;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(x * 0.721347520f));
    return root * root;
}""",
    # Near zero the difference cancels, and there x itself is as close.
    "rough_tanh": """\
static __device__ inline float rough_tanh(float x) {
    float power, reciprocal;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 2.88539008f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(power + 1));
    return fabsf(x) < 0.01f ? x : fmaf(-2, reciprocal, 1);
}""",
    # PTX: the wait ends when the earlier grids have completed, and all their memory operations are performed
    # and visible to this one. Every item of an early kernel makes it, so the order carries on to the grids
    # before those. Ahead of it, a kernel touches only memory that none of them writes.
    "await_earlier_kernels": """\
static __device__ inline void await_earlier_kernels() {
    asm volatile("griddepcontrol.wait;" ::: "memory");
}""",
    # PTX: the next grid may be scheduled once every group of this one has come here. It orders no memory.
    "admit_next_kernel": """\
static __device__ inline void admit_next_kernel() {
    asm volatile("griddepcontrol.launch_dependents;");
}""",
    "peek": """\
template <typename T> static __device__ inline T peek(T *own, uint group) {
    T *other;
    asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(own), "r"(group));
    return *other;
}""",
    # PTX: accesses before a releasing arrival are performed before those after the acquiring wait, in the
    # whole cluster. That has to cover reads of another group's memory, which that group may then overwrite or
    # give up. A relaxed arrival orders nothing, and a fence restricted to `shared::cta` only the group's own.
    "sync_cluster": """\
static __device__ inline void sync_cluster() {
    asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
    asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");
}""",
}

for _op, _beats in {"min": "<", "max": ">"}.items():
    _CUDA_HELPERS[f"float_{_op}"] = f"""\
static __device__ inline float float_{_op}(float x, float y) {{
#if __CUDA_ARCH__ >= 800
    asm("{_op}.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
#else
    return x {_beats} y || x != x ? x : y;
#endif
}}"""

# The assembler reads a half where it lies in its word. Given a shift, it moves the half out and back again.
for _name, _pair in {"lower_half": "{%0, _}", "upper_half": "{_, %0}"}.items():
    _CUDA_HELPERS[_name] = f"""\
static __device__ inline ushort {_name}(uint word) {{
    ushort bits;
    asm("mov.b32 {_pair}, %1;" : "=h"(bits) : "r"(word));
    return bits;
}}"""

# Naming the rounding mode keeps the assembler from contracting a product with a sum.
for _op in c_halves.ARITHMETIC:
    _CUDA_HELPERS[f"half_{_op}"] = f"""\
static __device__ inline ushort half_{_op}(ushort x, ushort y) {{
    asm("{_op}.rn.f16 %0, %0, %1;" : "+h"(x) : "h"(y));
    return x;
}}"""
    _CUDA_HELPERS[f"bfloat_{_op}"] = f"""\
static __device__ inline ushort bfloat_{_op}(ushort x, ushort y) {{
#if __CUDA_ARCH__ >= 900
    asm("{_op}.rn.bf16 %0, %0, %1;" : "+h"(x) : "h"(y));
    return x;
#else
    return float_to_bfloat(__f{_op}_rn(bfloat_to_float(x), bfloat_to_float(y)));
#endif
}}"""

_ON_NVIDIA = "#ifdef cl_nv_pragma_unroll"

#: OpenCL C has no word for `Kernel.resident`, so a comment carries it to the toolchain.
RESIDENT_COMMENT = "// resident groups: "

_OPENCL_HELPERS = {
    "float_to_half": """\
ushort float_to_half(float x) {
    ushort bits;
    vstore_half_rte(x, 0, (half *)&bits);
    return bits;
}""",
    "half_to_float": """\
float half_to_float(ushort bits) {
    return vload_half(0, (const half *)&bits);
}""",
    "float_to_bfloat": f"""\
ushort float_to_bfloat(float x) {{
    uint bits = as_uint(x);
    return {_ROUND_TO_BFLOAT};
}}""",
    "bfloat_to_float": """\
float bfloat_to_float(ushort bits) {
    return as_float((uint)bits << 16);
}""",
}

for _name, (_type, _constraint, _ptx) in _CONCEALING.items():
    _body = f'("{_ptx}" : "={_constraint}"(x) : "{_constraint}"(x));'
    _CUDA_HELPERS[_name] = (
        f"static __device__ inline {_type} {_name}({_type} x) {{\n    asm{_body}\n    return x;\n}}"
    )
    _OPENCL_HELPERS[_name] = (
        f"{_type} {_name}({_type} x) {{\n{_ON_NVIDIA}\n    __asm__{_body}\n#endif\n    return x;\n}}"
    )

_SWAP_UNTIL_ADDED = """\
    volatile {space} {word} *bits = (volatile {space} {word} *)address;
    {word} expected, sum, found = *bits;
    do {{
        expected = found;
        sum = as_{word}(as_{real}(expected) + x);
    }} while (sum != expected && (found = {prefix}_cmpxchg(bits, expected, sum)) != expected);
    return as_{real}(found);"""

# NVIDIA has the instruction but no extension for it, and under contention the loop is far slower.
_NVIDIA_ATOMIC_ADD = f"""\
{_ON_NVIDIA}
    if ({_FLUSHING_IS_HARMLESS}) {{
        float old;
        __asm__ volatile("atom.global.add.f32 %0, [%1], %2;" : "=f"(old) : "l"(address), "f"(x) : "memory");
        return old;
    }}
#endif
"""


class Dialect(ABC):
    types: ClassVar[dict[DType, str]]
    helpers: ClassVar[dict[str, str]]
    spaces: ClassVar[dict[str, str]]  #: what a pointer into each space is qualified with
    long: ClassVar[str]  #: of 64-bit integers, in literals and in formats
    restrict: ClassVar[str]
    constructor: ClassVar[str]  #: formats a vector type into what makes one from its parts
    shared: ClassVar[str]  #: formats an alignment
    barrier: ClassVar[str]
    fence: ClassVar[str]
    #: Lines that open a loop which may never end, so that the compiler does not take it that it will.
    keep_loop: ClassVar[tuple[str, ...]]
    #: An `early` kernel is launched while the one before it ends, and so must wait for it.
    starts_early: ClassVar[bool] = False

    def __init__(self) -> None:
        self.preamble: dict[str, None] = {}  #: what the code so far needs ahead of it, in order

    def type(self, dtype: DType) -> str:
        return self.types[dtype]

    def helper(self, name: str) -> str:
        self.preamble[self.helpers[name]] = None
        return name

    def adapted(self, body: Sequence[ir.Statement]) -> Sequence[ir.Statement]:
        """The same computation, using the helpers that only this dialect has."""
        return c_constants.concealed(c_negations.concealed(body))

    def part(self, word: str, dtype: DType, place: int) -> str:
        """One of the narrow integers that a word holds. The first is lowest."""
        return f"{word} >> {8 * place * dtype.itemsize}" if place else word

    def fault_recorder(self, details: int) -> str | None:
        """A function that does what a `FaultBlock` does, given the table, the record and its numbers."""
        return None

    @abstractmethod
    def signature(self, kernel: ir.Kernel, entry: str, buffers: list[str], names: Names) -> list[str]:
        """The lines that open the kernel and bring its scalars into scope."""

    @abstractmethod
    def vector(self, dtype: DType, count: int) -> str: ...

    @abstractmethod
    def bitcast(self, value: str, source: DType, target: DType) -> str:
        """Between a float and an integer."""

    @abstractmethod
    def function(self, name: str, dtype: DType) -> str:
        """A function of C's math library, "mulhi" or "popcount"."""

    @abstractmethod
    def atomic(self, kind: str, dtype: DType, space: str) -> str: ...

    @abstractmethod
    def position(self, kind: str, axis: int) -> str: ...

    @abstractmethod
    def shuffle(self, value: str, lane: str | int) -> str: ...

    @abstractmethod
    def ballot(self, flag: str) -> str: ...


class Cuda(Dialect):
    types: ClassVar = {**_TYPES, dt.int8: "signed char", dt.int64: "long long", dt.uint64: "ulonglong"}
    helpers = _CUDA_HELPERS | c_tensor_cores.HELPERS
    spaces: ClassVar = {"global": "", "shared": ""}
    long = "ll"
    restrict = "__restrict__"
    constructor = "make_{}"
    shared = "__shared__ __align__({})"
    #: CUDA: the group's earlier accesses, to shared and global memory, are visible to all of it afterwards.
    barrier = "__syncthreads();"
    #: It only steers the compiler. No result depends on it.
    fence = 'asm volatile("" ::: "memory");'
    # The assembler drops a loop with no effect, even around an empty `asm`. This ticks a profiler's counter.
    keep_loop: ClassVar[tuple[str, ...]] = ('asm volatile("pmevent 0;");',)

    def type(self, dtype: DType) -> str:
        if dtype.kind == "u":
            signed = "long long" if dtype is dt.uint64 else self.types[dtype][1:]
            self.preamble[f"typedef unsigned {signed} {self.types[dtype]};"] = None
        return self.types[dtype]

    def helper(self, name: str) -> str:
        self.type(dt.uint16)
        self.type(dt.uint32)
        kind, _, operation = name.partition("_")
        if name == "four_powers":
            super().helper("power")
        if name == "half_div" or (kind == "bfloat" and operation in c_halves.ARITHMETIC):
            super().helper(f"float_to_{kind}")
            super().helper(f"{kind}_to_float")
        return super().helper(name)

    def adapted(self, body: Sequence[ir.Statement]) -> Sequence[ir.Statement]:
        return super().adapted(c_halves.narrowed(body))

    def part(self, word: str, dtype: DType, place: int) -> str:
        if dtype is not dt.uint16:
            return super().part(word, dtype, place)
        return f"{self.helper('upper_half' if place else 'lower_half')}({word})"

    def fault_recorder(self, details: int) -> str:
        word, places = self.type(dt.uint32), range(1, details + 1)
        parameters = "".join(f", long long detail{place}" for place in places)
        lines = [
            f"static __device__ __noinline__ void record_fault{details}(",
            f"        {word} *faults, {word} record, {word} number{parameters}) {{",
            "    if (atomicCAS(faults + record, 0u, number) != 0u) return;",
            *[f"    ((long long *)(faults + record))[{place}] = detail{place};" for place in places],
        ]
        self.preamble["\n".join([*lines, "}"])] = None
        return f"record_fault{details}"

    def signature(self, kernel: ir.Kernel, entry: str, buffers: list[str], names: Names) -> list[str]:
        scalars = [f"{self.type(scalar.dtype)} {names[scalar]}" for scalar in kernel.scalars]
        resident = f", {kernel.resident}" if kernel.resident else ""
        bounds = f"__launch_bounds__({prod(kernel.group)}{resident}) " if kernel.group else ""
        cluster = f"__cluster_dims__({kernel.cluster}) " if kernel.cluster > 1 else ""
        return [f'extern "C" __global__ void {bounds}{cluster}{entry}({_listed(buffers + scalars)}) {{']

    def vector(self, dtype: DType, count: int) -> str:
        return f"{'longlong' if dtype is dt.int64 else self.types[dtype]}{count}"

    def bitcast(self, value: str, source: DType, target: DType) -> str:
        if source.itemsize == 4:
            return f"__{self.types[source]}_as_{self.types[target]}({value})"
        return f"__double_as_longlong({value})" if source is dt.float64 else f"__longlong_as_double({value})"

    def function(self, name: str, dtype: DType) -> str:
        if name == "mulhi":
            return "__umul64hi" if dtype.itemsize == 8 else "__umulhi"
        if name == "popcount":
            return "__popcll" if dtype.itemsize == 8 else "__popc"
        if name == "pow":
            return self.helper("power")
        return f"{name}f" if dtype is dt.float32 else name

    def atomic(self, kind: str, dtype: DType, space: str) -> str:
        if (kind, dtype, space) == ("add", dt.float32, "global"):
            return self.helper("add_to_global_float")
        return "atomic" + {"exchange": "Exch", "cas": "CAS"}.get(kind, kind.title())

    def position(self, kind: str, axis: int) -> str:
        names = {
            "local_id": "threadIdx",
            "group_id": "blockIdx",
            "group_size": "blockDim",
            "group_count": "gridDim",
        }
        return f"{names[kind]}.{'xyz'[axis]}"

    def shuffle(self, value: str, lane: str | int) -> str:
        return f"__shfl{'_xor' * isinstance(lane, int)}_sync(0xffffffff, {value}, {lane})"

    def ballot(self, flag: str) -> str:
        return f"__ballot_sync(0xffffffff, {flag})"


class Hopper(Cuda):
    """For compute capability 9.0 and up."""

    starts_early = True


class OpenCL(Dialect):
    types = _TYPES
    helpers = _OPENCL_HELPERS
    spaces: ClassVar = {"global": "__global ", "shared": "__local "}
    long = "l"
    restrict = "restrict"
    constructor = "({})"
    shared = "__local __attribute__((aligned({})))"
    #: OpenCL: a barrier orders the group's accesses only in the address spaces that its flags name.
    barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
    fence = ";"  # OpenCL has none that costs nothing
    # C lets no compiler assume that `for (;;)` ends, but NVIDIA's has the same assembler as CUDA.
    keep_loop = (_ON_NVIDIA, *Cuda.keep_loop, "#endif")

    def __init__(self) -> None:
        self.preamble = {"#pragma OPENCL FP_CONTRACT OFF": None}

    def _enable(self, extension: str) -> None:
        self.preamble[f"#pragma OPENCL EXTENSION cl_khr_{extension} : enable"] = None

    def type(self, dtype: DType) -> str:
        if dtype is dt.float64:
            self._enable("fp64")
        return self.types[dtype]

    def signature(self, kernel: ir.Kernel, entry: str, buffers: list[str], names: Names) -> list[str]:
        fields = [f"{self.type(scalar.dtype)} {names[scalar]}" for scalar in kernel.scalars]
        unpack = [f"    {f} = scalars.{names[s]};" for f, s in zip(fields, kernel.scalars, strict=True)]
        if fields:
            if flow.scalar_offsets(kernel.scalars)[-1] % 8:
                fields.append("int padding")
            members = "".join(f"    {field};\n" for field in fields)
            self.preamble[f"typedef struct {{\n{members}}} Scalars;"] = None
            buffers = [*buffers, "Scalars scalars"]
        size = (
            f"__attribute__((reqd_work_group_size{tuple(map(int, kernel.group))})) " if kernel.group else ""
        )
        hint = [f"{RESIDENT_COMMENT}{kernel.resident}"] if kernel.resident else []
        return [*hint, f"__kernel {size}void {entry}({_listed(buffers)}) {{", *unpack]

    def vector(self, dtype: DType, count: int) -> str:
        return f"{self.type(dtype)}{count}"

    def bitcast(self, value: str, source: DType, target: DType) -> str:
        return f"as_{self.type(target)}({value})"

    def function(self, name: str, dtype: DType) -> str:
        return {"mulhi": "mul_hi", "nearbyint": "rint"}.get(name, name)

    def atomic(self, kind: str, dtype: DType, space: str) -> str:
        prefix = "atomic"
        if dtype.itemsize == 8:
            prefix = "atom"
            self._enable(f"int64_{'base' if kind in ('add', 'exchange', 'cas') else 'extended'}_atomics")
        if dtype.kind != "f":
            return f"{prefix}_" + {"exchange": "xchg", "cas": "cmpxchg"}.get(kind, kind)
        real, word = self.type(dtype), self.type(dt.WORDS[dtype.itemsize])
        qualifier = self.spaces[space].strip()
        body = _SWAP_UNTIL_ADDED.format(space=qualifier, word=word, real=real, prefix=prefix)
        if dtype is dt.float32 and space == "global":
            body = _NVIDIA_ATOMIC_ADD + body
        name = f"add_to_{space}_{real}"
        self.preamble[f"{real} {name}({qualifier} {real} *address, {real} x) {{\n{body}\n}}"] = None
        return name

    def position(self, kind: str, axis: int) -> str:
        name = {"group_size": "local_size", "group_count": "num_groups"}.get(kind, kind)
        return f"get_{name}({axis})"

    def shuffle(self, value: str, lane: str | int) -> str:
        raise ValueError("OpenCL C 1.2 has no warps to shuffle within")

    def ballot(self, flag: str) -> str:
        raise ValueError("OpenCL C 1.2 has no warps to vote within")


def _listed(parameters: Sequence[str]) -> str:
    return ",".join(f"\n        {parameter}" for parameter in parameters)


DIALECTS: dict[str, type[Cuda | OpenCL]] = {"cuda": Cuda, "hopper": Hopper, "opencl": OpenCL}
