"""What waiting costs: latency, the event loop's lag, and a server's throughput, beside the peers.

python benchmarks/waiting.py                      # the default device; on CUDA, with CuPy and JAX
python benchmarks/waiting.py --peers torch,jax
python benchmarks/waiting.py --device cpu --peers ""
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache, partial

import libraries
import numpy as np
from harness import seconds_per_call

import fusile as fs

TICK = 0.001
TASKS = 32
WARMING_SECONDS, SERVING_SECONDS = 0.25, 0.5
#: Requests, which pass through four square layers: rows, width, and whether each gets a task of its own.
REQUESTS = [(8, 1024, False), (16, 256, False), (16, 256, True), (2048, 1024, False)]


def report(what, value, unit, goal=""):
    print(f"{what:<62}{value:>12,.2f} {unit:<7}{goal}", flush=True)


@asynccontextmanager
async def ticker():
    """Collects by how many milliseconds each tick of a 1 ms timer is late."""
    lags = []

    async def tick():
        while True:
            start = time.perf_counter()
            await asyncio.sleep(TICK)
            lags.append(1000 * (time.perf_counter() - start - TICK))

    task = asyncio.create_task(tick())
    await asyncio.sleep(2 * TICK)
    yield lags
    await asyncio.sleep(2 * TICK)  # the tick that was held up has yet to be counted
    task.cancel()


async def median_seconds(step, count):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        await step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


async def cold_compiles():
    """It runs first, so that its first figure includes loading the compiler."""
    host = np.linspace(0, 1, 1024, dtype=np.float32).reshape(32, 32)
    x = fs.asarray(host)
    square = fs.asarray(np.ones((256, 256), np.float32))
    await fs.aio.synchronize()
    cases = {
        "the process's first compile": (lambda: x + 1, host + 1),
        "a cold compile": (lambda: fs.tanh(x) * fs.exp(x) - 2, np.tanh(host) * np.exp(host) - 2),
        "the first matmul": (lambda: square @ square, 256),
    }
    for name, (compute, expected) in cases.items():
        async with ticker() as lags:
            result = await fs.aio.to_numpy(compute())
        np.testing.assert_allclose(result, expected, atol=1e-5)
        report(f"worst ticker lag across {name}", max(lags), "ms", "goal: 10")


async def latency(cupy):
    x = fs.asarray(np.ones(32, np.float32))
    assert (await fs.aio.to_numpy(x + x) == 2).all()
    idle = seconds_per_call(fs.synchronize, lambda _: None, calls=5000)
    blocking = seconds_per_call(lambda: fs.synchronize(x + x), lambda _: None, calls=300)
    awaited = await median_seconds(lambda: fs.aio.synchronize(x + x), 2000)
    report("idle synchronize, in a task", idle * 1e6, "µs")
    report("tiny kernel and blocking wait", blocking * 1e6, "µs")
    report("tiny kernel and await", awaited * 1e6, "µs", "goal on CUDA: 18")
    if cupy is None:
        return
    y, stream = cupy.xp.ones(32, np.float32), cupy.xp.cuda.Stream(non_blocking=True)

    def step():
        y + y
        return asyncio.to_thread(stream.synchronize)

    with stream:
        await step()  # so that its stream has been used too
        peer_idle = seconds_per_call(stream.synchronize, lambda _: None, calls=5000)
        peer_awaited = await median_seconds(step, 2000)
    report("cupy: idle synchronize", peer_idle * 1e6, "µs", f"ratio {idle / peer_idle:.2f}, goal: 1.25")
    ratio = f"ratio {awaited / peer_awaited:.2f}, goal: 0.5"
    report("cupy: tiny kernel and to_thread", peer_awaited * 1e6, "µs", ratio)


@fs.elementwise
def churn(value, steps):
    for _ in range(steps):
        value = value * 0.5 + 1
    return value


def five_millisecond_kernel():
    """A function that gives an array whose kernel takes about that long."""
    x, steps = fs.asarray(np.zeros(32, np.float32)), 10_000
    for _ in range(3):
        seconds = seconds_per_call(partial(churn, x, steps), fs.synchronize, calls=1, rounds=3)
        steps = round(steps * 0.005 / seconds)
    assert (fs.to_numpy(churn(x, steps)) == 2).all()
    return partial(churn, x, steps)


async def long_work():
    long_kernel = five_millisecond_kernel()
    blocking = seconds_per_call(long_kernel, fs.synchronize, calls=1, rounds=30)
    wall, processor = time.perf_counter(), time.process_time()
    awaited = await median_seconds(lambda: fs.aio.synchronize(long_kernel()), 50)
    cores = (time.process_time() - processor) / (time.perf_counter() - wall)
    report("long kernel and blocking wait", blocking * 1e3, "ms")
    report("long kernel and await", awaited * 1e3, "ms", f"goal: {blocking * 1e3 + 1:.2f}")
    report("processor use while awaiting", cores, "cores", "goal on a GPU: 0.15")

    def launch(count):
        for _ in range(count):
            fs.eval(long_kernel())

    async with ticker() as lags:
        for _ in range(6):
            launch(10)
            await fs.aio.synchronize()
    report("ticker lag while awaiting long work (p99)", np.percentile(lags, 99), "ms", "goal: 2")

    counter = fs.asarray(np.zeros(32, np.float32))
    counter += 1
    await fs.aio.synchronize(counter)
    async with ticker() as lags:
        launch(60)
        for _ in range(5000):
            counter += 1
            await asyncio.sleep(0)
        assert (await fs.aio.to_numpy(counter) == 5001).all()
    report("worst ticker lag with 5,000 launches behind long work", max(lags), "ms", "goal: 10")


async def full_device(device):
    """Queued work still uses four dropped arrays that fill the device, and a new one fits in none of them."""
    long_kernel, seed = five_millisecond_kernel(), fs.asarray(np.float32([1]))
    fifth = device._engine.limits.memory_bytes // seed.itemsize // 5

    def twos(length):
        fs.eval(x := fs.broadcast_to(seed, (length,)) + 1)
        return x

    for _ in range(2):  # the first round loads the kernels
        parts = [twos(fifth) for _ in range(4)]
        for _ in range(200):
            fs.eval(long_kernel())
        while parts:
            fs.eval(parts.pop().max())
        async with ticker() as lags:
            large = twos(2 * fifth)
            await fs.aio.synchronize()
        assert large.min() == large.max() == 2
        del large
        fs.reclaim()
    report("worst ticker lag across a failed allocation behind long work", max(lags), "ms", "goal: 10")


def model(xp, x, *weights):
    for w in weights:
        x = xp.tanh(x @ w) * 0.5 + x
    return x


def fusile_handler(host_weights):
    weights = [fs.asarray(w) for w in host_weights]

    async def handle(request):
        return await fs.aio.to_numpy(model(fs, await fs.aio.asarray(request), *weights))

    return handle


def peer_handler(library, host_weights):
    weights, run = [library.from_host(w) for w in host_weights], library.function(model, 0)
    return lambda request: asyncio.to_thread(
        lambda: library.to_host(run(library.from_host(request), *weights))
    )


async def serve(handle, request, expected, own_task):
    """Requests a second, and the ticker's lag (p99)."""

    async def client(seconds):
        count, end = 0, time.perf_counter() + seconds
        while time.perf_counter() < end:
            reply = await (asyncio.create_task(handle(request)) if own_task else handle(request))
            count += 1
        return count, reply

    await handle(request)
    await asyncio.gather(*(client(WARMING_SECONDS) for _ in range(TASKS)))
    async with ticker() as lags:
        start = time.perf_counter()
        results = await asyncio.gather(*(client(SERVING_SECONDS) for _ in range(TASKS)))
        seconds = time.perf_counter() - start
    for _, reply in results:
        np.testing.assert_allclose(reply[:: len(reply) // 8], expected, atol=1e-3)
    return sum(count for count, _ in results) / seconds, np.percentile(lags, 99)


async def serving(peers, most_rows):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(TASKS))
    rng = np.random.default_rng(0)

    @cache
    def handlers_for(width):
        weights = [rng.standard_normal((width, width), np.float32) / width**0.5 for _ in range(4)]
        handlers = {name: peer_handler(library, weights) for name, library in peers.items()}
        return weights, {**handlers, "fusile": fusile_handler(weights)}

    for rows, width, own_task in REQUESTS:
        weights, handlers = handlers_for(width)
        request = rng.standard_normal((min(rows, most_rows), width), np.float32)
        expected, rates = model(np, request[:: len(request) // 8], *weights), {}
        for name, handle in handlers.items():
            rates[name], lag = await serve(handle, request, expected, own_task)
            note = f"ticker lag {lag:.1f} ms (p99)"
            if name == "fusile":
                note += ", goal: 2"
                note += f"; {rates[name] / rates['jax']:.2f} times JAX, goal: 4" if "jax" in rates else ""
            what = f"{name}: {TASKS} clients, {request.shape}" + ", a task for each request" * own_task
            report(what, rates[name], "req/s", note)


async def measure(device, peer_names):
    await cold_compiles()
    await long_work()  # before the peers' threads can add to the process's time
    if device.name.startswith("cuda"):
        await full_device(device)
    peers = {name: libraries.make(name, on_gpu=device != "cpu") for name in peer_names}
    await latency(peers.pop("cupy", None))
    await serving(peers, 2048 if device != "cpu" else 64)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device")
    parser.add_argument("--peers", help="of cupy, torch and jax, with commas")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["FUSILE_CACHE_DIR"] = empty_cache
        device = fs.device(options.device)
        default_peers = "cupy,jax" if device.name.startswith("cuda") else ""
        peers = default_peers if options.peers is None else options.peers
        print(device)
        with fs.default_device(device):
            asyncio.run(measure(device, [name for name in peers.split(",") if name]))


if __name__ == "__main__":
    main()
