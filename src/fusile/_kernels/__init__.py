"""Users' own code: `elementwise` makes pending nodes of it, and `kernel` launches it."""

from fusile._kernels.elementwise import elementwise
from fusile._kernels.kernel import kernel
from fusile._kernels.vectorize import vectorize

__all__ = ["elementwise", "kernel", "vectorize"]
