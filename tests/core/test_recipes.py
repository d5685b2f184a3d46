"""The warm path runs no Python, and a recipe does what its function would."""

import gc
import inspect
import pickle
import sys
import weakref

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from fusile._core.recipes import repeatable


def frames_of(work):
    """The Python functions of Fusile that it calls when warm. A lane's fence is due every so often."""
    seen = []
    for _ in range(6):
        names = []
        sys.setprofile(lambda frame, event, _, names=names: event == "call" and names.append(frame.f_code))
        try:
            work()
        finally:
            sys.setprofile(None)
        fs.synchronize()
        seen.append([code.co_name for code in names if "fusile" in code.co_filename])
    return min(seen, key=len)


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [fs.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def test_warm_operations_run_no_python(device):
    x, w, u = arrays((24, 40), (40, 32), (8, 8))

    def work():
        y = fs.where(x > 0, fs.exp(x) ** 2, x[:, :1] * x[0]).reshape(4, -1, 40)
        u[1:-1, 0] = u[2:, 1] + u[0, 0]
        u[2] *= 0.5
        u[3, 3] = y.sum() + y.mean(1).max() + x[0] @ x[1]

    assert frames_of(work) == []
    if device.name == "cpu":
        assert frames_of(lambda: float(u[1, 2] * 2) + bool((x @ w).T[0, 0] > 0)) == []


def test_the_python_of_a_gradient_does_not_grow_with_the_operations(device):
    (x, w) = arrays((8, 12), (12, 12))

    def gradient(depth):
        def loss(w):
            y = x
            for _ in range(depth):
                y = nn.softmax(nn.gelu(y @ w))
            return y.max(1).mean()

        return lambda: fs.eval(fs.grad(loss)(w))

    assert len(frames_of(gradient(5))) <= len(frames_of(gradient(2))) + 3 * 8


def mixed(x, w, scale, *, axis):
    y = fs.tanh(x @ w.T) * scale
    return (y - y.mean(axis, keepdims=True)).T / x.shape[0]


repeated_mixed = repeatable(mixed)


@pytest.mark.parametrize("rows", [1, 3, 20, 24, 36])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::-1, 1:-1], lambda x: x.T.copy().T], ids=range(3))
def test_a_recipe_gives_the_values_and_gradients_of_its_function(device, rows, view):
    x, w = arrays((rows, 22), (18, 22))

    def through(function):
        def loss(x, w):
            return (function(view(x), w[:, : view(x).shape[1]], 0.5, axis=1) ** 3).sum()

        return fs.to_numpy(fs.value_and_grad(loss, (0, 1))(x, w))

    for found, expected in zip(*map(fs.tree.leaves, map(through, (repeated_mixed, mixed))), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_a_function_is_rehearsed_twice_for_many_lengths(device):
    calls = []
    f = repeatable(lambda x: calls.append(0) or (x - x.mean(0)).sum(1) / x.shape[0])
    for n in range(20, 60):
        assert f(fs.ones((n, 3))).shape == (n,)
    assert len(calls) == 2


def test_arguments_that_compare_equal_are_told_apart(device):
    f, x = repeatable(lambda x, k: x * k), fs.ones(2, fs.int32)
    assert [f(x, k).dtype for k in (1, 1.0, True)] == [
        (np.ones(2, np.int32) * k).dtype for k in (1, 1.0, True)
    ]
    assert [np.signbit(fs.to_numpy(f(x.astype(fs.float32), k)))[0] for k in (0.0, -0.0)] == [False, True]


def test_results_are_views_and_copies_as_the_function_made_them(device):
    f = repeatable(lambda x: (x, x.T, x.copy(), (y := x + 1), y[0], x.sum()))
    for _ in range(2):
        x = fs.zeros((2, 3), fs.float32)
        same, turned, copy, new, row, total = f(x)
        x[0, 1], row[2], kept = 5, 7, total
        total += 1
        assert same is x and turned[1, 0] == 5 and copy[0, 1] == 0 and new[0].tolist() == [1, 1, 7]
        assert (kept, total) == (0, 1)


def test_a_function_that_writes_or_reads_a_value_runs_once_for_each_call(device):
    @repeatable
    def bump(x):
        x += 1
        return x * float(x[0])

    x = fs.zeros(2, fs.float32)
    assert [bump(x).tolist() for _ in range(3)] == [[1, 1], [4, 4], [9, 9]]


def test_a_repeated_scatter_keeps_the_order_of_reads_and_writes(device):
    host = np.arange(24, dtype=np.float32).reshape(2, 4, 3)
    z = fs.asarray(host + 0j)
    x, real, place = fs.asarray(host), z.real, fs.asarray([2])
    for step in range(3):
        before, expected = x * 2, host * 2
        x[..., place - step, :] = x[:, :1] + x[..., place, :]
        host[..., [2 - step], :] = host[:, :1] + host[..., [2], :]
        z[:, place] = z[:, :1]
        np.testing.assert_array_equal(before, expected)
        np.testing.assert_array_equal(x, host)
    assert real[:, 2].tolist() == [[0, 1, 2], [12, 13, 14]]


def test_each_line_of_a_repeated_gather_names_itself(device):
    x, bad = fs.zeros(3), fs.asarray([7])
    lines = []
    for pick in 2 * [
        lambda: x[bad],
        lambda: x[bad],
    ]:
        with pytest.raises(IndexError) as caught:
            pick().tolist()
        lines.append(caught.value.lineno - pick.__code__.co_firstlineno)
    assert lines == [0] * 4


def test_an_operand_that_is_written_later_keeps_its_value_for_the_gradient(device):
    def loss(w):
        x = fs.asarray(np.float32([1, 2, 3]))
        y = x @ w
        x[:] = 0
        return y

    for _ in range(2):
        assert fs.grad(loss)(fs.ones(3, fs.float32)).tolist() == [1, 2, 3]


def test_a_recipe_keeps_no_array_alive(device):
    f, (x,) = repeatable(lambda x: (x * 2).sum(0)), arrays((5, 7))
    node = weakref.ref(x._value)
    fs.synchronize(fs.grad(lambda x: f(x).sum())(x), f(x))
    del x
    gc.collect()
    assert node() is None


def test_equal_strings_share_a_recipe():
    calls = []
    f = repeatable(lambda x, how: calls.append(0) or getattr(x, how)())
    found = [float(f(fs.ones(4), "".join(letters))) for letters in 3 * ["sum", "max"]]
    assert found == 3 * [4, 1] and len(calls) == 2


def test_a_class_that_can_change_gets_no_recipe():
    class Settings:
        dtype = None

    for Settings.dtype in map(np.dtype, "fi"):
        assert fs.zeros_like(fs.ones(2), Settings).dtype == Settings.dtype


def test_a_repeated_function_warns_at_every_call(device):
    x, z, place = fs.zeros(3, fs.float32), fs.asarray(np.complex64([2 + 1j])), fs.asarray([1])
    narrowed = repeatable(lambda z: z.astype(fs.float32))
    for work in 2 * [lambda: x.__setitem__(place, z), lambda: narrowed(z)]:
        with pytest.warns(np.exceptions.ComplexWarning) as caught:
            work()
        assert [each.filename for each in caught] == [__file__]
    assert x.tolist() == [0, 2, 0]


def test_a_function_with_a_way_in_c_is_inspected_and_pickled_like_any_other():
    assert inspect.getfullargspec(fs.tril)[:4] == (["x", "k"], None, None, (0,))
    methods = [method for method in vars(fs.Array).values() if type(method) is type(fs.tril)]
    assert len(methods) > 40 and pickle.loads(pickle.dumps(methods)) == methods
    assert pickle.loads(pickle.dumps(fs.arange(3).__getitem__))(2) == 2


def test_a_huge_number_of_axes_does_not_overflow_the_stack():
    with pytest.raises(ValueError):
        fs.ones((2, 3))[(None,) * 2_000_000] + fs.ones(2)
