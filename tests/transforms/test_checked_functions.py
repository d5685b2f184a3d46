"""Functions that look at their data on the host where they can, and on the device under the transforms."""

import numpy as np
import pytest
from thinning import cpu_only

import fusile as fs

VALUES = np.array([[0.5, 2.0, 1.0, 3.5], [4.0, 4.0, 4.0, 4.0], [3.0, 0.25, 9.0, 1.0]])
LABELS = np.array([[0, 2, 2, 1], [1, 1, 1, 1], [2, 0, 1, 0]])

#: Each takes NumPy or Fusile, and a row of each of those.
CALLS = {
    "bincount": lambda xp, x, n: (xp.bincount(n, minlength=3), xp.bincount(n, x, 5)),
    "histogram": lambda xp, x, n: (
        xp.histogram(x, 3),
        xp.histogram(n, 2, weights=x),
        xp.histogram(x, xp.sort(x)),
        xp.histogram(x, [0, 1, 5], density=True),
        xp.histogram(x, 4, (0, x.max())),
        xp.histogram2d(x, n, 2),
    ),
    "digitize": lambda xp, x, n: xp.digitize(x, xp.sort(x) * (n[0] - 0.5)),
    "nanargmax": lambda xp, x, n: xp.nanargmax(xp.where(n == 0, np.nan, x)),
    "indices": lambda xp, x, n: (
        xp.choose(n, [x, 2 * x, 0.0]),
        xp.unravel_index(n, (2, 2)),
        xp.ravel_multi_index([n, n], (3, 3)),
    ),
    "insert": lambda xp, x, n: (xp.insert(x, n - 2, -x), xp.insert(x.reshape(2, 2), n[0], x[:2], 1)),
    "roll": lambda xp, x, n: (xp.roll(x, -n[0]), xp.roll(x.reshape(2, 2), n[:2], (0, 1))),
    "checked": lambda xp, x, n: (
        xp.geomspace(1, x[0], 3),
        xp.cov(x, fweights=n + 1, aweights=x),
        xp.asarray_chkfinite(x),
    ),
}


def assert_like(found, expected):
    for a, b in zip(fs.tree.leaves(fs.to_numpy(found)), fs.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, 1e-12, 1e-12, strict=True)


@pytest.mark.parametrize("name", CALLS)
def test_under_vmap_and_jit(device, name):
    cpu_only(device, keep=name in ("bincount", "nanargmax"))
    call, (values, labels) = CALLS[name], fs.to_device((VALUES, LABELS), device)
    rows = [call(np, x, n) for x, n in zip(VALUES, LABELS, strict=True)]
    mapped = fs.vmap(lambda x, n: call(fs, x, n))
    assert_like(mapped(values, labels), fs.tree.map(lambda *each: np.stack(each), *rows))
    if name in ("bincount", "nanargmax", "digitize"):
        assert_like(fs.jit(lambda x, n: call(fs, x, n))(values[0], labels[0]), rows[0])


def test_insert_counts_from_the_end_with_positions_too_narrow_for_the_length(device):
    cpu_only(device)
    x, positions = np.arange(300.0), np.int8([-1, 3, -128])
    for insert in (fs.insert, fs.jit(fs.insert)):
        assert_like(insert(*fs.to_device((x, positions), device), 7), np.insert(x, [-1, 3, -128], 7))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda n: fs.bincount(n, minlength=2), "from 0 to minlength - 1, 1"),
        (lambda n: fs.bincount(n - 1, minlength=3), "from 0 to minlength - 1, 2"),
        (lambda n: fs.nanargmin(fs.where(n == 1, np.nan, 0)), "nothing but NaN"),
        (lambda n: fs.histogram(n, n)[0], "never decreases"),
        (lambda n: fs.histogram(1 / n)[0], "must be finite"),
        (lambda n: fs.digitize(1, n), "only increase or only decrease"),
        (lambda n: fs.choose(n, [1, 2]), "does not fit a size of 2"),
    ],
)
def test_bad_data_in_one_member_raise_when_the_result_is_read(device, f, message):
    cpu_only(device)
    result = fs.vmap(f)(fs.asarray(LABELS))
    with pytest.raises(ValueError, match=message):
        result.tolist()


def test_answers_and_draws_for_each_member(device):
    cpu_only(device)
    values = fs.asarray(VALUES)
    assert fs.vmap(lambda x: fs.allclose(x, 4))(values).tolist() == [False, True, False]
    assert fs.vmap(lambda x: fs.array_equal(x, values[0]))(values).tolist() == [True, False, False]
    draw = fs.random.default_rng(0).multivariate_normal
    spread = fs.vmap(lambda x: draw(x, fs.diag(x), 4000).var(0))(values)
    np.testing.assert_allclose(fs.to_numpy(spread), VALUES, 0.15)
    with pytest.raises(TypeError, match="Pass minlength"):
        fs.vmap(fs.bincount)(fs.asarray(LABELS))
