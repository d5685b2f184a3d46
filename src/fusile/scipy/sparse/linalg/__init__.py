"""Iterative solvers, for sparse arrays, dense ones and operators."""

# ruff: noqa: F403
import typing as _typing

from fusile._stored_names import publish as _publish
from fusile.scipy.sparse.linalg._operators import *
from fusile.scipy.sparse.linalg._solvers import *

if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
    _publish(__name__, globals(), __all__)
