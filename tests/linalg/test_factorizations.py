"""Values and errors. The shapes reach the kernels and each routine of cuSOLVER: single, batched, looped."""

import asyncio

import numpy as np
import pytest
from linalg_rig import DTYPES, adjoint, assert_close, positive_definite, sample, well_conditioned

import fusile as fs
from fusile import linalg
from fusile._primitives.linalg import generated

SQUARES = [(17, 17), (7, 3, 3), (7, 18, 18), (2, 130, 130)]
RECTANGLES = [(18, 4), (3, 17), (7, 18, 3), (7, 2, 18), (2, 40, 35), (7, 2, 4)]
dtypes = pytest.mark.parametrize("dtype", DTYPES)


def identity_like(gram):
    return np.broadcast_to(np.eye(gram.shape[-1], dtype=gram.dtype), gram.shape)


@dtypes
@pytest.mark.parametrize("shape", SQUARES)
def test_systems(library_device, shape, dtype):
    a, b = well_conditioned(shape, dtype), sample((*shape[:-1], 2), dtype)
    assert_close(linalg.solve(a, b), np.linalg.solve(a, b))
    assert_close(linalg.inv(a), np.linalg.inv(a))
    assert_close(linalg.det(a), np.linalg.det(a))
    for found, expected in zip(linalg.slogdet(a), np.linalg.slogdet(a), strict=True):
        assert_close(found, expected)


@dtypes
@pytest.mark.parametrize("shape", SQUARES)
def test_cholesky_reads_one_triangle(library_device, shape, dtype):
    a = positive_definite(shape, dtype)
    assert_close(linalg.cholesky(np.tril(a)), np.linalg.cholesky(a))


@dtypes
@pytest.mark.parametrize("shape", SQUARES)
def test_eigh(library_device, shape, dtype):
    a = positive_definite(shape, dtype)
    w, v = fs.to_numpy(linalg.eigh(np.tril(a)))
    assert_close(w, np.linalg.eigvalsh(a))
    assert_close(linalg.eigvalsh(a), w)
    assert_close((v * w[..., None, :]) @ adjoint(v), a)


@dtypes
@pytest.mark.parametrize("shape", SQUARES[:3])
def test_eig(library_device, shape, dtype):
    a = sample(shape, dtype)
    w, v = fs.to_numpy(linalg.eig(a))
    assert w.dtype == v.dtype == np.result_type(dtype, 1j)
    assert_close(v * w[..., None, :], a @ v)
    assert_close(np.linalg.norm(v, axis=-2), np.ones_like(w.real))
    for values in (w, fs.to_numpy(linalg.eigvals(a))):
        gaps = abs(values[..., None, :] - np.linalg.eigvals(a)[..., None]).min(-1)
        assert_close(gaps, np.zeros_like(gaps))


@dtypes
@pytest.mark.parametrize("shape", RECTANGLES)
def test_qr(library_device, shape, dtype):
    a = sample(shape, dtype)
    for mode in ("reduced", "complete"):
        q, r = fs.to_numpy(linalg.qr(a, mode))
        assert_close(abs(r), abs(np.linalg.qr(a, mode).R))
        assert_close(q @ r, a)
        assert_close(adjoint(q) @ q, identity_like(adjoint(q) @ q))
    assert_close(linalg.qr(a, "r"), r[..., : min(shape[-2:]), :])


@dtypes
@pytest.mark.parametrize("shape", RECTANGLES)
def test_svd(library_device, shape, dtype):
    a, k = sample(shape, dtype), min(shape[-2:])
    for full in (True, False):
        u, s, vh = fs.to_numpy(linalg.svd(a, full))
        assert [x.shape for x in (u, s, vh)] == [x.shape for x in np.linalg.svd(a, full)]
        assert_close((u[..., :k] * s[..., None, :]) @ vh[..., :k, :], a)
        for gram in (adjoint(u) @ u, vh @ adjoint(vh)):
            assert_close(gram, identity_like(gram))
    assert_close(linalg.svdvals(a), np.linalg.svdvals(a))


def test_a_batch_longer_than_a_grid_axis(library_device, monkeypatch):
    monkeypatch.setattr(generated, "SMALL", 0)  # the kernels have no such limit
    a = positive_definite((70_000, 2, 2))
    x = fs.asarray(a)
    for name in ("inv", "det", "cholesky", "eigvalsh", "svdvals"):
        assert_close(getattr(linalg, name)(x), getattr(np.linalg, name)(a))
    q, r = fs.to_numpy(linalg.qr(x))
    assert_close(q @ r, a)


def test_operands_may_be_views_and_are_left_alone(device):
    host = well_conditioned((8, 8)) + 3 * np.eye(8)
    x = fs.asarray(host)
    solved = linalg.solve(x[::-2, ::-2].mT, x[1, 2:6])
    assert_close(x, host)
    x[...] = 0
    assert solved.device == device
    assert_close(solved, np.linalg.solve(host[::-2, ::-2].T, host[1, 2:6]))


@pytest.mark.parametrize(
    ("a", "b"), [((3, 3), (3,)), ((2, 3, 3), (3,)), ((3, 3), (2, 4, 3, 2)), ((2, 1, 3, 3), (4, 3, 2))]
)
def test_solve_broadcasts_and_promotes(library_device, a, b):
    a, b = well_conditioned(a, np.float32), (10 * sample(b)).astype(np.int32)
    assert_close(linalg.solve(a, b), np.linalg.solve(a, b))


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0), (3, 0), (2, 0, 3)])
def test_empty_shapes(library_device, shape):
    a = np.zeros(shape, np.float32)
    names = ["qr", "svd", "svdvals", "pinv"]
    if shape[-1] == shape[-2]:
        names += ["inv", "det", "slogdet", "cholesky", "eigh", "eigvalsh"]
    for name in names:
        results = (fs.tree.leaves(getattr(module, name)(a)) for module in (linalg, np.linalg))
        for found, expected in zip(*results, strict=True):
            assert_close(found, expected)


NOT_FINITE = np.array([[1, np.nan], [0, 1]])


@pytest.mark.parametrize("batch", [(), (4,)])
@pytest.mark.parametrize(
    ("name", "matrix", "message"),
    [
        ("inv", np.ones((2, 2)), "Singular matrix"),
        ("cholesky", np.array([[1.0, 2], [2, 1]]), "not positive definite"),
        ("svd", NOT_FINITE, "did not converge"),
        ("eig", NOT_FINITE, "infs or NaNs"),
    ],
)
def test_a_failure_is_raised_by_the_call_and_only_there(device, name, matrix, message, batch):
    stack = np.tile(np.eye(2), (*batch, 1, 1))
    stack.reshape(-1, 2, 2)[-1] = matrix
    with pytest.raises(np.linalg.LinAlgError, match=message):
        getattr(linalg, name)(stack)
    fs.synchronize()


def test_under_an_event_loop_a_failure_is_raised_by_the_call_too(device):
    async def main():
        with pytest.raises(linalg.LinAlgError, match="Singular"):
            linalg.inv(fs.ones((2, 2)))
        slope = fs.grad(linalg.det)(fs.ones((2, 2)))
        assert_close(await fs.aio.to_numpy(slope), [[1.0, -1.0], [-1.0, 1.0]])

    asyncio.run(main())


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_qr_iteration_takes_over_where_jacobi_fails(device, monkeypatch, dtype):
    if not str(device).startswith("cuda"):
        pytest.skip("only cuSOLVER has Jacobi's method")
    from fusile._backends.cuda.solver import Solver, call, driver

    jacobi, spoiled = Solver.gesvdj, []

    def failing(self, kind, count, m, n, vectors, a, s, u, v, info):
        """Spoils the results of the third matrix, and reports that it did not converge."""
        jacobi(self, kind, count, m, n, vectors, a, s, u, v, info)
        sizes = n * np.finfo(kind).bits // 8, m * m * kind.itemsize, n * n * kind.itemsize
        for start, nbytes in zip((s, u, v), sizes, strict=True):
            call(driver.cuMemsetD8Async, start + 2 * nbytes, 0, nbytes, self._stream)
        call(driver.cuMemsetD32Async, info + 2 * 4, n + 1, 1, self._stream)
        spoiled.append(vectors)

    monkeypatch.setattr(Solver, "gesvdj", failing)
    a = sample((7, 18, 3), dtype)
    u, s, vh = linalg.svd(a, full_matrices=False)
    assert_close((u * s[:, None]) @ vh, a)
    assert_close(linalg.svdvals(a), np.linalg.svdvals(a))
    assert spoiled == [True, False]


def test_singular_matrices_have_determinants(library_device):
    a = np.stack([np.ones((3, 3)), np.eye(3)[::-1]])
    assert_close(linalg.det(a), [0.0, -1.0])
    assert_close(linalg.slogdet(a).logabsdet, [-np.inf, 0.0])


def test_nothing_goes_by_way_of_the_host(device):
    x = fs.asarray(np.eye(20))
    with fs.forbid_transfers(), fs.profile() as profile:
        fs.synchronize(linalg.inv(x), linalg.svd(x), fs.fft.fft(x[0, :2]))
    assert not profile.transfers


@pytest.mark.parametrize("order", [(0, 0, 1, 0), (1, 1, 0)])
def test_a_jitted_function_meets_failures_as_the_plain_one_does(device, order):
    state = {"fallbacks": 0, "factor": fs.eye(2)}

    def factor(a):
        try:
            state["factor"] = linalg.cholesky(a)
        except linalg.LinAlgError:
            state["fallbacks"] += 1
            state["factor"] = linalg.cholesky(a + 2 * fs.eye(2))
        return fs.grad(linalg.det)(a), linalg.lstsq(fs.concat([a, a]), fs.arange(4.0))[1]

    jitted, matrices = fs.jit(factor), [np.array([[2.0, 1], [1, 2]]), np.array([[0.0, 0], [0, -1]])]
    for which in order:
        a = matrices[which]
        slope, residuals = jitted(fs.asarray(a))
        assert_close(state["factor"], np.linalg.cholesky(a + 2 * which * np.eye(2)))
        assert_close(slope, [[a[1, 1], -a[1, 0]], [-a[0, 1], a[0, 0]]])
        assert_close(residuals, np.linalg.lstsq(np.vstack([a, a]), np.arange(4.0))[1])
    assert state["fallbacks"] == sum(order)


def test_a_jitted_function_with_effects_raises_at_the_call(device):
    @fs.jit
    def count_and_invert(count, a):
        count += 1
        linalg.inv(a)

    count = fs.zeros(1)
    for _ in range(2):
        with pytest.raises(linalg.LinAlgError, match="Singular"):
            count_and_invert(count, fs.ones((2, 2)))
    assert count.tolist() == [2]


def test_replay(device):
    @fs.jit
    def step(a, b):
        return fs.fft.irfft(fs.fft.rfft(linalg.solve(a, b)) * 2)

    a = well_conditioned((4, 4))
    for seed in range(3):
        b = sample((4, 6), seed=seed)
        assert_close(step(*fs.to_device((a, b), device)), 2 * np.linalg.solve(a, b))
    with pytest.raises(linalg.LinAlgError, match="Singular"):
        fs.to_numpy(step(*fs.to_device((0 * a, b), device)))


def test_memory_that_numpy_can_write_is_read_at_the_line():
    host = well_conditioned((4, 4))
    x, before = fs.from_dlpack(host), host.copy()
    logarithm, r, spectrum = linalg.slogdet(x).logabsdet, linalg.qr(x).R, fs.fft.rfft(x)
    host[...] = 0
    assert_close(logarithm, np.linalg.slogdet(before).logabsdet)
    assert_close(r, np.linalg.qr(before).R)
    assert_close(spectrum, np.fft.rfft(before))
