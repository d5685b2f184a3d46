"""`nn.load` on the state dicts of PyTorch's own layers."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusile as fs
from fusile import nn

torch = pytest.importorskip("torch", reason="the reference is missing: pip install 'fusile[reference]'")
safetensors_torch = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def saved(tmp_path):
    def save(model):
        torch.manual_seed(0)
        for value in model.state_dict().values():  # norms start as zeros and ones
            if value.is_floating_point():
                value.uniform_(0.1, 0.6)
        safetensors_torch.save_model(model.eval(), str(tmp_path / "model.safetensors"), {"format": "pt"})
        return tmp_path / "model.safetensors"

    return save


def assert_alike(ours, theirs, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_allclose(fs.to_numpy(ours(x)), theirs(torch.tensor(x)).detach(), rtol=1e-4, atol=1e-5)


def test_a_sequential_fills_a_chain(saved):
    t = torch.nn
    theirs = t.Sequential(
        t.Sequential(t.Conv1d(2, 4, 3, groups=2), t.BatchNorm1d(4)),
        t.ConvTranspose1d(4, 3, 2),
        t.ReLU(),
        t.Linear(5, 5),
        t.LayerNorm(5),
    )
    like = nn.Chain(
        nn.Chain(nn.Conv(2, 4, 3, groups=2), nn.BatchNorm(4)),
        nn.ConvTranspose(4, 3, 2),
        nn.relu,
        nn.Dense(5, 5),
        nn.LayerNorm(5),
    )
    ours = nn.load(saved(theirs), like, layout="pytorch")
    assert ours[3].weight.strides == like[3].weight.strides
    assert_alike(nn.inference_mode(ours), theirs, (2, 2, 6))


def test_packed_attention_and_an_lstm(saved):
    theirs = torch.nn.ModuleDict(
        {
            "mix": torch.nn.MultiheadAttention(4, 2, batch_first=True),
            "cells": torch.nn.ModuleList([torch.nn.LSTM(4, 5, batch_first=True)]),
        }
    )
    like = {"mix": nn.MultiHeadAttention(4, 2), "cells": [nn.LSTM(4, 5)]}
    ours = nn.load(saved(theirs), like, layout="pytorch")
    assert_alike(ours["mix"], lambda x: theirs["mix"](x, x, x)[0], (2, 3, 4))
    assert_alike(lambda x: ours["cells"][0](x)[0], lambda x: theirs["cells"][0](x)[0], (2, 3, 4))


@pytest.mark.parametrize("maker", [partial(nn.Dense, 3, 2), lambda: nn.Dense(3, 2, dtype=fs.bfloat16)])
def test_a_model_that_load_makes_computes_no_first_weights(saved, maker):
    theirs = torch.nn.Linear(3, 2).bfloat16()
    path = saved(theirs)
    with fs.profile() as profile:
        ours = nn.load(path, maker, layout="pytorch")
        fs.synchronize(ours)
    assert profile.launches == []
    assert_array_equal(np.float32(fs.to_numpy(ours.weight)), theirs.weight.detach().float().T)
    with fs.profile() as profile:
        assert maker().weight.dtype == ours.weight.dtype
    assert profile.launches


def test_missing_and_unexpected_keys_are_reported_by_their_names_in_pytorch(saved):
    path = saved(torch.nn.Sequential(torch.nn.Linear(3, 3, bias=False), torch.nn.Linear(3, 2)))
    with pytest.raises(
        ValueError,
        match=r"lacks '0.bias', '1.weight_ih_l0', .* no place for '1.bias', '1.weight'$",
    ):
        nn.load(path, nn.Chain(nn.Dense(3, 3), nn.LSTM(3, 2)), layout="pytorch")
    with pytest.raises(ValueError, match=r"'layers.0.weight' is float32 of shape \(3, 3\), .* \(4, 3\)"):
        nn.load(path, nn.Chain(nn.Dense(4, 3, bias=False), nn.Dense(3, 2)), layout="pytorch")


def test_names_can_be_changed_or_left_out(saved):
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 3, bias=False), torch.nn.Linear(3, 2))
    path, like = saved(theirs), {"body": nn.Dense(3, 3, bias=False)}
    ours = nn.load(path, like, layout="pytorch", rename={"0.weight": "body.weight"}.get)
    assert_array_equal(fs.to_numpy(ours["body"].weight), theirs[0].weight.detach().T)
    with pytest.raises(ValueError, match=r"'0.weight' and '1.weight' are both renamed to 'weight'"):
        nn.load(path, rename=lambda name: name[2:])


def test_a_square_weight_from_pytorch_is_not_taken_as_it_is_unasked(saved):
    theirs = torch.nn.Linear(3, 3)
    path = saved(theirs)
    with pytest.raises(ValueError, match=r'is from PyTorch.*layout="pytorch"'):
        nn.load(path, nn.Dense(3, 3))
    assert_array_equal(
        fs.to_numpy(nn.load(path, nn.Dense(3, 3), layout="fusile").weight), theirs.weight.detach()
    )
