"""`checkpoint` changes the memory that a gradient takes, and nothing else."""

import copy
import functools

import numpy as np
import pytest
from checks import assert_close, draw
from thinning import thin

import fusile as fs
from fusile import nn

pytestmark = pytest.mark.usefixtures("device")


def plain(f):
    return f


def assert_alike(found, expected):
    for a, b in zip(fs.tree.leaves(found), fs.tree.leaves(expected), strict=True):
        if type(b) is fs.Array:
            np.testing.assert_allclose(fs.to_numpy(a), fs.to_numpy(b), rtol=1e-4, atol=1e-5)


def test_dropout_draws_the_same_numbers_and_statistics_move_once(device):
    thin(device)
    first = nn.Chain(nn.Dense(20, 30), nn.BatchNorm(30), nn.gelu, nn.Dense(30, 20), fs.tanh, nn.Dense(20, 20))
    x, results = fs.asarray(draw((24, 20))), []
    for wrap in plain, fs.checkpoint:
        model, dropout = copy.deepcopy(first), nn.Dropout(0.5, rng=fs.random.default_rng(0))

        def loss(model, wrap=wrap, dropout=dropout):
            block = wrap(lambda x: model(dropout(wrap(model)(x))))
            return (block(x) ** 2).mean()

        results.append([fs.value_and_grad(loss)(model), model, dropout(x)])
    assert_alike(*results)


def test_what_changes_before_the_backward_pass_is_not_seen():
    def slopes(wrap):
        x, w, settings = fs.asarray(draw((20, 20))), fs.asarray(draw((20, 20), seed=1)), {"gain": 0.1}

        def f(x):
            h = fs.tanh(x @ w * settings["gain"]) @ w
            h[0] = h[[1, 2]].sum(0)
            return fs.sin(fs.sort(h * settings["gain"]) @ w * w)

        y, pullback = fs.vjp(wrap(f), x)
        w[...], settings["gain"] = 0, 5
        return y, pullback(x), pullback(y)

    assert_alike(slopes(fs.checkpoint), slopes(plain))


def test_a_long_loop_and_the_other_transforms(device):
    thin(device)
    w = fs.asarray(draw((20, 20)) / 5)

    def by(wrap, steps):
        def f(x):
            for _ in range(steps):
                x = x + 0.01 * fs.tanh(x @ w)
            return x

        return fs.grad(lambda x: fs.sin(wrap(f)(x)).sum())

    x = fs.asarray(draw((2, 18, 20)))
    assert_alike(by(fs.checkpoint, 150)(x[0]), by(plain, 150)(x[0]))
    found, expected = by(fs.checkpoint, 2), by(plain, 2)
    assert_alike(fs.vmap(found)(x), fs.vmap(expected)(x))
    assert_alike(fs.jvp(found, (x,), (x,)), fs.jvp(expected, (x,), (x,)))
    replayed = fs.jit(found)
    for factor in 1, 2, 3:
        assert_close(replayed(x * factor), fs.to_numpy(expected(x * factor)), 1e-4)
    assert replayed._variants.replays


def test_it_halves_the_peak_memory_of_twelve_blocks(device):
    thin(device)
    blocks = [nn.Chain(nn.LayerNorm(32), nn.Dense(32, 128, nn.gelu), nn.Dense(128, 32)) for _ in range(12)]
    x, peaks = fs.asarray(draw((512, 32))), []
    for wrap in plain, fs.checkpoint:

        def loss(blocks, x=x, wrap=wrap):
            for block in blocks:
                x = x + wrap(block)(x)
            return (x**2).mean()

        fs.synchronize(blocks, x)
        before = fs.memory_stats(reset_peak=True).used
        fs.synchronize(fs.grad(loss)(blocks))
        peaks.append(fs.memory_stats().peak - before)
    assert peaks[1] < peaks[0] / 2


def assert_same_gradient(make):
    """`make(wrap, w)` gives a function of a matrix like `w`."""

    def slopes(wrap):
        w = fs.asarray(draw((20, 20)) / 5)
        return fs.grad(lambda x: fs.sin(wrap(make(wrap, w))(x)).sum())(w.T.copy())

    assert_alike(slopes(fs.checkpoint), slopes(plain))


ROWS = np.arange(20) // 2


def test_an_inner_function_indexes_what_the_outer_has_made(device):
    thin(device)
    assert_same_gradient(lambda wrap, w: lambda x: wrap(lambda h: fs.sin(h[ROWS] @ w) @ w)(fs.tanh(x @ w)))


@pytest.mark.parametrize("read", [lambda table, x: table[ROWS] * x, fs.matmul])
def test_the_function_writes_to_what_it_has_read(device, read):
    thin(device)

    def f(w, x):
        table = fs.asarray(draw((20, 20), seed=1) / 5)
        h = read(table, x)
        early = fs.sin(h)
        table[...] = 0
        return fs.sin(fs.cos(h) @ w) @ w + early

    assert_same_gradient(lambda wrap, w: functools.partial(f, w))


def test_a_long_elementwise_loop_is_computed_again_in_kernels_of_the_usual_size(device):
    thin(device)

    def f(x):
        for _ in range(250):
            x = x - 0.001 * fs.square(x)
        return x

    def slopes(wrap):
        with fs.profile() as profile:
            g = fs.to_numpy(fs.grad(lambda x: wrap(f)(x).sum())(fs.asarray(draw(3))))
        return g, max(len(launch.source) for launch in profile.launches)

    (found, longest), (expected, usual) = slopes(fs.checkpoint), slopes(plain)
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert longest < 1.15 * usual
