"""Kernels written in Python beside the same kernels in CUDA C, and a branching gradient beside the peers.

    python benchmarks/kernels.py                 # on CUDA, with CuPy, JAX and PyTorch
    python benchmarks/kernels.py --device cpu    # smaller sizes, and JAX only

Fusile never contracts `a * b + c`, so the CUDA C twins are built with --fmad=false, and both sides call
fma where they want it. For comparison, each twin is also timed with NVRTC's default contraction.
"""

import argparse
import math
import os
import tempfile
import time
from typing import Any, NamedTuple

import libraries
import numpy as np
from harness import seconds_per_call

import fusile as fs
from fusile import simt

TILE = 16
BINS = 256

TWINS = r"""
#define TILE 16
#define BINS 256

extern "C" __global__ void saxpy(float a, const float *x, const float *y, float *out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = fmaf(a, x[i], y[i]);
}

extern "C" __global__ void matmul(const float *a, const float *b, float *out, int n) {
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y;
    int column = blockIdx.x * TILE + x, row = blockIdx.y * TILE + y;
    float total = 0;
    for (int start = 0; start < n; start += TILE) {
        a_tile[y][x] = a[row * n + start + x];
        b_tile[y][x] = b[(start + y) * n + column];
        __syncthreads();
        for (int k = 0; k < TILE; k++) total = fmaf(a_tile[y][k], b_tile[k][x], total);
        __syncthreads();
    }
    out[row * n + column] = total;
}

extern "C" __global__ void histogram(const int *values, int items, int *out, int n) {
    __shared__ int counts[BINS];
    counts[threadIdx.x] = 0;
    __syncthreads();
    for (int i = blockIdx.x * BINS + threadIdx.x; i < n; i += items) atomicAdd(&counts[values[i]], 1);
    __syncthreads();
    atomicAdd(&out[threadIdx.x], counts[threadIdx.x]);
}

extern "C" __global__ void mandelbrot(float step, int limit, int *out, int n) {
    int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    if (column >= n || row >= n) return;
    float cx = column * step - 2, cy = row * step - 1.5f, x = 0, y = 0;
    int count = 0;
    while (count < limit && x * x + y * y <= 4) {
        float next = x * x - y * y + cx;
        y = 2 * x * y + cy;
        x = next;
        count++;
    }
    out[row * n + column] = count;
}
"""


def saxpy(a, x, y, out):
    i = simt.global_id()
    out[i] = simt.fma(a, x[i], y[i])


def matmul(a, b, out):
    a_tile = simt.shared((TILE, TILE), fs.float32)
    b_tile = simt.shared((TILE, TILE), fs.float32)
    x, y = simt.local_id(0), simt.local_id(1)
    column, row = simt.global_id(0), simt.global_id(1)
    total = 0.0
    for start in range(0, a.shape[1], TILE):
        a_tile[y, x] = a[row, start + x]
        b_tile[y, x] = b[start + y, column]
        simt.barrier()
        for k in range(TILE):
            total = simt.fma(a_tile[y, k], b_tile[k, x], total)
        simt.barrier()
    out[row, column] = total


def histogram(values, items, out):
    counts = simt.shared(BINS, fs.int32)
    counts[simt.local_id()] = 0
    simt.barrier()
    for i in range(simt.global_id(), values.size, items):
        simt.atomic_add(counts, values[i], 1)
    simt.barrier()
    simt.atomic_add(out, simt.local_id(), counts[simt.local_id()])


def mandelbrot(step, limit, out):
    column, row = simt.global_id(0), simt.global_id(1)
    cx, cy = column * step - 2, row * step - 1.5
    x = y = 0.0
    count = 0
    while count < limit and x * x + y * y <= 4:
        x, y = x * x - y * y + cx, 2 * x * y + cy
        count += 1
    out[row, column] = count


class Case(NamedTuple):
    function: Any
    inputs: tuple
    out: np.ndarray  #: zeros
    size: tuple
    group: tuple
    n: int  #: the twin's last argument
    sample: Any  #: the part of the result that is checked against NumPy
    expected: np.ndarray


def escape_counts(rows, n, step, limit):
    c = (np.arange(n, dtype="f4") * step - 2), (rows.astype("f4") * step - 1.5)[:, None]
    x = y = np.zeros((len(rows), n), "f4")
    counts, running = np.zeros(x.shape, "i4"), True
    with np.errstate(all="ignore"):
        for _ in range(limit):
            running = running & (x * x + y * y <= 4)
            x, y, counts = x * x - y * y + c[0], 2 * x * y + c[1], counts + running
    return counts


def cases(large):
    rng = np.random.default_rng(0)
    n = 1 << (26 if large else 22)
    x = rng.random(n, "f4")
    yield Case(saxpy, (np.float32(2), x, x[::-1].copy()), 0 * x, (n,), (256,), n, ..., 2 * x + x[::-1])

    values, items = (x * BINS).astype("i4"), BINS * 1024
    counts = np.bincount(values, minlength=BINS)
    yield Case(histogram, (values, items), np.zeros(BINS, "i4"), (items,), (BINS,), n, ..., counts)

    n = 2048 if large else 256
    a, b = rng.random((2, n, n), "f4")
    yield Case(matmul, (a, b), 0 * a, (n, n), (TILE, TILE), n, np.s_[::64], a[::64] @ b)

    n = 4096 if large else 512
    step, rows = np.float32(3 / n), np.arange(0, n, n // 8)
    counts = escape_counts(rows, n, step, 256)
    yield Case(mandelbrot, (step, 256), np.zeros((n, n), "i4"), (n, n), (32, 8), n, rows, counts)


def on(library, values):
    return [library.from_host(x) if isinstance(x, np.ndarray) else x for x in values]


def time_kernel(case, fusile, bounds_check):
    """Seconds for the first call, compiling included, and for a warm one."""
    kernel = fs.kernel(case.function, bounds_check=bounds_check)
    *inputs, out = on(fusile, (*case.inputs, case.out))
    fs.synchronize(inputs, out)

    def launch():
        kernel(*inputs, out, size=case.size, group=case.group)

    start = time.perf_counter()
    fs.synchronize(launch())
    first = time.perf_counter() - start
    np.testing.assert_allclose(np.asarray(out)[case.sample], case.expected, rtol=1e-4)
    return first, seconds_per_call(launch, fs.synchronize, calls=20)


def time_twin(case, cupy, module, check):
    kernel = module.get_function(case.function.__name__)
    values = on(cupy, (*case.inputs, case.out, case.n))
    args = tuple(np.int32(x) if isinstance(x, int) else x for x in values)
    grid = tuple(extent // width for extent, width in zip(case.size, case.group, strict=True))
    kernel(grid, case.group, args)
    if check:
        np.testing.assert_allclose(cupy.to_host(args[-2])[case.sample], case.expected, rtol=1e-4)
    return seconds_per_call(lambda: kernel(grid, case.group, args), cupy.wait, calls=20)


def compare_kernels(fusile, cupy):
    print("Goals: a first call within 150 ms; 1.1x the time of CUDA C unchecked, and 1.3x checked")
    if cupy:
        exact = cupy.xp.RawModule(code=TWINS, options=("--fmad=false",))
        contracted = cupy.xp.RawModule(code=TWINS)
    for case in cases(large=cupy is not None):
        print(case.function.__name__)
        if cupy:
            twin, loose = time_twin(case, cupy, exact, True), time_twin(case, cupy, contracted, False)
            print(f"  CUDA C    {1e6 * twin:>9.0f} us  ({1e6 * loose:.0f} us with contraction)")
        for label, bounds_check in (("unchecked", False), ("checked", True)):
            first, seconds = time_kernel(case, fusile, bounds_check)
            ratio = f"{seconds / twin:.2f}x, " if cupy else ""
            print(
                f"  {label:<10}{1e6 * seconds:>9.0f} us  {ratio}first call {1e3 * first:.0f} ms", flush=True
            )


def host_seconds(launch, wait):
    """Launches too small and too few to fill a queue, timed without the wait."""
    times = []
    for _ in range(20):
        start = time.perf_counter()
        for _ in range(200):
            launch()
        times.append((time.perf_counter() - start) / 200)
        wait(None)
    return np.median(times[1:])


def compare_launches(fusile, cupy):
    ones, a = np.ones(256, "f4"), np.float32(2)
    kernel, (x, y, out) = fs.kernel(saxpy), on(fusile, [ones] * 3)
    seconds = host_seconds(lambda: kernel(a, x, y, out, size=256), fs.synchronize)
    np.testing.assert_array_equal(np.asarray(out), 3 * ones)
    print(f"\nwarm launch, host time: {1e6 * seconds:.1f} us")
    if cupy:
        from cupyx import jit

        @jit.rawkernel()
        def peer(a, x, y, out):
            i = jit.blockIdx.x * jit.blockDim.x + jit.threadIdx.x
            out[i] = a * x[i] + y[i]

        args = (a, *on(cupy, [ones] * 3))
        seconds = host_seconds(lambda: peer((1,), (256,), args), cupy.wait)
        np.testing.assert_array_equal(cupy.to_host(args[-1]), 3 * ones)
        print(f"  cupyx.jit.rawkernel:  {1e6 * seconds:.1f} us")


# The cell update of a hierarchical multiscale LSTM, from Revels et al. 2018. Two boundary flags for each
# row choose whether its cell is flushed, copied or updated.


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@fs.elementwise
def cell_update(c, f, i, g, z, below):
    if z == 1:
        return sigmoid(i) * math.tanh(g)
    if below == 0:
        return c
    return sigmoid(f) * c + sigmoid(i) * math.tanh(g)


def cell_update_with_where(xp, logistic, c, f, i, g, z, below):
    fresh = logistic(i) * xp.tanh(g)
    return xp.where(z == 1, fresh, xp.where(below == 0, c, logistic(f) * c + fresh))


def cell_gradient(name, library):
    """The gradient in c, f, i and g, for a cotangent that is an array, as it is inside a network."""
    if name.startswith("fusile"):
        return library.function(lambda xp, *args: (cell_update(*args[:-1]) * args[-1]).sum(), 4)
    logistic = library.jax.nn.sigmoid if name == "jax" else library.torch.sigmoid
    return library.function(
        lambda xp, *args: (cell_update_with_where(xp, logistic, *args[:-1]) * args[-1]).sum(), 4
    )


def compare_gradients(peers, sizes):
    print("\nHM-LSTM gradient (goal: as fast as jax, 5x torch)")
    rng = np.random.default_rng(1)
    for n in sizes:
        c, f, i, g, weights = rng.standard_normal((5, n, n), "f4")
        inputs = (c, f, i, g, *rng.integers(0, 2, (2, n, 1)).astype("f4"), weights)
        seconds, results = {}, {}
        for name, library in peers.items():
            gradient, args = cell_gradient(name, library), on(library, inputs)
            results[name] = [library.to_host(part)[::16] for part in gradient(*args)]
            np.testing.assert_allclose(results[name], results["fusile"], rtol=1e-3, atol=1e-5)
            seconds[name] = seconds_per_call(lambda: gradient(*args), library.wait, calls=20)  # noqa: B023
        figures = [f"{name} {1e6 * s:.0f} us ({s / seconds['fusile']:.2f}x)" for name, s in seconds.items()]
        print(f"{n:>6}: {', '.join(figures)}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default=None)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FUSILE_CACHE_DIR"] = cache  # so that a first call compiles
        with fs.default_device(fs.device(parser.parse_args().device)) as device:
            on_cuda = str(device).startswith("cuda")
            fusile, cupy = libraries.Fusile(device), libraries.CuPy() if on_cuda else None
            fs.synchronize(fs.arange(8) + 1)  # opens the device and loads its compiler
            print(f"{device}: {device.name}\n")
            compare_kernels(fusile, cupy)
            compare_launches(fusile, cupy)
            peers = {
                name: libraries.make(name, on_cuda) for name in (["jax", "torch"] if on_cuda else ["jax"])
            }
            ours = {"fusile": fusile, "fusile.jit": libraries.Fusile(device, replay=True)}
            compare_gradients({**ours, **peers}, (2048, 4096) if on_cuda else (1024,))


if __name__ == "__main__":
    main()
