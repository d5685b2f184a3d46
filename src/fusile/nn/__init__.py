"""Neural networks: layers, activations, losses and checkpoints.

A model is a tree of arrays that can be called. `fs.grad` differentiates it, `fs.gpu` moves it, and
`fs.optim` updates it.
"""

from fusile._stored_names import publish as _publish
from fusile.nn._activations import elu, gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus
from fusile.nn._attention import MultiHeadAttention, attention
from fusile.nn._checkpoint import load, save
from fusile.nn._convolution import AvgPool, Conv, ConvTranspose, MaxPool
from fusile.nn._layers import Chain, Dense, Dropout, Embedding, Flatten
from fusile.nn._losses import binary_cross_entropy, cross_entropy, huber_loss, l1_loss, mse_loss
from fusile.nn._module import Module, freeze, inference_mode
from fusile.nn._normalization import BatchNorm, LayerNorm, RMSNorm
from fusile.nn._recurrent import LSTM
from fusile.nn._rotary import rotary, rotary_angles
from fusile.nn._sampling import sample

__all__ = [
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
    "LayerNorm",
    "MaxPool",
    "Module",
    "MultiHeadAttention",
    "RMSNorm",
    "attention",
    "binary_cross_entropy",
    "cross_entropy",
    "elu",
    "freeze",
    "gelu",
    "huber_loss",
    "inference_mode",
    "l1_loss",
    "leaky_relu",
    "load",
    "log_softmax",
    "mse_loss",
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
