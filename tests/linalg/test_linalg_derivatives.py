"""Derivatives against finite differences. Functions of vectors are chosen not to depend on their phases."""

import numpy as np
import pytest
from linalg_rig import assert_close, check_derivatives, positive_definite, sample, well_conditioned

import fusile as fs
from fusile import linalg


def polar_factor(a):
    u, _, vh = linalg.svd(a, full_matrices=False)
    return u @ vh


def sine_of_hermitian(a):
    w, v = linalg.eigh(a)
    return (v * fs.sin(w)[..., None, :]) @ fs.conj(v).mT


def weighted_eigenvectors(a):
    w, v = linalg.eig(a)
    return (abs(v) * fs.sin(w)[..., None, :]).sum(-1)


SQUARE = {
    "solve": lambda a: linalg.solve(a, a[0, 0] ** 2),
    "inv": linalg.inv,
    "det": linalg.det,
    "slogdet": lambda a: sum(linalg.slogdet(a)),
    "cholesky": linalg.cholesky,
    "eigh": sine_of_hermitian,
    "eigvalsh": linalg.eigvalsh,
    "eig": weighted_eigenvectors,
}
RECTANGULAR = {
    "qr": lambda a: fs.concat([x.ravel() for x in linalg.qr(a)]),
    "svd": polar_factor,
    "svdvals": linalg.svdvals,
    "pinv": linalg.pinv,
}
kinds = pytest.mark.parametrize("dtype", [np.float64, np.complex128])


@kinds
@pytest.mark.parametrize("name", SQUARE)
def test_square(library_device, name, dtype):
    make = positive_definite if name == "cholesky" else well_conditioned
    check_derivatives(SQUARE[name], make((2, 3, 3), dtype))


@pytest.mark.parametrize(("shape", "dtype"), [((3, 2), np.complex128), ((2, 3), np.float64)])
@pytest.mark.parametrize("name", RECTANGULAR)
def test_rectangular(library_device, name, shape, dtype):
    check_derivatives(RECTANGULAR[name], sample(shape, dtype))


@pytest.mark.parametrize("order", ["fro", "nuc", 1, 2])
def test_norms(library_device, order):
    check_derivatives(lambda a: linalg.norm(a, order), sample((3, 2)))


def test_forward_mode_and_second_order(device):
    a = well_conditioned((3, 3))
    check_derivatives(linalg.inv, a, forward=True)
    check_derivatives(fs.grad(lambda x: linalg.slogdet(x).logabsdet), a)


def test_determinant_of_a_singular_matrix(library_device):
    assert_close(fs.grad(linalg.det)(fs.asarray([[1.0, 2.0], [2.0, 4.0]])), [[4.0, -2.0], [-2.0, 1.0]])


def test_degenerate_points_that_have_a_derivative(library_device):
    assert_close(fs.grad(lambda a: linalg.eigh(a).eigenvalues.sum())(fs.eye(3)), np.eye(3))
    assert_close(fs.grad(lambda a: linalg.pinv(a).sum())(fs.eye(3)), -np.ones((3, 3)))
    assert_close(fs.grad(linalg.norm)(fs.zeros(3)), np.zeros(3))


@pytest.mark.parametrize("factorize", [linalg.svd, lambda a: linalg.qr(a, "complete")])
def test_a_completed_basis_has_no_derivative(library_device, factorize):
    with pytest.raises(ValueError, match="arbitrary"):
        fs.grad(lambda a: factorize(a)[0].sum())(fs.asarray(sample((3, 2))))
