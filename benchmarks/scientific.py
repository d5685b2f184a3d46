"""`fs.scipy` beside CuPy on CUDA and SciPy elsewhere. Every result is compared with the peer's."""

import argparse
import importlib
from functools import cache, partial

import libraries
import numpy as np
import scipy.sparse
from harness import seconds_per_call

import fusile as fs


@cache
def poisson(side):
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, format="csr")


def scattered(lengths):
    """Rows of those lengths, at random columns."""
    rng, starts = np.random.default_rng(0), np.append(0, np.cumsum(lengths))
    parts = rng.random(starts[-1]), rng.integers(0, len(lengths), starts[-1]), starts
    return scipy.sparse.csr_matrix(parts, shape=(len(lengths),) * 2)


def even_rows(side):
    return scattered(np.full(side * side // 256, 512))


def unequal_rows(side):
    """As in a social network, most have a few entries and a few have very many."""
    return scattered(np.minimum(np.random.default_rng(0).zipf(2, side * side // 4), side * side // 4))


def sample(shape, dtype):
    return np.random.default_rng(1).random(shape, dtype)


# A case takes a library's `scipy`, its `asarray` and a side, and gives the call to time.


def solving(solver, dtype, steps, xp, put, side):
    a, b = xp.sparse.csr_matrix(poisson(side).astype(dtype)), put(sample(side * side, dtype))
    solve = getattr(importlib.import_module(f"{xp.__name__}.sparse.linalg"), solver)
    if solver == "gmres":  # only CuPy counts its steps
        return lambda: solve(a, b, rtol=0, restart=steps, maxiter=steps if "cupy" in xp.__name__ else 1)[0]
    return lambda: solve(a, b, rtol=0, maxiter=steps)[0]


def multiplying(matrix, dtype, columns, xp, put, side):
    a = xp.sparse.csr_matrix(matrix(side).astype(dtype))
    x = put(sample((a.shape[1], *columns), dtype))
    return lambda: a @ x


def blurring(sigma, dtype, xp, put, side):
    return partial(xp.ndimage.gaussian_filter, put(sample((4 * side, 4 * side), dtype)), sigma)


#: Each with its side.
CASES = {
    "cg_100": (partial(solving, "cg", "float64", 100), 2000),
    "cg_100_float32": (partial(solving, "cg", "float32", 100), 2000),
    "gmres_20": (partial(solving, "gmres", "float64", 20), 2000),
    "poisson_vector": (partial(multiplying, poisson, "float64", ()), 2000),
    "even_vector": (partial(multiplying, even_rows, "float32", ()), 2000),
    "unequal_vector": (partial(multiplying, unequal_rows, "float32", ()), 2000),
    "poisson_4_columns": (partial(multiplying, poisson, "float32", (4,)), 2000),
    "unequal_64_columns": (partial(multiplying, unequal_rows, "float32", (64,)), 2000),
    "gaussian_1": (partial(blurring, 1, "float32"), 2048),
    "gaussian_3": (partial(blurring, 3, "float32"), 2048),
    "gaussian_10": (partial(blurring, 10, "float32"), 2048),
    "gaussian_3_float64": (partial(blurring, 3, "float64"), 2048),
}


def measure(name, peer, peers_scipy, shrink):
    """Seconds for Fusile and for the peer."""
    case, side = CASES[name]
    call, run_peer = (
        case(fs.scipy, fs.asarray, side // shrink),
        case(peers_scipy, peer.from_host, side // shrink),
    )

    def run():
        result = call()
        fs.eval(result)
        return result

    expected = run_peer()
    if not abs(peer.xp.from_dlpack(run()) - expected).max() < 1e-3 * abs(expected).max():
        raise SystemExit(f"{name}: the result differs from the peer's")
    calls = 20 if case.func is multiplying else 1
    return seconds_per_call(run, fs.synchronize, calls, 3), seconds_per_call(run_peer, peer.wait, calls, 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    peer, package = (libraries.CuPy(), "cupyx.scipy") if on_gpu else (libraries.NumPy(), "scipy")
    for part in ("ndimage", "sparse"):
        importlib.import_module(f"{package}.{part}")
    print(f"{'':20}{'fusile us':>12}{package + ' us':>16}{'ratio':>7}")
    with fs.default_device(options.device):
        for name in options.cases or CASES:
            ours, theirs = measure(name, peer, importlib.import_module(package), 1 if on_gpu else 4)
            print(f"{name:20}{ours * 1e6:12.0f}{theirs * 1e6:16.0f}{ours / theirs:7.2f}", flush=True)


if __name__ == "__main__":
    main()
