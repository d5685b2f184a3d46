"""Filters and interpolation for images of any rank, with SciPy's arguments.

`mode` says what lies beyond the edges: "reflect", "mirror", "nearest", "wrap", or "constant" for `cval`.
`output` is the dtype of the result, by default that of the input, or an array to store it in.
"""

# ruff: noqa: F403
import typing as _typing

from fusile._stored_names import publish as _publish
from fusile.scipy.ndimage._interpolation import *
from fusile.scipy.ndimage._linear import *
from fusile.scipy.ndimage._ranks import *

if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
    _publish(__name__, globals(), __all__)
