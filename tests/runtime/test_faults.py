"""Who sees an error that is found late: a kernel's fault, a failed compile, a lost device."""

import asyncio
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from runtime_rig import PATIENCE, in_thread, novel_kernel, rig_for, run_script, until

import fusile as fs
from fusile import _runtime as rt
from fusile._errors import CompileError, DeviceError, KernelError
from fusile._runtime.protocol import Routine


@pytest.fixture
def unraisable(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: seen.append(str(report.exc_value)))
    return seen


def test_a_fault_marks_what_is_computed_from_it_until_overwritten_whole(rig):
    good = rig.full(1)
    bad = rig.fail(good, -5)
    derived = rig.add(rig.add(bad, 1), 1, program=rig.checked)
    for memory in (bad, derived, derived):
        with pytest.raises(KernelError, match="bad amount -5") as caught:
            rig.read(memory)
    assert (caught.value.filename, caught.value.lineno) == ("user.py", 7)
    assert rig.read(good) == 1

    with pytest.raises(IndexError):
        rig.read(rig.add(good, 1, out=bad, whole=False))
    assert rig.read(rig.add(good, 1, out=bad)) == 2


def test_the_launching_streams_next_wait_raises_once(rig):
    rig.fail(rig.full(1))
    rig.engine.drain()  # an idle stream has its fault all the same
    with pytest.raises(KernelError):
        fs.synchronize()
    fs.synchronize()
    assert rig.read(rig.add(rig.full(1), 1, program=rig.checked)) == 2


def test_other_streams_see_a_fault_only_in_its_results(rig, device):
    good = rig.full(1)
    bad = rig.fail(good)

    def other():
        device.synchronize()
        derived = rig.add(bad, 1)
        rt.wait()
        with pytest.raises(KernelError):
            rt.wait([derived])
        return rig.read(good)

    assert in_thread(other) == 1
    with pytest.raises(KernelError):
        rt.wait()


def test_a_fault_still_in_flight_reaches_a_reader_on_another_stream(rig):
    x = rig.full(1)
    with rig.held():
        bad = rig.fail(x)
        with rt.Stream():
            derived = rig.add(bad, 1, program=rig.checked)
    with rt.Stream(), pytest.raises(KernelError):
        rig.read(derived)


def test_a_fault_follows_a_copy_to_another_device(rig, mock):
    moved = mock.engine.fetch(rig.fail(rig.full(1)))
    with rt.Stream(), pytest.raises(KernelError):
        mock.read(moved)


def test_one_fault_among_many_checked_launches_is_found(rig):
    x = rig.full(0)
    results = [rig.add(x, -7 if step == 150 else step, program=rig.checked) for step in range(300)]
    with pytest.raises(KernelError, match="-7"):
        rt.wait()
    assert [rig.read(results[step]) for step in (149, 151, 299)] == [149, 151, 299]
    assert [rig.read(rig.add(x, 1, program=rig.checked)) for _ in range(10)] == [1] * 10


def test_of_several_faults_the_first_is_raised_and_the_next_is_noted(rig, unraisable):
    x = rig.full(0)
    for amount in range(1, 300):
        rig.fail(x, -amount)
    with pytest.raises(KernelError, match=r"bad amount -1\nMore has failed .*: bad amount -2"):
        rt.wait()
    rt.wait()
    assert unraisable == []


def test_an_event_carries_the_faults_before_it_to_every_waiter(rig):
    x = rig.full(1)
    before = rt.current_stream().record()
    rig.fail(x)
    after, statuses = rt.current_stream().record(), []
    after.add_done_callback(lambda event: statuses.append(event.exception()))

    async def wait():
        await after

    before.wait()
    for waiter in (after.wait, lambda: asyncio.run(wait())):
        with pytest.raises(KernelError):
            waiter()
    until(lambda: statuses)
    assert isinstance(statuses[0], KernelError) and before.exception() is None
    rt.wait()


def test_a_fault_that_nobody_observes_is_reported(rig, device, unraisable):
    with rt.Stream():
        rig.fail(rig.full(1), -3)
    device.synchronize()
    assert unraisable == ["bad amount -3"]


def test_a_long_chain_of_checked_launches_keeps_no_history(rig):
    x, blocks = rig.full(0), []
    for launches in (2000, 10_000):  # the first compile the kernel, and fill the queue with checks
        for _ in range(launches):
            x = rig.add(x, 1, program=rig.checked)
        rig.engine.drain()
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 5000
    assert rig.read(x) == 12_000


def test_a_compile_error_marks_the_outputs_and_spares_the_device(rig, monkeypatch):
    def refuse(source):
        raise CompileError("refused")

    monkeypatch.setattr(rig.engine.backend.toolchain(), "compile", refuse)
    program, x = rig.engine.program(novel_kernel()), rig.full(1)
    for _ in range(2):
        with pytest.raises(CompileError, match="refused"):
            rig.read(rig.add(rig.add(x, 1, program=program), 1))
    assert rig.read(rig.add(x, 1)) == 2


def test_source_that_the_compiler_rejects_gives_its_log(rig, device):
    if device == "cpu":
        pytest.skip("LLVM is given no text that a kernel could spoil")
    with pytest.raises(CompileError, match="undeclared_thing"):
        rig.engine.backend.toolchain().compile("int f(void) { return undeclared_thing; }")


def test_an_exception_in_a_library_call_is_a_fault():
    rig = rig_for("cpu")
    x = rig.full(0)
    rig.engine.call(Routine("divide", lambda queue: 1 / 0), [], [], [x])
    with pytest.raises(ZeroDivisionError):
        rig.read(x)
    rt.wait()


def test_a_driver_fault_reaches_every_waiter_even_if_nothing_calls_back(mock):
    async def wait(event):
        await event

    x, statuses = mock.full(0), []
    with ThreadPoolExecutor(3) as pool, mock.held():
        early = rt.current_stream().record()
        for _ in range(500):
            x = mock.add(x, 1)
        backlogged = rt.current_stream().record()
        waiters = [pool.submit(early.wait), *(pool.submit(asyncio.run, wait(e)) for e in (early, backlogged))]
        early.add_done_callback(lambda event: statuses.append(event.exception()))
        assert not early._fences[0].poll(0.02)
        mock.engine.backend.faulted = True
        until(lambda: statuses)
        errors = [*statuses, *(waiter.exception(PATIENCE) for waiter in waiters)]
    assert [type(error) for error in errors] == [DeviceError] * 4

    for use in (fs.synchronize, lambda: mock.add(x, 1), lambda: mock.read(x), lambda: mock.full(0)):
        with pytest.raises(DeviceError, match=r"can no longer be used.*status 700"):
            use()
    healthy = rig_for("cpu")
    rt.wait([healthy.full(1)])
    assert healthy.read(healthy.full(1)) == 1
    gc.collect()


#: Each breaks the current stream for real, once `trigger` is called.
BREAKERS = {
    "cuda": """
        trigger = rig.hold()
        rig.add(rig.engine.adopt(1 << 12, 16, object()), 1)
    """,
    "opencl": """
        import pyopencl as cl
        from fusile._runtime.protocol import Routine
        user_event = cl.UserEvent(rig.engine.backend._context)
        queue = rt.current_stream()._lanes[rig.engine].queue._queue
        doomed = cl.enqueue_marker(queue, wait_for=[user_event])  # PoCL aborts if nobody holds this
        rig.engine.call(Routine("doomed", lambda queue: None), [], [], [])
        trigger = lambda: user_event.set_status(-5)
    """,
}


def test_a_real_driver_fault_reaches_every_waiter(device):
    if device == "cpu":
        pytest.skip("the CPU has no driver")
    code = f"""
        import asyncio
        rig = rig_for({device.name!r})
        {BREAKERS[device.name.partition(":")[0]].strip()}
        event, statuses = rt.current_stream().record(), []
        event.add_done_callback(lambda event: statuses.append(event.exception()))

        async def main():
            asyncio.get_running_loop().call_later(0.05, trigger)
            return await asyncio.gather(event, asyncio.to_thread(event.wait), return_exceptions=True)

        errors = asyncio.run(main())
        until(lambda: statuses)
        healthy = rig_for("cpu")
        print(*[type(error).__name__ for error in errors + statuses], healthy.read(healthy.full(1)))
    """
    assert run_script(code) == "DeviceError DeviceError DeviceError 1"
