"""Awaiting, callbacks and cancellation."""

import asyncio
import gc
import os
import random
import statistics
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop
from runtime_rig import PATIENCE, until

from fusile import _runtime as rt
from fusile._runtime import waiting


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


@pytest.fixture(autouse=True)
def no_watchdog(monkeypatch):
    """It would hide a completion that native code failed to report."""
    monkeypatch.setattr(waiting, "WATCHDOG_SECONDS", 10 * PATIENCE)
    monkeypatch.setattr(waiting._Callbacks, "poll_all", lambda board: None)
    yield
    monkeypatch.undo()
    if board := waiting._ThreadCallbacks.instance:
        board.mailbox.post(2**63)  # so that its sleep ends


def open_descriptors():
    return len(os.listdir("/dev/fd"))


def test_the_loop_runs_while_a_task_awaits(rig, run):
    async def main():
        x = rig.full(1)
        with rig.held():
            waiter = asyncio.ensure_future(rig.read_later(rig.add(x, 1)))
            for _ in range(5):
                await asyncio.sleep(0.001)
            assert not waiter.done()
        return await asyncio.wait_for(waiter, PATIENCE)

    assert run(main()) == 2


def test_a_wait_covers_the_stream_that_made_it_whoever_awaits_it(rig):
    async def main():
        with rig.held():
            waiter = asyncio.create_task(rt.wait_later())
            await asyncio.sleep(0.01)
            assert not waiter.done()
        await waiter

    asyncio.run(main())


def test_awaiting_finished_work_still_yields(rig):
    async def main():
        turns = []
        asyncio.get_running_loop().call_soon(turns.append, "other")
        await rt.wait_later()
        return turns

    assert asyncio.run(main()) == ["other"]


@pytest.mark.parametrize(("turn_seconds", "most"), [(1e9, waiting.BURST), (0, 1)], ids=["quick", "slow"])
def test_a_crowd_of_waiters_goes_on_a_few_at_a_time(rig, run, monkeypatch, turn_seconds, most):
    monkeypatch.setattr(waiting, "TURN_SECONDS", turn_seconds)
    turns, resumed_in = 0, Counter()

    async def client():
        for _ in range(5):
            await rt.wait_later()
            resumed_in[turns] += 1

    async def main():
        nonlocal turns
        crowd = asyncio.gather(*(client() for _ in range(40)))
        while not crowd.done():
            turns += 1
            await asyncio.sleep(0)

    run(main())
    assert resumed_in.total() == 200 and max(resumed_in.values()) <= 2 * waiting.BURST
    assert statistics.mode(resumed_in.values()) == most


def test_a_stalled_or_cancelled_waiter_in_a_crowd_holds_up_no_other(rig, run):
    async def count(x):
        for _ in range(5):
            x = rig.add(x, 1)
            await rt.wait_later([x])
        return await rig.read_later(x)

    async def main():
        x = rig.full(0)
        with rig.held():
            stalled = [asyncio.create_task(rt.wait_later()) for _ in range(12)]
            others = asyncio.gather(*(count(x) for _ in range(3)))
            await asyncio.sleep(0)
            for task in stalled[::2]:
                task.cancel()
            assert await asyncio.wait_for(others, PATIENCE) == [5] * 3
            assert [task.done() for task in stalled] == [True, False] * 6
        await asyncio.wait_for(asyncio.gather(*stalled[1::2]), PATIENCE)

    run(main())


def test_an_earlier_event_is_reported_even_if_a_later_one_was_awaited_first(rig):
    async def main():
        with rig.held() as let_go:
            early = rt.current_stream().record()
            with rig.held():
                waiters = [asyncio.ensure_future(event) for event in (rt.current_stream().record(), early)]
                await asyncio.sleep(0.005)
                let_go()
                done, _ = await asyncio.wait(waiters, timeout=PATIENCE, return_when=asyncio.FIRST_COMPLETED)
                assert done == {waiters[1]}
        await waiters[0]

    asyncio.run(main())


def test_cancelling_one_waiter_leaves_the_others_and_the_work(rig, run):
    async def wait(event):
        await event

    async def main():
        x = rig.full(1)
        with rig.held():
            y = rig.add(x, 1)
            event = rt.current_stream().record()
            cancelled, patient = asyncio.create_task(wait(event)), asyncio.create_task(wait(event))
            await asyncio.sleep(0.005)
            cancelled.cancel()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(rig.read_later(y), 0.005)
            assert cancelled.cancelled() and not patient.done() and not event.done()
        await asyncio.wait_for(patient, PATIENCE)
        return await rig.read_later(y)

    assert run(main()) == 2


def test_loops_in_several_threads_await_one_event(rig):
    async def wait(event):
        asyncio.get_running_loop().call_later(0.005, everyone.wait)
        await event
        return event.done()

    everyone = threading.Barrier(5)
    with ThreadPoolExecutor(4) as pool, rig.held() as let_go:
        event = rt.current_stream().record()
        results = [pool.submit(run, wait(event)) for run in (asyncio.run, uvloop.run) * 2]
        everyone.wait(PATIENCE)
        let_go()
    assert [result.result() for result in results] == [True] * 4


def test_blocking_works_inside_a_running_loop(rig):
    async def cell():
        threading.Timer(0.01, rig.hold()).start()
        return rig.read(rig.add(rig.full(1), 1))

    assert asyncio.run(cell()) == 2


def test_a_callback_runs_on_the_loop_that_registered_it(rig, run):
    async def main():
        called = asyncio.get_running_loop().create_future()
        with rig.held():
            event = rt.current_stream().record()
            event.add_done_callback(lambda e: called.set_result((e, e.done(), threading.current_thread())))
            await asyncio.sleep(0.005)
            assert not called.done()
        assert await asyncio.wait_for(called, PATIENCE) == (event, True, threading.current_thread())

    run(main())


def test_with_no_loop_a_callback_runs_on_an_ordinary_thread_and_may_use_the_device(rig):
    seen, x = [], rig.full(1)
    with rig.held():
        y = rig.add(x, 1)
        event = rt.current_stream().record()
        event.add_done_callback(lambda e: seen.append((threading.current_thread().name, rig.read(y))))
        assert seen == []
    until(lambda: seen)
    assert seen == [("fusile-callbacks", 2)]


def test_a_callback_on_an_event_with_no_work_fires():
    seen = []
    event = rt.Stream().record()
    event.add_done_callback(seen.append)
    until(lambda: seen == [event])
    with pytest.raises(TypeError, match="expected a function"):
        event.add_done_callback(None)
    with pytest.raises(TypeError, match="Await the event"):
        event.add_done_callback(asyncio.sleep)


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_a_callback_that_raises_is_logged_and_the_next_one_runs(rig, caplog, error):
    def bad(event):
        raise error("from the callback")

    seen = []
    rig.full(0)
    event = rt.current_stream().record()
    event.add_done_callback(bad)
    event.add_done_callback(seen.append)
    until(lambda: seen and "from the callback" in caplog.text)


def test_ten_thousand_callbacks_from_eight_threads_fire_once_each(rig):
    fired, finished, x = [], threading.Event(), rig.full(0)

    def register(thread):
        for number in range(1250 * thread, 1250 * (thread + 1)):
            rig.add(x, 1)
            rt.current_stream().record().add_done_callback(lambda event, number=number: fired.append(number))

    def collect():
        while not finished.wait(0.002):
            gc.collect(1)

    with ThreadPoolExecutor(9) as pool:
        pool.submit(collect)
        try:
            list(pool.map(register, range(8)))
            until(lambda: len(fired) >= 10_000)
        finally:
            finished.set()
    assert Counter(fired) == Counter(range(10_000))


@pytest.mark.parametrize(
    "new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"]
)
def test_closing_a_loop_with_waits_pending_is_clean(rig, new_loop):
    async def start(event):
        event.add_done_callback(fired.append)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(event, 0.002)

    def abandon():
        with rig.held():
            event = rt.current_stream().record()
            loop = new_loop()
            loop.run_until_complete(start(event))
            loop.close()
        event.wait()

    fired = []
    abandon()  # libuv opens some descriptors once and for all
    gc.collect()
    before = open_descriptors()
    for _ in range(5):
        abandon()
    gc.collect()
    until(lambda: open_descriptors() <= before)
    assert fired == []


def test_a_soak_with_random_cancellation_leaks_nothing(rig):
    choose, x = random.Random(0), rig.full(0)

    async def client(count):
        for _ in range(count):
            y = rig.add(x, 1)
            try:
                async with asyncio.timeout(0 if choose.random() < 0.3 else None):
                    await (rig.read_later(y) if choose.random() < 0.1 else rt.wait_later([y]))
            except TimeoutError:
                pass

    async def soak(awaits):
        for _ in range(awaits // 500):
            await asyncio.gather(*(client(50) for _ in range(10)))

    def census():
        rig.engine.drain()
        gc.collect()
        lanes = rig.engine.lanes
        exact = rig.engine.used, sum(lane.borrowers for lane in lanes), threading.active_count()
        return exact, open_descriptors(), sys.getallocatedblocks(), rig.engine.cached

    asyncio.run(soak(5000))
    before = census()
    asyncio.run(soak(100_000))
    after = census()
    assert all(now <= then for now, then in zip(after[0], before[0], strict=True))
    until(lambda: open_descriptors() <= before[1])
    assert after[2] - before[2] < 5000
    assert after[3] - before[3] < 1 << 20
