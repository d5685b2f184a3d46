"""Sparse arrays, whose values are on a device and whose indices are constants on the host."""

# ruff: noqa: F403
import typing as _typing

from fusile._stored_names import publish as _publish
from fusile.scipy.sparse import linalg as linalg
from fusile.scipy.sparse._arrays import *
from fusile.scipy.sparse._building import *

if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
    _publish(__name__, globals(), __all__)
