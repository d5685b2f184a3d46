"""Equal parts that interleave, which a GPU joins within the kernel that reads them."""

import numpy as np
import pytest
from checks import assert_same, launches, pair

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
