"""What is special to the CPU: its own math routines, its vector loops, and CPUs unlike this one."""

import ctypes
import math
import platform
import re

import llvmlite.binding
import numpy as np
import pytest

from fusile import _dtypes as dt
from fusile._backends.cpu import toolchain
from fusile._compiler import llvm
from fusile._compiler.builder import Builder
from fusile._compiler.llvm.routines import ROUTINES
from fusile._runtime.protocol import Outline

FUNCTIONS = [(name, dtype) for name, dtype in ROUTINES if "_to_" not in name]
HIGHER = {dt.float32: np.float64, dt.float64: np.longdouble}

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="reads or runs x86 code")


def map_kernel(function, result, *dtypes):
    b = Builder("map", index=dt.int64, group=(1, 1, 1))
    out, *inputs = (b.buffer(dtype) for dtype in (result, *dtypes))
    with b.range(0, b.parameter(dt.int64), independent=True) as i:
        out[i] = function(b, *[each[i] for each in inputs])
    return b.finish()


def apply(function, result, *arrays):
    kernel = map_kernel(function, result, *[dt.canonical(array.dtype) for array in arrays])
    loaded = toolchain.load(toolchain.compile(toolchain.translate(kernel)), Outline.of(kernel))
    out = np.empty(arrays[0].shape, result)
    args = np.array([*[array.ctypes.data for array in (out, *arrays)], out.size], np.uint64)
    entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_uint64, ctypes.c_uint64)
    entry(loaded.address)(args.tobytes(), np.ones(6, np.uint32).tobytes(), 0, 1)
    return out


def call(name, *arrays):
    return apply(lambda b, *xs: b.call(name, *xs), dt.canonical(arrays[0].dtype), *arrays)


@pytest.fixture(params=["this CPU", pytest.param("no FMA or F16C", marks=on_x86)])
def any_cpu(request, monkeypatch):
    if request.param != "this CPU":
        monkeypatch.setattr(toolchain, "_HOST", toolchain.Host("x86-64", ""))


def samples(dtype, seed):
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    special = [0, 0.5, 1, 2, 3, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    special = np.array([*special, *np.negative(special)], dtype)
    thresholds = np.log([float(info.max), float(info.tiny), float(info.smallest_subnormal)])
    groups = [
        np.meshgrid(special, special)[seed].ravel(),
        rng.integers(0, 256, 4000 * dtype.itemsize, np.uint8).view(dtype),
        *[rng.uniform(-size, size, 4000) for size in (0.1, 1.2, 7, 160, 1100, 2e6)],
        *[rng.normal(centre, 0.5, 500) for centre in thresholds],
        rng.normal(1, 1e-3, 1000),
        rng.integers(-9, 9, 500),
        rng.integers(0, 1 << 20, 4001) * (np.pi / 2),
    ]
    return np.concatenate(groups).astype(dtype)


@pytest.mark.parametrize(("name", "dtype"), FUNCTIONS)
@np.errstate(all="ignore")
def test_math_is_within_4_ulp_with_numpys_special_values(any_cpu, name, dtype):
    operands = [samples(dtype, seed) for seed in range(2 if name in ("pow", "atan2", "hypot", "fmod") else 1)]
    found = call(name, *operands)
    reference = np.vectorize(math.erf) if name == "erf" else getattr(np, name)
    exact = reference(*[x.astype(HIGHER[dtype]) for x in operands])
    rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[finite]), np.signbit(rounded[finite]))
    ulp = np.spacing(np.minimum(abs(rounded), np.finfo(dtype).max * 0.75))
    assert (abs(found - exact) / ulp)[finite].max() <= 4


@pytest.mark.parametrize("dtype", [dt.float32, dt.float64])
def test_exact_results_come_out_exactly(any_cpu, dtype):
    whole = np.arange(11, dtype=dtype)
    cases = [("log10", 10**whole, whole), ("log2", 2**-whole, -whole), ("exp2", whole, 2**whole)]
    for name, x, expected in [*cases, ("exp", 0 * whole, 1), ("cos", 0 * whole, 1), ("tanh", whole + 20, 1)]:
        np.testing.assert_array_equal(call(name, x), expected)
    np.testing.assert_array_equal(apply(lambda b, x: b.call("pow", -x, 5), dtype, whole), -(whole**5))


@pytest.mark.parametrize("dtype", [dt.float32, dt.float64])
def test_exact_powers_and_roots_come_out_exactly(any_cpu, dtype):
    largest = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, n, x**n) for x in range(2, 20_000) for n in range(1, 54) if x**n <= largest]
    x, n, power = np.array(cases, dtype).T.copy()
    halved = (n % 2 == 0) & (x < 2000)
    np.testing.assert_array_equal(call("pow", x, n), power)
    np.testing.assert_array_equal(call("pow", x / 16, n), np.ldexp(power, -4 * n.astype(int)))
    np.testing.assert_array_equal(call("pow", x[halved] ** 2, n[halved] / 2), power[halved])
    np.testing.assert_array_equal(call("pow", power[n == 2], 1 / n[n == 2]), x[n == 2])
    np.testing.assert_array_equal(call("cbrt", -power[n == 3]), -x[n == 3])
    a, b = np.indices((45, 45), dtype).reshape(2, -1)
    np.testing.assert_array_equal(call("hypot", a * a - b * b, 2 * a * b), a * a + b * b)


def test_a_large_exponent_does_not_magnify_the_error_of_pow(any_cpu):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(0.5, 2, 50_000), rng.normal(1, 1e-9, 5000)])
    y = rng.uniform(-700, 700, x.size) / np.log(x)
    exact = np.power(x.astype(np.longdouble), y)
    assert (abs(call("pow", x, y) - exact) / np.spacing(exact.astype(float))).max() <= 2


@pytest.mark.parametrize("dtype", [dt.float32, dt.float64])
@np.errstate(all="ignore")
def test_remainders_of_floats_are_exact(any_cpu, dtype):
    rng = np.random.default_rng(0)
    y = np.tile(samples(dtype, 0), 4)
    multiples = y * np.floor(2 ** rng.uniform(0, 28, y.size)).astype(dtype)
    for x in (multiples, np.nextafter(multiples, 0), np.nextafter(multiples, np.inf), multiples * 0.7):
        np.testing.assert_array_equal(call("fmod", x, y), np.fmod(x, y))


@pytest.mark.parametrize("dtype", [dt.int8, dt.uint8, dt.int16, dt.uint16, dt.int32, dt.uint32])
@np.errstate(all="ignore")
def test_integers_divide_exactly_next_to_a_multiple(any_cpu, dtype):
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    x, y = rng.integers(info.min, info.max, (2, 100_000), dtype, endpoint=True)
    y >>= rng.integers(0, info.bits, y.size, dtype)
    x[:3000] = np.resize([info.min, info.max], 3000)
    x[3000:] -= x[3000:] % y[3000:] + rng.integers(0, 2, x.size - 3000, dtype)
    np.testing.assert_array_equal(apply(lambda b, x, y: x // y, dtype, x, y), x // y)
    np.testing.assert_array_equal(apply(lambda b, x, y: x % y, dtype, x, y), x % y)


@np.errstate(all="ignore")
def test_float16_conversions(any_cpu):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    exact = halves.astype(np.float32)
    np.testing.assert_array_equal(apply(lambda b, x: x, dt.float32, halves), exact)
    ties = np.append(exact / 2 + np.roll(exact, -1) / 2, np.float32([65520, -65520, 1e30]))
    floats = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    floats = floats[~np.isnan(floats)]
    assert apply(lambda b, x: x, dt.float16, floats).tobytes() == floats.astype(np.float16).tobytes()
    assert np.isnan(apply(lambda b, x: x, dt.float16, exact[np.isnan(exact)])).all()


def checked_kernel():
    b = Builder("checked")
    x, i = b.buffer(dt.float32), b.global_id()
    with b.when(i < b.parameter(dt.int32)) as inside:
        x[i] = x[i] * x[i]
    with b.otherwise(inside):
        b.fault(IndexError, i)
    return b.finish()


def barrier_kernel():
    b = Builder("barrier", group=(256, 1, 1))
    x, tile, me = b.buffer(dt.float32), b.shared(dt.float32, 256), b.position("local_id")
    mine = tile[me] = x[b.global_id()]
    b.barrier()
    x[b.global_id()] = mine * tile[255 - me]
    return b.finish()


VECTOR_KERNELS = {
    "tanh": lambda: map_kernel(lambda b, x: x * b.tanh(x), dt.float32, dt.float32),
    "sin": lambda: map_kernel(lambda b, x: b.sin(x) * b.cos(x), dt.float64, dt.float64),
    "float16": lambda: map_kernel(lambda b, x: b.where(x > 0, x * x, x), dt.float16, dt.float16),
    "bfloat16": lambda: map_kernel(lambda b, x: x * x, dt.bfloat16, dt.bfloat16),
    "remainder": lambda: map_kernel(lambda b, x, y: x % y, dt.float64, dt.float64, dt.float64),
    "pow": lambda: map_kernel(lambda b, x, y: b.cbrt(x**y), dt.float64, dt.float64, dt.float64),
    "bounds check": checked_kernel,
    "barrier": barrier_kernel,
}


@on_x86
@pytest.mark.parametrize("name", VECTOR_KERNELS)
@pytest.mark.parametrize(("cpu", "register"), [("haswell", "ymm"), ("skylake-avx512", "zmm")])
def test_loops_vectorize_at_full_width(monkeypatch, capfd, name, cpu, register):
    monkeypatch.setattr(toolchain, "_HOST", toolchain.Host(cpu, "+f16c"))
    assembly = toolchain.assembly(toolchain.translate(VECTOR_KERNELS[name]()))
    assert re.search(rf"vmulp[sd]\s.*{register}", assembly)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ["tanh", "sin", "float16", "bfloat16", "barrier"])
def test_loops_vectorize_for_arm(monkeypatch, name):
    binding = llvmlite.binding
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple = "aarch64-unknown-linux-gnu"
    try:
        machine = binding.Target.from_triple(triple).create_target_machine("neoverse-n1", codemodel="small")
    except RuntimeError:
        pytest.skip("this LLVM has no ARM target")
    monkeypatch.setattr(toolchain._HOST, "triple", triple)
    monkeypatch.setattr(toolchain._HOST, "machine", machine)
    assembly = toolchain.assembly(llvm.translate(VECTOR_KERNELS[name](), converts_half=True))
    assert re.search(r"fmul\s+v\d+\.(8h|4s|2d)", assembly)
