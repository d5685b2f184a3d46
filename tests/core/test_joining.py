"""Parts that interleave, which a GPU joins within the kernel that reads them."""

import numpy as np
import pytest
from checks import assert_close, assert_same, launches, pair
from thinning import thin

import fusile as fs


def rotated(xp, x, cos, sin):
    a, b = x[..., :6], x[..., 6:]
    return xp.concat([a * cos - b * sin, a * sin + b * cos], axis=-1)


@pytest.mark.parametrize(
    "f",
    [
        rotated,
        lambda xp, x, cos, sin: xp.stack([x + 1, x[::-1], x * x], axis=-1) * 2,
        lambda xp, x, cos, sin: xp.stack([cos.T, sin.T > 0], axis=1).max(0),
        lambda xp, x, cos, sin: xp.concat([cos, sin, cos, -sin]),
    ],
)
def test_a_join_fuses_with_what_it_reads_and_what_reads_it(device, f):
    hosts, arrays = zip(pair((5, 33, 12)), pair((33, 6)), pair((33, 6), seed=1), strict=True)
    found = f(fs, *arrays)
    if device._engine.limits.simt:
        assert len(launches(found)) == 1
    assert_same(found, f(np, *hosts))


def test_a_join_is_an_array_of_its_own(device):
    (a, x), (b, y) = pair((7, 3)), pair((7, 3), "int8")
    joined, expected = fs.concat([x, y], axis=1), np.concatenate([a, b], axis=1)
    x += 1
    joined[2:, ::2] = expected[2:, ::2] = 5
    assert_same(joined[:, 2:5], expected[:, 2:5])
    assert_same(joined, expected)
    assert_same(x, a + 1)


def test_costly_parts_are_computed_once(device):
    _, x = pair((64, 32))
    with fs.profile() as profile:
        fs.synchronize(fs.concat([fs.tanh(x), fs.sin(x)], axis=1))
    assert [launch.name for launch in profile.launches] == ["tanh", "sin"]


def test_the_gradient_of_a_join(device):
    (a, x), (weights, w) = pair((9, 4)), pair((9, 4, 2))
    found = fs.grad(lambda x: (fs.stack([x * x, -x], axis=-1) * w).sum())(x)
    np.testing.assert_allclose(found, 2 * a * weights[..., 0] - weights[..., 1], atol=1e-6)


@pytest.mark.parametrize(
    ("shapes", "axis", "dtypes"),
    [
        ([(701, 100), (701, 156)], 1, ["float32"] * 2),
        ([(9001, 3), (9001, 1), (9001, 5)], 1, ["int16", "float32", "bool"]),
        ([(701, 8), (701, 64), (701, 24), (701, 4)], 1, ["float16"] * 4),
        ([(301, 5, 20), (301, 7, 20)], 1, ["complex64"] * 2),
        ([(31, 33, 2), (31, 33, 70)], 2, ["int8"] * 2),
    ],
)
def test_unequal_parts_are_one_kernel(device, shapes, axis, dtypes):
    thin(device, keep=len(shapes) > 2)

    def joined(xp, parts):
        return xp.concat([part[::-1] if n % 2 else part * part for n, part in enumerate(parts)], axis)

    hosts, arrays = zip(*map(pair, shapes, dtypes), strict=True)
    with fs.profile() as profile:
        fs.synchronize(found := joined(fs, arrays) + 1)
    assert len(profile.launches) == 1 or not device._engine.limits.simt
    assert_close(found, joined(np, hosts) + 1, 1e-6)


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, j, x, y: j.max(1),
        lambda xp, j, x, y: j.T + 1,
        lambda xp, j, x, y: j[:, 1:] - j[:, :-1],
        lambda xp, j, x, y: j + xp.arange(j.size, dtype=j.dtype).reshape(j.shape[::-1]).copy().T,
        lambda xp, j, x, y: xp.concat([j, x.max(1, keepdims=True), xp.broadcast_to(y[0], y.shape)], 1),
        lambda xp, j, x, y: j.reshape(-1, 2, 50) * y[0, :2, None],
    ],
)
def test_what_reads_a_join_of_unequal_parts(device, f):
    (a, x), (b, y) = pair((701, 36)), pair((701, 64))
    assert_same(f(fs, fs.concat([x, -y], 1), x, y), f(np, np.concatenate([a, -b], 1), a, b))


def test_unequal_parts_that_are_written(device):
    (a, x), (b, y) = pair((701, 100)), pair((701, 8))
    joined, expected = fs.concat([x, y], 1), np.concatenate([a, b], 1)
    x[...] = fs.concat([x[:, 36:], x[:, :36]], 1)
    assert_same(joined, expected)
    assert_same(x, np.roll(a, -36, 1))


def test_unequal_parts_under_transforms(device):
    thin(device)
    (a, x), (b, y) = pair((2, 701, 36)), pair((701, 64))
    expected = np.concatenate([a, np.stack([b, b])], 2)
    assert_same(fs.vmap(lambda x: fs.concat([x, y], 1))(x), expected)
    assert_same(fs.grad(fs.checkpoint(lambda y: (fs.concat([x[0], y], 1) ** 2).sum()))(y), 2 * b)
    twice = fs.jit(lambda x, y: fs.concat([x, y], 1) * 2)
    for rows in (701, 700, 699, 699):
        assert_same(twice(x[0, :rows], y[:rows]), expected[0, :rows] * 2)
