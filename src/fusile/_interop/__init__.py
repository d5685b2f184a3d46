"""Living with other libraries: NumPy's protocols, pickles and Dask."""

from fusile._interop import dask_chunks
from fusile._interop import protocols as protocols
from fusile._interop.pickling import unpickle_array

__all__ = ["unpickle_array"]

dask_chunks.register()
