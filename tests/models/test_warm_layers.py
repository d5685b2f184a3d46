"""Each layer has a recipe, forward and backward, which serves new batch sizes and lengths."""

import numpy as np
import pytest

import fusile as fs
from fusile import nn
from fusile._core import recipes

#: How to make each, and the shape of its input with a batch `b` and a length `n`.
LAYERS = {
    "dense": (lambda: nn.Dense(6, 20), "b n 6"),
    "norms": (lambda: nn.Chain(nn.LayerNorm(6), nn.RMSNorm(6), nn.log_softmax, nn.Flatten()), "b n 6"),
    "batch norm": (lambda: nn.Chain(nn.BatchNorm(6), nn.inference_mode(nn.BatchNorm(6))), "b 6 n"),
    "attention": (lambda: nn.MultiHeadAttention(6, 3, key_heads=1), "b n 6"),
    "convolution": (lambda: nn.Chain(nn.Conv(6, 4, 3, padding=1), nn.ConvTranspose(4, 5, 3)), "b 6 n"),
    "pooling": (lambda: nn.Chain(nn.MaxPool(3, stride=1, padding=1), nn.AvgPool(2)), "b 6 n"),
    "lstm": (lambda: nn.Chain(nn.LSTM(6, 5), lambda result: result[0]), "b 2 6"),
    "gru": (lambda: nn.Chain(nn.GRU(6, 5), lambda result: result[0]), "b 2 6"),
    "images": (lambda: nn.Chain(nn.GroupNorm(2, 6), nn.Upsample(2), nn.Upsample(3, "linear")), "b 6 n"),
    "losses": (
        lambda: lambda x: nn.mse_loss(x, 2 * x) + nn.huber_loss(x, 2 * x) + nn.binary_cross_entropy(x, x),
        "b n",
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_new_sizes_are_not_rehearsed_anew(name, monkeypatch):
    """Recipes are the same on every device. Sizes of one class are unlike each other and the layer's own."""
    rehearse, begun, ended = recipes._rehearsed, [], []

    def counted(*args):
        begun.append(args[0])
        recipe = rehearse(*args)
        ended.append(args[0])
        return recipe

    def run(batch, length):
        shape = [{"b": batch, "n": length}.get(axis) or int(axis) for axis in pattern.split()]
        x = fs.asarray(np.ones(shape, np.float32))
        fs.eval(layer(x), fs.grad(lambda layer, x: layer(x).sum(), (0, 1))(layer, x))

    monkeypatch.setattr(recipes, "_rehearsed", counted)
    with fs.default_device("cpu"):
        make, pattern = LAYERS[name]
        layer = make()
        for sizes in [(41, 52), (43, 56), (37, 58)]:
            run(*sizes)
        assert len(begun) == len(ended)
        begun.clear()
        for sizes in [(39, 62), (47, 64), (45, 60)]:
            run(*sizes)
    assert begun == []
