"""Convolution and pooling that copy no windows. Small whole numbers make every order of summing exact."""

import dataclasses
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from thinning import thin

torch = pytest.importorskip("torch", reason="the reference is missing: pip install 'fusile[reference]'")

from test_like_pytorch import assert_close, called, compare, compare_further, normals, tensors  # noqa: E402

import fusile as fs  # noqa: E402
from fusile import nn  # noqa: E402
from fusile._algorithms import depthwise  # noqa: E402
from fusile._primitives.convolution import convolution  # noqa: E402
from fusile._primitives.convolution.form import Form  # noqa: E402
from fusile._primitives.windows import Sliding  # noqa: E402

F = torch.nn.functional

pytestmark = pytest.mark.usefixtures("device")


def whole_numbers(*shapes, dtype=fs.float32):
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def both(images, filters, stride=1, padding=0, dilation=1):
    """Ours and PyTorch's. A layer might choose another way, so this goes below it."""
    groups, rank = images[1] // filters[1], len(images) - 2
    stride, padding, dilation = (n if type(n) is tuple else (n,) * rank for n in (stride, padding, dilation))
    sliding, theirs = Sliding(filters[2:], stride, dilation, padding, padding), getattr(F, f"conv{rank}d")
    return (
        partial(convolution, Form("output", sliding, groups, sliding.spare(images))),
        partial(theirs, stride=stride, padding=padding, dilation=dilation, groups=groups),
    )


def assert_exact(ours, theirs, arrays, moved=fs.asarray):
    """The result and its gradients."""
    expected = theirs(*(given := tensors(arrays)))
    (g,) = whole_numbers(expected.shape, dtype=arrays[0].dtype)
    slopes = torch.autograd.grad(expected, given, tensors([g])[0])
    y, pullback = fs.vjp(ours, *map(moved, arrays))
    for found, wanted in zip(fs.to_numpy([y, *pullback(moved(g))]), [expected, *slopes], strict=True):
        assert found.dtype == g.dtype
        assert_array_equal(
            np.float64(found), np.float64(wanted.detach().numpy().astype(g.dtype)), strict=True
        )


CONVOLUTIONS = {
    "ragged channels": ((4, 11, 13, 12), (19, 11, 3, 3), {"padding": 1}),
    "few channels": ((2, 3, 37, 40), (7, 3, 7, 7), {"stride": 2, "padding": 3}),
    "depthwise": ((2, 5, 9, 45), (5, 1, 3, 3), {"stride": (1, 2), "padding": 1}),
    "many small planes": ((2, 37, 4, 4), (74, 1, 3, 3), {"padding": 1}),
    "a filter for each channel": ((2, 19, 7, 7), (19, 1, 3, 3), {"padding": 1}),
    "the same, uneven": ((3, 9, 30, 23), (9, 1, 5, 2), {"stride": (2, 3), "padding": 2, "dilation": (1, 2)}),
    "the same, short": ((2, 32, 5), (32, 1, 4), {"padding": 1}),
    "the same, dilated": ((2, 17, 9, 6), (17, 1, 2, 3), {"padding": (4, 1), "dilation": (3, 2)}),
    "large batch": ((33, 2, 5, 4), (2, 2, 3, 2), {"stride": (1, 3)}),
    "long sums": ((2, 2, 5000), (3, 2, 4), {"stride": 3, "padding": 5, "dilation": 2}),
    "elements that no tap meets": ((2, 4, 30), (6, 2, 3), {"stride": 4, "dilation": 2}),
    "three axes": ((2, 2, 5, 6, 7), (3, 2, 2, 3, 3), {"stride": (2, 1, 2), "padding": (1, 0, 2)}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_and_its_gradients(name):
    images, filters, options = CONVOLUTIONS[name]
    assert_exact(*both(images, filters, **options), whole_numbers(images, filters))


DEPTHWISE = {
    "wide filters": (fs.float16, (3, 5, 13, 10), (7, 7), {"padding": 3}),
    "strided": (fs.float32, (2, 35, 14, 19), (3, 2), {"stride": (2, 3), "padding": (3, 1)}),
    "elements that no tap meets": (fs.bfloat16, (2, 4, 30), (3,), {"stride": 4, "dilation": 2}),
    "long sums": (fs.float64, (3, 2, 90_000), (4,), {"padding": 3}),
    "three axes": (fs.float32, (2, 2, 5, 6, 7), (2, 3, 3), {"stride": (2, 1, 2), "padding": (1, 0, 2)}),
}


def play_depthwise(monkeypatch):
    """Any device then takes the kernel for GPUs."""
    suits = depthwise.suits
    monkeypatch.setattr(
        depthwise,
        "suits",
        lambda limits, *rest: suits(dataclasses.replace(limits, gpu=True, group_size=128), *rest),
    )


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", DEPTHWISE)
def test_the_kernel_for_depthwise_filters(device, monkeypatch, name, channels_last):
    thin(device)
    if device == "cpu" and (name, channels_last) not in [("strided", True), ("long sums", False)]:
        pytest.skip("only a GPU uses it, and the CPU is slow to compile it")
    dtype, images, size, options = DEPTHWISE[name]
    layer = nn.Conv(images[1], images[1], size, groups=images[1], bias=False, **options)
    play_depthwise(monkeypatch)

    def ours(x, weight):
        layer.weight = weight
        return layer(fs.moveaxis(fs.moveaxis(x, 1, -1) + 0, -1, 1) if channels_last else x)

    arrays = whole_numbers(images, layer.weight.shape, dtype=dtype)
    with fs.profile() as profile:
        assert_exact(ours, both(images, layer.weight.shape, **options)[1], arrays)
    assert [launch.name for launch in profile.launches].count("depthwise") == 3


def test_depthwise_filters_with_unequal_margins_or_for_each_member(device, monkeypatch):
    thin(device)
    play_depthwise(monkeypatch)
    layer = nn.Conv(3, 3, 4, padding="same", groups=3, bias=False)
    ours = called(layer, "weight")

    def theirs(x, weight):
        return F.conv1d(F.pad(x, (1, 2)), weight, groups=3)

    assert_exact(ours, theirs, whole_numbers((2, 3, 11), (3, 1, 4)))
    assert_exact(fs.vmap(ours), torch.vmap(theirs), whole_numbers((5, 2, 3, 11), (5, 3, 1, 4)))


def test_an_infinite_depthwise_weight_reaches_only_the_elements_that_it_meets(device):
    if device != "cpu":
        pytest.skip("it tests the CPU's depthwise kernel")
    ours, _ = both((1, 16, 6), (16, 1, 3), padding=1)
    weight = fs.asarray(np.tile(np.float32([np.inf, 1, 1]), (16, 1, 1)))
    slope = fs.grad(lambda x: ours(x, weight).sum())(fs.ones((1, 16, 6), fs.float32))
    assert slope.tolist() == [[[np.inf] * 5 + [2]] * 16]


def test_an_infinity_reaches_only_the_taps_of_a_depthwise_filter_that_meet_it(device):
    thin(device)
    layer, x = nn.Conv(2, 2, 3, groups=2, bias=False, rng=0), np.ones((1, 2, 7), np.float32)
    x[0, 1, 6] = np.inf
    found = fs.grad(lambda layer: layer(x).sum())(layer).weight
    assert_array_equal(fs.to_numpy(found), [[[5, 5, 5]], [[5, 5, np.inf]]])


@pytest.mark.parametrize("shapes", [((2, 3, 8, 9), (5, 3, 3, 3)), ((2, 12, 8, 9), (12, 1, 3, 3))])
def test_operands_are_read_in_any_layout(shapes):
    assert_exact(*both(*shapes), whole_numbers(*shapes), lambda x: fs.asarray(x.T[::-1].copy())[::-1].T)


@pytest.mark.parametrize("shapes", [((1, 2, 700), (3, 2, 300)), ((3, 8, 400), (8, 1, 120))])
def test_half_precision_is_summed_in_float32(shapes):
    assert_exact(*both(*shapes), [abs(x) for x in whole_numbers(*shapes, dtype=fs.bfloat16)])


@pytest.mark.parametrize("vector_bytes", [32, 64])
def test_vectors_of_other_processors(device, vector_bytes, monkeypatch):
    if device != "cpu":
        pytest.skip("only a CPU has vectors")
    engine, shapes = device._engine, ((2, 30, 9, 10), (61, 30, 3, 3))
    monkeypatch.setattr(engine, "limits", dataclasses.replace(engine.limits, vector_bytes=vector_bytes))
    assert_exact(*both(*shapes, padding=1), whole_numbers(*shapes))


def test_a_nan_reaches_only_its_own_windows():
    x, weight = whole_numbers((2, 3, 9, 21), (5, 3, 3, 3))
    x[1, 2, 0, 20] = np.nan
    ours, _ = both(x.shape, weight.shape, padding=1)
    y, pullback = fs.vjp(ours, fs.asarray(x), fs.asarray(weight))
    y, dx, dweight = np.isnan(np.asarray(y)), *fs.to_numpy(pullback(fs.ones_like(y)))
    assert y[1, :, :2, 19:].all() and y.sum() == 5 * 4 and not np.isnan(dx).any()
    assert np.isnan(dweight[:, 2, :2, 1:]).all() and np.isnan(dweight).sum() == 5 * 4


def test_a_nan_stays_in_its_channel():
    x, weight = whole_numbers((2, 11, 9, 21), (11, 1, 3, 3))
    x[1, 10, 0, 20] = np.nan
    y, pullback = fs.vjp(both(x.shape, weight.shape, padding=1)[0], fs.asarray(x), fs.asarray(weight))
    y, dx, dweight = (np.isnan(each) for each in fs.to_numpy([y, *pullback(fs.ones_like(y))]))
    assert y[1, 10, :2, 19:].all() and y.sum() == 4 and not dx.any()
    assert dweight[10, 0, :2, 1:].all() and dweight.sum() == 4


def test_gradients_repeat_bit_for_bit_and_so_do_their_replays():
    shapes = (2, 2, 5000), (3, 2, 4)
    ours, _ = both(*shapes, stride=3, padding=5, dilation=2)
    step = fs.grad(lambda x, weight: (ours(x, weight) ** 2).sum(), (0, 1))
    arrays = [fs.asarray(x) for x in normals(*shapes)]
    expected, replay = fs.to_numpy(step(*arrays)), fs.jit(step)
    for function in [step] + [replay] * 4:
        for found, wanted in zip(fs.to_numpy(function(*arrays)), expected, strict=True):
            assert_array_equal(found, wanted)


@pytest.mark.parametrize(("images", "n_out"), [((2, 8, 32, 32), 8), ((16, 8, 64, 64), 16)])
def test_a_layer_stores_no_windows(images, n_out):
    layer, x = nn.Conv(images[1], n_out, (5, 5), padding=2, rng=0), fs.asarray(*whole_numbers(images))
    fs.synchronize(layer, x)
    before = fs.memory_stats(reset_peak=True).used
    fs.synchronize(layer(x))
    assert fs.memory_stats().peak - before < 8 * x.nbytes


def test_a_few_small_images_of_many_channels():
    layer = nn.Conv(24, 40, (3, 3), padding=1, bias=False)
    ours = called(layer, "weight")
    assert_exact(ours, partial(F.conv2d, padding=1), whole_numbers((2, 24, 4, 5), (40, 24, 3, 3)))


def greatest_of_25(x):
    """Unlike PyTorch's pooling, its `amax` shares a gradient evenly among elements that tie."""
    return F.pad(x, (2,) * 4, value=-np.inf).unfold(2, 5, 1).unfold(3, 5, 1).amax((-1, -2))


@pytest.mark.parametrize("name", ["convolution", "max pool", "average pool"])
def test_windows_of_25_take_a_few_times_the_memory_of_the_images(name):
    images, filters = (2, 4, 128, 128), (4, 4, 5, 5)
    ours, theirs = {
        "convolution": both(images, filters, padding=2),
        "max pool": (nn.MaxPool((5, 5), stride=1, padding=2), greatest_of_25),
        "average pool": (nn.AvgPool((5, 5), stride=1, padding=2), lambda x: F.avg_pool2d(x, 5, 1, 2)),
    }[name]
    g, *arrays = whole_numbers(images, images, filters)[: 3 if name == "convolution" else 2]
    cotangent, *operands = moved = [fs.asarray(x) for x in (g, *arrays)]
    fs.synchronize(moved)
    before = fs.memory_stats(reset_peak=True).used
    fs.synchronize(slopes := fs.vjp(ours, *operands)[1](cotangent))
    assert fs.memory_stats().peak - before < 12 * g.nbytes
    assert_close(slopes, torch.autograd.grad(theirs(*(given := tensors(arrays))), given, tensors([g])))


def test_pools_may_overlap_along_one_axis_and_leave_gaps_along_another():
    options = {"stride": (3, 2, 4), "padding": (1, 0, 1)}
    theirs = partial(F.avg_pool3d, kernel_size=3, **options)
    compare(nn.AvgPool((3, 3, 3), **options), theirs, normals((2, 2, 6, 8, 9)))


def test_overlapping_pools_have_forward_and_second_derivatives():
    compare_further(
        nn.MaxPool(3, stride=2, padding=1), lambda x: F.max_pool1d(x, 3, 2, 1), normals((2, 3, 12))
    )
