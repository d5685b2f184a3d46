"""Attention, convolution and pooling against PyTorch in float64, with their derivatives."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusile as fs
from fusile import nn, tree

torch = pytest.importorskip("torch", reason="the reference is missing: pip install 'fusile[reference]'")
F = torch.nn.functional

pytestmark = pytest.mark.usefixtures("device")


def normals(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def tensors(arrays):
    return tuple(torch.tensor(np.float64(x), requires_grad=True) for x in arrays)


def assert_close(found, expected, tolerance=1e-4):
    for ours, theirs in zip(fs.to_numpy(found), expected, strict=True):
        assert ours.shape == theirs.shape
        assert_allclose(np.float64(ours), theirs.detach(), rtol=tolerance, atol=tolerance)


def called(layer, names):
    """The layer as a function of its input and of the named parameters."""
    return lambda x, *arrays: tree.join(layer, dict(zip(names.split(), arrays, strict=True)))(x)


def compare(ours, theirs, arrays, dtype=fs.float32, tolerance=1e-4):
    """The result, and the gradient of a random sum of it in each argument."""
    arrays = [x.astype(dtype) for x in arrays]
    expected = theirs(*(given := tensors(arrays)))
    (weights,) = normals(expected.shape, seed=1)
    slopes = torch.autograd.grad(expected, given, torch.tensor(np.float64(weights)))

    def loss(*arrays):
        y = ours(*arrays)
        return (y * weights).sum(), y

    grads, y = fs.grad(loss, tuple(range(len(arrays))), has_aux=True)(*map(fs.asarray, arrays))
    assert y.dtype == dtype
    assert_close([y, *grads], [expected, *slopes], tolerance)


def compare_further(ours, theirs, arrays):
    """The derivative along a random direction, and the Hessian of a loss times that direction."""
    steps, numbers = normals(*[x.shape for x in arrays], seed=2), tuple(range(len(arrays)))
    given, along = (tuple(map(fs.asarray, each)) for each in (arrays, steps))
    expected = torch.autograd.functional.jvp(theirs, tensors(arrays), tensors(steps))[1]
    assert_close([fs.jvp(ours, given, along)[1]], [expected])

    def slope(*arrays):
        grads = fs.grad(lambda *arrays: (ours(*arrays) ** 2).sum(), numbers)(*arrays)
        return sum((g * step).sum() for g, step in zip(grads, along, strict=True))

    _, expected = torch.autograd.functional.vhp(
        lambda *arrays: (theirs(*arrays) ** 2).sum(), tensors(arrays), tensors(steps)
    )
    assert_close(fs.grad(slope, numbers)(*given), expected, 1e-3)


# Attention


def sdpa(q, k, v, mask=None, *, causal=False, scale=None):
    """PyTorch's own `is_causal` lines the first query up with the first key."""
    queries, keys = q.shape[-2], k.shape[-2]
    mask = torch.zeros(queries, keys, dtype=q.dtype) if mask is None else torch.as_tensor(mask)
    if mask.dtype == torch.bool:
        mask = torch.zeros(mask.shape, dtype=q.dtype).masked_fill(~mask, -np.inf)
    if causal:
        mask = torch.where(torch.tensor(np.tri(queries, keys, keys - queries, bool)), mask, -np.inf)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def qkv(heads, key_heads, queries, keys):
    return normals((2, heads, queries, 24), (2, key_heads, keys, 24), (2, key_heads, keys, 20))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((6, 2, 19, 23), {"causal": True}),
        ((6, 1, 23, 19), {"causal": True, "scale": np.float64(0.1)}),  # the first queries see nothing
        ((6, 3, 1, 23), {"scale": -1.5, "mask": np.arange(23) % 3 > 0}),
    ],
)
def test_attention_with_shared_key_heads(sizes, options):
    compare(partial(nn.attention, **options), partial(sdpa, **options), qkv(*sizes))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(fs.float32, 1e-4), (fs.float16, 1e-2), (fs.bfloat16, 6e-2)]
)
def test_an_additive_mask_has_a_gradient_and_may_hide_a_whole_row(dtype, tolerance):
    (bias,) = normals((1, 6, 19, 23), seed=3)
    bias[..., 4, :] = bias[..., 7] = -np.inf
    arrays = [*qkv(6, 2, 19, 23), bias]
    compare(partial(nn.attention, causal=True), partial(sdpa, causal=True), arrays, dtype, tolerance)
    y = fs.to_numpy(nn.attention(*[x.astype(dtype) for x in arrays[:3]], np.float64(bias)))
    assert y.dtype == dtype and y[..., 3, :].all() and not y[..., 4, :].any()


def test_a_hidden_key_may_hold_anything():
    (q, k, v), mask = qkv(6, 2, 19, 23), np.arange(23) % 3 > 0
    spoiled = np.where(mask, 0, [[[np.nan]], [[np.inf]]]).astype(np.float32).mT
    compare(lambda q, k, v: nn.attention(q, k + spoiled, v, mask), partial(sdpa, mask=mask), [q, k, v])


def test_attention_has_forward_and_second_derivatives():
    arrays = normals((4, 5, 3), (2, 4, 3), (2, 4, 3), (1, 5, 4))
    compare_further(partial(nn.attention, causal=True, scale=2), partial(sdpa, causal=True, scale=2), arrays)


@pytest.mark.parametrize(("queries", "keys"), [(3, 0), (0, 3)])
def test_attention_over_nothing_gives_zeros(queries, keys):
    q, k, v = map(fs.asarray, qkv(6, 2, queries, keys))
    y = nn.attention(q, k, v, causal=True)
    assert_array_equal(fs.to_numpy(y), np.zeros((2, 6, queries, 20), np.float32), strict=True)
    assert not fs.grad(lambda q: nn.attention(q, k, v).sum())(q).any()


def test_a_large_scale_does_not_overflow_half_precision_queries():
    q, k, v = (np.float16(x) for x in ([[4e4, 0]], [[1e-4, 0], [0, 1]], [[1], [0]]))
    assert_close(
        [nn.attention(q, k, v, scale=2)], [sdpa(*tensors([q[None], k[None], v[None]]), scale=2)[0]], 1e-3
    )


@pytest.mark.parametrize("queries", [1, 4])
def test_shared_keys_and_values_are_not_copied(queries):
    q, k, v = map(fs.asarray, normals((8, queries, 256), (2, 512, 256), (2, 512, 256)))
    fs.synchronize(q, k, v)
    before = fs.memory_stats(reset_peak=True).used
    fs.synchronize(nn.attention(q, k, v))
    assert fs.memory_stats().peak - before < k.nbytes / 2


def test_attention_drops_weights_and_the_gradient_drops_the_same():
    q, k, v = qkv(6, 2, 19, 23)
    identity = np.eye(23, dtype=np.float32)  # with these for values, the result is the weights
    whole, thinned = fs.to_numpy([nn.attention(q, k, identity, dropout=p, rng=0) for p in (0, 0.25)])
    kept = thinned > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    assert_allclose(thinned, whole * kept / 0.75, rtol=1e-5)

    def theirs(q, k, v):
        weights = sdpa(q, k, torch.eye(23, dtype=q.dtype).expand(2, 2, 23, 23)) * torch.tensor(kept) / 0.75
        return weights @ v.repeat_interleave(3, 1)

    compare(partial(nn.attention, dropout=0.25, rng=0), theirs, [q, k, v])


def test_the_layer_shares_key_heads_and_drops_weights_only_in_training():
    layer = nn.MultiHeadAttention(24, 6, key_heads=2, dropout=0.5, bias=False, rng=0)
    (x,) = normals((2, 5, 24))
    *weights, output = tensors(fs.to_numpy([each.weight for each in list(vars(layer).values())[:4]]))
    q, k, v = ((tensors([x])[0] @ w).unflatten(-1, (-1, 4)).transpose(1, 2) for w in weights)
    assert k.shape == v.shape == (2, 2, 5, 4)
    expected = sdpa(q, k, v, causal=True).transpose(1, 2).flatten(2) @ output
    assert_close([nn.inference_mode(layer)(x, causal=True)], [expected])
    first, second = fs.to_numpy([layer(x), layer(x)])
    assert (first != second).mean() > 0.9


# Convolution and pooling


def both_convolutions(kind, channels, size, **options):
    """Functions of the input, the weight and the bias."""
    layer = kind(*channels, size, **options)
    ours = called(layer, "weight bias")
    name = f"conv{'_transpose' * (kind is nn.ConvTranspose)}{len(size)}d"
    return ours, partial(getattr(F, name), **options), [layer.weight.shape, layer.bias.shape]


@pytest.mark.parametrize(
    ("kind", "channels", "size", "extents", "options"),
    [
        (nn.Conv, (4, 6), (3, 2, 2), (6, 4, 5), {"stride": (2, 1, 2), "padding": (1, 0, 0), "groups": 2}),
        (nn.Conv, (4, 8), (3, 3), (7, 6), {"padding": 1, "groups": 4}),
        (nn.Conv, (20, 18), (1, 1), (6, 5), {"stride": 2}),
        (
            nn.ConvTranspose,
            (4, 6),
            (3,),
            (7,),
            {"stride": 2, "padding": 1, "output_padding": 1, "dilation": 2},
        ),
        (nn.ConvTranspose, (40, 20), (4, 3), (3, 5), {"stride": (2, 4), "padding": (1, 0), "groups": 2}),
        (nn.ConvTranspose, (3, 3), (2, 2, 2), (2, 3, 2), {"stride": 2, "groups": 3}),
    ],
)
def test_convolution(kind, channels, size, extents, options):
    ours, theirs, shapes = both_convolutions(kind, channels, size, **options)
    compare(ours, theirs, normals((2, channels[0], *extents), *shapes))


@pytest.mark.parametrize("kind", [nn.Conv, nn.ConvTranspose])
def test_convolution_has_forward_and_second_derivatives(kind):
    ours, theirs, shapes = both_convolutions(kind, (2, 3), (3,), stride=2, padding=1)
    compare_further(ours, theirs, normals((2, 2, 6), *shapes))


def test_pooling_in_three_dimensions_leaves_out_what_no_window_reaches():
    compare(nn.MaxPool((2, 2, 2)), partial(F.max_pool3d, kernel_size=2), normals((2, 3, 5, 4, 3)))


def test_overlapping_windows_sum_half_precision_in_float32():
    x = fs.ones((1, 1, 600), fs.bfloat16)
    layer = nn.ConvTranspose(1, 1, 300, bias=False, dtype=fs.bfloat16)
    layer.weight = fs.ones_like(layer.weight)
    assert layer(x).max() == 300  # a running sum in bfloat16 stops at 256
