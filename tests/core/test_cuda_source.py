"""Kernels compile with NVRTC, which needs no GPU.

An H100's are those of both benchmark tables. Other architectures get one for each schedule and algorithm.
"""

import math
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import played_gpu
import pytest
from negations import PATTERNS

import fusile as fs
from fusile import _dtypes as dt
from fusile._algorithms import compaction, copies, packing, steep_attention
from fusile._algorithms.contraction import margins
from fusile._algorithms.groups import launch
from fusile._algorithms.tiled_attention import passes, simt
from fusile._dtypes import ALL
from fusile._fusion import plan
from fusile._fusion.flat import parse
from fusile._fusion.graph import base_of
from fusile._fusion.operations import OperandWindow
from fusile._native import flatten
from fusile._primitives import product
from fusile._runtime.protocol import Outline
from fusile._sizes import Cases

sys.path.insert(0, str(Path(__file__).parents[1] / "programs"))
sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import awkward
import schedule_coverage
import workloads

del sys.path[:2]  # other benchmarks have the names of packages that tests import

cuda = pytest.importorskip("fusile._backends.cuda.toolchain", reason="NVRTC comes with the cuda extra")

H100 = played_gpu.limits_of(90)

CASES = {name: (*case, 0, "float32") for name, case in workloads.cases().items() if name != "bmm_512"}
CASES |= {"cell_grad": (*workloads.gradient_cases()["cell_grad"], "float32"), **awkward.cases()}


class Collector:
    """Stands in for an engine while a plan is made."""

    limits = H100
    cache = Mock(read=lambda key: None)

    def __init__(self):
        self.kernels = []

    def program(self, kernel, keep):
        self.kernels.append(kernel)
        return Mock(outline=Outline.of(kernel), faults=kernel.faults)


def kernels_for(result, collector=None):
    collector = collector or Collector()
    flat = flatten([base_of(x._value) for x in fs.tree.leaves(result)])
    plan._plan(collector, *parse(flat.key, Cases().begin(flat.key)))
    return collector.kernels


def kernels_of_case(name):
    f, shapes, _, differentiated, dtype = CASES[name]
    run = fs.grad(partial(f, fs), tuple(range(differentiated))) if differentiated else partial(f, fs)
    return kernels_for(run(*[fs.empty(shape, dtype, device="cpu") for shape in shapes]))


@pytest.fixture(scope="module")
def toolchain():
    return cuda.CudaToolchain(90)


def test_packs_that_cannot_be_ragged_have_their_code_once(toolchain):
    x, bias = (fs.empty(shape, "float32", device="cpu") for shape in ((999, 1024), 1024))
    (whole,), (ragged,) = kernels_for(fs.tanh(x + bias)), kernels_for(fs.tanh(x))
    assert [toolchain.translate(kernel).count("tanhf(") for kernel in (whole, ragged)] == [4, 5]


@pytest.mark.parametrize("name", CASES)
def test_workloads_compile_and_keep_to_registers(toolchain, name):
    kernels = kernels_of_case(name)
    assert kernels
    for kernel in kernels:
        ptx = toolchain.assembly(toolchain.translate(kernel))
        assert ".local" not in ptx or name == "haversine"  # sin keeps a table there, for huge arguments
    if name == "layernorm_grad":
        assert len(kernels) == 2 and "running" in toolchain.translate(kernels[0])
    if name == "softmax_50257":
        assert [kernel.cluster for kernel in kernels] == [8]
    if name in ("axpy", "gelu", "softmax", "layernorm"):
        assert len(kernels) == 1 and "ld.global.v4" in ptx and "st.global.v4" in ptx


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_functions_compile(toolchain, dtype):
    special, x = fs.scipy.special, fs.empty(100, dtype, device="cpu")
    total = special.beta(x, 2) + special.polygamma(2, x) + special.ndtri(x) + special.betainc(2, 3, x)
    (kernel,) = kernels_for([total])
    assert "div.rn" in toolchain.assembly(toolchain.translate(kernel))


@pytest.mark.parametrize(("architecture", "waits"), [(80, False), (90, True)])
def test_a_kernel_that_starts_early_has_no_load_that_could_pass_its_wait(architecture, waits):
    toolchain = cuda.CudaToolchain(architecture)
    for kernel in kernels_of_case("axpy") + kernels_of_case("standardize") + kernels_of_case("transpose_add"):
        ptx = toolchain.assembly(toolchain.translate(kernel))
        assert (-1 < ptx.find("griddepcontrol.wait") < ptx.find("ld.global")) == waits
        assert ("ld.global.nc" in ptx) != waits


@pytest.mark.parametrize(("dtype", "suffix"), [(dt.float16, "f16"), (dt.bfloat16, "bf16")])
def test_half_arithmetic_is_native_and_cannot_be_contracted(toolchain, dtype, suffix):
    x = fs.empty(4096, dtype, device="cpu")
    (kernel,) = kernels_for([(x * x + 0.1) - x])
    ptx = toolchain.assembly(toolchain.translate(kernel))
    assert all(f"{op}.rn.{suffix}" in ptx for op in ("add", "sub", "mul"))
    assert ptx.count(f"cvt.rn.{suffix}.f32") == 1  # the number


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_every_dtype_compiles_in_every_schedule(toolchain, dtype):
    x = fs.empty((512, 512), dtype, device="cpu")
    for kernel in kernels_for([x * x.T, x.argmax(1), x[:, :300].max(0), x[1:] + x[1:].min()]):
        assert toolchain.compile(toolchain.translate(kernel))[:4] == b"\x7fELF"


@pytest.mark.parametrize(("length", "dtype"), [(8192, "complex128"), (4096, "float64"), (4096, "float32")])
def test_many_kinds_of_reduction_down_long_columns_fit_shared_memory(toolchain, length, dtype):
    x, y = (fs.empty((length, 512), each, device="cpu") for each in (dtype, "float16"))
    z = x - x.mean(0)
    found = [z, abs(z).argmax(0), (z.real > 3).sum(0), z.real.astype("f8").max(0), fs.isnan(x).any(0)]
    for kernel in kernels_for([*found, z.real.astype(y.dtype).max(0), z.real.astype("i2").max(0)]):
        assert toolchain.compile(toolchain.translate(kernel))[:4] == b"\x7fELF"


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_compiler_is_shown_no_constant_nan_that_it_would_take_for_a_number(toolchain, dtype):
    x = fs.arange(3, dtype=dtype, device="cpu")
    (kernel,) = kernels_for([fs.isnan(x / x).any()])
    assert re.search(r"setp\.(nan|neu)|testp", toolchain.assembly(toolchain.translate(kernel)))


@pytest.mark.parametrize("dtype", ["int16", "int32"])
@pytest.mark.parametrize("name", [name for name in PATTERNS if name != "running maximum"])  # which is no plan
def test_the_assembler_is_shown_no_negation_that_it_would_get_wrong(toolchain, name, dtype):
    operands = [fs.empty((300, 64), dtype, device="cpu") for _ in range(3)]
    for kernel in kernels_for(PATTERNS[name](fs, *operands)):
        ptx = toolchain.assembly(toolchain.translate(kernel))
        assert "abs.s" not in ptx
        for bits, register in re.findall(r"neg\.s(16|32)\s+(%\w+)", ptx):
            harmful = r"(?:min|max)\.s32" if bits == "32" else r"(?:min|max|setp|cvt|shr|div|rem)\S*"
            assert not re.search(rf"{harmful}\s+%\w+,[^;]*{register}\b", ptx)


def test_a_cluster_barrier_orders_all_that_came_before_it(toolchain):
    (kernel,) = kernels_of_case("softmax_50257")
    ptx = toolchain.assembly(toolchain.translate(kernel))
    assert set(re.findall(r"barrier\.cluster\.(\w+\.\w+)", ptx)) == {"arrive.release", "wait.acquire"}


LENGTHS = {
    "each": range(1, 101),
    "geometric": [round(1.163**k) for k in range(100)],
    "strided": range(1000, 4700, 37),
}


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
@pytest.mark.parametrize("f", [fs.sum, lambda x: x @ x], ids=["sum", "dot"])
@pytest.mark.parametrize("is_gpu", [True, False], ids=["H100", "cpu"])
def test_a_hundred_lengths_need_few_kernels(f, lengths, is_gpu):
    collector, x = Collector(), fs.empty(max(lengths), fs.float32, device="cpu")
    collector.limits = H100 if is_gpu else x._value.engine.limits
    for length in lengths:
        kernels_for(f(x[:length]), collector)
    assert 0 < len(collector.kernels) <= 16


def test_a_softmax_over_a_growing_row_needs_few_kernels(toolchain):
    collector = Collector()
    for length in range(8, 4000, 41):
        kernels_for(fs.nn.softmax(fs.empty((4, length), fs.float32, device="cpu")), collector)
    assert len(collector.kernels) == 2
    assert all(".local" not in toolchain.assembly(toolchain.translate(k)) for k in collector.kernels)


@pytest.mark.parametrize("build", [passes.forward, passes.query_gradient, passes.key_gradients])
@pytest.mark.parametrize(
    ("dtype", "tensor_cores"), [(dt.bfloat16, True), (dt.float32, True), (dt.float32, False)]
)
def test_attention_compiles_and_keeps_to_registers(toolchain, build, dtype, tensor_cores):
    limits = replace(H100, tensor_cores=tensor_cores)
    kernel = build(passes.Variant(dtype, 128, 128, 1, passes.Mask(dt.bool_, True, True), True, limits))
    assert ".local" not in toolchain.assembly(toolchain.translate(kernel))
    shared = sum(x.length * x.dtype.itemsize for x in kernel.scratch if x.space == "shared")
    assert shared <= (H100.shared_bytes if tensor_cores else simt.shared_bytes(dtype, 128))


# Other architectures

#: By compute capability, the work-items that a multiprocessor can hold.
RESIDENT_ITEMS = {75: 1024, 80: 2048, 89: 1536, 100: 2048, 120: 1536}


def empty(*shape, dtype="float32"):
    return fs.empty(shape, dtype)


def centred(x, axis=-1):
    return x - x.max(axis, keepdims=True)


def stencil(u):
    inner = [slice(1, -1)] * u.ndim
    sides = slice(2, None), slice(-2)
    return sum(u[*inner[:axis], side, *inner[axis + 1 :]] for axis in range(u.ndim) for side in sides)


def every_schedule():
    yield empty(1 << 20, dtype="bfloat16") * 2 + 1
    yield fs.exp(empty(1 << 20, dtype="float16")[::2])
    yield stencil(empty(2048, 2048))
    yield stencil(empty(256, 256, 256))
    yield empty(3, 1 << 20) + empty(1 << 20)
    yield (empty(4096, 1, 3) - empty(4095, 3)).sum(-1)
    yield empty(100_000, 16, 16) @ empty(100_000, 16, 16)
    yield empty(100_000, 3, 3) @ empty(100_000, 3, 3)
    yield empty(2048, 2048).T + empty(2048, 2048)
    yield empty(2048, 2048, dtype="float16").T + 1
    yield fs.concat([empty(4096, 100) + 1, empty(4096, 156)], 1)
    yield empty(1 << 17, 64) @ empty(64, 8)
    yield (1 / fs.sqrt(empty(4096, 1) + empty(4096)) ** 6).sum()
    yield (empty(4096, 1, 3) * empty(4096, 3)).sum(1)
    yield centred(empty(8192, 512), 0)
    yield (empty(2048, 2048).T * empty(2048, 2048)).sum()
    yield centred(empty(100_000, 4))
    yield centred(empty(100_000, 19))
    yield centred(empty(4096, 4096, dtype="float64"))
    yield centred(empty(512, 50_257))
    yield centred(empty(64, 100_000), 0)
    yield empty(100_000, 512).argmax(0)
    yield empty(1 << 20, 3).sum(0)
    yield centred(x := empty(32_768, 768)), x.sum(0)


def every_algorithm():
    half, whole = partial(empty, dtype="float16"), partial(empty, dtype="int8")
    yield fs.maximum(empty(8192, 64) @ empty(64, 8192) + empty(8192), 0)
    yield fs.maximum(half(8192, 64) @ half(64, 8192), 0)
    yield half(8, 4096) @ (whole(4096, 4096).astype("float16") * half(4096, 1)).T
    yield whole(64, 8192) @ whole(8192, 64)
    yield fs.grad(lambda x: fs.nn.attention(*x).sum())([half(4, 8, 1024, 64) for _ in "qkv"])
    for groups in (1, 32, 64):
        yield fs.nn.Conv(64, 64, (3, 3), groups=groups, rng=0)(empty(32, 64, 128, 128))
    yield fs.cumsum(empty(1 << 22)), fs.cumsum(empty(512, 4096), 0), fs.cumsum(empty(4096, 10), 1)
    yield fs.sort(empty(4096, 100)), fs.argsort(whole(1 << 20))
    yield fs.median(whole(1 << 22)), fs.top_k(whole(1 << 22), 10)
    yield fs.bincount(empty(1 << 20, dtype="int32"), minlength=100)
    yield fs.fft.fft(empty(64, 4, dtype="complex64"))
    yield (sparse := fs.scipy.sparse.eye_array(1000, format="csr")) @ empty(1000), sparse @ empty(1000, 8)
    yield fs.linalg.inv(empty(10_000, 3, 3)), fs.linalg.cholesky(empty(200, 200))

    # No program reaches these without values from the device, a second rank, a CUDA graph or cuDNN.
    engine = fs.device()._engine
    memory = engine.allocate(4096)
    compaction.true_positions(memory, 1024, compaction.count_tiles(memory, 1024), 1)
    packing.pack(engine, [memory], [0], [1024], dt.float32, 1, 1024)
    copies.copy_all(engine, [engine.allocate(4096)], [memory])
    margins.with_margins(
        engine, OperandWindow(memory, ((8,), (1,), 0)), (dt.float16,) * 2, 10, ((8,), (1,), 1)
    )
    for build in (steep_attention._screen, steep_attention._complete):
        kernel = build(variant := (dt.float16,))
        launch(engine, build, variant, 1, [memory] * len(kernel.buffers), *[0] * len(kernel.scalars))


#: The builders for devices whose work-items do not cooperate.
FOR_THE_CPU = {
    "contraction.depthwise.build",
    "contraction.depthwise.build_table",
    "contraction.lanes.build",
    "fused_matmul.epilogue_cpu._build",
    "fused_matmul.few_rows_cpu.build",
    "host_pivots._build_split",
    "short_rows._build_counting",
    "sparse_rows._build_loops",
    "tiled_matmul.loops.build",
}


def launches_of(programs, architecture):
    with played_gpu.playing(architecture) as launches:
        for result in programs():
            fs.eval(result)
    return launches


def compile_within_limits(launches, architecture):
    limits, toolchain = played_gpu.limits_of(architecture), cuda.CudaToolchain(architecture)
    for builder, kernel, grid, argument_bytes in launches:
        items = math.prod(kernel.group)
        assert items <= limits.group_size, builder
        assert items * kernel.resident <= RESIDENT_ITEMS[architecture], builder
        assert kernel.cluster <= limits.cluster and grid[0] % kernel.cluster == 0, builder
        assert argument_bytes <= limits.argument_bytes, builder
        # The assembler refuses too much shared memory, and instructions that the architecture lacks.
        assert toolchain.compile(toolchain.translate(kernel))[:4] == b"\x7fELF", builder


@pytest.mark.parametrize("architecture", RESIDENT_ITEMS, ids="sm_{}".format)
def test_every_schedule_compiles_for_other_architectures(architecture):
    with schedule_coverage.watching() as reached:
        launches = launches_of(every_schedule, architecture)
    missed = schedule_coverage.everything(played_gpu.limits_of(architecture)) - reached
    assert not missed, "add a program to every_schedule"
    compile_within_limits(launches, architecture)


@pytest.mark.parametrize("architecture", RESIDENT_ITEMS, ids="sm_{}".format)
def test_every_algorithm_compiles_for_other_architectures(architecture):
    wanted = played_gpu.algorithms() - FOR_THE_CPU
    launches = [each for each in launches_of(every_algorithm, architecture) if each.builder in wanted]
    assert not wanted - {each.builder for each in launches}, "add a program to every_algorithm"
    compile_within_limits(
        {(each.builder, each.kernel.name): each for each in launches}.values(), architecture
    )


@pytest.mark.parametrize(("architecture", "instruction"), [(80, "ldmatrix"), (90, "wgmma.mma_async")])
def test_products_that_absorb_compile_and_keep_to_registers(architecture, instruction, monkeypatch):
    def as_on_a_gpu(*args, procedure=product.procedure, **options):
        return procedure(*args, **options | {"absorbs_reader": product._with_reader})

    monkeypatch.setattr(product, "procedure", as_on_a_gpu)
    toolchain, collector = cuda.CudaToolchain(architecture), Collector()
    collector.limits = replace(H100, tensor_cores=True, square_products=architecture == 90)
    collector.backend = Mock()
    x, w = (fs.empty((n, 64), fs.bfloat16, device="cpu") for n in (1 << 16, 512))
    kernels_for((x @ w.T).argmax(-1), collector)
    kernels_for(x[:16] @ (fs.empty(x.shape, fs.int8, device="cpu").astype(x.dtype) * x[:, :1]).T, collector)
    for kernel, expected in zip(collector.kernels, (instruction, "mma.sync"), strict=True):
        source = toolchain.translate(kernel)
        ptx = toolchain.assembly(source)
        assert expected in ptx and ".local" not in ptx and toolchain.compile(source)[:4] == b"\x7fELF"
