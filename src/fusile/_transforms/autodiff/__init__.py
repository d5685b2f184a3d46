"""Gradients: reverse mode over the tapes that array operations write, and forward mode from that."""

from fusile._transforms.autodiff.custom import custom_jvp, custom_vjp, stop_gradient
from fusile._transforms.autodiff.transforms import grad, jvp, value_and_grad, vjp

__all__ = ["custom_jvp", "custom_vjp", "grad", "jvp", "stop_gradient", "value_and_grad", "vjp"]
