"""A large intermediate that is wanted again is stored in its operands' order, or not at all."""

import numpy as np
import pytest
from checks import assert_close, assert_same, draw, launches, pair

import fusile as fs

SHAPE = (8, 65, 64, 16)


def used_twice(y):
    fs.eval(y + 1)
    fs.eval(y + 2)
    return y


@pytest.mark.parametrize("wrap", [lambda f: f, fs.jit], ids=["plain", "recorded"])
def test_one_that_lies_in_another_order_is_still_a_c_order_array(device, wrap):
    host, x = pair(SHAPE)

    @wrap
    def f(x):
        y = used_twice(x.transpose(0, 3, 1, 2) * 3)
        flat, row = y.reshape(-1)[::7] + 0, y[1, 2]
        y[1] += 1
        return y, flat, row

    expected = np.ascontiguousarray(host.transpose(0, 3, 1, 2)) * 3
    flat = expected.reshape(-1)[::7].copy()
    expected[1] += 1
    for _ in range(3):
        found = f(x)
        assert found[0].strides == expected.strides
        for ours, theirs in zip(found, (expected, flat, expected[1, 2]), strict=True):
            assert_same(ours, theirs)


def test_it_no_longer_depends_on_its_operand_and_is_not_computed_again(device):
    host, x = pair(SHAPE)
    y = used_twice(x.transpose(0, 3, 1, 2) * 3)
    x[...] = 0
    with fs.profile() as profile:
        assert_same(y.transpose(0, 2, 3, 1), host * 3)
    assert not profile.launches


def test_a_widened_copy_takes_no_memory_however_often_it_is_read(device):
    host, x = pair(SHAPE, np.float16)
    fs.synchronize(x)
    before, y = fs.memory_stats().used, x.astype(fs.float32) - 1
    for _ in range(4):
        fs.synchronize(y.max())
    assert fs.memory_stats().used - before < x.nbytes
    x[...] = 0
    assert_same(y, np.float32(host) - 1)
    assert not launches(y)


def test_one_that_a_procedure_reads_is_stored_in_c_order(device):
    host, x = pair(SHAPE, np.int32)
    y = x.transpose(0, 3, 1, 2) * 3
    fs.eval(y + 1)
    assert_same(fs.cumsum(y, -1, fs.int32), np.cumsum(host.transpose(0, 3, 1, 2) * 3, -1, np.int32))
    assert_same(y, host.transpose(0, 3, 1, 2) * 3)


def test_one_that_is_stored_on_the_way_into_a_recorded_loop_outlives_it(device):
    host, x = pair(SHAPE)

    @fs.jit
    def f(x):
        y = x.transpose(0, 3, 1, 2) * 3
        fs.eval(y + 1)
        top = y.max()
        return y + fs.while_loop(lambda n: n < 2 * top, lambda n: n + top, fs.zeros((), fs.float32))

    expected = host.transpose(0, 3, 1, 2) * 3
    for _ in range(2):
        assert_same(f(x), expected + 2 * expected.max())


def test_checkpoint_gives_up_memory_in_any_order(device):
    x = fs.asarray(draw((520, 1, 512)))

    def block(x):
        y = x.T
        for _ in range(3):
            y = used_twice(fs.sin(y))
        return y.sum()

    fs.synchronize(x)
    before = fs.memory_stats().used
    y, pullback = fs.vjp(fs.checkpoint(block), x)
    fs.synchronize(y)
    assert fs.memory_stats().used - before < x.nbytes
    assert_close(pullback(fs.ones_like(y))[0], fs.to_numpy(fs.grad(block)(x)))
