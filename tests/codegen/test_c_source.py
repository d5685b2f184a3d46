"""Properties of the generated text, and of what NVRTC makes of it. None of this needs a GPU."""

import re

import pytest

from fusile import _dtypes as dt
from fusile._algorithms.tiled_matmul import TILINGS, simt
from fusile._compiler import c, llvm
from fusile._compiler.builder import Builder


def ptx_and_log(kernel, architecture="sm_90"):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(c.translate(kernel, "cuda").encode(), b"kernel.cu", 0, [], [])
    from fusile._backends.cuda.toolchain import OPTIONS

    options = [option.encode() for option in (f"-arch={architecture}", "--ptxas-options=-v", *OPTIONS)]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode(), log.decode()


def doubling(dtypes):
    b = Builder("twice", group=(256, 1, 1))
    for dtype in dtypes:
        out, x, count = b.buffer(dtype, "out"), b.buffer(dtype, "samples"), 16 // dtype.itemsize
        i = b.global_id() * count
        out.store(i, [value + value for value in x.load(i, count)])
    return b.finish()


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_every_dtype_moves_16_bytes_an_access(architecture):
    ptx, _ = ptx_and_log(doubling(dt.ALL), architecture)
    accesses = re.findall(r"(?:ld\.global\.nc|st\.global)(\S*)", ptx)
    assert len(accesses) == 2 * len(dt.ALL)
    assert all(re.fullmatch(r"\.v4\..32|\.v2\..64", access) for access in accesses)
    assert ("add.rn.bf16" in ptx) == (architecture == "sm_90")


def test_shuffles_compile_for_every_dtype():
    b = Builder("shuffle")
    for dtype in dt.ALL:
        x = b.buffer(dtype)
        x[b.global_id()] = b.shuffle(x[b.global_id()], 1)
    assert ptx_and_log(b.finish())[0].count("shfl.sync.bfly") >= len(dt.ALL)


def test_the_largest_matmul_tile_stays_in_registers():
    variant = simt.Variant(dt.float32, dt.float32, dt.int32, TILINGS[0], False, False, aligned=True)
    ptx, log = ptx_and_log(simt.build(variant))
    # An item's results take 256 bytes. The assembler may spill a few words, so that two groups fit.
    assert ".local" not in ptx and int(re.search(r"(\d+) bytes stack frame", log)[1]) <= 32
    assert ptx.count("fma.rn.f32") == 16 * ptx.count("ld.shared.v4") > 0


def test_two_groups_of_the_largest_matmul_tile_fit_on_a_multiprocessor():
    """Left to itself, the assembler takes a few registers more for this one."""
    variant = simt.Variant(dt.int8, dt.int8, dt.int32, TILINGS[0], False, False, aligned=False)
    _, log = ptx_and_log(simt.build(variant))
    assert 2 * TILINGS[0].items * int(re.search(r"Used (\d+) registers", log)[1]) <= 65536


def test_a_tile_that_reads_through_tables_compiles_and_has_no_stack():
    variant = simt.Variant(dt.float32, dt.float32, dt.int32, TILINGS[0], False, False, False, (True, True))
    ptx, _ = ptx_and_log(simt.build(variant))
    assert "fma.rn.f32" in ptx and ".local" not in ptx


def test_opencl_needs_no_extension_without_float64():
    source = c.translate(doubling([dt.float16, dt.bfloat16, dt.float32, dt.complex64, dt.int64]), "opencl")
    assert "double" not in source
    assert "EXTENSION" not in source


@pytest.mark.parametrize(
    "translate",
    [
        lambda kernel: c.translate(kernel, "cuda"),
        lambda kernel: c.translate(kernel, "opencl"),
        lambda kernel: llvm.translate(kernel, converts_half=False),
    ],
)
def test_equal_kernels_give_equal_source_with_the_users_names(translate):
    kernels = [doubling(dt.ALL) for _ in range(3)]
    (source,) = {translate(kernel) for kernel in [*kernels, kernels[0]]}
    assert "samples" in source
    assert "twice" in source


@pytest.mark.parametrize(("checks", "copies"), [(3, 3), (c.MOST_INLINE_FAULTS + 1, 1)])
def test_many_checks_share_the_code_that_records_a_fault(checks, copies):
    b = Builder("checked")
    x = b.buffer(dt.int32, "x")
    for place in range(checks):
        with b.when(x[place] < 0):
            b.fault(IndexError, x[place], place)
    ptx, _ = ptx_and_log(b.finish())
    assert len(re.findall(r"atom\S*\.cas", ptx)) == copies
