"""`linalg` and `fft`, beside CuPy and PyTorch on CUDA and NumPy elsewhere. Results are compared.

With `--generated`, CUDA runs the factorizations that OpenCL has, in place of cuSOLVER's.
"""

import argparse
from functools import partial

import libraries
import numpy as np
from harness import seconds_per_call

import fusile as fs
from fusile._primitives.linalg import lapack


def magnitudes(factorize):
    """Vectors are unique only up to their signs."""
    return lambda xp, a: abs(factorize(xp, a))


#: The function of a namespace and an array, and that array's shape. Matrices are positive definite.
MATRICES = {
    "solve": (lambda xp, a: xp.linalg.solve(a, a[..., :4]), (2048, 2048)),
    "solve_tiny": (lambda xp, a: xp.linalg.solve(a, a[..., :4]), (8, 8)),
    "solve_16": (lambda xp, a: xp.linalg.solve(a, a[..., :4]), (20_000, 16, 16)),
    "inv_tiny": (lambda xp, a: xp.linalg.inv(a), (1, 8, 8)),
    "inv_batch": (lambda xp, a: xp.linalg.inv(a), (200_000, 4, 4)),
    "inv_16": (lambda xp, a: xp.linalg.inv(a), (20_000, 16, 16)),
    "det_batch": (lambda xp, a: xp.linalg.det(a), (200_000, 4, 4)),
    "det_16": (lambda xp, a: xp.linalg.det(a), (20_000, 16, 16)),
    "cholesky": (lambda xp, a: xp.linalg.cholesky(a), (2048, 2048)),
    "cholesky_batch": (lambda xp, a: xp.linalg.cholesky(a), (10_000, 16, 16)),
    "qr": (magnitudes(lambda xp, a: xp.linalg.qr(a)[0]), (1024, 1024)),
    "qr_batch": (magnitudes(lambda xp, a: xp.linalg.qr(a)[0]), (2000, 8, 8)),
    "eigh": (lambda xp, a: xp.linalg.eigh(a)[0], (1024, 1024)),
    "eigh_batch": (lambda xp, a: xp.linalg.eigh(a)[0], (10_000, 3, 3)),
    "eigh_16": (lambda xp, a: xp.linalg.eigh(a)[0], (20_000, 16, 16)),
    "eigvalsh_batch": (lambda xp, a: xp.linalg.eigvalsh(a), (20_000, 3, 3)),
    "eigvalsh_16": (lambda xp, a: xp.linalg.eigvalsh(a), (20_000, 16, 16)),
    "svd": (lambda xp, a: xp.linalg.svd(a)[1], (512, 512)),
    "svd_batch": (lambda xp, a: xp.linalg.svd(a)[1], (10_000, 3, 3)),
}
SIGNALS = {
    "fft": (lambda xp, x: xp.fft.fft(x), (1 << 22,)),
    "rfft_rows": (lambda xp, x: xp.fft.rfft(x), (4096, 1024)),
    "fft2": (lambda xp, x: xp.fft.fft2(x), (2048, 2048)),
    "filter2": (lambda xp, x: xp.fft.irfft2(xp.fft.rfft2(x) * 0.5), (2048, 2048)),
}
CASES = MATRICES | SIGNALS


def measure(name, peers):
    """Seconds for Fusile and for each peer."""
    function, shape = CASES[name]
    host = np.random.default_rng(0).standard_normal(shape, np.float32)
    if name in MATRICES:
        host = host @ host.mT / shape[-1] + np.eye(shape[-1], dtype=np.float32)
    x = fs.asarray(host)

    def run():
        result = function(fs, x)
        fs.eval(result)
        return result

    found, seconds = fs.to_numpy(run()), [seconds_per_call(run, fs.synchronize, 3, 3)]
    for xp, peer in peers:
        run_peer = partial(function, xp, peer.from_host(host))
        expected = peer.to_host(run_peer())
        if not abs(found - expected).max() < 1e-3 * abs(expected).max():
            raise SystemExit(f"{name}: the result differs from that of {xp.__name__}")
        seconds.append(seconds_per_call(run_peer, peer.wait, 3, 3))
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--device", choices=["cuda", "opencl", "cpu"], default="cuda")
    parser.add_argument("--generated", action="store_true")
    options = parser.parse_args()
    if options.generated:
        lapack.has = lambda name, a: False
    peers = [(np, libraries.NumPy())]
    if options.device == "cuda":
        cupy, torch = libraries.CuPy(), libraries.PyTorch()
        peers = [(cupy.xp, cupy), (torch.torch, torch)]
    titles = "".join(f"{xp.__name__ + ' us':>12}" for xp in [fs, *dict(peers)])
    print(f"{'float32':35}{titles}{'to the best':>12}")
    with fs.default_device(options.device):
        for name in options.cases or CASES:
            seconds = measure(name, peers)
            times = "".join(f"{each * 1e6:12.0f}" for each in seconds)
            print(f"{name:16}{CASES[name][1]!s:19}{times}{seconds[0] / min(seconds[1:]):12.2f}", flush=True)


if __name__ == "__main__":
    main()
