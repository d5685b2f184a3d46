"""The memory of a server that keeps meeting new expressions, while one stays in use.

python benchmarks/levelling.py --count 50000                # the default device, and the real bounds
python benchmarks/levelling.py --count 1000 --bound 64      # it levels off sooner
python benchmarks/levelling.py --kind jit --device cpu
"""

import argparse
import gc
import linecache
import os
import tempfile
import time
from functools import lru_cache

import numpy as np

import fusile as fs
from fusile._fusion import plan
from fusile._sizes import cases

STEPS = ["y + x", "y - x", "y * x", "x - y", "abs(y) + x", "-y * x"]
HOST = np.linspace(-1, 1, 1000, dtype=np.float32)
BATCH = 32  #: requests in flight, which compile in parallel
ROWS = 10


def function(number):
    """A function of an array or of a number, with a source of its own."""
    lines = ["def f(x):\n", "    y = x\n"]
    lines += [f"    y = {STEPS[number // len(STEPS) ** place % len(STEPS)]}\n" for place in range(7)]
    lines.append("    return y\n")
    linecache.cache["<request>"] = 0, None, lines, "<request>"
    exec(compile("".join(lines), "<request>", "exec"), namespace := {})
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
    "jit": replayed,
}


def host_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def device_bytes(engine):
    """On CUDA it counts code and graphs, and other processes' memory too."""
    return engine.limits.memory_bytes - engine.backend.reachable_bytes() + engine.used + engine.cached


def serve(kind, count):
    x, hot, engine = fs.asarray(HOST), function(len(STEPS) ** 7 - 1), fs.device()._engine
    print(f"{'met':>8}{'host MiB':>10}{'device MiB':>12}{'objects':>10}{'kernels':>9}{'hot µs':>8}")
    for row in range(ROWS):
        numbers = range(row * count // ROWS, (row + 1) * count // ROWS)
        for first in range(0, len(numbers), BATCH):
            requests = []
            for number in numbers[first : first + BATCH]:
                f = function(number)
                fs.eval(y := KINDS[kind](f, x))
                fs.eval(hot(x))
                requests.append((y, f(HOST)))
            for y, expected in requests:
                np.testing.assert_array_equal(y, expected)
        start = time.perf_counter()
        fs.synchronize(hot(x))
        seconds = time.perf_counter() - start
        gc.collect()
        print(
            f"{numbers.stop:>8,}{host_bytes() / 2**20:>10.1f}{device_bytes(engine) / 2**20:>12.1f}"
            f"{len(gc.get_objects()):>10,}{len(engine.builds):>9,}{1e6 * seconds:>8.0f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--kind", choices=KINDS, default="expression")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--bound", type=int, help="how many expressions are kept")
    arguments = parser.parse_args()
    if arguments.bound:
        cases.MOST_FAMILIES = arguments.bound
        plan._kernel = lru_cache(arguments.bound // 4)(plan._kernel.__wrapped__)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("FUSILE_CACHE_DIR", folder)
        with fs.default_device(fs.device(arguments.device)):
            serve(arguments.kind, arguments.count)


if __name__ == "__main__":
    main()
