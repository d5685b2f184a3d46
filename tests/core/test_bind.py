"""What `bind` does for the author of a primitive."""

import numpy as np
import pytest

import fusile as fs
from fusile._core import taping
from fusile._core.primitive import Primitive, bind, like_operand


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


def test_a_primitive_with_no_pullback_refuses_a_gradient(device):
    with pytest.raises(TypeError, match="double has no derivative"):
        fs.grad(lambda x: bind(Primitive("double", like_operand, doubled), x).sum())(fs.ones(3))


def test_a_lowering_must_give_what_was_inferred(device):
    with pytest.raises(AssertionError, match="head is not lowered to what it infers"):
        bind(Primitive("head", like_operand, lambda result, x: x[:1].copy()), fs.ones(3))
