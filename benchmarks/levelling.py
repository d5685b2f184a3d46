"""The memory of a server that keeps meeting new expressions, while one stays in use.

python benchmarks/levelling.py --count 50000                # the default device, and the real bounds
python benchmarks/levelling.py --count 1000 --bound 64      # it levels off sooner
python benchmarks/levelling.py --kind jit --device cpu
python benchmarks/levelling.py --count 50000 --bound 256 --distinct 500

It fails if memory grows in the second half, so the first must be well past the bound of 4,096 expressions.
Nearly all the time goes on compiling. With `--distinct`, expressions come round again after they have been
forgotten: each is planned, loaded and unloaded as before, but its code comes from the disk. Without it,
the CPU shows the 1.5 kB that llvmlite keeps of each compile.
"""

import argparse
import gc
import linecache
import os
import sys
import tempfile
import time
from functools import lru_cache
from typing import NamedTuple

import numpy as np

import fusile as fs
from fusile._fusion import plan
from fusile._sizes import cases

STEPS = ["y + x", "y - x", "y * x", "x - y", "abs(y) + x", "-y * x"]
HOST = np.linspace(-1, 1, 1000, dtype=np.float32)
BATCH = 64  #: requests in flight, which compile in parallel
ROWS = 10
#: The second half may add this share to the most that the first had, or on the device this many MiB.
HOST_GROWTH, DEVICE_GROWTH = 0.03, 8


def function(number):
    """A function of an array or of a number, with a source and a file name of its own."""
    digits = number * 100_003  # so that long and short steps are mixed alike throughout
    lines = ["def f(x, order=None):\n", "    y = x\n"]
    lines += [f"    y = {STEPS[digits // len(STEPS) ** place % len(STEPS)]}\n" for place in range(7)]
    lines.append("    return y if order is None else y[order]\n")
    filename = f"<request {number}>"
    exec(compile("".join(lines), filename, "exec"), namespace := {})
    linecache.cache[filename] = 0, None, lines, filename
    return namespace["f"]


def replayed(f, x):
    def steps(x):
        fs.eval(y := f(x))
        fs.eval(y := y * 2)
        return y / 2

    jitted = fs.jit(steps)
    for _ in range(5):  # enough for a graph
        fs.synchronize(y := jitted(x))
    return y


KINDS = {
    "expression": lambda f, x: f(x),
    "gradient": lambda f, x: fs.grad(lambda w: (f(x) * w).sum())(x),
    "elementwise": lambda f, x: fs.elementwise(f)(x),
    "indexing": lambda f, x: f(x, fs.arange(len(x))),
    "jit": replayed,
}


class Row(NamedTuple):
    met: int
    host: float  #: MiB
    device: float  #: MiB
    objects: int
    kernels: int
    hot: float  #: µs

    def __str__(self):
        return "{:>8,}{:>10.1f}{:>12.1f}{:>10,}{:>9,}{:>8.0f}".format(*self)


def host_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def device_bytes(engine):
    """On CUDA it counts code and graphs, and other processes' memory too."""
    return engine.limits.memory_bytes - engine.backend.reachable_bytes() + engine.used + engine.cached


def meet(kind, numbers, x, hot):
    results, expected = [], []
    for number in numbers:
        f = function(number)
        fs.eval(y := KINDS[kind](f, x))
        fs.eval(hot(x))
        del linecache.cache[f.__code__.co_filename]
        results.append(y)
        expected.append(f(HOST))
    np.testing.assert_array_equal(fs.to_numpy(results), expected)


def serve(kind, count, distinct):
    x, hot, engine = fs.asarray(HOST), function(len(STEPS) ** 7 - 1), fs.device()._engine
    for row in range(ROWS):
        numbers = range(row * count // ROWS, (row + 1) * count // ROWS)
        for first in range(0, len(numbers), BATCH):
            meet(kind, [number % distinct for number in numbers[first : first + BATCH]], x, hot)
        start = time.perf_counter()
        fs.synchronize(hot(x))
        seconds = time.perf_counter() - start
        gc.collect()
        mebibytes = host_bytes() / 2**20, device_bytes(engine) / 2**20
        yield Row(numbers.stop, *mebibytes, len(gc.get_objects()), len(engine.builds), 1e6 * seconds)


def growth(rows):
    """What is wrong, if anything."""
    most, last = Row(*map(max, *rows[: ROWS // 2])), rows[-1]
    if last.host > most.host * (1 + HOST_GROWTH):
        yield f"The host's memory grew by {last.host - most.host:.1f} MiB in the second half."
    if last.objects > most.objects * (1 + HOST_GROWTH):
        yield f"There are {last.objects - most.objects:,} more objects after the second half."
    if last.device > most.device + DEVICE_GROWTH:
        yield f"The device's memory grew by {last.device - most.device:.1f} MiB in the second half."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--kind", choices=KINDS, default="expression")
    parser.add_argument("--count", type=int, default=50_000)
    parser.add_argument("--bound", type=int, help="how many expressions are kept")
    parser.add_argument("--distinct", type=int, help="how many there are before the first comes again")
    arguments = parser.parse_args()
    distinct = arguments.distinct or arguments.count
    if distinct < arguments.count and distinct <= (arguments.bound or cases.MOST_FAMILIES):
        parser.error("--distinct must be above the bound, or no expression is forgotten")
    if arguments.bound:
        cases.MOST_FAMILIES = arguments.bound
        plan._kernel = lru_cache(arguments.bound // 4)(plan._kernel.__wrapped__)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("FUSILE_CACHE_DIR", folder)
        with fs.default_device(fs.device(arguments.device)):
            print(f"{'met':>8}{'host MiB':>10}{'device MiB':>12}{'objects':>10}{'kernels':>9}{'hot µs':>8}")
            for row in serve(arguments.kind, arguments.count, distinct):
                print(row, flush=True)
                rows.append(row)
    sys.exit("\n".join(growth(rows)) or None)


if __name__ == "__main__":
    main()
