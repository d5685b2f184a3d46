"""Who gets which stream, and how streams that share memory are ordered."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from runtime_rig import in_thread, rig_for, until

from fusile import _runtime as rt
from fusile._native import MAX_LANES
from fusile._runtime.protocol import Routine


def test_each_thread_and_task_has_its_own_stream():
    async def child():
        first = rt.current_stream()
        await asyncio.sleep(0)
        assert rt.current_stream() is first
        return first

    async def parent():
        with rt.Stream() as chosen:
            children = await asyncio.gather(child(), child())
            in_executor = await asyncio.to_thread(rt.current_stream)
            assert rt.current_stream() is chosen
        return [rt.current_stream(), chosen, in_executor, *children]

    streams = [rt.current_stream(), in_thread(rt.current_stream), *asyncio.run(parent())]
    assert len(set(streams)) == 7


def test_stream_blocks_nest():
    outside = rt.current_stream()
    with rt.Stream() as outer:
        with rt.Stream() as inner, outer:
            assert rt.current_stream() is outer is not inner
        assert rt.current_stream() is outer
    assert rt.current_stream() is outside


def test_a_stalled_stream_holds_up_no_other(rig):
    with rig.held():
        stalled = rt.current_stream().record()
        with rt.Stream():
            assert rig.read(rig.add(rig.full(1), 2)) == 3
        assert not stalled.done()
    stalled.wait()
    assert stalled.done() and stalled.exception() is None


def test_a_read_waits_for_another_streams_write(rig):
    x = rig.full(1)
    with rig.held():
        rig.add(x, 10, out=x)
        with rt.Stream() as reader:
            y = rig.add(x, 100)
            assert not reader.record().done()
    assert rig.read(y) == 111


def test_a_write_waits_for_other_streams_reads(rig):
    x, readers, copies = rig.full(1), [rt.Stream(), rt.Stream()], []
    with ExitStack() as stack:
        for reader in readers:
            with reader:
                stack.enter_context(rig.held())
                copies.append(rig.add(x, 0))
        rig.add(x, 5, out=x)
        assert not rt.current_stream().record().done()
    assert [rig.read(memory) for memory in (*copies, x)] == [1, 1, 6]


def test_a_write_waits_for_another_streams_write(rig):
    zero, x = rig.full(0), rig.full(0)
    with rig.held():
        rig.add(zero, 1, out=x)
        with rt.Stream() as second:
            rig.add(zero, 2, out=x)
            assert not second.record().done()
    assert rig.read(x) == 2


def test_readers_of_shared_weights_overlap(rig):
    weights = rig.full(7)
    with rig.held():
        slow = rig.add(weights, 1)
        with rt.Stream():
            assert rig.read(rig.add(weights, 2)) == 9
        assert not rt.current_stream().record().done()
    assert rig.read(slow) == 8


def test_memory_in_use_is_not_given_to_another_stream(rig):
    x = rig.add(rig.full(1), 0)
    rt.wait()
    with rig.held():
        y = rig.add(x, 1)
        address = x.address
        del x
        with rt.Stream():
            others = [rig.full(50) for _ in range(8)]
            assert address not in [other.address for other in others]
            rt.wait()
    assert rig.read(y) == 2


def test_waiting_for_memory_waits_for_the_stream_that_writes_it(rig):
    x = rig.full(0)
    with rt.Stream() as writer:
        let_go = rig.hold()
        y = rig.add(x, 1)
    threading.Timer(0.02, let_go).start()
    rt.wait([y])
    assert writer.record().done()


def test_device_synchronize_waits_for_every_stream(rig, device):
    with rt.Stream() as other:
        threading.Timer(0.02, rig.hold()).start()
    device.synchronize()
    assert other.record().done()


def test_an_event_covers_only_what_came_before_it(rig):
    rig.add(rig.full(0), 1)
    early = rt.current_stream().record()
    with rig.held():
        late = rt.current_stream().record()
        early.wait()
        assert not late.done()


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_on_stalled_streams_keep_program_order(rig, seed):
    choose = random.Random(seed)
    streams = [rt.Stream() for _ in range(3)]
    memories, expected = [rig.full(0) for _ in range(5)], [0] * 5
    stalls = []
    for step in range(300):
        source, target = choose.randrange(5), choose.randrange(5)
        with choose.choice(streams):
            if choose.random() < 0.05:
                stalls.append(rig.hold())
            # With no `out`, the target's old memory is dropped while it may be in use.
            memories[target] = rig.add(memories[source], step, out=choose.choice([memories[target], None]))
        expected[target] = expected[source] + step
        if stalls and choose.random() < 0.04:
            stalls.pop(choose.randrange(len(stalls)))()
    for let_go in stalls:
        let_go()
    assert [rig.read(memory) for memory in memories] == expected


def test_threads_take_turns_on_one_array(rig):
    total = rig.full(0)

    def work(_):
        for _ in range(500):
            rig.add(total, 1, out=total)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert rig.read(total) == 2000


def test_more_tasks_than_lanes_share_them(rig):
    async def task(value, everyone):
        x = rig.add(rig.full(value), 1)
        await everyone.wait()
        return await rig.read_later(x)

    async def main(count):
        everyone = asyncio.Barrier(count)
        return await asyncio.gather(*(task(value, everyone) for value in range(count)))

    borrowers = sum(lane.borrowers for lane in rig.engine.lanes)
    assert asyncio.run(main(MAX_LANES + 20)) == list(range(1, MAX_LANES + 21))
    until(lambda: sum(lane.borrowers for lane in rig.engine.lanes) <= borrowers)


def test_a_new_task_does_not_get_the_lane_that_a_cancelled_one_left_busy(rig):
    async def abandon():
        return rig.hold(), rt.current_stream().record()

    async def main():
        let_go, stalled = await asyncio.create_task(abandon())
        await asyncio.sleep(0)
        assert await asyncio.create_task(fresh()) == 2
        assert not stalled.done()
        let_go()

    async def fresh():
        return await rig.read_later(rig.add(rig.full(1), 1))

    asyncio.run(main())


def test_copies_between_devices_do_not_wait_for_their_source(rig, mock):
    for source, target in ((rig, mock), (mock, rig)):
        x = source.full(1)
        with source.held():
            moved = target.engine.fetch(source.add(x, 1))
            assert not rt.current_stream().record().done()
        assert target.read(target.add(moved, 1)) == 3


def test_memory_of_another_device_is_refused(rig, mock):
    with pytest.raises(TypeError, match="is not memory of"):
        rig.add(mock.full(0), 1)


def test_a_library_call_runs_in_stream_order():
    rig = rig_for("cpu")
    x = rig.full(1)
    values = x.handle[: x.nbytes].view(np.int32)
    with rig.held():
        rig.add(x, 2, out=x)
        rig.engine.call(Routine("double", lambda queue: np.multiply(values, 2, out=values)), [], [x], [x])
        rig.add(x, 1, out=x)
    assert rig.read(x) == 7
