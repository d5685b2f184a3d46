"""Users' own code: `elementwise` makes pending nodes of it, and `kernel` launches it."""

from fusile._kernels.elementwise import Elementwise, elementwise
from fusile._kernels.kernel import Kernel, kernel
from fusile._kernels.vectorize import vectorize
from fusile._stored_names import publish as _publish

__all__ = ["Elementwise", "Kernel", "elementwise", "kernel", "vectorize"]

_publish("fusile", globals(), __all__)
