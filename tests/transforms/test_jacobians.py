"""Jacobians, Hessians and rules for tangents, against finite differences and closed forms."""

import numpy as np
import pytest
from checks import assert_close, draw
from differences import central_difference
from thinning import thin

import fusile as fs

pytestmark = pytest.mark.usefixtures("device")

BOTH = pytest.mark.parametrize("jacobian", [fs.jacrev, fs.jacfwd])


def numeric(f, x):
    units = np.eye(x.size).reshape(x.size, *x.shape)
    columns = np.stack([central_difference(f, [np.float64(x)], [unit]) for unit in units], -1)
    return np.float32(columns.reshape(*columns.shape[:-1], *x.shape))


@BOTH
def test_blocks_follow_the_result_and_then_the_arguments(device, jacobian):
    thin(device)
    w, x = draw((2, 3)), draw(3)

    def f(xp, w, x):
        y = xp.tanh(w @ x)
        return {"y": y, "again": y, "sum": xp.cumsum(x * x)[::-1].sum()}

    found, aux = jacobian(lambda p, x: (f(fs, p["w"], x), "aux"), (0, 1), has_aux=True)({"w": w, "n": 3}, x)
    assert aux == "aux"
    for key, (in_tree, in_x) in found.items():
        assert in_tree["n"] is None
        assert_close(in_tree["w"], numeric(lambda w, key=key: f(np, w, x)[key], w), 1e-4)
        assert_close(in_x, numeric(lambda x, key=key: f(np, w, x)[key], x), 1e-4)


@BOTH
def test_the_function_runs_once_and_may_use_vmap(device, jacobian):
    thin(device)
    x, rng = draw((2, 3)), fs.random.default_rng(0)
    noise = []

    def f(x):
        noise.append(rng.random(3, fs.float32))
        return fs.vmap(lambda row: row * noise[0] * row[0])(x)

    found = jacobian(f)(x)
    (drawn,) = fs.to_numpy(noise)
    assert_close(found, numeric(lambda x: x * drawn * x[:, :1], x), 1e-4)


@BOTH
def test_a_tied_array_has_one_block(jacobian):
    x = fs.asarray([1.0, 2.0], fs.float32)
    for block in jacobian(lambda pair: pair[0] * pair[1])((x, x)):
        assert block.tolist() == [[2, 0], [0, 4]]


def test_the_hessian_of_a_pair_energy():
    def energy(xp, points):
        squares = ((points[:, None] - points) ** 2).sum(-1)
        return xp.exp(-squares).sum()

    def slope(points):
        apart = points[:, None] - points
        return (-4 * apart * np.exp(-(apart**2).sum(-1))[..., None]).sum(1)

    points = draw((4, 2))
    hessian = fs.jit(fs.hessian(lambda points: energy(fs, points)))
    for factor in 1, 0.5, 0.25:
        assert_close(hessian(fs.asarray(points * factor)), numeric(slope, points * factor), 1e-4)
    assert fs.vmap(fs.hessian(lambda x: x**3))(fs.asarray([1.0, 2.0], fs.float32)).tolist() == [6, 12]


def test_a_holomorphic_function():
    z = np.complex64([1 + 2j, -0.5j])
    for jacobian in fs.jacfwd, fs.jacrev:
        np.testing.assert_allclose(jacobian(fs.sin, holomorphic=True)(z), np.diag(np.cos(z)), rtol=1e-5)
    found = fs.hessian(lambda z: (z * z * z).sum(), holomorphic=True)(z)
    np.testing.assert_allclose(found, np.diag(6 * z), rtol=1e-5)
    with pytest.raises(TypeError, match="must be complex"):
        fs.jacrev(fs.abs, holomorphic=True)(z)


def test_other_complex_functions_are_refused():
    with pytest.raises(TypeError, match="jacfwd: complex64 has no real basis"):
        fs.jacfwd(fs.sin)(fs.ones(2, fs.complex64))


@fs.custom_jvp
def rounded_square(x, factor):
    return fs.rint(x * x) * factor


@rounded_square.defjvp
def _(primals, tangents):
    (x, factor), (dx, dfactor) = primals, tangents
    return rounded_square(x, factor), 2 * x * factor * dx + x * x * dfactor


def test_a_rule_for_the_tangent_serves_every_derivative():
    x, factor = fs.asarray([1.5, 3.0], fs.float32), fs.asarray(2.0, fs.float32)
    assert fs.jvp(rounded_square, (x, factor), (x, None))[1].tolist() == [9, 36]
    slopes = fs.grad(lambda *args: rounded_square(*args).sum(), (0, 1))(x, factor)
    assert [g.tolist() for g in slopes] == [[6, 12], 11.25]
    assert fs.vmap(fs.grad(fs.grad(lambda x: rounded_square(x, 2.0))))(x).tolist() == [4, 4]
