"""Parts of SciPy, with its names and values, on every device and with gradients."""

from fusile.scipy import special

__all__ = ["special"]
