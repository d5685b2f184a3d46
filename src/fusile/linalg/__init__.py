"""Linear algebra on stacks of matrices: the Array API's `linalg` extension, and NumPy's everyday extras.

The last two axes hold the matrices, and the axes before them broadcast.
"""

import typing as _typing

from numpy.linalg import LinAlgError as LinAlgError

from fusile._stored_names import publish as _publish
from fusile.linalg._decompositions import EighResult as EighResult
from fusile.linalg._decompositions import EigResult as EigResult
from fusile.linalg._decompositions import QRResult as QRResult
from fusile.linalg._decompositions import SVDResult as SVDResult
from fusile.linalg._decompositions import cholesky as cholesky
from fusile.linalg._decompositions import eig as eig
from fusile.linalg._decompositions import eigh as eigh
from fusile.linalg._decompositions import eigvals as eigvals
from fusile.linalg._decompositions import eigvalsh as eigvalsh
from fusile.linalg._decompositions import qr as qr
from fusile.linalg._decompositions import svd as svd
from fusile.linalg._decompositions import svdvals as svdvals
from fusile.linalg._norms import cond as cond
from fusile.linalg._norms import matrix_norm as matrix_norm
from fusile.linalg._norms import matrix_rank as matrix_rank
from fusile.linalg._norms import norm as norm
from fusile.linalg._norms import vector_norm as vector_norm
from fusile.linalg._products import cross as cross
from fusile.linalg._products import diagonal as diagonal
from fusile.linalg._products import matmul as matmul
from fusile.linalg._products import matrix_power as matrix_power
from fusile.linalg._products import matrix_transpose as matrix_transpose
from fusile.linalg._products import multi_dot as multi_dot
from fusile.linalg._products import outer as outer
from fusile.linalg._products import tensordot as tensordot
from fusile.linalg._products import trace as trace
from fusile.linalg._products import vecdot as vecdot
from fusile.linalg._systems import SlogdetResult as SlogdetResult
from fusile.linalg._systems import det as det
from fusile.linalg._systems import inv as inv
from fusile.linalg._systems import lstsq as lstsq
from fusile.linalg._systems import pinv as pinv
from fusile.linalg._systems import slogdet as slogdet
from fusile.linalg._systems import solve as solve
from fusile.linalg._systems import tensorinv as tensorinv
from fusile.linalg._systems import tensorsolve as tensorsolve

if not _typing.TYPE_CHECKING:  # a type checker takes `import x as x` as an export
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
    _publish(__name__, globals(), __all__)
