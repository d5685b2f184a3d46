"""Special functions of real numbers, with SciPy's names and values. They fuse, and work in kernels."""

# ruff: noqa: F403
import typing as _typing

from fusile._stored_names import publish as _publish
from fusile.scipy.special._bessel import *
from fusile.scipy.special._error import *
from fusile.scipy.special._gamma import *
from fusile.scipy.special._incomplete import *
from fusile.scipy.special._logarithms import *

if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
    _publish(__name__, globals(), __all__)
