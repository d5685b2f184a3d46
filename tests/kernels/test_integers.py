"""Code that was written for Python's unbounded ints, and masks what overflows, gives Python's values."""

import numpy as np
import pytest

import fusile as fs

MASK = 2**64 - 1
KEYS = [0, 1, 2, 77, 12345, 2**31 - 1]


def splitmix(key, n):
    z = (int(key) + 0x9E3779B97F4A7C15) & MASK
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & MASK
    return z ^ (z >> 31)


def xorshift(key, n):
    x = int(key) + n
    for _ in range(9):
        x ^= (x << 13) & MASK
        x ^= x >> 7
        x ^= (x << 17) & MASK
    return x


def congruential(key, n):
    x = y = int(key)
    for _ in range(5):
        x = (x * 6364136223846793005 - n) % 2**64
        y = (y * 6364136223846793005 + (x >> 60)) % 2**63
    return x ^ y


def rotated(key, n):
    h, by = splitmix(key, n), n % 64
    return ((h << by) | (h >> (64 - by))) & MASK


def reduced(key, n):
    h = splitmix(key, n)
    return h % n + h // n % 7 + (h >> n % 64) % 5 + (h < n) + 2 * (h > -n) + 4 * (h < 2**63) + min(h, n)


def clamped(key, n):
    h = splitmix(key, n)
    return max(-n, h) ^ (min(n, h) + min(h, -n) + n % (2**64 - 59) % 7)


def uniform(key, n):
    return splitmix(key, n) / 2**64


def difference(key, n):
    return abs(int(key) - n) + (int(key) - 5 < 0) + int(key) // -2


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
@pytest.mark.parametrize(
    "f", [splitmix, xorshift, congruential, rotated, reduced, clamped, uniform, difference]
)
def test_hashes_agree_with_python(device, f, dtype):
    assert fs.elementwise(f)(fs.asarray(KEYS, dtype), 1009).tolist() == [f(key, 1009) for key in KEYS]


def test_seeds_of_64_bits_share_kernels(device):
    def draw(key, seed):
        return ((seed + int(key) * 0x9E3779B97F4A7C15) & MASK) >> 40

    with fs.profile() as p:
        for seed in (2**63, 2**63 + 1, MASK, 2**62, -(2**62)):
            assert fs.elementwise(draw)(fs.asarray(KEYS), seed).tolist() == [draw(key, seed) for key in KEYS]
    assert len({launch.source for launch in p.launches}) <= 2
