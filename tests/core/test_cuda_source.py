"""The kernels that an H100 would get for both benchmark tables compile with NVRTC. No GPU is needed."""

import re
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
from negations import PATTERNS

import fusile as fs
from fusile import _dtypes as dt
from fusile._algorithms.tiled_attention import passes, simt
from fusile._dtypes import ALL
from fusile._fusion import plan
from fusile._fusion.flat import parse
from fusile._fusion.graph import base_of
from fusile._native import flatten
from fusile._runtime import Limits
from fusile._sizes import Cases

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import awkward
import workloads

del sys.path[0]  # its other modules have the names of packages that tests import

cuda = pytest.importorskip("fusile._backends.cuda.toolchain", reason="NVRTC comes with the cuda extra")

H100 = Limits(
    simt=True,
    gpu=True,
    cores=132,
    warp=32,
    group_size=1024,
    shared_bytes=48 << 10,
    argument_bytes=32_764,
    allocation_bytes=80 << 30,
    memory_bytes=80 << 30,
    float64=True,
    cluster=8,
)

CASES = {name: (*case, 0, "float32") for name, case in workloads.cases().items() if name != "bmm_512"}
CASES |= {"cell_grad": (*workloads.gradient_cases()["cell_grad"], "float32"), **awkward.cases()}


class Collector:
    """Stands in for an engine while a plan is made."""

    limits = H100

    def __init__(self):
        self.kernels = []

    def program(self, kernel):
        self.kernels.append(kernel)
        return Mock(kernel=kernel)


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
def test_attention_compiles_and_keeps_to_registers(toolchain, build):
    kernel = build(passes.Variant(dt.bfloat16, 128, 128, 1, passes.Mask(dt.bool_, True, True), True, H100))
    assert ".local" not in toolchain.assembly(toolchain.translate(kernel))
    assert sum(x.length * x.dtype.itemsize for x in kernel.scratch) <= simt.shared_bytes(dt.float32, 128)
