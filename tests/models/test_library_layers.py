"""Attention and convolution at sizes that a library takes: cuDNN on CUDA, and a stand-in on the CPU."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

torch = pytest.importorskip("torch", reason="the reference is missing: pip install 'fusile[reference]'")

import played_networks  # noqa: E402
from test_like_pytorch import assert_close, called, compare, normals, sdpa, tensors  # noqa: E402
from test_windows_in_place import assert_exact, whole_numbers  # noqa: E402

import fusile as fs  # noqa: E402
from fusile import _dtypes as dt  # noqa: E402
from fusile import nn  # noqa: E402
from fusile._primitives import routines, strided  # noqa: E402
from fusile._runtime.protocol import Attention  # noqa: E402

F = torch.nn.functional
TOLERANCES = {fs.float32: 1e-4, fs.float16: 1e-2, fs.bfloat16: 8e-2}


@pytest.fixture(autouse=True)
def library(device):
    with fs.default_device(played_networks.device() if device == "cpu" else device):
        if not routines.is_offered(Attention(dt.float16, 32), fs.zeros(1)):
            pytest.skip("the device has no library for attention")
        yield


def launched(function, *arrays):
    fs.synchronize(arrays)
    with fs.profile() as profile:
        fs.synchronize(function(*arrays))
    return [launch.name for launch in profile.launches]


def halves(*shapes, dtype=fs.float16):
    return [fs.asarray(x.astype(dtype)) for x in normals(*shapes)]


def gradients(function):
    return lambda *arrays: fs.vjp(function, *arrays)[1](arrays[0])


# Attention

SHAPE = (4, 4, 256, 32)
#: The first member has no real key, and the second's first queries see none if they look only back.
IS_REAL = (np.arange(256) >= np.array([256, 140, 3, 0])[:, None])[:, None, None, :]


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "options"),
    [
        (fs.bfloat16, (5, 4, 256, 32), (5, 2, 256, 32), {"causal": True, "scale": 0.1}),
        (fs.float16, SHAPE, SHAPE, {"causal": True, "mask": IS_REAL}),
        (fs.float16, (4, 17, 500, 32), (4, 17, 1000, 32), {"mask": np.arange(1000) % 7 > 0}),
        (fs.float16, (12, 320, 32), (12, 288, 32), {"causal": True}),  # the first queries see nothing
    ],
    ids=["shared heads", "causal and padded", "odd lengths", "more queries than keys"],
)
def test_attention_and_its_gradients(dtype, queries, keys, options):
    arrays = normals(queries, keys, keys)
    compare(partial(nn.attention, **options), partial(sdpa, **options), arrays, dtype, TOLERANCES[dtype])
    names = launched(gradients(partial(nn.attention, **options)), *halves(queries, keys, keys, dtype=dtype))
    assert names.count("attention") == 2 and "gemm" not in names


@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.parametrize("mask", [None, IS_REAL[:, None], np.arange(256) > np.array([5, 9])[:, None, None]])
def test_attention_with_more_leading_axes(key_heads, mask):
    shapes = (4, 2, 2, 256, 32), *[(4, 2, key_heads, 256, 32)] * 2
    ours = partial(nn.attention, mask=None if mask is None else mask[(None,) * (5 - mask.ndim)])
    compare(ours, partial(sdpa, mask=mask), normals(*shapes), fs.float16, 1e-2)
    assert launched(gradients(ours), *halves(*shapes)).count("attention") == 2


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("additive", [False, True])
def test_a_key_that_no_query_sees_may_hold_anything(heads, additive):
    q, k, v = (np.float16(x) for x in normals(SHAPE, (4, 2, 256, 32), (4, 2, 256, 32)))
    mask = np.arange(256) < np.array([200, 100, 150, 160])[:heads, None, None]
    mask = np.where(mask, 0, -np.inf)[None] if additive else mask[None]
    expected = sdpa(*tensors([q, k, v]), mask)
    k[:, 0, 200:], k[:, 1, 200 if heads == 1 else 160 :] = np.nan, np.inf
    assert "attention" in launched(partial(nn.attention, mask=mask), *map(fs.asarray, (q, k, v)))
    assert_close([nn.attention(q, k, v, mask)], [expected], 1e-2)


def test_an_additive_mask_may_be_huge_or_hide_a_row():
    (bias,) = normals((1, 4, 256, 256), seed=3)
    bias[..., 4, :] = bias[..., 7] = -np.inf
    bias[..., 9, :] = -1e9
    bias[..., 10, :200] = np.finfo(np.float32).min
    bias[..., 11, :200] = -1e30
    arrays = normals(SHAPE, SHAPE, SHAPE)
    compare(partial(nn.attention, mask=bias), partial(sdpa, mask=np.float64(bias)), arrays, fs.float16, 1e-2)


@pytest.mark.parametrize(
    ("dtype", "size", "keys", "options"),
    [
        (fs.float16, 300, SHAPE, {}),
        (fs.float16, 1e4, SHAPE, {"causal": True, "mask": IS_REAL}),
        (fs.bfloat16, 1e8, (4, 2, 256, 32), {"causal": True}),
    ],
    ids=["beyond float16", "masked", "shared heads"],
)
def test_attention_takes_scores_of_any_size(dtype, size, keys, options):
    q, k, v, g = normals(SHAPE, keys, keys, SHAPE)
    q[1], k[1] = size * q[1], size * k[1]
    q[2, :, ::3, 0], k[2, ..., 0] = 256, 256  # every third row's scores are large, but near each other
    q, k, v, g = (x.astype(dtype) for x in (q, k, v, g))
    given = tensors([q, k, v])
    expected = sdpa(*given, **options)
    slopes = torch.autograd.grad(expected, given, tensors([g])[0])
    y, pullback = fs.vjp(partial(nn.attention, **options), *map(fs.asarray, (q, k, v)))
    dq, dk, dv = pullback(g)
    assert_close([y, dv], [expected, slopes[2]], TOLERANCES[dtype])
    assert_close([dq[..., 1:], dk[..., 1:]], [x[..., 1:] for x in slopes[:2]], TOLERANCES[dtype])


def test_attention_has_forward_and_second_derivatives_and_one_in_its_mask():
    arrays = [np.float16(x) for x in normals(SHAPE, SHAPE, SHAPE, (1, 4, 256, 256))]
    compare(nn.attention, sdpa, arrays, fs.float16, 2e-2)
    q, k, v, _ = arrays
    expected = torch.autograd.functional.jvp(sdpa, tensors([q, k, v]), tensors([k, v, q]))[1]
    assert_close([fs.jvp(nn.attention, (q, k, v), (k, v, q))[1]], [expected], 2e-2)

    slope = fs.grad(lambda q: (nn.attention(q, k, v).astype(fs.float32) ** 2).sum())
    _, expected = torch.autograd.functional.vhp(
        lambda q: (sdpa(q, *tensors([k, v])) ** 2).sum(), *tensors([q, k])
    )
    assert_close([fs.grad(lambda q: (slope(q) * k).sum(dtype=fs.float32))(q)], [expected], 3e-2)


def test_heads_that_are_split_from_the_features_are_not_copied():
    def block(qkv, weight):
        y = nn.attention(*qkv.reshape(4, 256, 3, 4, 32).transpose(2, 0, 3, 1, 4))
        return y.swapaxes(1, 2).reshape(4, 256, 128) @ weight

    qkv, weight = halves((4, 256, 384), (128, 128))
    rows = qkv[..., :128].copy()
    assert launched(block, qkv, weight) == ["attention", *launched(fs.matmul, rows, weight)]
    q, k, v = tensors(fs.to_numpy(qkv).reshape(4, 256, 3, 4, 32).transpose(2, 0, 3, 1, 4))
    y = nn.attention(*qkv.reshape(4, 256, 3, 4, 32).transpose(2, 0, 3, 1, 4))
    assert y.strides == np.empty(y.shape, y.dtype).strides
    assert_close([y], [sdpa(q, k, v)], 1e-2)


def test_operands_that_a_library_cannot_read_are_copied():
    wide, turned, single = halves((4, 4, 256, 33), (4, 4, 32, 256), (1, 1, 256, 32))
    arrays = wide[..., 1:], turned.mT, fs.broadcast_to(single, SHAPE)
    assert_close([nn.attention(*arrays)], [sdpa(*tensors(fs.to_numpy(arrays)))], 1e-2)


def test_near_lengths_share_a_plan_and_decoding_needs_none(monkeypatch):
    backend, specs = fs.device(None)._engine.backend, set()
    own = backend.routine
    monkeypatch.setattr(backend, "routine", lambda spec: specs.add(spec) or own(spec))
    for length in (1000, 1023):
        q, k, v = halves(*[(2, 17, length, 32)] * 3)
        expected = sdpa(*tensors(fs.to_numpy([x[:, -1:] for x in (q, k, v)])), causal=True)
        assert_close([nn.attention(q, k, v, causal=True)[:, -1:]], [expected], 1e-2)
        fs.synchronize(nn.attention(q[:, :, -1:], k, v, causal=True))
    assert len([spec for spec in specs if isinstance(spec, Attention) and spec.operands]) == 1


@pytest.mark.parametrize("backward", [False, True])
def test_cudnn_is_given_every_head_in_pieces_of_few_sizes(backward):
    networks = pytest.importorskip("fusile._backends.cuda.networks", reason="it needs the cuda extra")
    sizes = set()
    for batch, length in [(batch, 256) for batch in range(1, 65)] + [(3, 8192)]:
        shapes = [(batch, 15, length, 8), (batch, 5, length, 8), (1, 15, 1, length)]
        operands = tuple(networks.dense(dt.float16, shape) for shape in shapes)
        done = np.zeros((batch, 15), int)
        for piece in networks.pieces(Attention(dt.float16, 8, backward=backward, operands=operands)):
            q, k, bias = piece.operands
            member, head = divmod(q.offset // (length * 8), 15)
            assert (3 * k.offset, 3 * k.shape[1], bias.offset) == (q.offset, q.shape[1], head * length)
            assert member + q.shape[0] <= batch and head + q.shape[1] <= 15
            assert not backward or q.shape[0] * q.shape[1] * length**2 <= networks.MOST_SCORES
            done[member : member + q.shape[0], head : head + q.shape[1]] += 1
            sizes.add(q.shape)
        assert done.all() and done.mean() < 1.2
    assert len(sizes) <= 13


def test_a_training_step_repeats_bit_for_bit_and_so_do_its_replays():
    layers = nn.MultiHeadAttention(128, 4, key_heads=2, rng=0), nn.Conv(256, 64, 5, padding=1, rng=1)
    layers = fs.to_device(layers, fs.device(None), fs.bfloat16)
    (x,) = halves((4, 256, 128), dtype=fs.bfloat16)

    def loss(layers, x):
        return (layers[1](layers[0](x, causal=True)).astype(fs.float32) ** 2).sum()

    step = fs.grad(loss, (0, 1))
    expected, replay = fs.tree.leaves(fs.to_numpy(step(layers, x))), fs.jit(step)
    for function in [step] * 2 + [replay] * 6:
        for ours, theirs in zip(fs.tree.leaves(fs.to_numpy(function(layers, x))), expected, strict=True):
            assert_array_equal(ours, theirs)


# Convolution


@pytest.mark.parametrize(
    ("dtype", "kind", "images", "filters", "options"),
    [
        (fs.bfloat16, nn.Conv, (4, 32, 41, 30), (48, 32, 3, 3), {"padding": 1}),
        (fs.float16, nn.Conv, (4, 3, 70, 71), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
        (fs.float32, nn.Conv, (8, 96, 32, 32), (96, 1, 11, 9), {"padding": 4, "groups": 96}),
        (fs.float32, nn.Conv, (8, 20, 25, 24), (50, 20, 3, 3), {"padding": 1}),
        (fs.float16, nn.Conv, (8, 20, 25, 24), (50, 20, 5, 5), {}),
        (fs.bfloat16, nn.Conv, (64, 1, 40, 40), (42, 1, 3, 3), {"padding": 1}),
        (fs.float16, nn.Conv, (4, 32, 31, 30), (48, 32, 4, 3), {"padding": "same"}),
        (fs.float16, nn.Conv, (9, 64, 700), (80, 32, 3), {"dilation": 2, "groups": 2}),
        (fs.float16, nn.Conv, (2, 16, 12, 20, 21), (24, 16, 2, 3, 3), {}),
        (fs.float16, nn.ConvTranspose, (4, 64, 21, 20), (64, 40, 3, 3), {"stride": 2, "padding": 1,
        "output_padding": 1}),
    ],
    ids=["plain", "few channels", "depthwise", "float32", "odd channels", "one channel",
    "unequal margins", "one axis", "three axes", "transposed"],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:Using padding=.same.")
def test_convolution_and_its_gradients(dtype, kind, images, filters, options):
    is_transposed = kind is nn.ConvTranspose
    n_out = filters[is_transposed]
    layer = kind(images[1], n_out, filters[2:], **options)
    ours = called(layer, "weight bias")
    theirs = partial(getattr(F, f"conv{'_transpose' * is_transposed}{len(images) - 2}d"), **options)
    x, weight, bias = normals(images, filters, (n_out,))
    compare(ours, theirs, [x / 64, weight / 8, bias], dtype, 2 * TOLERANCES[dtype])
    arrays = halves(images, filters, (n_out,), dtype=dtype)
    names = launched(fs.grad(lambda *arrays: (ours(*arrays) ** 2).sum(), (0, 1)), *arrays)
    assert names.count("convolution") == (2 if dtype is fs.float32 else 3)
    y = ours(*arrays)
    assert y.strides == np.empty(y.shape, dtype).strides


@pytest.mark.parametrize("dtype", [fs.float32, fs.float16])
@pytest.mark.parametrize(("images", "size"), [((4, 64, 28, 28), 3), ((32, 32, 7, 7), 5)])
def test_convolution_sums_plain_products(dtype, images, size):
    """Winograd's and Fourier's methods would leave fractions."""
    layer = nn.Conv(images[1], 128, (size, size), padding=size // 2, bias=False)
    ours = called(layer, "weight")
    arrays = whole_numbers(images, layer.weight.shape, dtype=dtype)
    assert_exact(ours, partial(F.conv2d, padding=size // 2), arrays)


def test_convolution_has_forward_and_second_derivatives():
    layer = nn.Conv(96, 96, (7, 7), padding=3, groups=96, bias=False)
    ours = called(layer, "weight")
    arrays = [x / 8 for x in normals((8, 96, 32, 32), (96, 1, 7, 7))]
    steps = [x / 8 for x in normals((8, 96, 32, 32), (96, 1, 7, 7), seed=1)]
    given, along = (tuple(torch.tensor(x) for x in each) for each in (arrays, steps))
    theirs = partial(F.conv2d, padding=3, groups=96)
    assert_close([fs.jvp(ours, arrays, steps)[1]], [torch.autograd.functional.jvp(theirs, given, along)[1]])
    slopes = fs.grad(lambda *arrays: (ours(*arrays) ** 2).sum() / 100, (0, 1))
    found = fs.grad(
        lambda *a: sum((g * step).sum() for g, step in zip(slopes(*a), steps, strict=True)), (0, 1)
    )
    _, expected = torch.autograd.functional.vhp(lambda *a: (theirs(*a) ** 2).sum() / 100, given, along)
    assert_close(found(*arrays), expected, 1e-3)


def test_a_network_stays_channels_last_between_its_convolutions():
    layers = [nn.Conv(64, 64, (3, 3), nn.relu, padding=1, dtype=fs.float16, rng=0) for _ in range(3)]
    names = launched(nn.Chain(*layers), *halves((2, 64, 24, 24)))
    assert names.count("convolution") == 3 and len(names) <= 3 * 3 + 1


def test_a_group_norm_and_a_join_of_what_lies_channels_last():
    norm, conv = nn.GroupNorm(4, 64, dtype=fs.float16), nn.Conv(64, 64, (1, 1), bias=False)

    def ours(x, weight):
        conv.weight = weight
        y = conv(x)
        return conv(fs.concat([nn.silu(norm(y))[:, :40], y[:, 40:]], 1))

    def theirs(x, weight):
        y = F.conv2d(x, weight)
        return F.conv2d(torch.cat([F.silu(F.group_norm(y, 4))[:, :40], y[:, 40:]], 1), weight)

    x, weight = normals((8, 64, 32, 32), (64, 64, 1, 1))
    compare(ours, theirs, [x, weight / 8], fs.float16, 0.1)


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_joined_images_stay_channels_last(axis):
    hosts = [np.float16(x).transpose(0, 3, 1, 2) for x in normals(*[(4, 30, 20, 24)] * 2)]
    a, b = (fs.asarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2) for x in hosts)
    joined = fs.concat([2 * a, b], axis)
    assert strided.is_channels_last(joined)
    joined[0] = 0
    expected = np.concatenate([2 * hosts[0], hosts[1]], axis)
    expected[0] = 0
    assert_array_equal(joined, expected)
    assert joined.strides == np.empty(joined.shape, np.float16).strides


def test_upsampling_what_lies_channels_last():
    compare(
        lambda x: nn.Upsample((2, 3), "linear")(2 * x.transpose(0, 3, 1, 2)),
        lambda x: F.interpolate(2 * x.permute(0, 3, 1, 2), scale_factor=(2, 3), mode="bilinear"),
        normals((2, 5, 7, 8)),
    )


@pytest.mark.parametrize(("pool", "theirs"), [(nn.MaxPool, F.max_pool2d), (nn.AvgPool, F.avg_pool2d)])
@pytest.mark.parametrize("options", [{"stride": 2, "padding": 1}, {}], ids=["overlapping", "apart"])
def test_pooling_what_lies_channels_last(pool, theirs, options):
    layer = pool((3, 3), **options)
    compare(
        lambda x: layer(2 * x.transpose(0, 3, 1, 2)),
        lambda x: theirs(2 * x.permute(0, 3, 1, 2), 3, **options),
        normals((2, 11, 10, 8)),
    )


def test_residual_blocks_with_batch_norms():
    norm, conv = nn.BatchNorm(64, dtype=fs.float16), nn.Conv(64, 64, (1, 1), bias=False)

    def ours(x, weight):
        conv.weight = weight
        for _ in range(3):
            x = fs.tanh(norm(conv(x)) + x)
        return x

    def theirs(x, weight):
        for _ in range(3):
            x = torch.tanh(F.batch_norm(F.conv2d(x, weight), None, None, training=True) + x)
        return x

    compare(ours, theirs, normals((8, 64, 32, 32), (64, 64, 1, 1)), fs.float16, 0.1)  # slopes reach 100
    names = launched(ours, *halves((8, 64, 32, 32), (64, 64, 1, 1)))
    assert names.count("convolution") == 3 and sum("tanh" in name for name in names) == 3


@pytest.mark.parametrize("before", [fs.tanh, lambda x: x])
def test_a_residual_block_under_checkpoint(before):
    conv, (x,) = nn.Conv(64, 64, (3, 3), padding=1, dtype=fs.float16, rng=0), halves((2, 64, 24, 24))

    def slopes(wrap):
        def loss(conv):
            y = wrap(lambda y: fs.tanh(conv(z := before(y))) + z)(fs.tanh(x))
            return y.astype(fs.float32).mean()

        return fs.to_numpy(fs.grad(loss)(conv).weight)

    np.testing.assert_allclose(slopes(fs.checkpoint), slopes(lambda f: f), atol=1e-4)
