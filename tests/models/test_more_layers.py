"""Weighted losses, group norm, the GRU, upsampling and initializers, against PyTorch."""

from functools import partial

import numpy as np
import pytest
from checks import launches
from numpy.testing import assert_allclose, assert_array_equal
from test_like_pytorch import F, called, compare, compare_further, normals, torch
from thinning import thin

import fusile as fs
from fusile import nn, tree

LABELS = np.array([[0, 4, -100], [2, -100, 2]])
WEIGHT = np.float32([1, 2, 0.5, 3, 0])


@pytest.fixture(autouse=True)
def thinned(device, request):
    thin(device, keep="one_hot" in request.node.name)


@pytest.mark.parametrize(
    ("reduction", "labels", "options"),
    [
        ("mean", LABELS, {"ignore_index": -100}),
        ("mean", LABELS % 5, {"weight": WEIGHT}),
        ("none", np.uint8(LABELS % 5), {"weight": WEIGHT, "ignore_index": 2}),
        ("mean", np.float32(np.random.default_rng(0).dirichlet([1] * 5, (2, 3))), {"weight": WEIGHT}),
    ],
)
def test_cross_entropy_with_weights_and_ignored_labels(reduction, labels, options):
    targets = torch.tensor(labels.astype(np.float64).swapaxes(1, 2) if labels.ndim == 3 else np.int64(labels))
    theirs = {name: torch.tensor(np.float64(x)) if name == "weight" else x for name, x in options.items()}
    compare(
        lambda x: nn.cross_entropy(x, fs.asarray(labels), reduction, **options),
        lambda x: F.cross_entropy(x.swapaxes(1, 2), targets, reduction=reduction, **theirs),
        normals((2, 3, 5)),
    )


def test_ignored_rows_may_hold_anything_and_other_labels_are_checked():
    loss, logits = partial(nn.cross_entropy, ignore_index=-100), np.zeros((2, 3, 5), np.float32)
    logits[LABELS < 0] = np.nan
    value, g = fs.value_and_grad(loss)(fs.asarray(logits), fs.asarray(LABELS))
    assert float(value) == pytest.approx(np.log(5)) and not fs.to_numpy(g)[LABELS < 0].any()
    value, g = fs.value_and_grad(loss)(fs.asarray(logits), fs.full((2, 3), -100))
    assert np.isnan(float(value)) and not g.any()  # as in PyTorch
    with pytest.raises(IndexError, match="from 0 to 4, but one is -100"):
        float(nn.cross_entropy(logits, LABELS, ignore_index=-1))
    with pytest.raises(ValueError, match=r"need a weight of shape \(5,\), not \(4,\)"):
        loss(logits, LABELS, weight=WEIGHT[1:])
    with pytest.raises(ValueError, match="ignore_index needs integer labels"):
        loss(logits, logits)


def test_logsumexp():
    for axis, keepdims in [(-1, False), ((0, 2), True)]:
        ours = partial(nn.logsumexp, axis=axis, keepdims=keepdims)
        compare(ours, partial(torch.logsumexp, dim=axis, keepdim=keepdims), normals((2, 3, 5)))
    compare_further(nn.logsumexp, partial(torch.logsumexp, dim=0), [np.float32([1, 1, 0])])
    inf = np.inf
    rows = np.float32([[0, -40], [1e38, 1e38], [-inf, -inf], [inf, inf], [-inf, 2], [np.nan, 0]])
    assert_allclose(fs.to_numpy(nn.logsumexp(rows, 1)), [np.exp(-40), 1e38, -inf, inf, 2, np.nan], rtol=1e-5)
    assert nn.logsumexp(fs.zeros((2, 0), fs.float16), 1).tolist() == [-inf] * 2


def test_one_hot():
    assert_array_equal(fs.to_numpy(nn.one_hot(LABELS % 5, 5)), np.eye(5, dtype="f")[LABELS % 5], strict=True)
    assert nn.one_hot(fs.asarray(1), 2, fs.bool).tolist() == [False, True]
    with pytest.raises(IndexError, match="one_hot: labels go from 0 to 4, but one is -100"):
        fs.synchronize(nn.one_hot(LABELS, 5))
    with pytest.raises(TypeError, match="expected integers"):
        nn.one_hot(WEIGHT, 5)


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        ((3, 6, 5, 4), fs.float32, 1e-4),
        ((3, 6), fs.float16, 3e-2),
        ((2, 2, 9), fs.float32, 1e-4),
        ((2, 40, 3), fs.bfloat16, 0.1),
    ],
)
def test_group_norm(shape, dtype, tolerance):
    ours, arrays = called(nn.GroupNorm(2, shape[1]), "weight bias"), normals(shape, shape[1], shape[1])
    compare(ours, lambda x, *rest: F.group_norm(x, 2, *rest), arrays, dtype, tolerance)
    with pytest.raises(ValueError, match="6 channels do not divide into 4 groups"):
        nn.GroupNorm(4, 6)


def test_gru(tmp_path):
    names, reference = (
        "input_weight hidden_weight input_bias hidden_bias",
        torch.nn.GRU(3, 4, batch_first=True),
    )

    def ours(x, h, *arrays):
        outputs, last = tree.join(layer, dict(zip(names.split(), arrays, strict=True)))(x, h)
        return outputs + last[:, None]

    def theirs(x, h, *arrays):
        given = dict(zip(reference.state_dict(), [array.t() for array in arrays], strict=True))
        outputs, last = torch.func.functional_call(reference, given, (x, h[None]))
        return outputs + last[0, :, None]

    nn.save(tmp_path / "gru", {name: x.numpy() for name, x in reference.state_dict().items()})
    layer = nn.load(tmp_path / "gru", nn.GRU(3, 4), layout="pytorch")
    x, *rest = normals((2, 5, 3), (2, 4), (3, 12), (4, 12), 12, 12)
    compare(ours, theirs, [x, *rest])
    assert_allclose(fs.to_numpy(layer(x)[0]), reference(torch.tensor(x))[0].detach(), atol=1e-5)
    assert layer(x[0, :0])[0].shape == (0, 4)
    with pytest.raises(ValueError, match=r"needs a state of shape \(2, 4\), got \(4,\)"):
        layer(x, rest[0][0])


@pytest.mark.parametrize(
    ("shape", "scale", "mode"),
    [((2, 3, 4, 5), (3, 2), "nearest"), ((2, 3, 1), 4, "linear"), ((2, 3, 4, 5), (3, 2), "bilinear")],
)
def test_upsampling(shape, scale, mode):
    layer = nn.Upsample(scale, mode.removeprefix("bi"))
    compare(layer, partial(F.interpolate, scale_factor=scale, mode=mode), normals(shape))


def test_upsampling_gives_a_new_array_and_checks_its_arguments():
    x = fs.arange(2).reshape(1, 1, 2)
    nn.Upsample(1)(x)[...] = 7
    fs.eval(x)
    assert len(launches(y := nn.Upsample(2)(x) + 1)) == 1 and y.tolist() == [[[1, 1, 2, 2]]]
    with pytest.raises(ValueError, match=r"\(batch, channels, extent, extent\), got \(1, 1, 2\)"):
        nn.Upsample((2, 2))(x)
    with pytest.raises(TypeError, match=r"scale must be an integer, not 1\.5"):
        nn.Upsample(1.5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (partial(nn.init.glorot_uniform, gain=2), partial(torch.nn.init.xavier_uniform_, gain=2)),
        (nn.init.glorot_normal, torch.nn.init.xavier_normal_),
        (nn.init.he_uniform, torch.nn.init.kaiming_uniform_),
        (nn.init.he_normal, torch.nn.init.kaiming_normal_),
        (nn.init.lecun_normal, partial(torch.nn.init.kaiming_normal_, nonlinearity="linear")),
        (partial(nn.init.truncated_normal, std=3), partial(torch.nn.init.trunc_normal_, std=3, a=-6, b=6)),
    ],
)
def test_an_initializer_has_pytorchs_distribution(ours, theirs):
    shares = [0.02, 0.2, 0.5, 0.8, 0.98]
    for shape, their_shape in [((100, 400), (400, 100)), ((400, 25, 2, 2), (400, 25, 2, 2))]:
        expected = theirs(torch.empty(their_shape), generator=torch.Generator().manual_seed(0)).numpy()
        found = fs.to_numpy(ours(shape, rng=0))
        assert (found.shape, found.dtype) == (shape, np.float32)
        assert_allclose(np.quantile(found, shares), np.quantile(expected, shares), atol=0.07 * expected.std())


@pytest.mark.filterwarnings("ignore:.*host")
def test_orthogonal_weights():
    tall, wide = fs.to_numpy([nn.init.orthogonal(shape, 2, rng=0) for shape in [(6, 3), (3, 2, 3)]])
    for columns in (tall, wide.reshape(3, 6).T):
        assert_allclose(columns.T @ columns, 4 * np.eye(3), atol=1e-5)
    with pytest.raises(TypeError, match="gives a new array"):
        nn.init.orthogonal(tall)
