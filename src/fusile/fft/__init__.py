"""Discrete Fourier transforms: the Array API's `fft` extension, with NumPy's arguments and its 2-d forms.

`n` and `s` are the lengths of the transform, to which the input is cut or padded with zeros. `norm` says
which direction is divided by the length: "backward" (the default), "forward", or "ortho" for both by its
root. Single precision stays single, and half precision becomes it.
"""

import typing as _typing

from fusile._stored_names import publish as _publish
from fusile.fft._frequencies import fftfreq as fftfreq
from fusile.fft._frequencies import fftshift as fftshift
from fusile.fft._frequencies import ifftshift as ifftshift
from fusile.fft._frequencies import rfftfreq as rfftfreq
from fusile.fft._transforms import fft as fft
from fusile.fft._transforms import fft2 as fft2
from fusile.fft._transforms import fftn as fftn
from fusile.fft._transforms import hfft as hfft
from fusile.fft._transforms import ifft as ifft
from fusile.fft._transforms import ifft2 as ifft2
from fusile.fft._transforms import ifftn as ifftn
from fusile.fft._transforms import ihfft as ihfft
from fusile.fft._transforms import irfft as irfft
from fusile.fft._transforms import irfft2 as irfft2
from fusile.fft._transforms import irfftn as irfftn
from fusile.fft._transforms import rfft as rfft
from fusile.fft._transforms import rfft2 as rfft2
from fusile.fft._transforms import rfftn as rfftn

if not _typing.TYPE_CHECKING:  # a type checker takes `import x as x` as an export
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
    _publish(__name__, globals(), __all__)
