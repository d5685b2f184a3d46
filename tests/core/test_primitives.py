"""What `bind` and plans do for any primitive: pending procedures, several results, and derivatives."""

import numpy as np
import pytest
from checks import assert_close, assert_same, launches, pair

import fusile as fs
from fusile._algorithms import scan
from fusile._core import taping
from fusile._core.array import own
from fusile._core.primitive import Primitive, Result, bind, like_operand
from fusile._fusion.procedures import procedure


def both_scans(engine, source, dtype, length):
    return [scan.scan(source.memory, op, dtype, dtype, 1, length, 1) for op in ("add", "maximum")]


running = Primitive(
    "running sum and maximum",
    infer=lambda x: [Result(x.shape, x.dtype)] * 2,
    lower=lambda results, x: [own(n) for n in procedure(both_scans, [x._value], results, x.dtype, x.size)],
)


def test_a_product_is_pending_and_runs_in_the_plan_of_its_reader(device):
    (a, x), (b, y) = pair((40, 50)), pair((50, 60))
    with fs.profile() as profile:
        product = x @ y
        result = product + 1
    assert profile.launches == []
    assert len(launches(result)) == 2 and launches(product) == []
    assert_close(result, a @ b + 1)


def test_a_pending_product_sees_its_operands_as_they_were(device):
    (a, x), (b, y) = pair((40, 50)), pair((90, 60))
    products = [x @ y[i : i + 50] for i in (0, 17, 40)]
    x *= 2
    y[...] = 0
    products[1] += 1
    for found, i in zip(products, (0, 17, 40), strict=True):
        assert_close(found, a @ b[i : i + 50] + (i == 17))


def test_a_product_keeps_the_precision_of_its_line(device):
    x, identity = fs.full((256, 256), 1 + 2**-15, fs.float32), fs.eye(256, dtype=fs.float32)
    product = x @ identity
    with fs.allow_tf32():
        assert_same(product, fs.to_numpy(x))


def test_a_plan_frees_each_operand_after_its_last_step(device):
    _, x = pair((512, 512))
    fs.synchronize(x)
    before = fs.memory_stats(reset_peak=True).used
    for _ in range(8):
        x = x.cumsum(0) * 0.001
    fs.synchronize(x)
    assert fs.memory_stats().peak - before < 2.5 * x.nbytes


@pytest.mark.parametrize("first", [0, 1])
def test_a_procedure_runs_once_whichever_result_is_read_first(device, first):
    host, x = pair(100, "int32")
    results, expected = (
        bind(running, x * 2),
        [np.cumsum(host * 2, dtype="i"), np.maximum.accumulate(host * 2)],
    )
    x[...] = 0
    assert_same(results[first] + 1, expected[first] + 1)
    assert launches(results) == []
    assert_same(results[1 - first], expected[1 - first])


@pytest.mark.parametrize("kept", [0, 1])
def test_one_result_outlives_another_that_is_dropped_or_overwritten(device, kept):
    host, x = pair(100, "int32")
    expected = [np.cumsum(host, dtype="i"), np.maximum.accumulate(host)][kept]
    assert_same(bind(running, x)[kept], expected)
    results = bind(running, x)
    results[1 - kept][...] = 7
    assert_same(results[kept], expected)
    assert_same(results[1 - kept], np.full(100, 7, "i"))


def test_a_repeated_lowering_reads_each_calls_own_operands(device):
    """The second round follows what the first has worked out, for operands that lie elsewhere."""
    (a, x), (b, y) = pair((90, 40)), pair((90, 40), seed=1)
    programs = [
        lambda x, y, i: x[i : i + 30] @ x[i + 7 : i + 37].T,
        lambda x, y, i: x[i : i + 30] @ y[i + 9 : i + 39].T,
        lambda x, y, i: x[i : i + 30].copy() @ (y * 2)[i : i + 30].T.copy(),
        lambda x, y, i: x[i : i + 30].copy()[2:].T @ y[i : i + 28],
        lambda x, y, i: x[i : i + 30].T.copy()[2:] @ y[i : i + 30],
        lambda x, y, i: x[i : i + 3, 5:9].copy() @ y[i : i + 4, :2],
        lambda x, y, i: x[i : i + 30, ::2] @ y[i : i + 20],
        lambda x, y, i: (x[i : i + 30] + 1).sum(0) + y[i : i + 30].sum(0),
    ]
    for program in programs:
        for i in (0, 16, 3):
            assert_close(program(x, y, i), program(a, b, i))


def test_empty_results_are_not_lowered(device):
    assert [x.shape for x in bind(running, fs.zeros(0))] == [(0,), (0,)]


def test_a_primitive_with_no_pullback_refuses_a_tracked_operand(device):
    with pytest.raises(TypeError, match="running sum and maximum has no derivative"):
        fs.grad(lambda x: bind(running, x)[0].sum())(fs.ones(3))


def test_users_functions_differentiate_arrays_with_no_elements(device):
    cube = fs.elementwise(lambda v, w: v * v * w)
    both = fs.custom_vjp(lambda x, w: (x * w, 2 * w))
    both.defvjp(lambda x, w: (both(x, w), None), lambda _, g: (g[0], 7 * g[1]))

    def loss(x, w):
        return cube(x, w).sum() + sum(part.sum() for part in both(x, w))

    dx, dw = fs.grad(loss, (0, 1))(fs.zeros((0, 2)), fs.ones(2))
    assert dx.shape == (0, 2) and dw.tolist() == [7, 7]


def test_a_draw_with_no_elements_takes_its_turn(device):
    first, second = fs.random.default_rng(0), fs.random.default_rng(0)
    assert first.random(0).shape == (0,) and second.random(5).shape == (5,)
    assert first.random(3).tolist() == second.random(3).tolist()


def doubled(result, x):
    return taping.untracked(x) * 2


def test_a_primitive_differentiates_to_any_order(device):
    square = Primitive(
        "square",
        like_operand,
        lambda result, x: taping.untracked(x) ** 2,
        lambda g, wanted, saved: [2 * g * saved.operands[0]],
        saves=("operands",),
    )
    slope = fs.grad(lambda x: bind(square, bind(square, x)))
    x = fs.asarray(np.float32(3))
    assert (float(slope(x)), float(fs.grad(slope)(x))) == (108, 108)


@pytest.mark.parametrize("pullback", [lambda g, *_: [], lambda g, *_: 2 * g], ids=["empty", "bare"])
def test_a_pullback_that_leaves_out_an_operand_is_refused(device, pullback):
    double = Primitive("double", like_operand, doubled, pullback)
    with pytest.raises(TypeError, match="the pullback of double"):
        fs.grad(lambda x: bind(double, x).sum())(fs.ones(3))


def test_a_lowering_must_give_what_was_inferred(device):
    with pytest.raises(AssertionError, match="head is not lowered to what it infers"):
        bind(Primitive("head", like_operand, lambda result, x: x[:1].copy()), fs.ones(3))
