"""The instructions of `tensor_cores.py` in CUDA C, from compute capability 8.0 on."""

from __future__ import annotations

HELPERS = {
    # A row of a tile is shorter than a line of the cache, and the next step wants the rest of that line.
    "start_copy": """\
static __device__ inline void start_copy(void *shared, const void *source, bool exists) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
        :: "r"((uint)__cvta_generic_to_shared(shared)), "l"(source), "r"(exists ? 16 : 0) : "memory");
}""",
    "close_batch": """\
static __device__ inline void close_batch() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}""",
    # As a volatile statement it stays in its loop. Splitting an operand ahead would double its registers.
    "split_word": """\
static __device__ inline void split_word(uint &leading, uint &rest, uint word) {
    asm volatile("and.b32 %0, %1, 0xffffe000;" : "=r"(leading) : "r"(word));
    rest = __float_as_uint(__uint_as_float(word) - __uint_as_float(leading));
}""",
    "publish": """\
static __device__ inline void publish() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}""",
}

# A descriptor has an address and two strides in units of 16 bytes, and then how lines exchange their runs.
# Both strides are those of eight lines, since a square is one line wide. The instructions are asynchronous,
# so one statement holds them and their wait, and the compiler can put nothing in between.
_SQUARE_PRODUCT = """\
static __device__ inline void {name}({sums}, const ushort *left, const ushort *right, {totals}) {{
    const unsigned long long layout = 64ull << 16 | 64ull << 32 | 1ull << 62;
    unsigned long long a = layout | ((uint)__cvta_generic_to_shared(left) & 0x3ffff) >> 4;
    unsigned long long b = layout | ((uint)__cvta_generic_to_shared(right) & 0x3ffff) >> 4;
    {copies};
    asm volatile("wgmma.fence.sync.aligned;"
{steps}
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        : {outputs} : {descriptors} : "memory");
}}"""


def _square_product(name: str, kind: str, transposed: bool) -> str:
    def each(form: str) -> str:
        return ", ".join(form.format(i) for i in range(32))

    instruction = f"wgmma.mma_async.sync.aligned.m64n64k16.f32.{kind}.{kind} {{{each('%{}')}}}"
    flags = f"1, 1, 1, 0, {int(not transposed)}"  # add; negate neither; whether lines cross the inner axis
    return _SQUARE_PRODUCT.format(
        name=name,
        sums=each("float &d{}"),
        totals=each("float c{}"),
        copies=each("d{0} = c{0}"),
        steps="\n".join(f'        "{instruction}, %{32 + 2 * i}, %{33 + 2 * i}, {flags};"' for i in range(4)),
        outputs=each('"+f"(d{})'),
        descriptors=", ".join(
            f'"l"(a + {2 * i}), "l"(b + {(2 if transposed else 128) * i})' for i in range(4)
        ),
    )


for _but in range(4):
    HELPERS[f"await_batches_but_{_but}"] = f"""\
static __device__ inline void await_batches_but_{_but}() {{
    asm volatile("cp.async.wait_group {_but};" ::: "memory");
}}"""

for _name, _suffix in {"load_blocks": "", "load_transposed_blocks": ".trans"}.items():
    HELPERS[_name] = f"""\
static __device__ inline void {_name}(uint &a, uint &b, uint &c, uint &d, const void *shared) {{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4{_suffix}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
        : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"((uint)__cvta_generic_to_shared(shared)) : "memory");
}}"""

for _name, _type, _largest in ("float16", "f16", 0x7BFF7BFF), ("bfloat16", "bf16", 0x7F7F7F7F):
    HELPERS[f"{_name}_word"] = f"""\
static __device__ inline void {_name}_word(uint &word, float low, float high) {{
    asm("cvt.rn.{_type}x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
}}"""
    HELPERS[f"finite_{_name}_word"] = f"""\
static __device__ inline void finite_{_name}_word(uint &finite, uint word) {{
    asm("min.{_type}x2 %0, %1, %2;" : "=r"(word) : "r"(word), "r"({_largest:#x}u));
    asm("max.{_type}x2 %0, %1, %2;" : "=r"(finite) : "r"(word), "r"({_largest | 0x80008000:#x}u));
}}"""
    for _square in (f"add_{_name}_square_product", f"add_{_name}_square_product_transposed"):
        HELPERS[_square] = _square_product(_square, _type, _square.endswith("transposed"))

for _name, _type, _depth in ("float16", "f16", 16), ("bfloat16", "bf16", 16), ("float32", "tf32", 8):
    HELPERS[f"add_{_name}_product"] = f"""\
static __device__ inline void add_{_name}_product(float &d0, float &d1, float &d2, float &d3,
        uint a0, uint a1, uint a2, uint a3, uint b0, uint b1, float c0, float c1, float c2, float c3) {{
    asm volatile("mma.sync.aligned.m16n8k{_depth}.row.col.f32.{_type}.{_type}.f32 "
        "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%10, %11, %12, %13}};"
        : "=f"(d0), "=f"(d1), "=f"(d2), "=f"(d3)
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "f"(c0), "f"(c1), "f"(c2), "f"(c3));
}}"""
