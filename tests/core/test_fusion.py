"""What fuses with what, how few kernels are compiled, and that graphs bound themselves."""

import gc
import itertools
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from checks import assert_close, assert_same, draw, launches, pair

import fusile as fs
from fusile import _native
from fusile._core.native_state import NativeState
from fusile._fusion import graph, partition, plan
from fusile._runtime import Engine, submitting


def gelu(xp, x):
    return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def softmax(xp, x, axis=-1):
    e = xp.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def layernorm(xp, x):
    return (x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + 1e-5) * x[0] + x[1]


ONE_KERNEL = {
    "axpy": (lambda xp, x: x * x[::-1] + x, (257, 1024)),
    "gelu": (gelu, (257, 1024)),
    "softmax": (softmax, (600, 1000)),
    "softmax of short rows": (softmax, (20_000, 10)),
    "softmax of long rows": (softmax, (600, 20_001)),
    "softmax down columns": (lambda xp, x: softmax(xp, x, 1), (300, 40, 52)),
    "layernorm": (layernorm, (8, 75, 768)),
    "unit vectors": (lambda xp, x: x / xp.sqrt((x * x).sum(-1, keepdims=True)), (500_000, 3)),
    "layernorm of short rows": (layernorm, (100_000, 12)),
    "stencil": (lambda xp, u: u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:], (500, 500)),
    "stencil in three dimensions": (
        lambda xp, u: u[2:, 1:, 1:] - u[1:-1, :-1, 1:] * u[:-2, 1:, :-1],
        (9, 71, 99),
    ),
    "products of odd small matrices": (lambda xp, x: x @ x.mT, (3001, 7, 5)),
    "tall products": (lambda xp, x: x @ x[:, :3], (31, 1001, 3)),
    "transpose": (lambda xp, x: x + 2 * x.mT, (3, 301, 301)),
    "views of an expression": (lambda xp, x: (x * 2 + x[0]).T[1:, ::2] - 1, (500, 500)),
    "heads merged": (lambda xp, x: (x + 1).transpose(0, 2, 1, 3).reshape(8, 64, -1) * 2, (8, 12, 64, 32)),
    "nearest": (lambda xp, x: ((x[:, None] - x[:64]) ** 2).sum(-1).argmin(1), (20_000, 8)),
    "small matmul and epilogue": (lambda xp, x: xp.tanh(x @ x.mT + 1), (10_000, 4, 4)),
}


@pytest.mark.parametrize(("f", "shape"), ONE_KERNEL.values(), ids=ONE_KERNEL)
def test_one_kernel_and_no_large_temporary(device, f, shape):
    host, x = pair(shape)
    result = f(fs, x)
    fs.reclaim()
    before = fs.memory_stats().used
    assert len(launches(result)) == 1
    assert fs.memory_stats().peak - before < 1.3 * result.nbytes + x.nbytes / 4
    assert_close(result, f(np, host))


def test_one_long_row_is_spread_over_the_device(device):
    host, x = pair(3_000_001)
    result = softmax(fs, x)
    assert len(launches(result)) > 1
    assert_close(result, softmax(np, host))


def test_roots_of_one_shape_share_a_kernel(device):
    (a, x), (b, y) = pair(100), pair(100, seed=1)
    results = [x + 1, y * 2, x > y]
    assert len(launches(results)) == 1
    for found, expected in zip(results, [a + 1, b * 2, a > b], strict=True):
        assert_same(found, expected)


@fs.elementwise
def checked(v):
    assert v < 0
    return v, -v


@pytest.mark.parametrize("launched", [False, True], ids=["faults in it", "marked before it"])
@pytest.mark.parametrize(
    "fail", [lambda x: x[fs.arange(40) * 2], lambda x: checked(x)[1]], ids=["index", "assert"]
)
def test_a_fault_does_not_spread_to_a_result_that_shares_its_kernel(device, fail, launched):
    host, x = pair(40)
    for _ in range(3):  # cold, then warm
        source = fail(x)
        if launched:
            fs.eval(source)
        bad, good = source + x, x * 3
        del source
        fs.eval(bad, good)
        with pytest.raises(fs.KernelError):
            fs.synchronize()
        assert_same(good, host * 3)
        with pytest.raises(fs.KernelError):
            fs.to_numpy(bad)


def test_a_held_intermediate_is_recomputed_once_then_stored(device):
    _, x = pair(100)
    shared = fs.exp(x)
    assert [launches(shared + 1), launches(shared * 2), launches(shared - 3)] == [
        ["exp_add"],
        ["exp_multiply"],
        ["subtract"],
    ]


def test_a_reduction_is_not_recomputed(device):
    _, x = pair((50, 100))
    centred = x - x.mean(1, keepdims=True)
    fs.eval(centred * 2)
    assert not any("sum" in name for name in launches(centred))


def test_an_expensive_operand_is_not_recomputed_for_each_row_that_it_is_broadcast_to(device):
    host, x = pair(2000)
    result = fs.sin(fs.exp(x))[:, None] * x
    assert launches(result) == ["exp_sin", "multiply"]
    assert_close(result, np.sin(np.exp(host))[:, None] * host)


@pytest.mark.parametrize(
    ("program", "count"),
    [
        ("x += 1", 1),
        ("x[...] = x * x + 1", 1),
        ("x[1] = x[0] * 2", 1),
        ("x -= x.mean(1, keepdims=True)", 2),
        ("x[::2] *= x[0, 0]", 2),
    ],
)
def test_writes_fuse_in_place(device, program, count):
    host, x = pair((600, 256))
    fs.reclaim()
    before = fs.memory_stats().used
    with fs.profile() as profile:
        exec(program, {"x": x})
    exec(program, {"x": host})
    assert len(profile.launches) == count
    assert fs.memory_stats().peak - before < x.nbytes / 8
    assert_close(x, host)


@pytest.mark.parametrize("program", ["x[::-1] = x", "x.T[...] = x"])
def test_an_array_is_assigned_to_a_rearrangement_of_itself(device, program):
    host, x = pair((40, 40))
    exec(program, {"x": x})
    exec(program, {"x": host})
    assert_same(x, host)


def test_a_value_survives_an_interrupt_just_after_it_is_written(device, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    def launch(*args):
        launch_slowly(*args)
        submitting.outside(interrupt)  # as when Ctrl-C ends a wait for room in the backlog

    host, x = pair(40)
    launch_slowly, doubled = Engine.launch_slowly, x * 2
    with monkeypatch.context() as patch, fs.profile(), pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "launch_slowly", launch)
        x[...] = doubled
    assert_same(x, host * 2)
    assert_same(doubled, host * 2)


def test_each_op_rounds_and_none_is_contracted(device):
    for dtype in (np.float16, fs.bfloat16, np.float32):
        (a, x), (b, y) = pair(4096, dtype), pair(4096, dtype, seed=1)
        assert_same((x * y + x) / y - fs.sqrt(abs(x)), (a * b + a) / b - np.sqrt(abs(a)))


def kernels_built(work):
    before = plan._kernel.cache_info().misses
    work()
    return plan._kernel.cache_info().misses - before


def test_new_lengths_and_scalars_reuse_kernels(device):
    def lengths():
        for n in range(1, 101):
            host, x = pair(n * 37)
            assert_same(x * x - x[::-1] / 3, host * host - host[::-1] / 3)

    def scalars():
        host, x = pair(50)
        for n in range(100):
            assert_same(x * (n / 7) - n * x * x, host * (n / 7) - n * host * host)

    assert 1 <= kernels_built(lengths) <= 8
    assert kernels_built(scalars) == 1


def test_a_long_loop_runs_in_flat_memory_and_stops_compiling(device):
    def steps(x, v, count):
        for _ in range(count):
            v = v - x * 0.001
            x = x + v * 0.001
        return x, v

    def settle():
        fs.synchronize()  # forces nothing, but empties the backlog that a slow compiler leaves
        gc.collect()

    host, x = pair(64)
    state = steps(x, x, 2000)
    settle()
    objects, used = len(gc.get_objects()), fs.memory_stats().used
    kernels = plan._kernel.cache_info().misses
    state = steps(*state, 98_000)
    settle()
    assert len(gc.get_objects()) - objects < 5000
    assert fs.memory_stats().used - used < 1 << 16
    assert plan._kernel.cache_info().misses - kernels <= 2
    assert_same(state[0], steps(host, host, 100_000)[0])


def test_readers_that_are_gone_are_forgotten(device):
    _, x = pair(4)
    tracemalloc.start()
    for _ in range(20_000):
        x + 1
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 100_000


def test_a_graph_does_not_keep_large_arrays_alive(device):
    host = draw(1 << 22)
    total = fs.zeros(host.shape, fs.float32)
    fs.reclaim()
    before = fs.memory_stats().used
    for _ in range(40):
        total = total + fs.asarray(host)
    assert fs.memory_stats().peak - before < 16 * host.nbytes
    assert_close(total, host * 40)


def test_many_operands_are_cut_to_fit_the_arguments(device):
    pairs = [pair((6, 9), seed=seed) for seed in range(200)]
    assert_same(sum(x[1:, ::2] for _, x in pairs), sum(host[1:, ::2] for host, _ in pairs))


def test_very_many_readers_share_a_few_plans(device, request):
    _native.connect(type("Smaller", (NativeState,), {"most_roots": 128}))
    request.addfinalizer(lambda: _native.connect(NativeState))
    host, x = pair(8)
    readers = [x * scale for scale in range(1024)]
    plans = set(plan.plans)
    with fs.profile() as profile:
        x += 1
    assert len(set(plan.plans) - plans) <= 2
    assert len(profile.launches) == len(readers) / partition.MOST_MEMBERS + 1
    assert_same(readers[-1], host * 1023)


def test_stencils_of_stencils_stay_small(device):
    def smooth(u):
        for _ in range(12):
            u = u[:-2, 1:-1] + u[2:, 1:-1] - u[1:-1, :-2] - u[1:-1, 2:]
        return u

    host, x = pair((64, 64))
    with fs.profile() as profile:
        assert_same(smooth(x), smooth(host))
    assert len(profile.launches) == 12


def test_threads_share_pending_expressions(device):
    host, x = pair(1000)
    shared = [x * scale + 1 for scale in range(50)]
    results = {}

    def work(number):
        results[number] = [fs.to_numpy(y + number) for y in shared]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    x[...] = 0
    for thread in threads:
        thread.join()
    for number in range(4):
        np.testing.assert_array_equal(results[number], [host * scale + 1 + number for scale in range(50)])


@pytest.mark.parametrize(
    "read",
    [lambda x: x, lambda x: x @ fs.ones((4, 4), bool), fs.flatnonzero],
    ids=["copy", "matmul", "nonzero"],
)
def test_a_copy_does_not_see_another_threads_write_to_its_source(device, read):
    """The write is let in at each point in turn at which the reader does not hold the graph's lock."""

    def is_unlocked():
        at_once = []
        graph.lock.outside(lambda: at_once.append(True))
        return bool(at_once)

    def write_at(point):
        x = fs.asarray(np.ones((4, 4), bool))
        copy, calls = x.copy(), iter(range(point + 1))

        def interrupt(frame, event, argument):
            caller = frame.f_back.f_globals.get("__name__", "")
            above_runtime = caller.startswith(
                (
                    "fusile._core",
                    "fusile._primitives",
                    "fusile._numpy",
                    "fusile._fusion",
                    "fusile._algorithms",
                )
            )
            if event == "call" and above_runtime and is_unlocked() and next(calls, None) == point:
                x[...] = False

        sys.setprofile(interrupt)
        try:
            found = fs.to_numpy(read(copy))
        finally:
            sys.setprofile(None)
        return found, next(calls, None) is None

    expected = fs.to_numpy(read(fs.asarray(np.ones((4, 4), bool))))
    for point in itertools.count():
        found, written = write_at(point)
        np.testing.assert_array_equal(found, expected)
        if not written:
            break
    assert point > 0


def test_more_than_two_to_the_31_elements(device):
    count = (1 << 31) + 5
    if device._engine.limits.allocation_bytes < 4 * count:  # the range is never stored, but must be storable
        pytest.skip(f"{device} cannot allocate {4 * count:,} bytes")
    x = (fs.arange(count, dtype=fs.uint32) % 251).astype(fs.uint8)
    fs.eval(x)
    x[-2] = 255
    assert x[-3:].tolist() == [(count - 3) % 251, 255, (count - 1) % 251]
    assert int(x.argmax()) == count - 2
    assert int((x[::-1] == 0).sum()) == (count + 250) // 251
    del x
    fs.reclaim()


@pytest.mark.parametrize("dtype", [fs.float16, fs.bfloat16], ids=str)
def test_half_arithmetic_rounds_after_every_op(device, dtype):
    def formulas(x, y, z, number):
        return [x * y + z, x - y * z, (x + y) - z, x * number + number, -(x * y) - z, x * x - x, (x / y) * z]

    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)  # subnormals, infinities and NaNs too
    hosts = [every, np.random.default_rng(0).permutation(every), np.roll(every, 77)]
    results = formulas(*map(fs.asarray, hosts), 0.1)
    fs.eval(results)
    with np.errstate(all="ignore"):
        for result, expected in zip(results, formulas(*hosts, dtype.type(0.1)), strict=True):
            assert_same(result, expected)


def test_a_loop_over_the_rows_of_a_pending_copy_reuses_its_plans(device, monkeypatch):
    made, make = [], plan._plan
    monkeypatch.setattr(plan, "_plan", lambda *args: made.append(args) or make(*args))
    host, x = pair((16, 200))
    assert_same(np.stack([fs.to_numpy(row * 2) for row in x.T.copy()]), host.T * 2)
    assert_close(fs.grad(lambda x: sum((row * row).sum() for row in x.T))(x), 2 * host)
    assert len(made) < 100


def test_a_write_from_another_column_is_one_launch(device):
    host, x = pair((12, 10))
    with fs.profile() as profile:
        for a in (host, x):
            a[:, -1] = a[:, -2] * 2
            a[:, ::2] = a[:, 1::2] + 1
    assert len(profile.launches) == 2
    for a in (host, x):  # these share elements
        a[1:, 0] = a[:-1, 0] * 2
        a[:, 2::2] = a[:, :-2:2] + 1
    assert_same(x, host)
