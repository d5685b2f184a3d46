"""A large intermediate that is wanted again is stored in its operands' order, or not at all."""

import numpy as np
import pytest
from checks import assert_same, launches, pair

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
