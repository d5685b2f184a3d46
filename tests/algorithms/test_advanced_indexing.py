"""Reads and writes through integer arrays and masks give NumPy's results."""

import sys

import numpy as np
import pytest
from samples import DTYPES, check_gradient, same, sample
from thinning import thin

import fusile as fs
from fusile._numpy.indexing import scatter

X = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)
A, B = np.array([3, 0, -1, 0]), np.array([[1], [-2], [1]])
ALL = slice(None)
INDICES = [
    (A,),
    (ALL, A),
    (..., B),
    (A, B),
    (A, ALL, B),
    (ALL, A, B),
    (ALL, A, ..., B),
    (ALL, A, None, B),
    (1, ALL, A),
    (ALL, 2, A),
    (slice(None, None, -2), A, slice(4, 0, -1)),
    (None, A, None),
    (A, A, A),
    (np.array(2),),
    (np.array(2), np.array(-1), 3),
    (np.array([], np.int64),),
    (ALL, slice(0), A),
    (A.astype(np.int8), abs(B).astype(np.uint64)),
    (X > 50,),
    (X < 0,),
    (X[:, :, 0] % 4 == 0,),
    (ALL, X[0] % 4 == 0),
    (slice(1, 3), X[0, :, 0] > 7, slice(None, None, -1)),
    (X[:, 0, 0] > 40, ALL, np.array([5, 0])),
    (X[:, :, 0] == 36, B),
    (1, ALL, X[0, 0] > 2),
    (np.array(True),),
    (ALL, np.array(False)),
    (A, np.array(True), 1),
]


def on_device(index):
    return tuple(fs.asarray(part) if isinstance(part, np.ndarray) else part for part in index)


@pytest.mark.parametrize("number", range(len(INDICES)))
def test_reads_and_writes(device, number):
    thin(device, keep=number % 5 == 0)
    index = INDICES[number]
    values = -np.arange(X[index].size, dtype=X.dtype).reshape(X[index].shape)
    for given in index, on_device(index):
        x, expected = fs.asarray(X), X.copy()
        same(x[given], X[index])
        for value in values, 7:
            x[given] = expected[index] = value
            same(x, expected)


def test_lists_tuples_and_bools(device):
    x = fs.asarray(X)
    for index in [1, 2], [], ([0, 1], (2, 3)), True, (..., False), [True, False, True, True], range(2):
        same(x[index], X[index])
    same(x[[fs.asarray(1), 0]], X[[1, 0]])


def test_views_as_source_and_target(device):
    x, expected = fs.asarray(X), X.copy()
    mask = X.T[::-1, :, 0] % 4 == 0
    same(x.T[::-1][fs.asarray(mask)], X.T[::-1][mask])
    x.T[::-1][fs.asarray(mask)] = fs.asarray(A)
    expected.T[::-1][mask] = A
    x[1:, ::2][fs.asarray(B), 1] += 1
    expected[1:, ::2][B, 1] += 1
    same(x, expected)


def test_a_target_may_be_its_own_index_and_value(device):
    expected = np.array([2, 0, 3, 1, 1])
    x = fs.asarray(expected)
    earlier = x[x]
    x[x] = x[::-1]
    same(earlier, expected[expected])
    expected[expected.copy()] = expected[::-1].copy()
    same(x, expected)


@pytest.mark.parametrize("size", [10, 1 << 21])
def test_the_last_write_wins(device, size):
    index = np.random.default_rng(0).integers(-10, 10, 50_000)
    x, expected = fs.zeros(size, fs.int32), np.zeros(size, np.int32)
    x[fs.asarray(index)] = fs.arange(index.size)
    expected[index] = np.arange(index.size)
    same(x, expected)


def test_a_gather_fuses_and_reads_nothing_back(device):
    x, index = fs.asarray(X[0, 0]), fs.asarray(A)
    with fs.profile() as p, fs.forbid_transfers():
        total = fs.exp(x[index + 1]).sum()
        fs.eval(total)
    assert len(p.launches) == 1
    assert float(total) == pytest.approx(np.exp(X[0, 0, A + 1]).sum())


def test_scalar_indices_and_masked_fills_read_nothing_back(device):
    x, expected = fs.asarray(X[0]), X[0].copy()
    with fs.forbid_transfers():
        x[x[:, 0].argmax()] += 1
        x[x > 20] = 0
        x[x[:, 0] < 3] = x[1]
    expected[4] += 1
    expected[expected > 20] = 0
    expected[expected[:, 0] < 3] = expected[1]
    same(x, expected)


def test_a_row_picked_by_a_device_scalar_is_a_view_or_refuses_the_write(device):
    x, expected = fs.asarray(X), X.copy()
    for array in (x, expected):
        row = array[array[:, 0, 0].argmax()]
        row += 1
        row[0] = 1
    same(x, expected)
    with fs.forbid_transfers(), pytest.raises(ValueError, match=r"x\[i, j\] rather than"):
        x[x[:, 0, 0].argmax()][0] = 1


def test_a_picked_row_follows_its_array_where_nothing_is_read_back(device):
    def eliminate(a):
        i, j = a[:, 0].argmax(), a[:, 0].argmin()
        pivot = a[i]
        pivot *= 2
        a[j] -= pivot
        a[:, 1] += 1
        return pivot + 0

    replayed = fs.jit(eliminate)
    for seed in range(3):
        host = np.random.default_rng(seed).normal(size=(4, 3))
        a, b = fs.asarray(host), fs.asarray(host)
        with fs.forbid_transfers():
            quiet = eliminate(a)
        expected = eliminate(host)
        for found, changed in (quiet, a), (replayed(b), b):
            same(found, expected)
            same(changed, host)


@pytest.mark.parametrize("bad", [5, -6, 1 << 32])
def test_a_bad_device_index_names_its_line(device, bad):
    x, index = fs.asarray(X), fs.asarray([0, bad])
    picked, line = x[:, index], sys._getframe().f_lineno
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 1 with size 5") as caught:
        fs.to_numpy(picked)
    assert isinstance(caught.value, fs.KernelError)
    assert (caught.value.filename, caught.value.lineno) == (__file__, line)
    with fs.profile() as p:
        same(x[:, index * 1 - index], X[:, [0, 0]])
        same(x[:, index * 1 - index], X[:, [0, 0]])
    assert len(p.compiles) <= 1


def test_a_bad_write_is_dropped_and_reported_once(device):
    x = fs.zeros(4)
    x[fs.asarray([1, 4, 1])] = fs.arange(3.0)
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        fs.synchronize()
    fs.synchronize()


def test_errors_on_the_line(device):
    x = fs.asarray(X)
    for index, message in [
        ([4], "index 4 is out of bounds for axis 0 with size 4"),
        ((0, ..., [-7]), "index -7 is out of bounds for axis 2"),
        ([0.5], "integers or booleans"),
        (fs.zeros(2), "integers or booleans"),
        (([0, 1], [0, 1, 2]), "do not broadcast"),
        (fs.ones(3, bool), "does not match"),
        ((A, A, A, A), "too many indices"),
    ]:
        with pytest.raises(IndexError, match=message):
            x[index]
    with pytest.raises(IndexError, match="size 0"):
        x[:0][fs.asarray([0])]
    with pytest.raises(ValueError, match="cannot broadcast"):
        x[x > 5] = fs.ones(3)
    with pytest.raises(ValueError, match="cannot write"):
        fs.broadcast_to(x, (2, 4, 5, 6))[[0]] = 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_moves_and_accumulates(device, dtype):
    thin(device, keep=dtype.char in "fbD")
    host, values, index = sample((7, 3), dtype), sample((6, 3), dtype, 1), np.array([0, 6, 0, -1, 2, 0])
    same(fs.asarray(host)[fs.asarray(index)], host[index])
    for name in ["add", "maximum", "multiply"] + ["bitwise_xor"] * (dtype.kind in "biu"):
        x, expected = fs.asarray(host), host.copy()
        scatter(name, x, fs.asarray(index), fs.asarray(values))
        getattr(np, name).at(expected, index, values)
        same(x, expected)


@pytest.mark.parametrize("name", ["subtract", "minimum", "divide"])
def test_updates_take_any_index(device, name):
    for index in (ALL, A, B), (slice(1, 3), 2), X > 100:
        x, expected = fs.asarray(X), X.copy()
        scatter(name, x, index, 2)
        getattr(np, name).at(expected, index, 2)
        same(x, expected)


def test_take_and_put(device):
    x, far = fs.asarray(X), np.array([[-9, 2], [7, 0]])
    same(fs.take(x, far), np.take(X, far))
    same(fs.take(x, 1, axis=-1), np.take(X, 1, axis=-1))
    for mode in "wrap", "clip":
        same(fs.take(x, fs.asarray(far), axis=1, mode=mode), np.take(X, far, axis=1, mode=mode))
    expected = X.copy()
    for target, reference in (x, expected), (x.T, expected.T):
        fs.put(target, far, [1, 2, 3])
        np.put(reference, far, [1, 2, 3])
    same(x, expected)
    with pytest.raises(TypeError, match="expected integers"):
        fs.take(x, [0.5])
    with pytest.raises(ValueError, match="mode must be"):
        fs.take(x, [0], mode="clamp")


def test_along_an_axis(device):
    x, expected, index = fs.asarray(X), X.copy(), sample((4, 7, 1), np.int64)
    same(fs.take_along_axis(x, fs.asarray(index), axis=1), np.take_along_axis(X, index, 1))
    fs.put_along_axis(x, fs.asarray(index), fs.arange(7)[:, None], 1)
    np.put_along_axis(expected, index, np.arange(7)[:, None], 1)
    same(x, expected)
    with pytest.raises(ValueError, match="as many axes"):
        fs.take_along_axis(x, A, axis=0)


def test_repeat(device):
    x = fs.asarray(X)
    same(fs.repeat(x, 2), np.repeat(X, 2))
    same(fs.repeat(x, 0, axis=1), np.repeat(X, 0, 1))
    for counts in [2, 0, 0, 3, 1], fs.asarray([2, 0, 0, 3, 1]):
        same(fs.repeat(x, counts, axis=1), np.repeat(X, [2, 0, 0, 3, 1], 1))
    with pytest.raises(ValueError, match="negative"):
        fs.repeat(x, fs.asarray([1, 1, -1, 1]), axis=0)


def written(index, name=None):
    def f(x, values):
        y = x * 2
        if name:
            scatter(name, y[::-1], fs.asarray(index), values)
        else:
            y[::-1][fs.asarray(index)] = values
        return y * y

    return f


def test_gradients(device):
    rng = np.random.default_rng(0)
    x, values = rng.normal(size=(4, 2)), rng.normal(size=(4, 2))
    check_gradient(lambda x: x.T[:, fs.asarray(A)] ** 2, x)
    check_gradient(lambda x: x[x > 0], x)
    check_gradient(written(A), x, values)
    check_gradient(written(A), x, values[0])
    check_gradient(written(x > 0), x, np.array(0.5))
    check_gradient(lambda x: fs.grad(lambda x: (x[fs.asarray(A)] ** 3).sum())(x), x)


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "maximum"])
def test_gradients_of_updates(device, name):
    rng = np.random.default_rng(1)
    check_gradient(written(A, name), rng.normal(size=4), np.array([0.0, 1.5, -0.7, 0.4]))


def test_a_gradient_uses_the_indices_as_they_were(device):
    def f(x):
        index = fs.asarray([0, 0, 2])
        picked = x[index]
        index[...] = 1
        return picked.sum()

    same(fs.grad(f)(fs.ones(3)), [2.0, 0.0, 1.0])
