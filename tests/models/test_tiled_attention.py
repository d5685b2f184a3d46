"""The generated kernels of attention, against PyTorch in float64.

PoCL takes seconds to compile each, so the tests that it keeps share theirs.
"""

import dataclasses
import math
from functools import partial

import numpy as np
import pytest
from core import played_tensor_cores
from numpy.testing import assert_allclose, assert_array_equal
from thinning import thin

torch = pytest.importorskip("torch", reason="the reference is missing: pip install 'fusile[reference]'")

from test_like_pytorch import assert_close, compare, compare_further, normals, qkv, sdpa, tensors  # noqa: E402

import fusile as fs  # noqa: E402
from fusile import nn  # noqa: E402
from fusile._algorithms import tiled_attention  # noqa: E402
from fusile._algorithms.tiled_attention import tensor  # noqa: E402
from fusile._backends.device_table import Device  # noqa: E402
from fusile._compiler.builder import Builder  # noqa: E402
from fusile.nn import _tiled_attention  # noqa: E402
from fusile.nn._composed_attention import composed  # noqa: E402

pytestmark = pytest.mark.usefixtures("device")


def tiled(
    q, k, v, mask=None, *, causal=False, scale=24**-0.5, seeds=None, rate=0.0, form=_tiled_attention.tiled
):
    """`nn.attention` would store the fewest of these scores."""
    operands = [x if x is None or isinstance(x, fs.Array) else fs.asarray(x) for x in (q, k, v, mask, seeds)]
    return form(*operands, causal=causal, scale=scale, rate=rate)


def with_gradients(function, *arrays):
    y, pullback = fs.vjp(function, *map(fs.asarray, arrays))
    return fs.to_numpy([y, *pullback(y)])


def test_any_lengths_and_shared_heads_take_the_same_kernels():
    with_gradients(tiled, *qkv(2, 2, 40, 40))
    for sizes, options in [
        ((6, 2, 70, 150), {}),
        ((6, 3, 131, 131), {"causal": True, "scale": -0.3}),
        ((2, 1, 150, 49), {"causal": True}),  # a whole group of queries sees nothing
        ((2, 2, 3, 129), {"causal": True}),
        ((2, 2, 64, 96), {"scale": 0.0}),
    ]:
        with fs.profile() as profile:
            first, again = (with_gradients(partial(tiled, **options), *qkv(*sizes)) for _ in "ab")
        assert profile.compiles == []
        for ours, theirs in zip(first, again, strict=True):
            assert_array_equal(ours, theirs)
        compare(partial(tiled, **options), partial(sdpa, **options), qkv(*sizes))


def test_scores_of_any_size_keep_their_gradients():
    q, k, v = qkv(2, 2, 70, 100)
    q[0], k[0] = 1e8 * q[0], 1e8 * k[0]
    compare(tiled, sdpa, [q, k, v])


def test_long_attention_stores_no_scores():
    length = 2008
    k, v = (
        fs.asarray(np.zeros((length, 24), np.float32)),
        fs.asarray(np.float32(np.indices((length, 20))[0] % 8)),
    )
    before = fs.memory_stats(reset_peak=True).used
    y, pullback = fs.vjp(lambda v: nn.attention(k, k, v), v)
    found = fs.to_numpy([y, *pullback(v)])
    assert fs.memory_stats().peak - before < length**2 / 2
    assert_allclose(found, 3.5, rtol=5e-3)


def test_operands_are_read_where_they_lie():
    def block(q, k, v):
        y = tiled(*[x.swapaxes(1, 2) for x in (q[:, 1:], k[:, ::-1], v)])
        return y.swapaxes(1, 2).reshape(2, 70, 80)

    arrays = normals((2, 71, 4, 24), (2, 50, 2, 24), (2, 50, 2, 20))
    given = list(map(fs.asarray, arrays))
    with fs.profile() as profile:
        fs.synchronize(block(*given) @ fs.asarray(arrays[0].reshape(-1)[: 80 * 64].reshape(80, 64)))
    assert profile.launches[0].name == "tiled_attention" and len(profile.launches) == 2

    def theirs(q, k, v):
        return sdpa(*[x.swapaxes(1, 2) for x in (q[:, 1:], k.flip(1), v)]).swapaxes(1, 2).flatten(2)

    compare(block, theirs, arrays)


def test_operands_broadcast_and_may_have_any_layout(device):
    thin(device)

    def theirs(q, k, v):
        return sdpa(q.expand(2, 3, 6, 40, 24), k.mT.expand(2, 3, 2, 50, 24), v.expand(2, 3, 3, 50, 20))

    arrays = normals((2, 1, 6, 40, 24), (3, 2, 24, 50), (3, 50, 20))
    compare(lambda q, k, v: tiled(q, k.mT, v), theirs, arrays)


def test_a_mask_may_hide_whole_rows_and_keys_that_hold_anything(device):
    thin(device)
    (q, k, v), mask = qkv(6, 2, 70, 100), np.random.default_rng(0).random((1, 6, 70, 100)) < 0.7
    mask[..., 4, :] = mask[..., :50] = mask[..., 77] = False
    spoiled = np.where(mask.any((0, 1, 2)), 0, [[[np.nan]], [[np.inf]]]).astype(np.float32).mT
    compare(
        lambda q, k, v: tiled(q, k + spoiled, v, mask, causal=True),
        partial(sdpa, mask=mask, causal=True),
        [q, k, v],
    )
    k[:, :, 60] = np.nan
    y = fs.to_numpy(tiled(q, k, v, mask))
    assert_array_equal(np.isnan(y), np.broadcast_to(mask[..., 60:61], y.shape))
    assert not y[:, :, 4].any()


def test_an_additive_mask_may_be_huge_or_infinite():
    (q, k, v), (bias,) = qkv(6, 2, 70, 100), normals((1, 6, 70, 100), seed=3)
    bias[..., 4, :] = bias[..., 7] = -np.inf
    bias[..., 10, :80] = np.finfo(np.float32).min
    expected = sdpa(*tensors([q, k, v, bias])).detach()
    bias[..., 11, 90] = bias[..., 12, [3, 90]] = np.inf
    bias[..., 13, :] = np.finfo(np.float32).min
    for row, value in {11: v[:, :, 90], 12: np.nan * v[:, :, 0], 13: v.mean(2)}.items():
        expected[:, :, row] = torch.tensor(value.repeat(3, 1))
    assert_close([tiled(q, k, v, bias)], [expected])


@pytest.mark.parametrize(
    ("dtype", "widths", "mask", "tolerance"),
    [
        (fs.bfloat16, (7, 33), np.arange(100) < np.array([100, 61])[:, None, None, None], 6e-2),
        (fs.float16, (160, 16), np.arange(70)[:, None] % 5 > 0, 1e-2),
        (fs.float64, (16, 260), None, 1e-10),
    ],
    ids=["bfloat16", "float16", "float64"],
)
def test_other_dtypes_and_widths(device, dtype, widths, mask, tolerance):
    thin(device)
    if not tiled_attention.fits(device._engine.limits, np.dtype(dtype), *widths):
        pytest.skip("the device has too little shared memory")
    arrays = normals((2, 2, 70, widths[0]), (2, 2, 100, widths[0]), (2, 2, 100, widths[1]))
    options = {"mask": mask, "scale": widths[0] ** -0.5}
    compare(partial(tiled, **options), partial(sdpa, **options), arrays, dtype, tolerance)


@pytest.fixture
def tensor_cores(device, monkeypatch):
    """The CPU and PoCL play them, on an engine that keeps the kernels to itself."""
    if device._engine.limits.gpu:
        yield
        return
    played_tensor_cores.play(monkeypatch)
    monkeypatch.setattr(Builder, "shuffle", played_tensor_cores.shuffle)
    monkeypatch.setattr(
        tensor.Tensor, "unrolled", lambda s, count, step=1: s.b.range(0, count, step, unroll=1)
    )
    played = Device(device.name.partition(":")[0], 0)
    limits = played._engine.limits = dataclasses.replace(played._engine.limits, warp=32)
    monkeypatch.setattr(tensor, "suits", lambda given, dtype, _: given is limits)
    with fs.default_device(played):
        yield


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize(
    ("dtype", "widths", "mask"),
    [
        (fs.float16, (64, 64), None),
        (fs.bfloat16, (128, 128), np.arange(300) < np.array([300, 41])[:, None, None, None]),
        (fs.float16, (24, 104), np.random.default_rng(0).standard_normal((1, 4, 1, 300))),
        (fs.bfloat16, (256, 8), None),
    ],
    ids=["plain", "padding", "unequal widths", "widest"],
)
def test_half_precision_in_rows_that_suit_tensor_cores(device, dtype, widths, mask):
    thin(device)
    if device == "cpu" and widths != (24, 104):
        pytest.skip("played tensor cores are slow")
    for queries, causal in (200, False), (300, True), (391, True), (5, True):
        arrays = normals((2, 4, queries, widths[0]), (2, 2, 300, widths[0]), (2, 2, 300, widths[1]))
        options = {"mask": mask, "scale": widths[0] ** -0.5, "causal": causal}
        tolerance = 1e-2 if dtype is fs.float16 else 8e-2
        compare(partial(tiled, **options), partial(sdpa, **options), arrays, dtype, tolerance)


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("widths", [(28, 20), (64, 64), (128, 128)])
def test_float32_keeps_its_accuracy_on_tensor_cores(device, widths):
    """With 11 bits of each operand, the errors would be a hundred times the tolerance."""
    thin(device)
    if device == "cpu" and widths != (28, 20):
        pytest.skip("played tensor cores are slow")
    for queries, causal in (70, False), (150, True), (5, True):
        arrays = normals((1, 2, queries, widths[0]), (1, 1, 140, widths[0]), (1, 1, 140, widths[1]))
        options = {"scale": widths[0] ** -0.5, "causal": causal}
        compare(partial(tiled, **options), partial(sdpa, **options), arrays, tolerance=1e-5)


@pytest.mark.usefixtures("tensor_cores")
def test_long_sums_on_tensor_cores_do_not_drift(device):
    thin(device)
    if device._engine.limits.gpu and not device._engine.limits.tensor_cores:
        pytest.skip("the device has no tensor cores")
    q, k, v = normals((5, 28), (4000, 28), (4000, 20))
    expected = sdpa(*tensors([x[None, None] for x in (q, k, v + 9)]), scale=0.1).detach()[0, 0]
    assert_allclose(fs.to_numpy(tiled(q, k, v + 9, scale=0.1)), expected, rtol=3e-6)


@pytest.mark.usefixtures("tensor_cores")
def test_float32_keeps_its_special_values_on_tensor_cores():
    q, k, v = normals((1, 4, 20, 28), (1, 4, 40, 28), (1, 4, 40, 20))
    q[..., 0], k[0, 0, 7, 0], k[0, 1, 30, 3] = abs(q[..., 0]), -np.inf, np.nan
    v[0, 2, 5, :4] = np.inf, -np.inf, np.nan, np.finfo(np.float32).max
    q[0, 3], k[0, 3] = 1e-30 * q[0, 3], 1e30 * k[0, 3]
    scores = 0.1 * np.float64(q) @ k.mT
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = weights / weights.sum(-1, keepdims=True) @ v
    assert np.isfinite(expected[0, 0]).all() and np.isinf(expected[0, 2, :, :2]).all()
    assert_allclose(fs.to_numpy(tiled(q, k, v, scale=0.1)), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.usefixtures("tensor_cores")
def test_float32_on_tensor_cores_with_huge_scores_and_hidden_nans(device):
    thin(device)
    q, k, v = normals((2, 1, 40, 29), (2, 1, 70, 28), (2, 1, 70, 20))
    q[0], k[0], mask = 1e8 * q[0], 1e8 * k[0], np.arange(70) % 9 > 0
    spoiled = np.where(mask, 0, [[[np.nan]], [[-np.inf]]]).astype(np.float32)[..., None]
    compare(
        lambda q, k, v: tiled(q[..., 1:], k + spoiled, v, mask, scale=0.125),
        lambda q, k, v: sdpa(q[..., 1:], k, v, mask, scale=0.125),
        [q, k, v],
    )


def test_half_precision_with_huge_scores_hidden_nans_and_rows_that_begin_anywhere(device):
    thin(device)
    q, k, v = normals((2, 2, 150, 33), (2, 2, 200, 32), (2, 2, 200, 32))
    q[0], k[0], mask = 1e8 * q[0], 1e8 * k[0], np.arange(200) % 9 > 0
    spoiled = fs.asarray(np.where(mask, 0, [[np.nan], [-np.inf]])[..., None], fs.bfloat16)
    compare(
        lambda q, k, v: tiled(q[..., 1:], k + spoiled, v, mask, scale=0.125),
        lambda q, k, v: sdpa(q[..., 1:], k, v, mask, scale=0.125),
        [q, k, v],
        fs.bfloat16,
        8e-2,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float16, 5e-2)])
def test_dropout_drops_the_weights_that_the_composed_form_does(device, dtype, tolerance):
    thin(device)
    arrays, seeds = (
        [x.astype(dtype) for x in normals((2, 6, 170, 24), *[(2, 2, 200, 24)] * 2)],
        np.random.default_rng(0).integers(2**32, size=(2, 6, 1, 370), dtype="u4"),
    )
    ours = partial(tiled, causal=True, seeds=seeds, rate=0.3)
    found, expected = (with_gradients(f, *arrays) for f in (ours, partial(ours, form=composed)))
    for x, y in zip(found, expected, strict=True):
        assert_allclose(x, y, rtol=tolerance, atol=tolerance)


def test_dropped_weights_are_independent(device):
    thin(device)
    q, k = np.zeros((2, 1, 64, 400, 24), np.float32)
    v = np.eye(20, dtype=np.float32)[None, None].repeat(64, 1)
    v = np.pad(v, [(0, 0), (0, 0), (0, 380), (0, 0)])
    signs = np.where(fs.to_numpy(nn.attention(q, k, v, dropout=0.5, rng=0))[0] > 0, 1, -1)
    across = signs[..., 1:] * signs[..., :-1]
    for x in (
        signs,
        across,
        signs[1:] * signs[:-1],
        signs[:, 1:] * signs[:, :-1],
        across[:, 1:] * across[:, :-1],
    ):
        assert abs(x.mean()) < 5 / math.sqrt(x.size)


def test_there_are_forward_and_second_derivatives_and_one_in_the_mask(device):
    thin(device)
    arrays = [*qkv(6, 2, 19, 23), *normals((1, 6, 19, 23), seed=3)]
    compare(partial(tiled, causal=True), partial(sdpa, causal=True), arrays)
    compare_further(tiled, sdpa, arrays[:3])


def test_a_layer_replays_bit_for_bit(device):
    thin(device)
    layer, (x,) = nn.MultiHeadAttention(32, 4, key_heads=2, rng=0), normals((2, 80, 32))
    step = fs.grad(lambda layer, x: (layer(x, causal=True) ** 2).sum(), (0, 1))
    given, replay = (layer, fs.asarray(x)), fs.jit(step)
    expected = fs.tree.leaves(fs.to_numpy(step(*given)))
    for _ in range(3):
        for ours, theirs in zip(fs.tree.leaves(fs.to_numpy(replay(*given))), expected, strict=True):
            assert_array_equal(ours, theirs)
