"""Other tasks and threads go on while a call needs memory that its stream cannot wait for."""

import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from runtime_rig import MIB, PATIENCE, busy_block, until

import fusile as fs
from fusile import _runtime as rt
from fusile._runtime.backlog import Gate

#: Four MiB of float32. That fits in none of the three blocks of 3 MiB that fill the device.
LENGTH = MIB


class PlayedReservations:
    """For a device that has none. On the CPU, backing a block spoils what was written to it too early."""

    page_bytes = 2 * MIB

    def __init__(self, backend):
        self.reserve, self.blocks = backend.allocate, {}

    def give_up(self, handles):
        return 0

    def back(self, handle):
        if isinstance(handle, np.ndarray):
            handle.fill(255)


class Shortage:
    """The device has CUDA's habit of mapping memory at once, so it cannot join busy blocks."""

    def __init__(self, rig, monkeypatch):
        self.rig, self.waits = rig, 0
        self.seed, self.other = fs.asarray(np.float32([1])), fs.asarray(np.float32([5]))
        fs.synchronize(self.large()), fs.synchronize(self.other * 2), fs.reclaim()
        drain = rig.engine.drain

        def counted():
            self.waits += 1
            drain()

        backend = rig.engine.backend
        monkeypatch.setattr(backend, "allocates_lazily", False)
        monkeypatch.setattr(backend, "reservations", backend.reservations or PlayedReservations(backend))
        monkeypatch.setattr(rig.engine.allocator, "_remnant_bytes", 0)
        monkeypatch.setattr(rig.engine, "drain", counted)

    def large(self, length=LENGTH):
        return fs.broadcast_to(self.seed, (length,)) + 1

    def full_device(self):
        return busy_block(self.rig, 3 * MIB, 3)

    def at_the_first_wait(self, call):
        threading.Thread(target=lambda: (until(lambda: self.waits), call())).start()

    async def lets_others_go_on(self, stalled, waits=1):
        """Somebody waits for memory, and meanwhile the loop turns and the submitting lock is free."""
        while self.waits < waits and not stalled.done():
            await asyncio.sleep(0.001)
        fs.eval(self.other * 2)
        assert not stalled.done()

    def outcome(self, call, then=lambda: None):
        """What a function of `fs.aio` gives if it is called on the full device."""

        async def main():
            with self.full_device() as (stalled, _):
                task = asyncio.create_task(call())
                then()
                await self.lets_others_go_on(stalled)
                assert not task.done()
            return await task

        return asyncio.run(main())

    def in_thread(self, work):
        """What a blocking call gives on the full device. While it waits, other threads launch."""
        with ThreadPoolExecutor(1) as pool:
            with self.full_device() as (stalled, _):
                working = pool.submit(work)
                asyncio.run(self.lets_others_go_on(stalled))
            return working.result(PATIENCE)


@pytest.fixture
def short(small, rig, monkeypatch):
    return Shortage(rig, monkeypatch)


@pytest.fixture
def no_reservations(short, monkeypatch):
    monkeypatch.setattr(short.rig.engine.backend, "reservations", None)


def test_synchronize_launches_what_its_trees_held_at_the_call(short):
    arrays = [y := short.large()]
    short.outcome(lambda: fs.aio.synchronize({"arrays": arrays}), arrays.clear)
    assert y._value.memory.pending_write is None
    assert (fs.to_numpy(y) == 2).all()


@pytest.mark.parametrize("way", [lambda y: y, lambda y: y.reshape(2, -1).T, lambda y: y[:3]], ids=list("abc"))
def test_to_numpy_of_any_view(short, way):
    y = short.large()
    host = short.outcome(lambda: fs.aio.to_numpy(way(y)))
    np.testing.assert_array_equal(host, way(np.full(LENGTH, 2, np.float32)), strict=True)


def test_a_snapshot_takes_no_memory_of_its_own(short):
    assert (short.outcome(lambda: fs.aio.to_numpy(short.large(2 * LENGTH))) == 2).all()


def test_to_numpy_of_a_tree_does_not_see_later_writes(short):
    stored = fs.asarray(np.float32([[1, 2], [3, 4]]))
    arrays = {"stored": stored, "large": short.large(), "turned": stored.T, "none": stored[:0], "name": "a"}
    found = short.outcome(lambda: fs.aio.to_numpy(arrays), lambda: stored.fill(0))
    assert found["stored"].tolist() == [[1, 2], [3, 4]] and found["turned"].tolist() == [[1, 3], [2, 4]]
    assert (found["large"] == 2).all() and found["none"].shape == (0, 2) and found["name"] == "a"
    assert stored.tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("target", ["operand", "array"])
def test_a_write_comes_after_the_download_that_still_waits_for_memory(short, target):
    async def main():
        with short.full_device() as (stalled, let_go):
            download = fs.aio.to_numpy(y := short.large())
            await short.lets_others_go_on(stalled)
            threading.Timer(0.02, let_go).start()
            (short.seed if target == "operand" else y).fill(9)
        return await download, y

    host, y = asyncio.run(main())
    assert (host == 2).all() and (fs.to_numpy(y) == (2 if target == "operand" else 9)).all()


@pytest.mark.parametrize("dtype", [None, fs.int32])
def test_asarray_has_its_snapshot_when_the_call_returns(short, dtype):
    host = np.full(LENGTH, 7, np.float32)
    x = short.outcome(lambda: fs.aio.asarray(host, dtype), lambda: host.fill(0))
    np.testing.assert_array_equal(fs.to_numpy(x), np.full(LENGTH, 7, dtype or np.float32), strict=True)


@pytest.mark.parametrize("kind", [np.array, list])
def test_a_small_upload_awaits_memory_too(short, monkeypatch, kind):
    host, allocator = kind(range(3000)), short.rig.engine.allocator

    def call():
        monkeypatch.setattr(allocator, "capacity", allocator.capacity - MIB + 8192)
        monkeypatch.setattr(allocator, "_free_in_order", lambda lane: False)
        return fs.aio.asarray(host)

    assert short.outcome(call, host.reverse if kind is list else lambda: host.fill(0)).tolist() == [
        *range(3000)
    ]


def test_a_copy_from_another_device_has_its_snapshot_too(short, device):
    if device == "cpu":
        pytest.skip("it needs two devices")
    source = fs.asarray(np.full(LENGTH, 7, np.float32), device="cpu")
    x = short.outcome(lambda: fs.aio.asarray(source, device=device), lambda: source.fill(0))
    assert x.device is device and (fs.to_numpy(x) == 7).all()


def test_a_block_that_the_backlog_has_yet_to_use_is_awaited(short):
    engine, opened = short.rig.engine, threading.Event()

    async def main():
        with busy_block(short.rig, 8 * MIB) as (stalled, _):
            engine.submit(rt.Stream(), None, lambda queue: None, [], [], gate=Gate(opened.wait))
            try:
                download = fs.aio.to_numpy(short.large())
                await short.lets_others_go_on(stalled)
            finally:
                opened.set()
        return await download

    assert (asyncio.run(main()) == 2).all()


def test_memory_that_others_take_meanwhile_is_awaited_again(short, monkeypatch):
    counted, blocks, stalls = short.rig.engine.drain, ExitStack(), []

    def overtaken():
        counted()
        if len(stalls) < 3:
            stalls.append(blocks.enter_context(short.full_device()))

    async def main():
        stalls.append(blocks.enter_context(short.full_device()))
        download = fs.aio.to_numpy(short.large())
        for turn in range(3):
            until(lambda: short.waits > turn)  # noqa: B023
            await short.lets_others_go_on(stalls[turn][0])
            stalls[turn][1]()
        return await download

    monkeypatch.setattr(short.rig.engine, "drain", overtaken)
    with blocks:
        assert (asyncio.run(main()) == 2).all()


def test_a_pool_that_has_grown_too_large_is_awaited(short, monkeypatch):
    async def main():
        with short.full_device() as (stalled, _):
            monkeypatch.setattr(short.rig.engine.allocator, "capacity", 1 << 40)
            monkeypatch.setattr(short.rig.engine, "threshold", 4 * MIB)
            download = fs.aio.to_numpy(short.large())
            until(lambda: short.waits)
            assert not stalled.done()
        return await download

    assert (asyncio.run(main()) == 2).all()


def test_no_call_waits_for_a_thread_that_waits_with_the_lock(short, no_reservations):
    y, stored, host = short.large(), fs.asarray(np.float32([1, 2])), np.float32([3, 4])

    def stall():
        with rt.submitting:
            short.seed.fill(9)

    async def main():
        with ThreadPoolExecutor(1) as pool, short.full_device() as (stalled, _):
            write = pool.submit(stall)
            until(lambda: short.waits)
            calls = (
                fs.aio.to_numpy([stored, stored + 1]),
                fs.aio.asarray(host),
                fs.aio.synchronize(stored * 2),
            )
            host.fill(0)
            assert not stalled.done() and not write.done()
        return await asyncio.gather(*calls)

    hosts, x, _ = asyncio.run(main())
    assert [each.tolist() for each in (*hosts, x)] == [[1, 2], [2, 3], [3, 4]]
    assert (fs.to_numpy(y) == 2).all() and short.seed.tolist() == [9]


def test_cancelling_ends_the_wait_and_not_the_work(short):
    async def main():
        with short.full_device() as (stalled, _):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(fs.aio.synchronize(y := short.large()), 0.01)
            assert not stalled.done()
        return y

    y = asyncio.run(main())
    until(lambda: y._value.memory is not None)
    assert (fs.to_numpy(y) == 2).all()


def test_a_fault_is_raised_by_the_await(short):
    table, position = fs.asarray(np.float32([1, 2])), fs.asarray(np.int32([5]))

    def call():
        with fs.Stream():
            return fs.aio.synchronize(short.large() + table[position])

    with fs.profile(), pytest.raises(IndexError, match="index 5 is out of bounds"):  # no index is at hand
        short.outcome(call)


def test_the_await_raises_if_the_memory_is_gone_by_then(short):
    taken = []

    def take():
        with rt.submitting:
            taken.extend(short.rig.engine.allocate(3 * MIB) for _ in range(3))

    async def main():
        with short.full_device() as (stalled, _):
            waiting = fs.aio.synchronize(y := short.large())
            await short.lets_others_go_on(stalled)
            take()
        with pytest.raises(fs.OutOfMemoryError, match="cannot allocate 4 MiB"):
            await waiting
        taken.clear()
        return await fs.aio.to_numpy(y)

    assert (asyncio.run(main()) == 2).all()


def test_no_garbage_is_collected_where_waiting_is_enough(short, monkeypatch):
    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(None))
    assert (short.outcome(lambda: fs.aio.to_numpy(short.large())) == 2).all()
    assert not collections


def test_a_small_download_waits_without_the_lock(short):
    def small_result():
        return short.large()[:3]

    assert fs.to_numpy(small_result()).tolist() == [2] * 3
    short.rig.engine.drain(), short.rig.engine.allocator.release(0)  # this keeps the pinned memory
    short.waits = 0
    assert short.in_thread(lambda: fs.to_numpy(small_result())).tolist() == [2] * 3


@pytest.mark.parametrize(
    "write", [lambda x: x.__iadd__(8), lambda x: x.__setitem__(..., x + 8)], ids=["+=", "="]
)
def test_a_write_waits_for_its_readers_without_the_lock_and_happens_once(short, write):
    reader = short.large()
    short.in_thread(lambda: write(short.seed))
    assert short.seed.tolist() == [9] and (fs.to_numpy(reader) == 2).all()


def test_a_write_to_a_pending_array_waits_without_the_lock(short):
    y = short.large()
    short.in_thread(lambda: y.__iadd__(8))
    assert (fs.to_numpy(y) == 10).all()


def test_a_product_waits_for_its_operands_without_the_lock(short):
    a, b = short.large().reshape(-1, 128), fs.asarray(np.ones((128, 64), np.float32))
    assert (fs.to_numpy(short.in_thread(lambda: a @ b)) == 256).all()


def test_a_write_that_waits_with_the_lock_happens_once(short, no_reservations):
    total = fs.asarray(np.float32([1]))
    with short.full_device() as (_, let_go):
        short.at_the_first_wait(let_go)
        total += fs.cumsum(short.large(LENGTH - 8))[-1]
    assert short.waits and total.tolist() == [1 + 2 * (LENGTH - 8)]


def write(short):
    total = fs.zeros(1)
    total += fs.cumsum(short.large(LENGTH - 8))[-1]
    return total


def backward_pass(short):
    return fs.grad(lambda x: x[::2].sum())(short.large())


def product(short):
    return short.large().reshape(-1, 512) @ short.large(512 * 64).reshape(512, 64)


def upload(short):
    return fs.asarray(np.arange(LENGTH, dtype=np.float32))


@fs.jit
def spread(seed):
    return fs.cumsum(fs.broadcast_to(seed, (LENGTH,)) + 1)


@fs.jit
def counted(seed):
    start = fs.zeros(()), fs.broadcast_to(seed, (3 * LENGTH // 4 + 1,)) + 1
    return fs.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * 2), start)[1]


CALLS = {
    "eval": (Shortage.large, 2),
    "write": (write, 2 * (LENGTH - 8)),
    "backward pass": (backward_pass, 1 - np.arange(LENGTH) % 2),
    "product": (product, 2048),
    "upload": (upload, np.arange(LENGTH)),
    "replay": (lambda short: spread(short.seed), 2 * np.arange(1, LENGTH + 1)),
    "loop": (lambda short: counted(short.seed), 16),
}


@pytest.mark.parametrize("name", CALLS)
def test_no_call_in_a_coroutine_waits_for_memory(short, name):
    (call, expected), engine = CALLS[name], short.rig.engine
    if name == "upload" and engine.backend.host_memory:
        pytest.skip("the host has new memory at once")
    for _ in range(4):
        fs.synchronize(call(short))
    engine.allocator.release(0)
    short.waits = 0

    async def main():
        with short.full_device() as (stalled, _):
            fs.eval(result := call(short))
            assert engine.allocator.unbacked and not short.waits and not stalled.done()
        return await fs.aio.to_numpy(result)

    assert (asyncio.run(main()) == expected).all()
    assert not engine.allocator.unbacked and engine.used + engine.cached <= engine.allocator.capacity


def test_a_thread_that_cannot_let_go_of_the_lock_does_not_wait(short):
    with short.full_device() as (stalled, _):
        with rt.submitting:
            fs.eval(y := short.large())
        assert not short.waits and not stalled.done()
    assert (fs.to_numpy(y) == 2).all()


def test_blocks_are_reserved_and_given_up_many_times_behind_one_stall(short):
    lengths, sums = [LENGTH + step * LENGTH // 4 for step in (0, 2, 1, 4, 0, 3, 3, 1)], []
    with short.full_device() as (stalled, _):
        for length in lengths:
            with fs.Stream(), rt.submitting:
                fs.eval(y := short.large(length))
                fs.eval(total := y.sum())
                sums.append(total)
                del y
        assert len(short.rig.engine.allocator.unbacked) > 2 and not stalled.done()
    assert [each.item() for each in sums] == [2 * length for length in lengths]
    fs.reclaim()
    assert not short.rig.engine.backend.reservations.blocks


def test_a_reservation_leaves_other_blocks_to_the_driver_as_far_as_it_can_spare_the_room(short, monkeypatch):
    engine, backend = short.rig.engine, short.rig.engine.backend
    monkeypatch.setattr(backend, "reachable_bytes", lambda: 1 << 40)
    monkeypatch.setattr(backend.reservations, "give_up", lambda handles: (1 << 40) - 7 * MIB)
    with short.full_device() as (stalled, let_go), rt.submitting:
        blocks = [engine.allocate(nbytes) for nbytes in (4 * MIB, 2 * MIB, MIB)]
        assert list(engine.allocator.unbacked) == [blocks[0].address] and not short.waits
        short.at_the_first_wait(let_go)
        engine.allocate(MIB)
        assert stalled.done()


def test_a_reserved_block_counts_its_whole_pages(short):
    engine = short.rig.engine
    with short.full_device(), rt.submitting:
        before = engine.rounding
        block = engine.allocate(3 * MIB + 1)
        assert engine.rounding - before == 4 * MIB - block.nbytes


def test_no_more_is_reserved_than_there_is_room_for(short):
    with short.full_device() as (stalled, _), rt.submitting:
        fs.eval(first := short.large(), second := short.large() * 2)
        with pytest.raises(fs.OutOfMemoryError, match="cannot allocate 4 MiB"):
            fs.eval(short.large() * 3)
        assert not stalled.done()
    assert (fs.to_numpy(first) == 2).all() and (fs.to_numpy(second) == 4).all()


def test_memory_that_may_lie_in_fragments_is_waited_for(short, monkeypatch):
    backend, freed = short.rig.engine.backend, []

    def slowly(handles, free=backend.free):
        time.sleep(0.02 * len(handles))
        freed.extend(map(id, handles))
        free(handles)

    monkeypatch.setattr(backend.reservations, "give_up", lambda handles: 1 << 50)
    monkeypatch.setattr(backend, "free", slowly)
    with short.full_device() as (stalled, let_go), rt.submitting:
        short.at_the_first_wait(let_go)
        fs.eval(y := short.large())
        assert stalled.done() and len(freed) >= 3 and not backend.reservations.blocks
    assert (fs.to_numpy(y) == 2).all()


@pytest.mark.parametrize("size", [MIB, 8 * MIB, 48 * MIB, 100 * MIB])
def test_the_driver_keeps_no_more_of_a_pool_than_is_foreseen(rig, size):
    if rig.kind != "cuda":
        pytest.skip("only CUDA has reservations")
    from fusile._backends.cuda.backend import CudaBackend, _bytes_in

    backend = CudaBackend(rig.engine.device._index)
    handles = [backend.allocate(size)[0] for _ in range(24)]
    freed, kept = handles[:12:2] + handles[13:], handles[1:12:2] + handles[12:13]
    foreseen = backend.reservations.give_up(freed)
    backend.free(freed)
    with backend.context:
        assert 7 * size <= _bytes_in(backend._pool) <= foreseen <= 7 * (size + 64 * MIB)
    backend.free(kept)


def test_memory_that_another_program_takes_from_a_reservation_comes_from_the_host(short, monkeypatch, caplog):
    if short.rig.kind != "cuda":
        pytest.skip("only CUDA has reservations")
    from fusile._backends.cuda import reservations

    create, asked = reservations.driver.cuMemCreate, []

    def cuMemCreate(*arguments):
        asked.append(arguments)
        is_refused = len(asked) == 2
        return (
            (reservations.driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, 0) if is_refused else create(*arguments)
        )

    short.rig.engine.staging.take(4 * LENGTH, grow=True)
    monkeypatch.setattr(reservations, "PIECE_BYTES", 2 * MIB)
    monkeypatch.setattr(reservations.driver, "cuMemCreate", cuMemCreate)
    with short.full_device(), rt.submitting:
        x = upload(short)
    x += 1
    assert (fs.to_numpy(x) == np.arange(LENGTH) + 1).all()
    assert "2 MiB of an array are in the host's" in caplog.text


@contextmanager
def holder_that_waits(seconds=PATIENCE):
    """Another thread waits with the submitting lock, until the block ends or for that long."""
    began, ended = threading.Event(), threading.Event()

    def hold():
        with rt.submitting:
            rt.submitting.wait_first(lambda: (began.set(), ended.wait(seconds)))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(hold)
        assert began.wait(PATIENCE)
        try:
            yield
        finally:
            ended.set()


@pytest.mark.parametrize("dtype", [None, fs.float32])
def test_an_array_that_needs_no_conversion_stays_itself_while_another_thread_waits(device, dtype):
    x = fs.asarray(np.float32([1, 2]))
    with holder_that_waits():
        waiting = fs.aio.asarray(x, dtype, device=device)
    assert asyncio.run(waiting) is x


def test_a_gradient_passes_through_asarray_while_another_thread_waits(device):
    def loss(x):
        parts = [x * 2, x * 3]
        with holder_that_waits(0.05):
            waiting = fs.aio.asarray(parts)
        return asyncio.run(waiting).sum()

    assert fs.grad(loss)(fs.asarray(np.float32([1, 2]))).tolist() == [5, 5]


def test_nothing_is_handed_over_from_inside_jit(device, monkeypatch):
    @fs.jit
    def launches(x):
        fs.aio.synchronize(y := x * 2).close()
        return y + 1

    monkeypatch.setattr(fs.aio, "submitting", SimpleNamespace(attempt=lambda function, argument: None))
    assert [launches(fs.asarray(np.float32([n]))).item() for n in range(4)] == [1, 3, 5, 7]
    with pytest.raises(RuntimeError, match=r"inside fs\.jit"):
        fs.jit(lambda x: fs.aio.to_numpy(x * 2).close())(fs.ones(2))
