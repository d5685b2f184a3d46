"""Parts of SciPy, with its names and values, on every device and with gradients."""

from fusile.scipy import ndimage, signal, sparse, special

__all__ = ["ndimage", "signal", "sparse", "special"]
