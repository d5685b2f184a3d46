"""Discrete Fourier transforms: the Array API's `fft` extension, with NumPy's arguments and its 2-d forms.

`n` and `s` are the lengths of the transform, to which the input is cut or padded with zeros. `norm` says
which direction is divided by the length: "backward" (the default), "forward", or "ortho" for both by its
root. Single precision stays single, and half precision becomes it.
"""

from fusile._stored_names import publish as _publish
from fusile.fft._frequencies import fftfreq, fftshift, ifftshift, rfftfreq
from fusile.fft._transforms import (
    fft,
    fft2,
    fftn,
    hfft,
    ifft,
    ifft2,
    ifftn,
    ihfft,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftn,
)

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

_publish(__name__, globals(), __all__)
