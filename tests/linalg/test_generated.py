"""The generated factorizations: each team of work-items on hard matrices, and where kernels are used."""

import dataclasses
import functools

import numpy as np
import pytest
from linalg_rig import adjoint, assert_close, check_derivatives, positive_definite, sample, well_conditioned

import fusile as fs
from fusile import linalg
from fusile._algorithms import factorizations
from fusile._primitives.linalg import generated, lapack

#: An order for each of a GPU's teams: an item, crews with shared memory, a group without, and launches.
TEAMS = [(3, np.float32), (11, np.complex64), (20, np.float64), (97, np.float32)]


@pytest.fixture(params=TEAMS, ids=lambda team: str(team[0]))
def team(request, device, monkeypatch):
    """An order and a dtype, with no LAPACK to take them. The CPU runs the kernels of a GPU."""
    if not device.name.startswith("cuda") and (device.name == "cpu") == (request.param == TEAMS[2]):
        pytest.skip("the kernels are slow to compile, so the CPU and OpenCL divide the teams between them")
    if device.name == "cpu":
        choose = factorizations.choose
        like_a_gpu = functools.partial(dataclasses.replace, gpu=True, simt=True)
        monkeypatch.setattr(factorizations, "choose", lambda limits, *rest: choose(like_a_gpu(limits), *rest))
    monkeypatch.setattr(factorizations, "MANY_A_CORE", 0)
    monkeypatch.setattr(generated, "_prepared", generated._prepared.__wrapped__)
    monkeypatch.setattr(lapack, "has", lambda name, a: False)
    monkeypatch.setattr(lapack, "has_numpy", lambda a: False)
    return request.param


def regular(n, dtype):
    """A stack of matrices that are badly scaled or ill-conditioned, or that need their rows exchanged."""
    a, info, eye = sample((n, n), dtype), np.finfo(dtype), np.eye(n)
    q, grades = np.linalg.qr(a).Q, np.logspace(0, -6, n)
    scaled = [a * (info.max / 100 / n), q * (info.tiny * 1e6), a * grades, a * grades[::-1, None]]
    return np.array([a, q, (q * grades**0.7) @ q, eye[::-1], np.roll(eye, 1, 0), *scaled], dtype)


def hard(n, dtype):
    """Also singular and defective ones, and ones with repeated values."""
    a = sample((n, n), dtype)
    graded = np.triu(np.tril(a, 1), -1) * np.logspace(-12, 0, n)
    others = [0 * a, 1 + 0 * a, np.eye(n, k=1), a[:, :2] @ a[:2], a - a.T, graded]
    return np.concat([regular(n, dtype), np.array(others, dtype)])


def assert_small(error, *factors):
    """That of each matrix is a few roundings of the product of the factors' largest elements."""
    bound = (20 + 2 * error.shape[-1]) * np.finfo(factors[0].dtype).eps
    for x in factors:
        bound = bound * abs(x).max((-2, -1), keepdims=True).astype(float)
    assert (abs(error) <= bound).all()


def assert_orthonormal(q):
    assert_small(adjoint(q) @ q - np.eye(q.shape[-1]), np.ones((1, 1), q.dtype))


def wide(a):
    return a.astype(complex)


def test_elimination(team):
    a = regular(*team)
    x = fs.to_numpy(linalg.inv(a))
    assert_small(wide(a) @ x - np.eye(team[0]), a, x)
    b = a[..., :2] + a[..., 1:3]
    x = fs.to_numpy(linalg.solve(a, b))
    assert_small((wide(a) @ x - b).mT, a, x)
    found, expected = fs.to_numpy(linalg.slogdet(a)), np.linalg.slogdet(wide(a))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-2)

    a[-1, -1] = a[-1, 0]
    assert fs.to_numpy(linalg.slogdet(a).sign)[-1] == 0
    with pytest.raises(linalg.LinAlgError, match="Singular matrix"):
        linalg.inv(a)
    a[0, 0, 0] = np.nan
    assert np.isnan(fs.to_numpy(linalg.inv(a[:1]))).all()


def test_replay(team):
    a, replayed = well_conditioned((2, team[0], team[0]), team[1]), fs.jit(linalg.inv)
    for scale in 1, 2, 3:
        assert_close(replayed(fs.asarray(scale * a)), np.linalg.inv(scale * a))
    with pytest.raises(linalg.LinAlgError, match="Singular"):
        replayed(fs.asarray(0 * a))


def test_a_determinant_overflows_only_if_it_must(team):
    n, dtype = team
    large, diagonal = np.finfo(dtype).max / 4, np.ones((3, n), dtype)
    diagonal[:, :3] = [large, -16, 1 / large], [1 / large, 1 / large, large], [large, large, 1]
    found = fs.to_numpy(linalg.det(diagonal[..., None] * np.eye(n, dtype=dtype)))
    np.testing.assert_allclose(found, [-16, 1 / large, np.inf], rtol=1e-6)


def test_cholesky(team):
    n, dtype = team
    grades = np.logspace(-12, 12, n)
    a = positive_definite((2, n, n), dtype)
    graded = np.where(np.tri(n), a * grades * grades[:, None], np.nan).astype(dtype)
    factor = fs.to_numpy(linalg.cholesky(graded)) / grades[:, None]
    assert_close(factor.astype(dtype), np.linalg.cholesky(a))
    for a[1, -1, -1] in 0, np.nan:
        with pytest.raises(linalg.LinAlgError, match="not positive definite"):
            linalg.cholesky(a)


def test_qr(team):
    a = hard(*team)[..., :-1]
    q, r = fs.to_numpy(linalg.qr(a, "complete"))
    assert_small((wide(q) @ r - a).mT, a)
    assert_orthonormal(q)
    assert_close(r[0], np.linalg.qr(a[0], "complete").R)


def test_eigh(team):
    a = hard(*team)
    a = a + adjoint(a)
    w, v = fs.to_numpy(linalg.eigh(np.where(np.tri(team[0]), a, np.nan)))
    assert_small(wide(a) @ v - v * w[:, None], a)
    assert_orthonormal(v)
    assert (np.diff(w) >= 0).all()
    for a[1, -1, 0] in np.nan, np.inf:
        with pytest.raises(linalg.LinAlgError, match="did not converge"):
            linalg.eigh(a)


def test_svd(team):
    a = hard(*team)[:, :-1]
    u, s, vh = fs.to_numpy(linalg.svd(a))
    assert_small((wide(u) * s[:, None]) @ vh[:, :-1] - a, 3 * a)
    assert_orthonormal(u)
    assert_orthonormal(vh)
    assert (np.diff(s) <= 0).all() and (s >= 0).all()
    a[1, -1, 0] = np.inf
    with pytest.raises(linalg.LinAlgError, match="did not converge"):
        linalg.svd(a)


def test_eig(team):
    n, dtype = team
    a = np.delete(hard(n, dtype), [7, 8, 14], 0)  # balancing costs these their vectors, in LAPACK too
    w, v = fs.to_numpy(linalg.eig(a))
    assert_small(wide(a) @ v - v * w[:, None], 3 * a)
    assert_close(np.linalg.norm(v, axis=-2), np.ones_like(w.real))
    if a.dtype.kind == "f":
        assert (np.sort(w) == np.sort(w.conj())).all()
        assert not np.where(w.imag[:, None] == 0, v.imag, 0).any()

    grades = 2.0 ** np.linspace(-20, 20, n).round()
    unbalanced = fs.to_numpy(linalg.eig((a[:1] * grades / grades[:, None]).astype(dtype)).eigenvalues)
    assert abs(unbalanced.T - w[0]).min(0).max() < 1e3 * n * np.finfo(dtype).eps


def test_the_usual_singular_matrices_raise(device, monkeypatch):
    monkeypatch.setattr(lapack, "has_numpy", lambda a: False)
    for a in np.arange(1.0, 10).reshape(3, 3), np.arange(1.0, 17).reshape(4, 4):
        with pytest.raises(linalg.LinAlgError, match="Singular matrix"):
            linalg.inv(a)


def test_a_batch_of_small_matrices_is_one_launch(device):
    a = positive_definite((40, 4, 4), np.float32)
    x = fs.asarray(a)
    for name in "inv", "det", "cholesky", "eigvalsh":
        with fs.profile() as profile:
            fs.synchronize(found := getattr(linalg, name)(x))
        assert [launch.name for launch in profile.launches] == [name.replace("eigvalsh", "eigh")]
        assert not profile.transfers
        assert_close(found, getattr(np.linalg, name)(a))


def test_kernels_under_the_transforms(library_device):
    a = well_conditioned((40, 2, 2))
    check_derivatives(fs.vmap(linalg.inv), a)
    replayed = fs.jit(lambda x: linalg.inv(2 * x) + 1)
    for scale in 1, 2, 3:
        assert_close(replayed(fs.asarray(scale * a)), np.linalg.inv(2 * scale * a) + 1)
    a[17] = [[1, 2], [3, 6]]
    with pytest.raises(linalg.LinAlgError, match="Singular"):
        replayed(fs.asarray(a))
    fs.synchronize()


def test_on_a_gpu_single_precision_needs_no_double_and_a_tiny_inverse_no_memory():
    cuda = pytest.importorskip("fusile._backends.cuda.toolchain", reason="NVRTC comes with the cuda extra")
    limits = dataclasses.replace(fs.device("cpu")._engine.limits, gpu=True, simt=True)
    toolchain, real, pair = cuda.CudaToolchain(90), np.dtype("float32"), np.dtype("complex64")
    a, w = (4, 4, real), (4, 1, real)

    def source(name, *results):
        variant, _ = factorizations.choose(limits, getattr(factorizations, name), 1, [a, *results], 1)
        return toolchain.translate(factorizations.build(variant))

    assert ".local" not in toolchain.assembly(source("inv", a))
    for case in ("det", (1, 1, real)), ("eigh", w, a), ("svd", a, w, a), ("eig", (4, 1, pair), (4, 4, pair)):
        assert "double" not in source(*case)


def test_on_the_cpu_numpy_has_the_last_word():
    a = positive_definite((40, 4, 4), np.float32)
    assert_close(linalg.eigh(fs.asarray(a, device="cpu")).eigenvectors, np.linalg.eigh(a).eigenvectors)
    a[3, -1, -1] = np.nan
    try:
        expected = np.linalg.cholesky(a)
    except linalg.LinAlgError:
        pytest.skip("this LAPACK does not pass a NaN on")
    assert_close(linalg.cholesky(fs.asarray(a, device="cpu")), expected)
