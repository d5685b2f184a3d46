"""Small simulations and loops over elements, as scientists write them, beside NumPy.

Each program runs unchanged on both libraries, from the same numbers. Its result is brought to the host within
the time, and compared. A time is the best of several rounds, so it leaves out compiling.
"""

import argparse
import itertools
import math
import statistics
import time

import numpy as np

import fusile as fs


def pressure(xp, rng, n=41, sweeps=300):
    """Jacobi's iteration, with walls on three sides."""
    source, p = xp.asarray(rng.standard_normal((n, n))), xp.zeros((n, n))
    for _ in range(sweeps):
        old = p.copy()
        around = old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]
        p[1:-1, 1:-1] = (around - source[1:-1, 1:-1] / n**2) / 4
        p[0], p[:, 0], p[:, -1], p[-1] = p[1], p[:, 1], p[:, -2], 0
    return p


def patterns(xp, rng, n=128, steps=50):
    """Gray and Scott's two reacting chemicals, on a torus."""

    def laplacian(f):
        return xp.roll(f, 1, 0) + xp.roll(f, -1, 0) + xp.roll(f, 1, 1) + xp.roll(f, -1, 1) - 4 * f

    u, v = xp.ones((n, n)), xp.asarray(rng.random((n, n)) / 4)
    for _ in range(steps):
        reaction = u * v**2
        u += 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
        v += 0.08 * laplacian(v) + reaction - 0.1 * v
    return v


def stars(xp, rng, n=200, steps=20, dt=0.01):
    place, velocity = xp.asarray(rng.standard_normal((n, 3))), xp.zeros((n, 3))
    for _ in range(steps):
        gaps = [place[:, axis] - place[:, axis, None] for axis in range(3)]
        pull = (gaps[0] ** 2 + gaps[1] ** 2 + gaps[2] ** 2 + 0.01) ** -1.5 / n
        velocity += dt * xp.stack([(gap * pull).sum(1) for gap in gaps], 1)
        place += dt * velocity
    return place


def bouncing(xp, rng, n=2000, steps=100, dt=0.02):
    """Balls that a mask picks when they reach the floor."""
    height, speed = xp.asarray(rng.random(n)), xp.zeros(n)
    for _ in range(steps):
        speed -= 9.8 * dt
        height += speed * dt
        below = height < 0
        speed[below] *= -0.9
        height[below] = 0
    return height


def wave_packet(xp, rng, n=1024, steps=100, dt=0.01):
    """The nonlinear Schrödinger equation, by split steps."""
    x, k = xp.linspace(-20, 20, n, endpoint=False), 2 * math.pi * xp.fft.fftfreq(n, 40 / n)
    psi, drift = xp.exp(1j * x) / xp.cosh(x), xp.exp(-0.5j * dt * k**2)
    for _ in range(steps):
        psi = xp.fft.ifft(drift * xp.fft.fft(psi * xp.exp(1j * dt * abs(psi) ** 2)))
    return psi


def upwind(xp, rng, n=80, steps=40):
    u = xp.asarray(rng.random(n))
    for _, i in itertools.product(range(steps), range(n - 1, 0, -1)):
        u[i] -= 0.4 * (u[i] - u[i - 1])
    return u


def edit_distance(xp, rng, n=50):
    a, b = (xp.asarray(rng.integers(4, size=n, dtype=np.uint8)) for _ in range(2))
    table = xp.add.outer(xp.arange(n + 1), xp.arange(n + 1))
    for (i, x), (j, y) in itertools.product(enumerate(a), enumerate(b)):
        table[i + 1, j + 1] = min(table[i, j] + (x != y), table[i, j + 1] + 1, table[i + 1, j] + 1)
    return table


def substitution(xp, rng, n=500):
    lower, x = xp.asarray(np.tril(rng.random((n, n))) + n * np.eye(n)), xp.asarray(rng.random(n))
    for i in range(n):
        x[i] = (x[i] - xp.dot(lower[i, :i], x[:i])) / lower[i, i]
    return x


GROUPS = {
    "simulations": [pressure, patterns, stars, bouncing, wave_packet],
    "loops over elements": [upwind, edit_distance, substitution],
}


def measure(program, rounds):
    """The best times of Fusile and of NumPy."""
    best, results = {fs: math.inf, np: math.inf}, {}
    for _, xp in itertools.product(range(rounds), best):
        start = time.perf_counter()
        results[xp] = np.asarray(program(xp, np.random.default_rng(0)))
        best[xp] = min(best[xp], time.perf_counter() - start)
    np.testing.assert_allclose(results[fs], results[np], rtol=1e-7, atol=1e-10, err_msg=program.__name__)
    return best[fs], best[np]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    with fs.default_device(options.device):
        for title, programs in GROUPS.items():
            ratios = []
            print(f"| {title} | Fusile | NumPy | ratio |\n|---|--:|--:|--:|")
            for program in programs:
                ours, theirs = measure(program, options.rounds)
                ratios.append(ours / theirs)
                name = program.__name__.replace("_", " ")
                print(f"| {name} | {ours * 1e3:.1f} | {theirs * 1e3:.1f} | {ratios[-1]:.2f} |", flush=True)
            mean = statistics.geometric_mean(ratios)
            print(f"\nTimes are in ms on {options.device}. The geometric mean is {mean:.2f}.\n")


if __name__ == "__main__":
    main()
