"""Scans, indexing, counting, sorting, selection and random numbers, beside CuPy on CUDA and NumPy elsewhere.

Each case also runs at ten times the size, where its time and memory should be about ten times as large.
Every result is compared with the peer's.
"""

import argparse
from functools import partial

import libraries
import numpy as np
from harness import seconds_per_call

import fusile as fs


def floats(rng, n):
    return rng.standard_normal(n, fs.float32)


def draws(xp):
    # CuPy's older interface is the faster of its two.
    return np.random.default_rng() if xp is np else xp.random


def normals(xp, n):
    return draws(xp).standard_normal(n, dtype=np.float32)


def integers(xp, n):
    return draws(xp).integers(1000, size=n) if xp is np else xp.random.randint(1000, size=n)


def sum_of_neighbours(xp, x):
    return sum(xp.roll(xp.roll(x, i, 0), j, 1) for i in (-1, 0, 1) for j in (-1, 0, 1))


def argsort(xp, x):
    return xp.argsort(x, kind="stable")


def middle_of_rows(xp, x):
    return xp.partition(x, x.shape[-1] // 2)[..., x.shape[-1] // 2]


def index_of_middle(xp, x):
    return x[xp.argpartition(x, x.size // 2)[x.size // 2]]


def top_by_partition(xp, x):
    return xp.sort(xp.partition(x, -50)[:, -50:])[:, ::-1]


def top_k(xp, x):
    return fs.top_k(x, 50)[0] if xp is fs else top_by_partition(xp, x)


def rows_of(length):
    return lambda rng, n: [floats(rng, (max(n // length, 1), length))]


def equal(ours, theirs):
    return ours.shape == theirs.shape and bool((ours == theirs).all())


def close(ours, theirs):
    return bool(abs(ours - theirs).max() < 1e-3 * abs(theirs).max())


def alike_in_moments(ours, theirs):
    return all(abs(float((ours**k).mean()) - float((theirs**k).mean())) < 0.02 * k for k in (1, 2, 4))


def alike_in_thousandths(ours, theirs):
    return alike_in_moments(ours / 1000, theirs / 1000)


def equal_once_sorted(ours, theirs):
    ours.sort()
    theirs.sort()
    return equal(ours, theirs)


#: The function, its arguments for a size, and how results are compared.
CASES = {
    "cumsum": (lambda xp, x: xp.cumsum(x), lambda rng, n: [floats(rng, n)], close),
    "cumsum_rows": (lambda xp, x: xp.cumsum(x, 1), lambda rng, n: [floats(rng, (n // 4096, 4096))], close),
    "cumsum_columns": (lambda xp, x: xp.cumsum(x, 0), lambda rng, n: [floats(rng, (n // 4096, 4096))], close),
    "gather": (lambda xp, x, i: x[i], lambda rng, n: [floats(rng, n), rng.integers(n, size=n)], equal),
    "mask": (lambda xp, x, mask: x[mask], lambda rng, n: [floats(rng, n), floats(rng, n) > 0], equal),
    "bincount": (lambda xp, x: xp.bincount(x), lambda rng, n: [rng.integers(1000, size=n)], equal),
    "bincount_many": (lambda xp, x: xp.bincount(x), lambda rng, n: [rng.integers(1 << 20, size=n)], equal),
    "normals": (normals, lambda rng, n: [n], alike_in_moments),
    "integers": (integers, lambda rng, n: [n], alike_in_thousandths),
    "permutation": (lambda xp, n: draws(xp).permutation(n), lambda rng, n: [n], equal_once_sorted),
    "argmax_bytes": (lambda xp, x: x.argmax(), lambda rng, n: [rng.integers(256, size=n, dtype="u1")], equal),
    "rolls_of_rolls": (sum_of_neighbours, rows_of(512), close),
    "sort": (lambda xp, x: xp.sort(x), lambda rng, n: [floats(rng, n)], equal),
    "sort_rows": (lambda xp, x: xp.sort(x), lambda rng, n: [floats(rng, (n // 256, 256))], equal),
    "argsort": (argsort, lambda rng, n: [floats(rng, n)], equal),
    "partition": (middle_of_rows, lambda rng, n: [floats(rng, n)], equal),
    "partition_rows": (middle_of_rows, rows_of(4096), equal),
    "argpartition": (index_of_middle, lambda rng, n: [floats(rng, n)], equal),
    "top_partition": (top_by_partition, rows_of(128_256), equal),
    "top_k": (top_k, rows_of(128_256), equal),
    "median": (lambda xp, x: xp.median(x), lambda rng, n: [floats(rng, n)], close),
    "median_rows": (lambda xp, x: xp.median(x, 1), rows_of(4096), close),
    "median_short": (lambda xp, x: xp.median(x, 1), rows_of(64), close),
    "quartiles": (lambda xp, x: xp.percentile(x, [25, 50, 75]), lambda rng, n: [floats(rng, n)], close),
}


def measure(name, size, ours, peer, calls):
    """Seconds for Fusile and for the peer, and Fusile's bytes."""
    function, arguments, agree = CASES[name]
    shared = peer.xp.from_dlpack if ours.device.startswith("cuda") else fs.to_numpy
    inputs = arguments(fs.random.default_rng(0), size)
    fs.synchronize(inputs)
    run = partial(ours.function(function, 0), *inputs)
    run_peer = partial(
        function, peer.xp, *[shared(x.copy()) if isinstance(x, fs.Array) else x for x in inputs]
    )
    if not agree(shared(run()), run_peer()):
        raise SystemExit(f"{name}: the result differs from the peer's at {size:,} elements")
    seconds = [seconds_per_call(call, side.wait, calls, 3) for call, side in ((run, ours), (run_peer, peer))]
    nbytes = ours.peak_bytes(run)
    peer.release()
    return *seconds, nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--device", help="default: the best one")
    parser.add_argument("--size", type=int, help="elements; default: 2**24 on CUDA, else 2**18")
    options = parser.parse_args()
    with fs.default_device(options.device or fs.device(None)) as device:
        on_cuda = str(device).startswith("cuda")
        ours, peer = libraries.Fusile(str(device)), libraries.CuPy() if on_cuda else libraries.NumPy()
        size = options.size or 1 << (24 if on_cuda else 18)
        print(f"{device} beside {peer.xp.__name__}, {size:,} elements; then ten times as many")
        print(f"{'':15}" + 2 * f"{'fusile us':>12}{'peer us':>10}{'ratio':>7}{'bytes/element':>15}")
        for name in options.cases or CASES:
            print(f"{name:15}", end="")
            for n, calls in (size, 10), (10 * size, 2):
                seconds, peer_seconds, nbytes = measure(name, n, ours, peer, calls)
                times = f"{seconds * 1e6:12.0f}{peer_seconds * 1e6:10.0f}{seconds / peer_seconds:7.2f}"
                print(f"{times}{nbytes / n:15.1f}", end="", flush=True)
            print()


if __name__ == "__main__":
    main()
