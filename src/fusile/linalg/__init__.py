"""Linear algebra on stacks of matrices: the Array API's `linalg` extension, and NumPy's everyday extras.

The last two axes hold the matrices, and the axes before them broadcast.
"""

# ruff: noqa: F403
import typing as _typing

from numpy.linalg import LinAlgError as LinAlgError

from fusile._stored_names import publish as _publish
from fusile.linalg._decompositions import *
from fusile.linalg._norms import *
from fusile.linalg._products import *
from fusile.linalg._systems import *

if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
    _publish(__name__, globals(), __all__)
