"""`linalg` and `fft`, beside CuPy on CUDA and NumPy elsewhere. Every result is compared with the peer's."""

import argparse
from functools import partial

import libraries
import numpy as np
from harness import seconds_per_call

import fusile as fs


def magnitudes(factorize):
    """Vectors are unique only up to their signs."""
    return lambda xp, a: abs(factorize(xp, a))


#: The function of a namespace and an array, and that array's shape. Matrices are positive definite.
MATRICES = {
    "solve": (lambda xp, a: xp.linalg.solve(a, a[..., :4]), (2048, 2048)),
    "solve_tiny": (lambda xp, a: xp.linalg.solve(a, a[..., :4]), (8, 8)),
    "inv_batch": (lambda xp, a: xp.linalg.inv(a), (50_000, 4, 4)),
    "cholesky": (lambda xp, a: xp.linalg.cholesky(a), (2048, 2048)),
    "cholesky_batch": (lambda xp, a: xp.linalg.cholesky(a), (10_000, 16, 16)),
    "qr": (magnitudes(lambda xp, a: xp.linalg.qr(a)[0]), (1024, 1024)),
    "qr_batch": (magnitudes(lambda xp, a: xp.linalg.qr(a)[0]), (2000, 8, 8)),
    "eigh": (lambda xp, a: xp.linalg.eigh(a)[0], (1024, 1024)),
    "eigh_batch": (lambda xp, a: xp.linalg.eigh(a)[0], (10_000, 3, 3)),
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


def measure(name, peer):
    """Seconds for Fusile and for the peer."""
    function, shape = CASES[name]
    host = np.random.default_rng(0).standard_normal(shape, np.float32)
    if name in MATRICES:
        host = host @ host.mT / shape[-1] + np.eye(shape[-1], dtype=np.float32)
    x, run_peer = fs.asarray(host), partial(function, peer.xp, peer.xp.asarray(host))

    def run():
        result = function(fs, x)
        fs.eval(result)
        return result

    expected = run_peer()
    if not abs(peer.xp.from_dlpack(run()) - expected).max() < 1e-3 * abs(expected).max():
        raise SystemExit(f"{name}: the result differs from the peer's")
    return seconds_per_call(run, fs.synchronize, 3, 3), seconds_per_call(run_peer, peer.wait, 3, 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    peer = libraries.CuPy() if options.device == "cuda" else libraries.NumPy()
    print(f"{'float32':35}{'fusile us':>12}{peer.xp.__name__ + ' us':>12}{'ratio':>7}")
    with fs.default_device(options.device):
        for name in options.cases or CASES:
            ours, theirs = measure(name, peer)
            print(f"{name:16}{CASES[name][1]!s:19}{ours * 1e6:12.0f}{theirs * 1e6:12.0f}{ours / theirs:7.2f}")


if __name__ == "__main__":
    main()
