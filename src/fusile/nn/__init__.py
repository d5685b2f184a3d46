"""Neural networks: layers, activations, losses and checkpoints.

A model is a tree of arrays that can be called. `fs.grad` differentiates it, `fs.gpu` moves it, and
`fs.optim` updates it.
"""

import typing as _typing

from fusile._missing import explain as _explain
from fusile._stored_names import publish as _publish
from fusile.nn import init
from fusile.nn._activations import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    logsumexp,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from fusile.nn._attention import MultiHeadAttention, attention
from fusile.nn._checkpoint import load, save
from fusile.nn._convolution import AvgPool, Conv, ConvTranspose, MaxPool
from fusile.nn._layers import Chain, Dense, Dropout, Embedding, Flatten
from fusile.nn._losses import binary_cross_entropy, cross_entropy, huber_loss, l1_loss, mse_loss, one_hot
from fusile.nn._module import Module, freeze, inference_mode
from fusile.nn._normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from fusile.nn._prefetch import prefetch
from fusile.nn._recurrent import GRU, LSTM
from fusile.nn._rotary import rotary, rotary_angles
from fusile.nn._sampling import sample
from fusile.nn._upsampling import Upsample

__all__ = [
    "GRU",
    "LSTM",
    "AvgPool",
    "BatchNorm",
    "Chain",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "LayerNorm",
    "MaxPool",
    "Module",
    "MultiHeadAttention",
    "RMSNorm",
    "Upsample",
    "attention",
    "binary_cross_entropy",
    "cross_entropy",
    "elu",
    "freeze",
    "gelu",
    "huber_loss",
    "inference_mode",
    "init",
    "l1_loss",
    "leaky_relu",
    "load",
    "log_softmax",
    "logsumexp",
    "mse_loss",
    "one_hot",
    "prefetch",
    "relu",
    "rotary",
    "rotary_angles",
    "sample",
    "save",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]

_publish(__name__, globals(), __all__)

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        raise AttributeError(_explain(name, "nn"))
