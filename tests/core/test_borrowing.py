"""A few picks that NumPy makes on the CPU's memory behave as those that kernels make."""

import numpy as np
import pytest
from test_recipes import frames_of

import fusile as fs

GRID = np.arange(24.0).reshape(4, 6)
PICKS, MASK = np.array([3, 0, -1, 3]), GRID % 5 < 2

INDICES = {
    "list": lambda xp: ([2, -1, 2], slice(1, None, 2)),
    "array": lambda xp: (..., xp.asarray(PICKS, "i4")),
    "host": lambda xp: (PICKS, 1),
    "outer": lambda xp: (xp.asarray(PICKS)[:, None], xp.asarray(PICKS)[::-1]),
    "mask": lambda xp: xp.asarray(GRID) % 5 < 2,
    "rows": lambda xp: (xp.asarray(MASK)[:, 0], None),
    "nested": lambda xp: (xp.where(xp.asarray(PICKS) > 0), 2),
    "nothing": lambda xp: (xp.where(xp.asarray(PICKS) > 9), 2),
}


@pytest.fixture(autouse=True)
def on_cpu():
    with fs.default_device("cpu"):
        yield


@pytest.mark.parametrize("name", INDICES)
@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_picks_keep_the_order_of_their_lines(name, order):
    def program(xp):
        x, index = xp.asarray(GRID.copy())[order], INDICES[name](xp)
        copied, doubled, picked = x.copy(), x * 2, x[index]
        x[index] *= -3
        middle = x + 0
        xp.add.at(x, index, picked)
        xp.subtract.at(x, index, 0.5)
        last = x.copy()
        x[index] = 7
        return copied, doubled, picked, middle, last, x

    for got, want in zip(program(fs), program(np), strict=True):
        np.testing.assert_array_equal(np.asarray(got), want, strict=True)


def test_a_few_picks_parse_no_index():
    x = fs.asarray(GRID)

    def work():
        x[x > 3] = x[x > 3]
        fs.add.at(x[:, 0], [1, 1], x[[0, 2], 1])

    assert "_parse" not in frames_of(work)


def test_a_short_transform_is_that_of_a_launch():
    def split_step():
        return np.asarray(fs.fft.ifft(fs.fft.fft(fs.asarray(GRID).T[::-1] * 0.5j) + 1j))

    with fs.profile():
        launched = split_step()
    np.testing.assert_array_equal(split_step(), launched, strict=True)
    np.testing.assert_allclose(launched, np.fft.ifft(np.fft.fft(GRID.T[::-1] * 0.5j) + 1j), atol=1e-12)


def test_an_array_may_be_its_own_index_and_value():
    x = fs.asarray([1, 2, 3, 0])
    x[x] = x
    assert x.tolist() == [0, 1, 2, 3]
    x[[1, 2, 3]] = x[:3]
    assert x.tolist() == [0, 0, 1, 2]


def test_added_values_broadcast_against_a_matrix_of_indices():
    x = fs.zeros(4)
    fs.add.at(x, fs.asarray([[0, 1], [2, 3]]), fs.asarray([1.0, 2.0]))
    assert x.tolist() == [1, 2, 1, 2]


def test_a_bad_pick_raises_and_writes_nothing():
    x = fs.asarray([1.0, 2.0])
    for index in ([0, 2], [0, 2**64 - 1], np.uint64([0, 2**64 - 1])):
        with pytest.raises(IndexError):
            x[index] = 5.0
    with pytest.raises(ValueError, match="assignment: cannot broadcast"):
        x[[0, 1]] = fs.ones(3)
    with pytest.raises(ValueError, match="cannot write"):
        fs.broadcast_to(x, (2, 2))[[0]] = 5.0
    assert x.tolist() == [1, 2]


@pytest.mark.filterwarnings("error")
def test_an_overflow_does_not_warn():
    x = fs.asarray([1e308])
    fs.add.at(x, [0], 1e308)
    assert x.tolist() == [np.inf]
