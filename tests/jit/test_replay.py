"""A jitted function does what it would do unjitted, with its Python run once."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jit_rig import counted, double, ramp
from numpy.testing import assert_allclose, assert_array_equal

import fusile as fs
from fusile._fusion import writes

pytestmark = pytest.mark.filterwarnings("error")


def test_a_write_to_a_numpy_argument_reaches_it(device):
    @fs.jit
    def add(total, step):
        total[1:] += step

    total, step = np.zeros(3, np.float32), np.ones(2, np.float32)
    step.flags.writeable = False
    for _ in range(3):
        add(total, step)
    assert total.tolist() == [0, 3, 3]


# Captures and laziness


def test_captures_are_read_as_they_are_at_each_call(device):
    source = fs.asarray(ramp(4))
    scale, shift = source * 2, source.copy()  # both pending
    f = counted(lambda x: x * scale + shift)
    x = fs.ones(4, fs.float32)
    assert_array_equal(f(x), ramp(4) * 3)
    source[...] = 100
    assert_array_equal(f(x), ramp(4) * 3)
    scale[...], shift[...] = 5, 1
    assert_array_equal(f(x), [6] * 4)
    scale = fs.zeros(4, fs.float32)
    assert_array_equal(f(x), [1] * 4)
    assert f.runs == 1


def test_a_pending_copy_that_a_product_reads_is_not_looked_through(device):
    source = fs.asarray(np.eye(32, dtype=np.float32))
    weights, x = source.copy(), fs.asarray(ramp(32, 32))
    f = fs.jit(lambda x: x @ weights)
    f(x)
    weights *= 2
    assert_array_equal(f(x), ramp(32, 32) * 2)


def test_pending_readers_see_the_contents_from_before_a_replay(device):
    total, last = fs.zeros(4, fs.float32), fs.zeros(4, fs.float32)

    @fs.jit
    def accumulate(x):
        last[...] = x
        total[...] += x
        x *= 2

    x, seen = fs.ones(4, fs.float32), []
    for _ in range(4):
        seen.append((total + 0, last + 0, x + 0))
        accumulate(x)
    assert np.array(fs.to_numpy(seen))[:, :, 0].T.tolist() == [[0, 1, 3, 7], [0, 1, 2, 4], [1, 2, 4, 8]]
    with fs.profile() as profile:
        accumulate(x)
    assert len(profile.launches) == 3 and not profile.compiles


def test_uploads_are_made_once_and_are_new_to_every_call(device):
    @fs.jit
    def f(x):
        written = fs.asarray(ramp(4))
        written += x
        return x + ramp(4), written, fs.asarray(ramp(4))

    x = fs.ones(4, fs.float32)
    for call in range(3):
        with fs.profile() as profile:
            results = f(x)
        assert not call or not profile.transfers
        assert_array_equal(fs.to_numpy(results), [ramp(4) + 1, ramp(4) + 1, ramp(4)])
        results[2][...] = 9


def test_arrays_that_escape_from_a_recording_get_their_values(device):
    escaped = []

    @fs.jit
    def f(x):
        stored = x * 2
        fs.eval(stored)
        escaped.extend([x, x + 1, stored, fs.asarray(ramp(4)), stored * 2])
        return escaped[-1]

    x = fs.asarray(ramp(4))
    result = f(x)
    later = escaped[-1] + 0
    x[...] = result[...] = 7
    expected = [[7] * 4, ramp(4) + 1, ramp(4) * 2, ramp(4), [7] * 4, ramp(4) * 4]
    assert_array_equal(fs.to_numpy([*escaped, later]), expected)


def test_a_result_is_overwritten_from_its_escaped_self(device):
    escaped = []

    @fs.jit
    def f(x):
        escaped.append(x + 1)
        return escaped[0]

    result = f(fs.asarray(ramp(4000)))
    result[::-1] = escaped[0] * 2
    assert_array_equal(fs.to_numpy(result), (ramp(4000)[::-1] + 1) * 2)


def test_a_gradient_is_not_lost_to_a_recording_on_another_thread(device):
    def loss(x):
        with ThreadPoolExecutor() as pool:
            return pool.submit(fs.jit(lambda: (x * x).sum())).result()

    with pytest.raises(TypeError, match="would lose that gradient"):
        fs.grad(loss)(fs.ones(3))


def test_a_pending_array_that_escapes_is_computed_at_its_place(device):
    escaped, captured = [], fs.asarray(ramp(4))

    @fs.jit
    def f():
        captured[...] += 1
        escaped.append(captured * 2)

    f()
    captured[...] = 0
    assert_array_equal(fs.to_numpy(escaped[0]), (ramp(4) + 1) * 2)


def test_an_array_that_escapes_does_not_see_later_foreign_writes():
    escaped, host = [], ramp(4)
    shared = fs.from_dlpack(host)
    fs.jit(lambda x: escaped.extend([x + 1, shared * 2]))(shared)
    host[...] = 9
    assert_array_equal(fs.to_numpy(escaped), [ramp(4) + 1, ramp(4) * 2])


def test_a_recording_that_never_ran_leaves_captured_arrays_writable(device):
    escaped, captured = [], fs.asarray(ramp(4))

    @fs.jit
    def interrupted(x):
        escaped.append(x * captured)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted(fs.ones(4))
    captured += 1
    assert_array_equal(fs.to_numpy(captured), ramp(4) + 1)


def test_a_move_between_devices_is_replayed(device):
    f = fs.jit(lambda x: (x * 2).to_device(device) + 1)
    for start in range(3):
        result = f(fs.asarray(ramp(4, start=start), device="cpu"))
        assert result.device == device
        assert_array_equal(result, ramp(4, start=start) * 2 + 1)


# Errors


@pytest.mark.parametrize("read", [float, bool, repr, np.asarray, fs.to_numpy, fs.aio.to_numpy])
def test_a_host_read_marks_the_line(device, read):
    @fs.jit
    def f(x):
        return read(x.sum())  # the culprit

    with pytest.raises(RuntimeError, match=r"(?s)inside fs\.jit.*test_replay\.py.*the culprit"):
        f(fs.asarray(ramp(4)))
    assert float(fs.asarray(ramp(4)).sum()) == 6


def test_a_function_that_raises_has_made_its_earlier_writes(device):
    @counted
    def f(x):
        x += 1
        raise KeyError("halfway")

    x = fs.zeros(4, fs.float32)
    for _ in range(2):
        with pytest.raises(KeyError, match="halfway"):
            f(x)
    assert_array_equal(x, [2] * 4)


def test_a_fault_belongs_to_the_replay_that_had_it(device):
    @fs.kernel
    def pick(out, values, index):
        out[0] = values[index[0]]

    @fs.jit
    def f(values, index):
        out = fs.empty(1, fs.float32)
        pick(out, values, index, size=1)
        return out * 2

    values = fs.asarray(ramp(4))
    assert fs.to_numpy(f(values, fs.asarray([1]))) == 2
    with pytest.raises(IndexError, match="9"):
        fs.to_numpy(f(values, fs.asarray([9])))
    assert fs.to_numpy(f(values, fs.asarray([3]))) == 6


def test_a_fault_lasts_until_a_replay_has_overwritten_all_of_the_array(device):
    clear = fs.jit(lambda x: x.fill(0))
    bad = fs.asarray(ramp(8))[fs.arange(8) * 2]
    with pytest.raises(IndexError):
        fs.synchronize(bad)
    clear(bad[:3])
    with pytest.raises(IndexError):
        fs.to_numpy(bad)
    clear(bad)
    assert_array_equal(fs.to_numpy(bad), np.zeros(8))


def test_a_late_compile_error_is_raised_by_every_replay(device, monkeypatch):
    def refuse(kernel):
        raise fs.CompileError("refused")

    @fs.kernel
    def fill(out):
        out[0] = 1

    @fs.jit
    def f(x):
        fill(x, size=1)

    arrays = [fs.asarray(ramp(4)) for _ in range(3)]
    monkeypatch.setattr(device._engine.backend.toolchain(), "translate", refuse)
    for x in arrays:
        f(x)
        with pytest.raises(fs.CompileError, match="refused"):
            fs.to_numpy(x)


# With the rest of the library


def test_under_grad_and_jit_it_runs_inline(device):
    x = fs.asarray(ramp(4))
    assert_array_equal(fs.grad(lambda x: double(x * x).sum())(x), ramp(4) * 4)
    assert_array_equal(fs.grad(lambda x: fs.jit(lambda: x * x)().sum())(x), ramp(4) * 2)
    outer = fs.jit(fs.grad(lambda x: double(x * x).sum()))
    assert_array_equal(outer(x), ramp(4) * 4)
    with fs.profile() as profile:
        assert_array_equal(outer(x), ramp(4) * 4)
    assert len(profile.launches) == 1


def test_other_libraries_and_kernels_are_replayed(device):
    @fs.kernel
    def count(total):
        total[0] += 1

    total = fs.asarray([0])

    @fs.jit
    def f(a, index):
        count(total, size=1)
        return fs.linalg.solve(a, a[0]), fs.fft.rfft(a), a[index], fs.sort(-a[0]), fs.cumsum(a[1])

    for call in range(12):
        a, index, before = (
            ramp(8, 8) / 64 + (2 + call) * np.eye(8, dtype=np.float32),
            [call % 8, 0],
            total + 0,
        )
        expected = np.linalg.solve(a, a[0]), np.fft.rfft(a), a[index], np.sort(-a[0]), np.cumsum(a[1])
        for got, wanted in zip(f(fs.asarray(a), fs.asarray(index)), expected, strict=True):
            assert_allclose(got, wanted, atol=1e-4)
        assert fs.to_numpy(before) == call


def test_memory_that_foreign_code_can_write_is_fused_and_read_at_each_call(device):
    x = fs.asarray(ramp(4))
    writes.expose(x._value)
    f = fs.jit(lambda: (x * 2 + 1) * x)
    f()
    x[...] = 3
    with fs.profile() as profile:
        result = f()
    assert len(profile.launches) == 1
    assert_array_equal(result, [21] * 4)


def test_memory_is_reused_within_a_replay_and_released_with_the_function(device):
    def make():
        captured = fs.asarray(ramp(1 << 20))

        def f(x):
            for _ in range(10):
                x = x + captured
                fs.eval(x)
            return x

        return fs.jit(f)

    gc.collect()
    x = fs.asarray(ramp(1 << 20))
    before, f = fs.memory_stats(reset_peak=True).used, make()
    for _ in range(3):
        f(x)
    assert fs.memory_stats().used == before + x.nbytes
    assert fs.memory_stats().peak <= before + 5 * x.nbytes
    del f
    assert fs.memory_stats().used == before


def test_tasks_and_threads_share_a_function_and_its_captures(device):
    calls = fs.asarray(np.zeros(4, np.float32))

    @fs.jit
    def f(x):
        y = x + calls * 0
        calls[...] += 1
        fs.eval(y)
        return y * 2

    async def task(number):
        for _ in range(10):
            found.append(await fs.aio.to_numpy(f(ramp(4, start=number))) - 2 * ramp(4, start=number))

    async def main():
        with fs.default_device(device):
            await asyncio.gather(*map(task, range(4)))

    found, threads = [], [threading.Thread(target=asyncio.run, args=(main(),)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_array_equal(found, np.zeros((120, 4)))
    assert_array_equal(calls, [120] * 4)


def test_another_thread_works_and_writes_a_capture_during_a_recording(device):
    w, seen = fs.asarray(ramp(4)), []

    def elsewhere():
        w[...] += 1
        seen.append(float(w.sum()))

    @fs.jit
    def f(x):
        y = x + w
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return y

    with pytest.warns(RuntimeWarning, match="threading.Thread"):
        f(fs.zeros(4, fs.float32))
    assert seen == [10]
    assert_array_equal(w, ramp(4) + 1)


def test_a_wait_within_a_recording_on_a_stream_with_one_device(device):
    def f(x):
        fs.synchronize(y := x * 2)
        return y + 1

    with fs.Stream():
        fs.synchronize(f(x := fs.asarray(np.float32([1, 2]))))
        assert fs.jit(f)(x).tolist() == [3, 5]
