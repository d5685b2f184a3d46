"""Each back end's BLAS, on the layouts that `Gemm` can describe."""

import itertools

import numpy as np
import pytest
from runtime_rig import finish_script, start_script

from fusile import _dtypes as dt
from fusile import _runtime as rt
from fusile._runtime.transfers import Download


def multiply(engine, a, b, transposed=(False, False), tf32=False):
    """a @ b, with each operand inside a larger buffer, and a batch of one repeated by a stride of 0."""
    memories, matrices = [], []
    for operand, flip in zip((a, b), transposed, strict=True):
        stored = np.pad(operand.mT if flip else operand, ((0, 0), (1, 0), (1, 2)))
        _, rows, leading = stored.shape
        memories.append(engine.upload(stored))
        matrices.append(rt.Matrix(leading + 1, leading, rows * leading if len(operand) > 1 else 0, flip))
    batch, (m, k), n = max(len(a), len(b)), a.shape[1:], b.shape[2]
    out = engine.allocate(batch * m * n * a.itemsize)
    spec = rt.Gemm(a.dtype, batch, m, n, k, *matrices, rt.Matrix(0, n, m * n, False), tf32)
    engine.call(engine.backend.routine(spec), [out, *memories], memories, [out])
    return Download((out, 0, out.nbytes)).results()[0].view(a.dtype).reshape(batch, m, n)


def small_integers(shape, dtype):
    values = np.random.default_rng(sum(shape)).integers(-3, 4, (2, *shape))
    return (values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(dtype)


def dtypes_of(engine):
    one = rt.Matrix(0, 1, 0, False)
    return [dtype for dtype in dt.ALL if engine.backend.routine(rt.Gemm(dtype, 1, 1, 1, 1, one, one, one))]


@pytest.fixture
def engine(rig):
    if not dtypes_of(rig.engine):
        pytest.skip("no BLAS")
    return rig.engine


def test_every_dtype_and_layout(engine):
    layouts = itertools.product([False, True], repeat=2)
    batches = [(1, 1), (3, 3), (1, 3), (3, 1)]
    for dtype, transposed, (left, right) in itertools.product(dtypes_of(engine), layouts, batches):
        for m, k, n in [(5, 7, 3), (1, 7, 1), (4, 1, 6)]:
            a, b = small_integers((left, m, k), dtype), small_integers((right, k, n), dtype)
            expected = a.astype(complex) @ b.astype(complex)
            np.testing.assert_array_equal(multiply(engine, a, b, transposed).astype(complex), expected)


@pytest.mark.parametrize("transposed", [(False, True), (True, False)])
@pytest.mark.parametrize("batch, m, k, n", [(1, 301, 70, 203), (1, 3, 500, 2100), (2, 1100, 40, 37)])
def test_products_large_enough_to_be_split(engine, transposed, batch, m, k, n):
    for dtype in (dt.float32, dt.complex128):
        a, b = small_integers((batch, m, k), dtype), small_integers((batch, k, n), dtype)
        np.testing.assert_array_equal(multiply(engine, a, b, transposed), a @ b)


def test_the_cpus_blas_starts_no_threads_and_leaves_numpys_and_scipys_alone():
    pytest.importorskip("threadpoolctl")
    code = """
        import ctypes, os
        import scipy.linalg, threadpoolctl
        import fusile as fs

        def surroundings():
            return len(os.listdir("/proc/self/task")), os.sched_getaffinity(0)

        def blas_threads():
            return {each["filepath"]: each["num_threads"] for each in threadpoolctl.threadpool_info()}

        from fusile._backends.cpu import blas

        threadpoolctl.threadpool_limits(3)
        before, theirs = surroundings(), blas_threads()
        blas._code()
        assert surroundings() == before
        assert not hasattr(ctypes.CDLL(None), "scipy_cblas_sgemm64_")

        a = fs.ones((300, 300), fs.float32)
        assert float((a @ a).min()) == 300
        after = blas_threads()
        assert {path: after.pop(path) for path in theirs} == theirs
        assert list(after.values()) == [1]
    """
    result = finish_script(start_script(code, FUSILE_DEVICE="cpu", OPENBLAS_NUM_THREADS=2))
    assert (result.returncode, result.stderr) == (0, "")


def test_a_forked_child_multiplies_on_the_cpu():
    code = """
        import os
        import fusile as fs

        a = fs.ones((300, 300), fs.float32)
        print(float((a @ a).min()), flush=True)
        if os.fork() == 0:
            print(float((a @ (2 * a)).min()), flush=True)
            os._exit(0)
        os.wait()
    """
    result = finish_script(start_script(code, FUSILE_DEVICE="cpu"))
    assert result.stdout.split() == ["300.0", "600.0"]


def test_more_batches_than_a_grid_axis_holds(engine):
    a, b = small_integers((70_000, 2, 3), dt.float32), small_integers((70_000, 3, 2), dt.float32)
    np.testing.assert_array_equal(multiply(engine, a, b), a @ b)


def test_float32_is_exact_unless_tf32_is_allowed(engine):
    a, identity = np.full((1, 256, 256), 1 + 2**-15, np.float32), np.eye(256, dtype=np.float32)[None]
    np.testing.assert_array_equal(multiply(engine, a, identity), a)
    np.testing.assert_allclose(multiply(engine, a, identity, tf32=True), a, rtol=2**-10)


def test_half_precision_is_accumulated_in_float32(engine):
    if dt.float16 not in dtypes_of(engine):
        pytest.skip("no half-precision BLAS")
    a = np.repeat(np.array([[[64, -64]] * 8], np.float16), 8192, axis=2)  # each half alone overflows
    np.testing.assert_array_equal(multiply(engine, a, np.full((1, 16384, 8), 8, np.float16)), 0)


def test_more_threads_than_openblas_has_room_for():
    code = """
        import fusile as fs

        a = fs.ones((400, 400, 400), fs.float32)
        print(float((a @ a).min()))
    """
    result = finish_script(start_script(code, FUSILE_DEVICE="cpu", FUSILE_NUM_THREADS=400))
    assert (result.stdout.strip(), result.stderr) == ("400.0", "")
