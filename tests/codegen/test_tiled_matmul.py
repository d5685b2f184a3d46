"""The generated matmul, through the same description of strides as BLAS."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from thinning import thin

from fusile import _dtypes as dt
from fusile._algorithms import tiled_matmul
from fusile._runtime import Gemm, Matrix, profile
from fusile._runtime.transfers import Download


class Pretending(SimpleNamespace):
    """An engine with other limits, so that each device runs the schedules of all."""

    __hash__ = object.__hash__

    def __init__(self, engine, **limits):
        super().__init__(
            program=engine.program, launch=engine.launch, allocate=engine.allocate, cache=engine.cache
        )
        self.limits = dataclasses.replace(engine.limits, **limits)


def embedded(rng, dtype, batch, rows, columns, transposed, margin):
    """Small whole numbers, whose products are exact: the buffer, the view of it, and its description."""
    slow, fast = (columns, rows) if transposed else (rows, columns)
    parts = rng.integers(-3, 4, (2, batch, slow + 1, fast + margin))
    values = parts[0] + 1j * parts[1] if dtype in dt.COMPLEX else parts[0]
    buffer = (values > 2 if dtype is dt.bool_ else values).astype(dtype)
    view = buffer[:, 1:, margin:]
    matrix = Matrix(fast + 2 * margin, fast + margin, buffer[0].size * (batch > 1), transposed)
    return buffer, view.mT if transposed else view, matrix


def check(device, dtype, batch, m, n, k, layout="nn", margin=4, engine=None):
    real, rng = device._engine, np.random.default_rng(0)
    if dt.real_part(dtype) is dt.float64 and not real.limits.float64:
        pytest.skip("the device has no float64")
    a, a_view, a_matrix = embedded(rng, dtype, batch, m, k, layout[0] == "t", margin)
    b, b_view, b_matrix = embedded(rng, dtype, 1, k, n, layout[1] == "t", margin)
    out, out_view, out_matrix = embedded(rng, dtype, batch, m, n, False, margin)
    memories = [real.upload(each) for each in (out, a, b)]
    spec = Gemm(dtype, batch, m, n, k, a_matrix, b_matrix, out_matrix)
    tiled_matmul.multiply(engine or real, spec, *memories, whole=False)
    out_view[...] = a_view.astype(dt.widened(dtype)) @ b_view.astype(dt.widened(dtype))
    assert Download((memories[0], 0, out.nbytes)).results()[0].tobytes() == (out + dtype.type(0)).tobytes()


@pytest.mark.parametrize("dtype", dt.ALL)
def test_dtypes(device, dtype):
    thin(device, keep=dtype in (dt.bool_, dt.int8, dt.int64, dt.bfloat16, dt.complex128))
    check(device, dtype, 2, 37, 45, 19)


@pytest.mark.parametrize(("layout", "margin"), [("nt", 4), ("tn", 4), ("tt", 1)])
def test_layouts(device, layout, margin):
    check(device, dt.int32, 2, 132, 136, 36, layout, margin)


@pytest.mark.parametrize(("layout", "margin"), [("nn", 4), ("tt", 3)])
def test_the_largest_tile(device, layout, margin):
    engine = Pretending(device._engine, simt=True, gpu=True, cores=1)
    check(device, dt.float32, 1, 132, 260, 20, layout, margin, engine)


@pytest.mark.parametrize("limits", [{"group_size": 32}, {"group_size": 1}, {"shared_bytes": 3000}])
def test_small_devices(device, limits):
    check(device, dt.int32, 1, 70, 66, 9, engine=Pretending(device._engine, simt=True, **limits))


@pytest.mark.parametrize("dtype", [dt.float16, dt.bool_])
def test_a_long_inner_axis_is_cut_into_parts(device, dtype):
    with profile() as p:
        check(device, dtype, 2, 5, 3, 1031, engine=Pretending(device._engine, simt=True, cores=100))
    assert [launch.name for launch in p.launches] == ["matmul", "matmul_sum"]


def test_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr(tiled_matmul, "_NARROW_INDEX", 0)
    check(device, dt.int32, 2, 37, 45, 19, engine=Pretending(device._engine, simt=True))


def test_new_sizes_reuse_the_kernel(device):
    check(device, dt.int32, 2, 21, 23, 19)
    with profile() as p:
        check(device, dt.int32, 1, 1, 1, 1)
        check(device, dt.int32, 3, 9, 31, 70)
        check(device, dt.int32, 66_000, 1, 1, 2)
    assert p.compiles == []


def test_a_narrow_result(device):
    check(device, dt.int64, 2, 300, 1, 50)
