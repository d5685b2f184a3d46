"""The parts of `numpy.lib` that programs import by that name."""

from fusile.lib import stride_tricks

__all__ = ["stride_tricks"]
