"""A signal handler's exception, at any moment, leaves nothing half done."""

import itertools
import signal
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest
from runtime_rig import in_thread, rig_for

import fusile as fs
from fusile._core import taping
from fusile._fusion import boundary
from fusile._runtime import profiling, recorder, submitting, transfers
from fusile._runtime.interrupts import uninterrupted


@pytest.fixture(autouse=True)
def handler():
    """TimeoutError is the hard case: it is an OSError and an Exception, which much code catches."""

    def time_out(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, time_out)
    yield
    signal.signal(signal.SIGUSR1, before)


def send_signal():
    signal.raise_signal(signal.SIGUSR1)


def interrupted_at(point, work):
    """Sends the signal at one of the places where Python looks for signals. Says whether there was one."""
    places = itertools.count()

    def watch(frame, event, argument):
        if event in ("call", "c_return") and next(places) == point:
            send_signal()

    try:
        sys.setprofile(watch)
        work()
    except TimeoutError:
        return True
    finally:
        sys.setprofile(None)
    return next(places) > point  # Python drops an exception that is raised in a generator's clean-up


@fs.kernel
def bump(x):
    x[fs.simt.global_id()] += 1


def on_a_stream(x):
    with fs.Stream():
        fs.to_numpy([x @ x + 1, x])


def in_scopes(x):
    with fs.profile(), fs.default_device("cpu"), fs.forbid_transfers(), fs.allow_tf32():
        fs.eval(x + 1)


def allocating(x):
    fs.reclaim()
    fs.synchronize(fs.asarray(np.ones(100, np.float32)) + 1)


WORK = {
    "stream": on_a_stream,
    "scopes": in_scopes,
    "allocation": allocating,
    "grad": lambda x: fs.eval(fs.grad(lambda a: (a * a).sum())(x)),
    "jit": lambda x: fs.eval(fs.jit(lambda a: a + 1)(x)),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", WORK)
def test_no_state_is_left_behind(device, name):
    x, stream = fs.asarray(np.eye(4, dtype=np.float32)), fs.current_stream()
    for _ in range(2):
        WORK[name](x)
    point = 0
    while interrupted_at(point, lambda: WORK[name](x)):
        assert fs.current_stream() is stream and fs.device() is device and transfers.may_read_back()
        assert not (profiling.active or taping.tapes or boundary.active or recorder.local.recorder)
        assert float((x + 1)[0, 0]) == 2
        point += 1 + point // 400
    assert point > 20
    assert in_thread(lambda: (x + 1).tolist()) == (np.eye(4) + 1).tolist()
    assert sum(lane.borrowers for lane in device._engine.lanes) < 16


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "write", [lambda x: fs.add(x, 1, out=x), lambda x: bump(x, size=4)], ids=["op", "kernel"]
)
def test_a_write_happens_whole_or_not_at_all(device, write):
    def attempt(point):
        x = fs.asarray(np.zeros(4, np.float32))
        reader = x * 2 + 5
        was_interrupted = interrupted_at(point, lambda: write(x))
        assert x.tolist() in ([0] * 4, [1] * 4) and reader.tolist() == [5] * 4
        return was_interrupted

    attempt(-1)
    assert sum(1 for _ in itertools.takewhile(attempt, itertools.count())) > 10


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("earlier_calls", [0, 2], ids=["recording", "replay"])
def test_what_a_jitted_function_stores_can_be_read(device, earlier_calls):
    def step(state):
        state["count"] = state["count"] + 1

    def attempt(point):
        state, jitted = {"count": fs.asarray(np.zeros(4, np.float32))}, fs.jit(step)
        for _ in range(earlier_calls):
            jitted(state)
        was_interrupted = interrupted_at(point, lambda: jitted(state))
        (count,) = set(state["count"].tolist())
        jitted(state)
        assert count - earlier_calls in (0, 1) and state["count"].tolist() == [count + 1] * 4
        return was_interrupted

    attempt(-1)
    assert sum(1 for _ in itertools.takewhile(attempt, itertools.count(0, 3))) > 3


def test_a_function_can_be_interrupted_while_it_is_recorded():
    def endless(x):
        while True:
            pass

    threading.Timer(0.05, send_signal).start()
    with pytest.raises(TimeoutError):
        fs.jit(endless)(fs.ones(1, device="cpu"))


def test_a_wait_can_be_interrupted_even_under_the_lock(rig):
    x = rig.full(1)
    with rig.held():
        y = rig.add(x, 1)
        threading.Timer(0.02, send_signal).start()
        with pytest.raises(TimeoutError):
            fs.synchronize()
        threading.Timer(0.02, send_signal).start()
        with pytest.raises(TimeoutError), submitting:
            rig.engine.drain()
    assert rig.read(y) == 2


def test_a_handler_runs_when_the_outermost_section_ends():
    steps = []

    @uninterrupted
    def section():
        with submitting:
            send_signal()
        with suppress(TimeoutError):
            steps.append(rig_for("cpu").full(0).nbytes)
        steps.append("end")

    with pytest.raises(TimeoutError):
        section()
    assert steps == [16, "end"]


def test_an_interrupt_in_a_finalizer_is_not_lost():
    class Resource:
        __del__ = uninterrupted(lambda self: send_signal())

    with pytest.raises(TimeoutError):
        Resource()
        for _ in range(2):
            pass


def test_a_scope_can_decorate_a_function():
    @fs.forbid_transfers()
    def depth(n):
        return transfers.may_read_back() or (n and depth(n - 1))

    assert not depth(2) and transfers.may_read_back()


@pytest.mark.parametrize("scope", [fs.allow_tf32, fs.forbid_transfers, fs.profile])
def test_a_scope_that_decorates_with_no_parentheses_is_refused(scope):
    with pytest.raises(TypeError, match="0 positional arguments"):
        scope(lambda x: x)
