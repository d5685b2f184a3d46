"""A jitted function draws the numbers that it would draw unjitted."""

import numpy as np
from numpy.testing import assert_array_equal

import fusile as fs


def draw(rng, x):
    noise = rng.random(x.shape, fs.float32)
    fs.eval(noise)
    noisy = x + noise
    fs.eval(noisy)
    return noisy - rng.random(x.shape, fs.float32)


def test_a_generator_advances_in_step_with_draws_outside(device):
    def run(wrap):
        rng, x = fs.random.default_rng(7), fs.zeros(8, fs.float32)
        passed, captured = wrap(draw), wrap(lambda x: draw(rng, x))
        rounds = [(passed(rng, x), rng.random(8, fs.float32), captured(x)) for _ in range(4)]
        return np.reshape(fs.to_numpy(rounds), (12, 8))

    found = run(fs.jit)
    assert_array_equal(found, run(lambda f: f))
    assert len(np.unique(found, axis=0)) == 12


def test_a_later_seed_is_seen(device):
    f, x = fs.jit(lambda x: fs.nn.Dropout(0.5)(x)), fs.ones(64, fs.float32)
    f(x)
    runs = []
    for dropout in (f, f.__wrapped__):
        fs.random.seed(3)
        runs.append(fs.to_numpy([dropout(x), dropout(x)]))
    assert_array_equal(*runs)
    assert (runs[0][0] != runs[0][1]).any()


def test_a_generator_that_is_seeded_inside_starts_over_at_each_call(device):
    f, x = fs.jit(lambda x: draw(fs.random.default_rng(1), x)), fs.zeros(8, fs.float32)
    for _ in range(3):
        assert_array_equal(f(x), f.__wrapped__(x))


def test_seeding_a_generator_from_outside_is_replayed_in_its_turn(device):
    def reseed():
        before = fs.random.random(4)
        fs.random.seed(5)
        return before, fs.random.random(4)

    def run(wrap):
        f, only_seed = wrap(reseed), wrap(lambda: fs.random.seed(9))
        fs.random.seed(0)
        rounds = [(f(), fs.random.random(4), only_seed(), fs.random.random(4)) for _ in range(3)]
        return [fs.to_numpy(x) for x in fs.tree.leaves(rounds) if x is not None]

    assert_array_equal(run(fs.jit), run(lambda f: f))


def test_a_graph_draws_afresh(graph_counter):
    rng, twin = fs.random.default_rng(7), fs.random.default_rng(7)
    f, x, found = fs.jit(draw), fs.zeros(8, fs.float32), []
    graph_counter.warm(lambda: found.append(fs.to_numpy(f(rng, x))))
    assert_array_equal(found, [fs.to_numpy(draw(twin, x)) for _ in found])
