"""Reductions along the rows and down the columns of the same data, which a GPU makes in one reading."""

import numpy as np
import pytest
from checks import assert_close, assert_same, pair
from thinning import thin

import fusile as fs


def tall(device, width):
    """A shape with enough rows to go round, and a last round that is short."""
    return 200_000 * device._engine.limits.cores // (2 * width - 1) + 37, width


def run(device, results, crosses=True):
    with fs.profile() as profile:
        fs.synchronize(results)
    if device._engine.limits.simt:
        assert sum("running" in launch.source for launch in profile.launches) == crosses
        assert len(profile.launches) <= 3 or not crosses
    return results


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(32, "float32"), (77, "int16"), (300, "float16"), (1024, "float64"), (1023, "int8"), (260, "complex64"),
     (96, "float16"), (576, "float16")],
)  # fmt: skip
def test_row_sums_and_column_sums(device, width, dtype):
    thin(device, keep=width in (32, 77, 96))
    host, x = pair(tall(device, width), dtype)
    rows, columns = run(device, [x.sum(1), x.sum(0)])
    exact = host.astype(np.result_type(host, np.float64))
    for found, axis in ((rows, 1), (columns, 0)):
        assert found.dtype == host[:1].sum().dtype
        error = abs(np.asarray(found) - exact.sum(axis)) / abs(exact).sum(axis)
        assert error.max() < (1e-3 if dtype == "float16" else 1e-6)


def test_ties_and_nans_down_the_columns(device):
    host = pair(tall(device, 200))[0].round()
    host[-1, 3] = host[-5, 3] = np.nan
    host[-1, -1] = 99
    x = fs.asarray(host)
    found = run(device, [x.argmax(0), x.argmin(1), x.min(0)])
    for each, expected in zip(found, [host.argmax(0), host.argmin(1), host.min(0)], strict=True):
        assert_same(each, expected)


def test_columns_of_what_the_rows_give(device):
    def results(x, scale):
        centred = x - x.max(-1, keepdims=True)
        return centred, centred.max((0, 1)) * scale + 1

    height, width = tall(device, 130)
    (host, x), (scale, y) = pair((3, height // 3, width + 1)), pair(width)
    found = run(device, results(x[..., 1:], y))
    for each, expected in zip(found, results(host[..., 1:], scale), strict=True):
        assert_same(each, expected)


def test_rows_that_need_the_columns_wait_for_them(device):
    host, x = pair(tall(device, 64))
    assert_same(run(device, (x - x.max(0)).min(1), crosses=False), (host - host.max(0)).min(1))
    centred = host - host.max(1, keepdims=True)
    y = x - x.max(1, keepdims=True)
    assert_same((y - y.min(0)).max(1), (centred - centred.min(0)).max(1))


def test_an_intermediate_that_sets_the_order_of_the_loops(device):
    host, x = pair((64, 50 * device._engine.limits.cores, 61), "int32")
    found, expected = ([t.sum(2), t.reshape(-1, 61, 64).sum((0, 1))] for t in (x.T + 1, host.T + 1))
    fs.eval(found)
    for each, wanted in zip(found, expected, strict=True):
        assert_same(each, wanted)


def test_a_column_result_written_over_an_operand(device):
    (host, x), (shift, y) = pair(tall(device, 96)), pair(96)
    moved = x + y
    y[...] = (moved - moved.max(1, keepdims=True)).min(0)
    assert_same(y, (host + shift - (host + shift).max(1, keepdims=True)).min(0))


@pytest.mark.parametrize("width", [48, 768, 1025])
def test_the_gradient_of_a_layer_norm(device, width):
    def loss(x, gain, bias):
        centred = x - x.mean(-1, keepdims=True)
        return ((centred / fs.sqrt((centred * centred).mean(-1, keepdims=True)) * gain + bias) * w).sum()

    thin(device, keep=width == 768)
    (a, x), (weights, w) = pair(tall(device, width)), pair(tall(device, width), seed=1)
    gain, g = pair(width, seed=2)
    found = run(device, fs.grad(loss, (0, 1, 2))(x, g, g))

    a, weights = a.astype(float), weights.astype(float)
    spread = a.std(-1, keepdims=True)
    normal, pulled = (a - a.mean(-1, keepdims=True)) / spread, weights * gain
    slope = pulled - pulled.mean(-1, keepdims=True) - normal * (pulled * normal).mean(-1, keepdims=True)
    for each, expected in zip(
        found, [slope / spread, (weights * normal).sum(0), weights.sum(0)], strict=True
    ):
        assert_close(each, expected.astype(np.float32))
