"""`fs.aio`, and arrays that pass between tasks and threads."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusile as fs

LARGE = (1024, 1024)


def test_a_tree_comes_back_with_its_structure_and_sharing(device):
    x = fs.asarray(np.arange(6, dtype=np.float32).reshape(2, 3))

    async def main():
        y = x + 1
        return await fs.aio.to_numpy(
            {"twice": [y, y], "view": x.T, "sum": x.sum(), "none": x[:0], "name": "a"}
        )

    result = asyncio.run(main())
    assert result["twice"][0] is result["twice"][1] and result["name"] == "a"
    assert result["twice"][0].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert result["view"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert result["sum"] == 15 and result["none"].shape == (0, 3)


def test_work_is_launched_at_the_call_and_later_changes_are_not_seen(device):
    async def main():
        x = await fs.aio.asarray([1, 2], "float32")
        arrays = [x]
        with fs.profile() as p:
            waits = fs.aio.synchronize(x + 1), fs.aio.to_numpy(arrays)
        assert (len(p.launches), len(p.transfers)) == (1, 1)
        x += 10
        arrays.clear()
        return await asyncio.gather(*waits)

    nothing, (host,) = asyncio.run(main())
    assert nothing is None and host.tolist() == [1, 2]


def test_a_bare_wait_forces_nothing(device):
    async def main():
        pending = fs.asarray(np.ones(3, np.float32)) + 1
        with fs.profile() as p:
            await fs.aio.synchronize()
            await fs.current_stream().record()
        return p.launches, pending

    assert asyncio.run(main())[0] == []


def test_large_copies_convert_and_reuse_pinned_buffers(device):
    async def main():
        for seed in range(8):
            host = np.random.default_rng(seed).random(LARGE).T
            x = await fs.aio.asarray(host, fs.float32)
            expected = host.astype(np.float32)
            host[:] = 0
            assert x.device is device
            np.testing.assert_array_equal(await fs.aio.to_numpy(x), expected, strict=True)

    fs.reclaim()
    asyncio.run(main())
    assert device._engine.staging.pinned_bytes <= 12 << 20


@pytest.mark.parametrize("size", [4, LARGE])
def test_an_upload_has_its_snapshot_when_the_call_returns(device, size):
    async def main():
        host, uploads = np.empty(size, np.float32), []
        for value in range(3):
            host[:] = value
            uploads.append(fs.aio.asarray(host))
        host[:] = -1
        return await fs.aio.to_numpy(await asyncio.gather(*uploads))

    fs.reclaim()
    for _ in range(2):  # without pinned memory at hand, and with it
        assert [np.unique(host).tolist() for host in asyncio.run(main())] == [[0], [1], [2]]


@pytest.mark.parametrize("dtype", ["bool", "int16", ">i4", "float64", "complex64", fs.bfloat16], ids=str)
def test_small_copies_keep_their_values_in_any_layout(device, dtype):
    table = (np.arange(24).reshape(4, 6) % 5).astype(dtype)
    ways = [
        lambda x: x,
        lambda x: x[1:3],
        lambda x: x[2].copy(),
        lambda x: x.T,
        lambda x: x[:, :1],
        lambda x: x[:0],
    ]

    async def main():
        x = await fs.aio.asarray(table)
        parts = [y for way in ways for y in (way(x), await fs.aio.asarray(way(table)))]
        copies = [fs.aio.to_numpy(y) for y in parts]
        x[...] = 0
        return await asyncio.gather(*copies)

    for _ in range(2):  # the second time, pinned memory is at hand
        for index, found in enumerate(asyncio.run(main())):
            expected = ways[index // 2](table)
            assert found.dtype.name == expected.dtype.name and found.flags.writeable
            np.testing.assert_array_equal(found, expected)


def test_threads_take_large_snapshots_at_once(device):
    def round_trips(seed):
        host = np.random.default_rng(seed).integers(0, 256, 3_000_001 + seed, np.uint8)
        for _ in range(3):
            x, expected = fs.asarray(host, device=device), host.copy()
            host += 1
            np.testing.assert_array_equal(fs.to_numpy(x), expected)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(round_trips, range(3)))


def test_bad_arguments_raise_at_the_call(device):
    with pytest.raises(TypeError, match="cannot live on a device"):
        fs.aio.asarray(np.zeros(LARGE, "U1"))
    with pytest.raises(fs.DeviceError, match="abacus"):
        fs.aio.asarray(np.zeros(LARGE), device="abacus")


def test_many_requests_share_weights_from_tasks_and_threads(device):
    host_weights = np.random.default_rng(0).integers(-2, 3, (64, 64)).astype(np.float32)
    weights = fs.asarray(host_weights) * 2  # pending: whichever task comes first computes it

    async def handle(value):
        request = np.full((32, 64), value, np.float32)
        reply = await fs.aio.to_numpy(await fs.aio.asarray(request, device=device) @ weights + 1)
        np.testing.assert_array_equal(reply, request @ (host_weights * 2) + 1)

    async def serve():
        await asyncio.gather(*map(handle, range(16)))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: asyncio.run(serve()), range(3)))


def test_a_users_long_loop_over_little_data_does_not_run_on_the_callers_thread(device):
    @fs.elementwise
    def churn(value, steps):
        for _ in range(steps):
            value = value * 0.5 + 1
        return value

    x = fs.asarray(np.zeros(1, np.float32))
    fs.synchronize(churn(x, 1))
    y = churn(x, 50_000_000)
    fs.eval(y)
    assert not fs.current_stream().record().done()
    assert float(y[0]) == 2
