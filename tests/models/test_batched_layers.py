"""Under `vmap`, the layers that have kernels of their own or use a library give what a loop gives."""

from functools import partial

import numpy as np
import pytest

pytest.importorskip("torch", reason="the stand-in library is missing: pip install 'fusile[reference]'")

import played_networks
from checks import assert_close, draw
from thinning import thin

import fusile as fs
from fusile import nn
from fusile.nn._tiled_attention import tiled


@pytest.fixture(autouse=True)
def library(device):
    thin(device)
    with fs.default_device(played_networks.device() if device == "cpu" else device):
        yield


def assert_like_a_loop(f, shapes, dtype, in_axes, tolerance):
    """Of two members, in the result and in the gradients."""
    pairs = list(zip(shapes, in_axes, strict=True))
    arrays = [fs.asarray(draw(shape if axis is None else (2, *shape), dtype) / 4) for shape, axis in pairs]

    def with_gradients(f, *arrays):
        y, pullback = fs.vjp(f, *arrays)
        return [y, *pullback(fs.cos(y))]

    picks = [[x if axis is None else x[i] for x, axis in zip(arrays, in_axes, strict=True)] for i in range(2)]
    expected = [
        np.stack(each) for each in zip(*fs.to_numpy([with_gradients(f, *x) for x in picks]), strict=True)
    ]
    inside = fs.vmap(lambda *arrays: with_gradients(f, *arrays), in_axes)(*arrays)
    outside = with_gradients(fs.vmap(f, in_axes), *arrays)
    for each, whole, loop, axis in zip(inside, outside, expected, (0, *in_axes), strict=True):
        assert_close(each, loop, tolerance)
        assert_close(whole, loop.sum(0) if axis is None else loop, tolerance)


@pytest.mark.parametrize(
    ("make", "images", "dtype", "in_axes"),
    [
        (
            lambda: nn.Conv(4, 6, (3, 2), stride=(2, 1), padding=1, groups=2),
            (2, 4, 8, 7),
            fs.float32,
            (0, None),
        ),
        (lambda: nn.ConvTranspose(3, 2, 3, stride=2, output_padding=1), (2, 3, 9), fs.float32, (None, 0)),
        (lambda: nn.Conv(64, 64, (3, 3), padding=1, bias=False), (2, 64, 24, 24), fs.float16, (0, None)),
    ],
    ids=["shared filters", "shared images", "library"],
)
def test_convolution(make, images, dtype, in_axes):
    layer = make()

    def convolved(x, weight):
        layer.weight = weight
        return layer(x)

    assert_like_a_loop(
        convolved, [images, layer.weight.shape], dtype, in_axes, 2e-2 if dtype == fs.float16 else 1e-4
    )


def test_overlapping_pools():
    pools = nn.MaxPool((3, 3), stride=2, padding=1), nn.AvgPool((3, 3), stride=2, padding=1)
    assert_like_a_loop(lambda x: pools[0](x) + pools[1](x), [(2, 3, 7, 8)], fs.float32, (0,), 1e-5)


def test_tiled_attention():
    def attend(q, k, v):
        return tiled(q, k, v, q[0, :, :1] > -0.2, None, causal=True, scale=0.5, rate=0.0)

    assert_like_a_loop(attend, [(4, 40, 8), (2, 50, 8), (2, 50, 8)], fs.float32, (0, None, 0), 1e-4)


def test_attention_by_a_library():
    attend = partial(nn.attention, mask=np.arange(256) % 7 > 0)
    assert_like_a_loop(attend, [(4, 4, 256, 32)] * 3, fs.float16, (0, 0, 0), 2e-2)
