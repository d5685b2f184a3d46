"""Optimizers, learning-rate schedules, loss scaling, averaged weights, and sums and clipping of gradients.

An optimizer holds only its settings. All that changes is in the state, as arrays, so a step has the same
kernels and the same `fs.jit` signature every time, and `fs.nn.save` can store it.
"""

import typing as _typing

import fusile.nn  # noqa: F401  (first, or a thread that imports it takes their locks in the other order)
from fusile._missing import explain as _explain
from fusile._stored_names import publish as _publish
from fusile.optim._average import Average
from fusile.optim._gradients import accumulate, clip_by_global_norm, clip_by_value, global_norm
from fusile.optim._lbfgs import LBFGS, LBFGSState
from fusile.optim._loss_scaling import LossScaled, LossScaledState
from fusile.optim._optimizer import Grouped, State
from fusile.optim._rules import SGD, Adam, AdamW

# Pickles of version 0.1.0 look for the private names here.
from fusile.optim._schedules import (  # noqa: F401
    _exponential,
    _half_cosine,
    _line,
    _warmed_up,
    cosine_decay,
    exponential_decay,
    linear_decay,
)

_State = State

__all__ = [
    "LBFGS",
    "SGD",
    "Adam",
    "AdamW",
    "Average",
    "Grouped",
    "LBFGSState",
    "LossScaled",
    "LossScaledState",
    "State",
    "accumulate",
    "clip_by_global_norm",
    "clip_by_value",
    "cosine_decay",
    "exponential_decay",
    "global_norm",
    "linear_decay",
]

_publish(__name__, globals(), __all__)

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        raise AttributeError(_explain(name, "optim"))

    def __dir__():
        return __all__
