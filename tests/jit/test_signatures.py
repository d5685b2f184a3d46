"""When a jitted function is recorded again, and arguments that share memory."""

import dataclasses
import pickle
import weakref

import numpy as np
import pytest
from jit_rig import counted, double, ramp
from numpy.testing import assert_allclose, assert_array_equal

import fusile as fs

pytestmark = pytest.mark.filterwarnings("error")


# Signatures


def test_it_records_once_and_gives_fresh_results(device):
    f = counted(lambda x, w: {"product": x @ w, "rest": (x.sum(), None, "text")})
    hosts = [ramp(32, 32, start=start) / 1024 for start in range(4)]
    results = [f(fs.asarray(host), w=fs.asarray(host.T.copy())) for host in hosts]
    assert f.runs == 1
    for host, result in zip(hosts, results, strict=True):
        assert_allclose(result["product"], host @ host.T, rtol=1e-5)
        assert_allclose(result["rest"][0], host.sum(), rtol=1e-5)
        assert result["rest"][1:] == (None, "text")


def test_what_makes_a_signature(device):
    f = counted(lambda x, option=None: x.shape)
    x = fs.asarray(ramp(4, 4))
    calls = [(x,), (x[:2],), (x.T,), (x.astype(fs.int32),), (x, x), (x, x.copy()), (x, [x]), (x, (x,))]
    calls += [(x, value) for value in (1, 1.0, True, 0.0, -0.0, np.nan, np.float32(1), "a", {1}, slice(2))]
    calls += [(x, {"a": 1}), (x, {"b": 1}), (x, [[], 1]), (x, [[1]])]
    for args in calls * 2:
        for _ in range(5):  # replays pay for further recordings
            assert f(*args) == args[0].shape
    f(x, float("nan")), f(x + 1), f(x.reshape(4, 4))
    assert f.runs == len(calls)


def test_numpy_arguments_are_replayed_whatever_they_hold(device):
    f, x = counted(lambda a, b: fs.asarray(a) - b), fs.asarray(ramp(4))
    for start in range(4):
        assert_array_equal(f(ramp(4, start=start), x), [start] * 4)
    assert f.runs == 2  # once with the caller's array, and once with its upload
    assert_array_equal(f(x, ramp(4, start=1)), [-1] * 4)


def test_the_default_device_is_part_of_the_signature(device):
    f = fs.jit(lambda: fs.ones(3))
    assert f().device == device
    with fs.default_device("cpu"):
        assert f().device == "cpu"


def test_a_changing_number_warns_once_and_an_array_does_not(device):
    f, x = fs.jit(lambda x, rate: x * rate), fs.asarray(ramp(4))
    for step in range(30):
        assert_array_equal(f(x, fs.asarray(step, fs.float32)), ramp(4) * step)
    f = fs.jit(lambda x, rate: x * rate)
    with pytest.warns(RuntimeWarning, match=r"argument rate went from 8.0 to 9.0. Pass a 0-d array") as seen:
        for step in range(30):
            f(x, rate=float(step))
    assert [warning.filename for warning in seen] == [__file__]


def test_bad_functions():
    async def later():
        pass

    with pytest.raises(TypeError, match="expected a function"):
        fs.jit(3)
    with pytest.raises(TypeError, match="later can be suspended"):
        fs.jit(later)


def test_it_looks_and_pickles_like_its_function():
    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    assert pickle.loads(pickle.dumps(double)) is double
    assert pickle.loads(pickle.dumps(fs.jit(ramp))).__wrapped__ is ramp


def test_methods_of_trees_and_of_plain_objects(device):
    @dataclasses.dataclass
    class Tree:
        scale: fs.Array

        @fs.jit
        def apply(self, x):
            return x * self.scale

    class Plain:
        __init__, apply = Tree.__init__, Tree.apply

    x = fs.asarray(ramp(4))
    for cls in (Tree, Plain):
        for scale in (2, 3):
            assert_array_equal(cls(fs.full(4, scale, fs.float32)).apply(x), ramp(4) * scale)

    before, plain = fs.memory_stats().used, Plain(fs.asarray(ramp(4)))
    plain.apply(x)
    alive = weakref.ref(plain)
    del plain
    assert alive() is None and fs.memory_stats().used <= before


@pytest.mark.parametrize("columns", [slice(None), slice(1, 7, 2), slice(None, None, -1)])
def test_slices_at_any_offset_share_a_recording(device, columns):
    @counted
    def f(rows):
        rows += 1
        return rows * 2, rows[1]

    host = ramp(10, 8)
    data = fs.asarray(host)
    for start in (2, 0, 7, 2):
        doubled, view = f(data[start : start + 2, columns])
        host[start : start + 2, columns] += 1
        assert_array_equal(doubled, host[start : start + 2, columns] * 2)
        view[...] = host[start + 1, columns] = -1
    assert_array_equal(data, host)
    assert f.runs == 1


def test_a_far_offset_is_not_reached_by_allocating_up_to_it(device):
    data, f = fs.asarray(ramp(1 << 20)), fs.jit(lambda x: x * 2)
    f(data[-4:])
    before = fs.memory_stats(reset_peak=True).used
    assert_array_equal(f(data[4:8]), ramp(4, start=4) * 2)
    assert_array_equal(f(data[-4:]), ramp(1 << 20)[-4:] * 2)
    assert fs.memory_stats().peak < before + 1024


def test_two_windows_that_slide_over_a_large_array_are_replayed(device):
    data, state = fs.asarray(ramp(1 << 19)), {"total": fs.zeros(4, fs.float32)}

    @counted
    def f(batch):
        state["total"] = state["total"] + batch["y"] - batch["x"]
        return batch["x"][1:]

    for count, start in enumerate([300_000, 7, 400_000, 0, 100_001], start=1):
        tail = f({"x": data[start : start + 4], "y": data[start + 1 : start + 5]})
        assert_array_equal(state["total"], [count] * 4)
        assert_array_equal(tail, ramp(3, start=start + 1))
        assert tail.base is data
    assert f.runs == 2


def test_a_large_view_is_written_where_it_lies(device):
    cache, f = fs.asarray(np.zeros((2, 1 << 19), np.float32)), fs.jit(lambda layer: layer[:4].fill(1))
    f(cache[0])
    with fs.profile() as profile:
        f(cache[1])
    assert len(profile.launches) == 1
    assert_array_equal(cache[:, 2:6], [[1, 1, 0, 0]] * 2)


def test_broadcast_and_empty_arguments(device):
    f, x = counted(lambda x, empty: (x * 2, empty + 1, fs.empty(3))), fs.asarray(ramp(3, 4))
    for row in range(3):
        doubled, nothing, three = f(fs.broadcast_to(x[row], (2, 4)), x[row:row])
        assert_array_equal(doubled, [ramp(3, 4)[row] * 2] * 2)
        assert fs.to_numpy(nothing).shape == (0, 4) and fs.to_numpy(three).shape == (3,)
    assert f.runs == 1


# Aliasing


def test_an_argument_that_is_also_captured_at_first(device):
    w = fs.asarray(ramp(4))
    f = counted(lambda x: x + w)
    assert_array_equal(f(w), ramp(4) * 2)
    for _ in range(2):
        assert_array_equal(f(fs.ones(4, fs.float32)), ramp(4) + 1)
        assert_array_equal(f(w), ramp(4) * 2)
    assert f.runs == 2


@pytest.mark.parametrize("order", [1, -1])
def test_writes_through_aliases_match_numpy(device, order):
    def run(array, wrap):
        captured, a, b = (array(ramp(8, start=start)) for start in (0, 10, 20))

        @wrap
        def f(x, y):
            x[...] = y * 2
            captured[:4] += 1
            return x + y + captured[:4]

        pairs = [(a[:4], b[:4]), (a[:4], a[:4]), (a[1:5], a[:4]), (a[:4], a[4:]), (captured[:4], b[:4])]
        pairs += [(a[:4], captured[2:6]), (b[3:7], b[2:6]), (b[4:], a[:4])]
        return [f(*pair) for pair in pairs[::order] * 2], captured, a, b

    found, expected = run(fs.asarray, fs.jit), run(np.array, lambda f: f)
    for got, wanted in zip(fs.tree.leaves(found), fs.tree.leaves(expected), strict=True):
        assert_array_equal(got, wanted)


def test_results_that_are_arguments_captures_or_views(device):
    w = fs.asarray(ramp(4))

    @fs.jit
    def f(x):
        y = x * 2
        return x, x[1:], w, w[::2], y, y, y[::-1], x.copy(), y.sum()

    for start in range(3):
        x = fs.asarray(ramp(4, start=start))
        same, tail, captured, evens, y, again, backwards, copy, total = f(x)
        assert same is x and captured is w and again is y
        x[3] = y[0] = w[0] = -start
        assert [float(each) for each in (tail[2], backwards[3], evens[0])] == [-start] * 3
        assert_array_equal(copy, ramp(4, start=start))
        snapshot = total
        total += 1
        assert total is not snapshot
