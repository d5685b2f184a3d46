"""`numpy.ma`. No device holds a mask, so a masked array is NumPy's own, made from a copy on the host."""

import inspect as _inspect
import typing as _typing

import numpy as _np

from fusile._interop.lending import lend as _lend

if _typing.TYPE_CHECKING:
    from numpy.ma import *  # noqa: F403

# Its ufuncs are objects with methods, and convert their operands themselves.
_lend(globals(), "numpy.ma", lambda _, x: _inspect.isfunction(x) or type(x) is type(_np.clip))
