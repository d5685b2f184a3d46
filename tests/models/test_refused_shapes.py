"""Generated kernels do what a library turns down: cuDNN on CUDA, and a stand-in on the CPU."""

import asyncio
from functools import cache, partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

torch = pytest.importorskip("torch", reason="the reference is missing: pip install 'fusile[reference]'")

import played_networks  # noqa: E402
from test_like_pytorch import assert_close, called, compare, normals, sdpa, tensors  # noqa: E402

import fusile as fs  # noqa: E402
from fusile import nn  # noqa: E402
from fusile._backends.device_table import Device  # noqa: E402
from fusile._runtime import substitutes  # noqa: E402

F = torch.nn.functional


def everything(spec):
    return True


def gradients_of_attention(spec):
    return getattr(spec, "backward", False)


@cache
def refusing(device, refuses):
    return played_networks.device(refuses) if device == "cpu" else Device("cuda", 0)


@pytest.fixture
def refuses():
    return everything


@pytest.fixture(autouse=True)
def library(device, refuses, monkeypatch):
    """Fails a test in which nothing was refused."""
    if str(device).startswith("opencl"):
        pytest.skip("the device has no library")
    if device != "cpu":
        from fusile._backends.cuda import cudnn, networks

        backward, choices = networks._attention_backward, cudnn.Plan._choices

        def marked(spec):
            (graph := backward(spec)).steps.pop(0)  # cuDNN itself refuses what is left
            return graph

        monkeypatch.setattr(networks, "_attention_backward", marked)
        monkeypatch.setattr(cudnn.Plan, "_choices", choices if refuses is not everything else lambda *_: [])
    runs, run = [], substitutes._Substitute.run
    monkeypatch.setattr(substitutes._Substitute, "run", lambda *args: runs.append(run(*args)))
    with fs.default_device(refusing(device, refuses)):
        yield
    assert runs


@pytest.mark.parametrize(
    ("dtype", "kind", "images", "filters", "options"),
    [
        (fs.float16, nn.Conv, (4, 32, 61, 60), (48, 32, 3, 3), {"padding": (1, 0), "stride": 2}),
        (fs.float16, nn.Conv, (9, 64, 700), (80, 32, 3), {"dilation": 2, "groups": 2}),
        (fs.float32, nn.Conv, (8, 96, 32, 32), (96, 1, 11, 9), {"padding": 4, "groups": 96}),
        (fs.float16, nn.ConvTranspose, (4, 64, 21, 20), (64, 40, 3, 3), {"stride": 2, "padding": 1}),
    ],
    ids=["strided", "groups", "depthwise", "transposed"],
)
def test_convolution_and_its_gradients(dtype, kind, images, filters, options):
    is_transposed = kind is nn.ConvTranspose
    layer = kind(images[1], filters[is_transposed], filters[2:], bias=False, **options)
    ours = called(layer, "weight")
    theirs = partial(getattr(F, f"conv{'_transpose' * is_transposed}{len(images) - 2}d"), **options)
    x, weight = normals(images, filters)
    compare(ours, theirs, [x / 64, weight / 8], dtype, 2e-4 if dtype is fs.float32 else 2e-2)


@pytest.mark.parametrize("refuses", [everything, gradients_of_attention])
def test_attention_and_its_gradients():
    q, k, v, g = normals((4, 4, 256, 32), *[(4, 2, 256, 32)] * 2, (4, 4, 256, 32))
    q[1], k[1] = 300 * q[1], 300 * k[1]
    options = {"causal": True, "mask": (np.arange(256) >= np.array([256, 140, 3, 0])[:, None])[:, None, None]}
    q, k, v, g = map(np.float16, (q, k, v, g))
    given = tensors([q, k, v])
    expected = sdpa(*given, **options)
    y, pullback = fs.vjp(partial(nn.attention, **options), *map(fs.asarray, (q, k, v)))
    assert_close([y, *pullback(g)], [expected, *torch.autograd.grad(expected, given, tensors([g])[0])], 1e-2)


def test_it_leaves_no_memory_in_use():
    layer = nn.Conv(64, 64, (3, 3), padding=1, dtype=fs.float16, rng=0)
    fs.synchronize(layer)
    before = fs.memory_stats().used
    fs.synchronize(layer(fs.ones((2, 64, 26, 24), fs.float16)))
    assert fs.memory_stats().used <= before


def test_it_keeps_its_turn_under_an_event_loop_and_in_replays():
    layer, (x,) = nn.Conv(64, 64, (3, 3), padding=1, dtype=fs.float16, rng=0), normals((2, 64, 25, 24))
    x = np.float16(x)

    def block(x):
        return fs.tanh(layer(2 * x)) + x

    async def first_call():
        return await fs.aio.to_numpy(block(fs.asarray(x)))

    found, replay = asyncio.run(first_call()), fs.jit(block)
    given, weight, bias = tensors([x, *fs.to_numpy([layer.weight, layer.bias])])
    assert_close(
        [fs.asarray(found)], [torch.tanh(F.conv2d(2 * given, weight, bias, padding=1)) + given], 1e-2
    )
    for _ in range(6):
        assert_array_equal(fs.to_numpy(replay(fs.asarray(x))), found)
