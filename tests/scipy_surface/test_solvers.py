"""`fs.scipy.sparse.linalg` beside SciPy, and its derivatives beside those of dense solves."""

import numpy as np
import pytest
from thinning import cpu_only, thin

import fusile as fs
from fusile.scipy import sparse
from fusile.scipy.sparse import linalg

theirs = pytest.importorskip("scipy.sparse.linalg")

N = 40
rng = np.random.default_rng(0)
GENERAL = rng.standard_normal((N, N)) * (rng.random((N, N)) < 0.1) + np.diag(np.linspace(4, 9, N))
SYMMETRIC = (GENERAL + GENERAL.T) / 2
JACOBI = np.diag(1 / np.diag(GENERAL))
B, W = rng.standard_normal((2, N))

MATRICES = {"cg": SYMMETRIC, "gmres": GENERAL}
#: Cycles of up to 7 steps share their kernels.
SOLVERS = {"cg": linalg.cg, "gmres": lambda *args, **options: linalg.gmres(*args, restart=7, **options)}

each_solver = pytest.mark.parametrize("name", SOLVERS)


def assert_close(found, expected, tolerance=1e-8):
    np.testing.assert_allclose(np.asarray(found), expected, tolerance, tolerance, strict=True)


@each_solver
@pytest.mark.parametrize(
    "options", [{}, {"rtol": 1e-12}, {"maxiter": 1}, {"rtol": 0, "atol": 1e-2}, {"x0": W, "M": JACOBI}]
)
def test_solvers_take_scipys_steps(device, name, options):
    thin(device, keep=name == "cg" and not options)
    extra = {"restart": 7, "callback_type": "pr_norm"} if name == "gmres" else {}
    ours, expected, a = [], [], sparse.csr_array(MATRICES[name])
    x, info = getattr(linalg, name)(a, B, callback=ours.append, **options, **extra)
    y, status = getattr(theirs, name)(
        a.to_scipy(), B, callback=lambda x: expected.append(x.copy()), **options, **extra
    )
    assert type(info) is int and info == status
    assert_close(x, y, 1e-11)
    assert_close(fs.to_numpy(ours), np.array(expected), 1e-11)
    assert np.array_equal(SOLVERS[name](a, B, **options)[0], x)


@each_solver
def test_complex_single_precision(device, name):
    cpu_only(device, keep=name == "cg")
    turn = np.exp(1j * W)
    a, b = (MATRICES[name] * np.outer(turn, turn.conj())).astype(np.complex64), B.astype(np.float32)
    x, info = getattr(linalg, name)(sparse.coo_array(a), b[:, None])
    slope = fs.grad(lambda b: getattr(linalg, name)(sparse.coo_array(a), b)[0].real @ W)(fs.asarray(b + 0j))
    assert info == 0
    assert_close(x, np.linalg.solve(a, b), 1e-4)
    assert np.allclose(slope, np.linalg.solve(a.T, W), atol=1e-4)


@each_solver
def test_degenerate_systems(device, name):
    thin(device)
    solve, a = SOLVERS[name], sparse.csr_array(MATRICES[name])
    x, info = solve(a, np.zeros(N), x0=W)
    assert info == 0 and not np.asarray(x).any()
    x, info = solve(sparse.eye_array(N) * 2, B, rtol=1e-14)
    assert info == 0 and np.allclose(x, B / 2)
    x, info = solve(a, B * np.nan)
    assert info == 10 * N and np.isnan(np.asarray(x)).all()


@each_solver
def test_gradients_solve_the_adjoint_system(device, name):
    thin(device)
    dense = MATRICES[name]
    x, adjoint = np.linalg.solve(dense, B), np.linalg.solve(dense.T, W)
    of_a, of_b = fs.grad(lambda a, b: SOLVERS[name](a, b, rtol=1e-12, M=JACOBI)[0] @ W, (0, 1))(
        sparse.csr_array(dense), fs.asarray(B)
    )
    assert_close(of_b, adjoint)
    assert_close(of_a.data, -np.outer(adjoint, x)[dense != 0])


@each_solver
def test_an_operators_variables_have_derivatives_of_any_order(device, name):
    thin(device)
    a = sparse.csr_array(MATRICES[name])

    def loss(shift):
        shifted = linalg.LinearOperator((N, N), lambda v: a @ v + shift * v)
        x, _ = SOLVERS[name](shifted, B, rtol=1e-12)
        shift = 100.0  # the backward pass must not see this
        return x @ W

    inverse = np.linalg.inv(MATRICES[name] + np.eye(N))
    assert_close(fs.grad(loss)(1.0), -W @ inverse @ inverse @ B)
    assert_close(fs.grad(fs.grad(loss))(1.0), 2 * W @ inverse @ inverse @ inverse @ B)


def test_a_derivative_that_does_not_converge_raises(device):
    thin(device)
    a, x = sparse.csr_array(SYMMETRIC), np.linalg.solve(SYMMETRIC, B)
    with pytest.raises(np.linalg.LinAlgError, match="cg: the system for the derivative did not converge"):
        fs.synchronize(fs.grad(lambda b: linalg.cg(a, b, x, maxiter=2)[0] @ W)(fs.asarray(B)))


@each_solver
def test_members_of_a_batch_end_at_their_own_steps(device, name):
    cpu_only(device, keep=name == "cg")
    shifts, bs = np.array([0.0, 300.0, 1.0]), np.stack([B, W, 0 * B])
    a = sparse.csr_array(MATRICES[name])

    def solve(shift, b):
        return SOLVERS[name](a + shift * sparse.eye_array(N), b)

    xs, infos = fs.vmap(solve)(shifts, bs)
    slopes = fs.grad(lambda s: (fs.vmap(solve)(s, bs)[0] @ W).sum())(fs.asarray(shifts))
    assert infos.tolist() == [0, 0, 0]
    for x, slope, shift, b in zip(xs, slopes, shifts, bs, strict=True):
        assert_close(x, np.asarray(solve(shift, b)[0]), 1e-12)
        assert_close(slope, -W @ np.linalg.solve(MATRICES[name] + shift * np.eye(N), np.asarray(x)), 1e-4)


@each_solver
@pytest.mark.filterwarnings("error")
def test_a_replay_gives_the_plain_solution(device, name):
    thin(device)
    replayed = fs.jit(SOLVERS[name])
    for scale, b in (1, B), (2, W), (3, B):
        a = sparse.csr_array(scale * MATRICES[name])
        x, info = replayed(a, fs.asarray(b))
        assert info == 0
        assert_close(x, np.asarray(SOLVERS[name](a, b)[0]), 1e-13)
    assert replayed(a, fs.asarray(B), maxiter=1)[1] == 1
    with pytest.raises(RuntimeError, match=r"not allowed inside fs\.jit"):
        replayed(a, fs.asarray(B), callback=lambda x: None)


def test_operators_combine_as_matrices_do(device):
    cpu_only(device)

    class Twice(linalg.LinearOperator):
        def __init__(self):
            super().__init__(float, (N, N))

        def _matvec(self, x):
            return 2 * x

        _rmatvec = _matvec

    dense, x = GENERAL + 1j * JACOBI, np.stack([B, W], axis=1)
    a = linalg.aslinearoperator(sparse.csr_array(dense))
    found, expected = (a @ a.H - 3j * Twice()).T, (dense @ dense.conj().T - 6j * np.eye(N)).T
    assert (a.dtype, found.dtype, found.shape) == (complex, complex, (N, N))
    for ours, host in (
        (found @ x, expected @ x),
        (found.H(B), expected.conj().T @ B),
        (B @ found, B @ expected),
    ):
        assert_close(ours, host)
    assert_close(fs.tree.map(lambda x: 2 * x if isinstance(x, fs.Array) else x, a) @ B, 2 * dense @ B)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda xp: xp.cg(GENERAL[1:], B[1:]),
        lambda xp: xp.cg(GENERAL, B[1:]),
        lambda xp: xp.cg(GENERAL, B, B[1:]),
        lambda xp: xp.cg(GENERAL, B, atol=-1),
        lambda xp: xp.gmres(GENERAL, B, M=np.eye(3)),
        lambda xp: xp.gmres(GENERAL, B, callback_type="y"),
        lambda xp: xp.gmres("a", B),
        lambda xp: xp.LinearOperator((N, N), lambda v: v[1:], dtype=float) @ B,
        lambda xp: xp.LinearOperator((N, N), lambda v: v, dtype=float).rmatvec(B),
    ],
)
def test_mistakes_raise_what_scipy_raises(mistake):
    with pytest.raises((ValueError, TypeError, NotImplementedError)) as expected:
        mistake(theirs)
    with pytest.raises(expected.type):
        mistake(linalg)
