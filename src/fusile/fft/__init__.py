"""Discrete Fourier transforms: the Array API's `fft` extension, with NumPy's arguments and its 2-d forms.

`n` and `s` are the lengths of the transform, to which the input is cut or padded with zeros. `norm` says
which direction is divided by the length: "backward" (the default), "forward", or "ortho" for both by its
root. Single precision stays single, and half precision becomes it.
"""

# ruff: noqa: F403
import typing as _typing

from fusile._stored_names import publish as _publish
from fusile.fft._frequencies import *
from fusile.fft._transforms import *

if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
    _publish(__name__, globals(), __all__)
