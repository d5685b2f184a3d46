"""Neural networks: layers, activations, losses and checkpoints.

A model is a tree of arrays that can be called. `fs.grad` differentiates it, `fs.gpu` moves it, and
`fs.optim` updates it.
"""

from fusile.nn._activations import elu, gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus
from fusile.nn._layers import Chain, Dense, Flatten
from fusile.nn._losses import binary_cross_entropy, cross_entropy, huber_loss, l1_loss, mse_loss
from fusile.nn._module import Module, freeze, inference_mode

__all__ = [
    "Chain",
    "Dense",
    "Flatten",
    "Module",
    "binary_cross_entropy",
    "cross_entropy",
    "elu",
    "freeze",
    "gelu",
    "huber_loss",
    "inference_mode",
    "l1_loss",
    "leaky_relu",
    "log_softmax",
    "mse_loss",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]
