"""Living with other libraries: NumPy's protocols, shared memory, pickles and Dask."""

from fusile._array import creation
from fusile._array.protocols import hooks
from fusile._interop import cuda_interface, dask_chunks, dispatch, dlpack, pickling
from fusile._interop.dlpack import from_dlpack
from fusile._interop.pickling import unpickle_array

__all__ = ["from_dlpack", "unpickle_array"]

hooks.update(
    ufunc=dispatch.call_ufunc,
    function=dispatch.call_function,
    dlpack=dlpack.export,
    dlpack_device=dlpack.device_of,
    cuda_interface=cuda_interface.describe,
    pickle=pickling.reduce,
    dask_token=dask_chunks.tokenize,
)
creation.importers += [dlpack.import_from_gpu, cuda_interface.import_array]
dask_chunks.register()
