"""A roll of a pending roll reads the first one's source."""

import numpy as np
from checks import assert_close, assert_same, pair
from thinning import thin

import fusile as fs


def diagonally(xp, x):
    return xp.roll(xp.roll(x, 1, 0), -2, 1)


def test_a_sum_of_all_neighbours_is_one_kernel(device):
    def neighbours(xp, x):
        return sum(xp.roll(xp.roll(x, i, 0), j, 1) for i in (-1, 0, 1) for j in (-1, 0, 1))

    host, x = pair((37, 50))
    with fs.profile() as profile:
        fs.synchronize(found := neighbours(fs, x))
    assert len(profile.launches) == 1
    assert_same(found, neighbours(np, host))


def test_any_shifts_add_up(device):
    thin(device)
    rng, (host, x) = np.random.default_rng(0), pair((4, 5, 1, 6))
    for turn in range(30):
        part = [np.s_[:], np.s_[2], np.s_[1:, ::-1]][turn % 3]
        expected, found = host[part], x[part]
        for _ in range(3):
            shift, axis = int(rng.integers(-9, 10)), [0, 1, -1, (0, -1), None][rng.integers(5)]
            expected, found = np.roll(expected, shift, axis), fs.roll(found, shift, axis)
        assert_same(found, expected)


def test_each_roll_keeps_the_values_of_its_line(device):
    host, x = pair((6, 7))
    inner = fs.roll(x, 1, 0)
    early = fs.roll(inner, -2, 1)
    x[...] = 0
    late = fs.roll(inner, -2, 1)
    inner[...] = 1
    assert_same(early, diagonally(np, host))
    assert_same(late, diagonally(np, host))
    assert_same(fs.roll(inner, 1, 1), np.ones_like(host))


def test_under_transforms(device):
    thin(device)
    (host, x), (weights, w) = pair((3, 6, 7)), pair((6, 7), seed=1)
    assert_same(fs.vmap(lambda x: diagonally(fs, x))(x), np.stack([diagonally(np, each) for each in host]))
    for wrap in (lambda f: f), fs.checkpoint:
        slope = fs.grad(wrap(lambda x: (diagonally(fs, 2 * x) ** 2 * w).sum()))(x[0])
        assert_close(slope, 8 * host[0] * np.roll(weights, (-1, 2), (0, 1)))
    last = fs.jit(
        lambda x: fs.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, diagonally(fs, s[1])), (0, x))
    )
    for _ in range(3):
        assert_same(last(w)[1], diagonally(np, diagonally(np, weights)))


def test_a_replay_reads_a_roll_from_outside_and_not_its_source(device):
    host, x = pair((6, 7))
    inner = fs.roll(x, 1, 0)
    outer, both = fs.jit(lambda: fs.roll(inner, -2, 1)), fs.jit(lambda x: diagonally(fs, x))
    for turn in range(4):
        assert_same(outer(), diagonally(np, host))
        assert_same(both(x), diagonally(np, host * 2**turn))
        x *= 2
