"""Loops as functions, alone and under the transforms."""

import pytest
from thinning import thin

import fusile as fs

pytestmark = pytest.mark.usefixtures("device")


def numbers(*values):
    return fs.asarray(values, fs.float32)


def running_products(xs, **options):
    def step(total, x):
        total *= x["factor"]
        return total, (total, None)

    return fs.scan(step, fs.ones(1, fs.float32), {"factor": xs}, **options)


def test_scan():
    total, (ys, nothing) = running_products(numbers(2, 3, 4), reverse=True)
    assert (total.tolist(), ys.tolist(), nothing) == ([24], [[24], [12], [4]], None)
    assert fs.scan(lambda n, _: (n + 1, n), 0, length=3)[1].tolist() == [0, 1, 2]
    slopes = fs.jit(fs.vmap(fs.grad(lambda xs: running_products(xs)[0][0])))
    assert slopes(numbers([2, 3, 4], [1, 0, 5])).tolist() == [[12, 8, 6], [0, 5, 0]]
    with pytest.raises(ValueError, match=r"one positive number of steps, not \[2, 3\]"):
        running_products(numbers(2, 3, 4), length=2)


def squared_past_ten(x):
    return fs.while_loop(lambda state: state[0] < 10, lambda state: (state[0] ** 2, state[1] + 1), (x, 0))


def test_each_member_leaves_a_while_loop_in_its_own_time():
    assert [float(each) for each in squared_past_ten(numbers(2)[0])] == [16, 2]
    values, steps = fs.vmap(squared_past_ten)(numbers(2, 4, 11))
    assert (values.tolist(), steps.tolist()) == ([16, 16, 11], [2, 1, 0])
    assert fs.vmap(fs.grad(lambda x: squared_past_ten(x)[0]))(numbers(2, 4, 11)).tolist() == [32, 8, 1]


def test_a_member_that_has_ended_reads_nothing_out_of_bounds():
    table = numbers(1, 2, 4)

    def sum_from(start):
        return fs.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + table[s[0]]), (start, 0.0))[1]

    assert fs.vmap(sum_from)(fs.asarray([0, 2])).tolist() == [7, 4]
    fs.synchronize()


def test_a_member_that_has_ended_does_not_start_again(device):
    thin(device)
    answers = iter([[1, 0], [1, 1], [0, 1]])

    def steps(member):
        return fs.while_loop(lambda n: fs.asarray(next(answers))[member], lambda n: n + 1, 0)

    assert fs.vmap(steps)(fs.arange(2)).tolist() == [2, 0]


def test_a_python_float_in_the_value_does_not_widen_the_arrays(device):
    thin(device)

    def grown(x):
        return fs.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + s[1], s[1] + 0.5), (x, 1.0))[0]

    found = fs.vmap(grown)(numbers(0, 2))
    assert (found.tolist(), found.dtype) == ([4.5, 3], fs.float32)


@pytest.mark.parametrize("added", [lambda x: 1, lambda x: x])
def test_a_body_cannot_write_on_behalf_of_members_that_have_ended(device, added):
    thin(device)

    def total_of(x):
        total = fs.zeros(1, fs.float32)

        def body(x):
            total[0] += added(x)
            return x / 2

        fs.while_loop(lambda x: x > 1, body, x)
        return total

    x = numbers(3, 20)
    with pytest.raises(ValueError, match="Put that in the loop's value"):
        fs.vmap(total_of)(x)
    x[0] = 0
    assert x.tolist() == [0, 20]


def test_bad_bodies_are_named(device):
    thin(device)
    with pytest.raises(TypeError, match="must return a pair"):
        fs.scan(lambda carry, _: carry, numbers(1, 2), length=1)
    with pytest.raises(ValueError, match="no first axis"):
        fs.scan(lambda carry, x: (carry, x), 0, numbers(1)[0])
    with pytest.raises(ValueError, match=r"\(\) became \(2,\)"):
        fs.vmap(lambda x: fs.while_loop(lambda x: x.sum() > 1, lambda x: x * numbers(0, 0), x))(numbers(2, 3))
