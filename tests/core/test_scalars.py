"""Loops over single elements give NumPy's values, whether the host has the elements at hand or not."""

import operator
import threading
import weakref

import numpy as np
import pytest
from test_recipes import frames_of

import fusile as fs
from fusile._core import recipes
from fusile._sizes import cases

#: More uses than it takes for an op to get a kernel of its own.
OFTEN = 40


@pytest.fixture
def on_cpu():
    with fs.default_device("cpu"):
        yield


def checksum(xp, data):
    state = xp.asarray(np.uint16(0xFFFF))[()]
    for byte in data:
        state = state ^ byte
        for _ in range(3):
            state = (state >> 1) ^ 0xA001 if state & 1 else state >> 1
    return state


def insertion_sort(xp, data):
    for i in range(1, len(data)):
        while i and data[i - 1] > data[i]:
            data[i - 1], data[i] = data[i], data[i - 1]
            i -= 1
    return data


def chase(xp, data):
    """Its indices are elements, and NumPy's integers."""
    links, visits = data % len(data), xp.zeros(len(data), np.float32)
    here = links[np.int16(0)]
    for step in np.arange(OFTEN):
        visits[here] += np.float32(0.1) * True
        here = links[(here + step) % len(data)]
    return visits


@pytest.mark.parametrize("program", [checksum, insertion_sort, chase])
def test_a_loop_over_elements(device, program):
    length = 16 if device.name == "cpu" else 3  # elsewhere each path through the branches is a kernel
    data = np.random.default_rng(0).integers(0, 256, length, np.uint8)
    got = program(fs, fs.asarray(data))
    np.testing.assert_array_equal(np.asarray(got), program(np, data), strict=True)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "i1", "u4", "u8", "?"])
def test_an_op_on_elements_gives_the_bits_of_a_launch(on_cpu, dtype):
    host = np.random.default_rng(1).integers(0, 256, (2, 8 * OFTEN), np.uint8)
    a, b = (host < 128 if dtype == "?" else host.view(dtype))[:, :OFTEN]
    if dtype[0] == "f":
        a[-4:], b[-4:] = [np.inf, -0.0, np.nan, 1e-40], [np.inf, 0.0, 1.0, 3.0]
    x, y = fs.asarray(a), fs.asarray(b)
    for op in (operator.mul, operator.truediv, operator.lt, fs.maximum, lambda u, v: fs.tanh(u * 1.0)):
        whole = np.asarray(op(x, y))
        single = np.asarray(fs.array([op(u, v) for u, v in zip(x, y, strict=True)]))
        np.testing.assert_array_equal(single, whole, strict=True)
        np.testing.assert_array_equal(np.signbit(single[whole == 0]), np.signbit(whole[whole == 0]))


def test_a_warm_loop_over_elements_runs_no_python(on_cpu):
    a, small = fs.asarray(np.arange(1.0, 9)), fs.asarray(np.arange(8, dtype=np.uint8))

    def work():
        for i in range(OFTEN):
            k = (small[i % 8] >> 1) & np.uint8(3)
            a[k] = max(a[np.int64(1)], a[k] / 2) + fs.abs(a[0]) * (small[2] > i) * np.float64(0.5)

    assert frames_of(work) == []


def test_integers_beyond_a_dtype_compare_rightly_after_those_within_it(device):
    x = fs.asarray(np.int8([-128, 127]))
    for number in (100, 127, 128, 255, -100, -128, -129):
        assert (x < number).tolist() == [number > -128, number > 127]


def test_a_single_draw_stays_weak_under_operators_only(device):
    single, x = fs.random.default_rng(0).random(), fs.ones(2, fs.float32)
    assert (x * (1 - single * 2)).dtype == fs.float32
    assert (x * fs.sqrt(single)).dtype == (x * (single * np.float64(2))).dtype == fs.float64


@pytest.mark.parametrize("dtype", ["f8", "i2", "?"])
def test_short_vectors_are_copied_as_numpy_does(on_cpu, dtype):
    def shuffled(a):
        before = a.copy()
        a[0, 1:], a[:, 0] = a[0, :-1], a[::-1, 0]
        a[:, 2], a[1], a[::2, 1] = a[3], a[2, :1], True
        a[2] = before[:, 3]
        a[3, ::-1] = a[3]
        return a, before

    host = np.random.default_rng(2).integers(0, 3, (4, 4)).astype(dtype)
    np.testing.assert_array_equal(fs.to_numpy(shuffled(fs.asarray(host))), shuffled(host), strict=True)


def test_an_element_that_is_still_wanted_is_not_used_again(on_cpu):
    a = fs.asarray(np.arange(12.0).reshape(3, 4)).T[::-1]
    number, vector, shown, gone = float(a[0, 1]), a[0, 2] * a[0], a[1, -1].reshape(1), weakref.ref(a[0, 0])
    for _ in range(OFTEN):
        a[-1, 0] = a[-1, 0] + a[2, 0] * 2
    assert (number, vector.tolist(), shown.tolist(), gone()) == (7, [33, 77, 121], [10], None)
    assert a[3, 0] == 2 * OFTEN
    for index in ((4, 0), (0, -4), (2**70, 0)):
        with pytest.raises(IndexError, match="out of bounds"):
            a[index]
        with pytest.raises(IndexError, match="out of bounds"):
            a[index] = 1.0


def test_a_scalar_is_a_key(device):
    x = fs.asarray([1.0, 2.5, 2.5])
    assert ({x.argmax(): "best"}[1], {2.5: "top"}[x.max()], len(set(x))) == ("best", "top", 2)
    for array in (x, fs.asarray(1)):
        with pytest.raises(TypeError, match="unhashable"):
            hash(array)


def test_a_write_to_an_element_follows_its_readers_and_writers(on_cpu):
    a = fs.asarray(np.zeros(1 << 20))
    for step in range(1, 20):
        a += 1  # too large to have ended by the next line
        before, pending, launched = a[-1], a[-2:] * 1, a * 2
        fs.eval(launched)
        a[-1] = -1.0
        assert [before, pending[1], launched[-1], a[-1]] == [step, step, 2 * step, -1]
        a[-1] = a[0]


def test_threads_lose_no_write_to_an_element(on_cpu):
    a = fs.asarray(np.zeros(2))

    def add_nothing():
        for _ in range(300):
            a[...].__iadd__(np.zeros(2))

    other = threading.Thread(target=add_nothing)
    other.start()
    for step in range(3000):
        a[1] = step
        assert a[1] == step
    other.join()


def test_a_bad_index_at_hand_is_reported_as_on_any_device(device):
    x, positions = fs.arange(4.0), fs.asarray([1, 7])
    for index in (positions[1], positions):
        picked = x[index]
        with pytest.raises(fs.KernelError, match=r"test_scalars.py:\d+: index 7 is out of bounds"):
            picked.tolist()
    spoiled = x[positions]
    with pytest.raises(IndexError):
        fs.synchronize(spoiled)
    with pytest.raises(IndexError):
        float(spoiled[0] + 1)


def test_checked_positions_are_those_of_their_line(device):
    x, positions = fs.asarray([5.0, 6.0]), fs.asarray([1, 0, -1])
    picked = x[positions]
    x[positions] = fs.asarray([1.0, 2.0, 3.0])
    positions[0] = 10**9
    assert picked.tolist() == [6, 5, 6]
    assert x.tolist() == [2, 3]


def test_everyday_functions_run_no_python_on_new_lengths(device):
    x = fs.asarray(np.arange(200.0))
    lengths = iter(range(100, 200))

    def work():
        v = x[: next(lengths)]
        fs.dot(fs.flip(v), v), fs.outer(v, v), fs.triu(x.reshape(10, 20))

    assert frames_of(work) == []
    assert frames_of(lambda: fs.roll(x[: next(lengths)], -1, 0)) == ["roll"]
    for n in (90, 91, 92):
        np.testing.assert_array_equal(fs.roll(fs.flip(x[:n]), 3), np.roll(np.arange(n)[::-1], 3))


def test_arguments_that_keep_changing_are_not_rehearsed_for_ever(on_cpu, monkeypatch):
    monkeypatch.setattr(recipes, "MOST_VARIANTS", 4)
    monkeypatch.setattr(cases, "MOST_CASES", 4)
    rehearsed = []

    @recipes.repeatable
    def scaled(x, factor):
        rehearsed.append(x.device is not fs.device("cpu"))
        return x[1:] * factor

    x = fs.ones(40)
    assert [float(scaled(x, factor)[0]) for factor in range(20)] == list(range(20))
    assert sum(rehearsed) == 4
    assert [len(scaled(x[:n], True)) for n in range(2, 30)] == list(range(1, 29))
    assert sum(rehearsed) == 8
