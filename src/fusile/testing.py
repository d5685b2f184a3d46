"""`numpy.testing`. Its comparisons copy arrays to the host, and so wait for the device."""

import typing as _typing

from fusile._interop.lending import lend as _lend

if _typing.TYPE_CHECKING:
    from numpy.testing import *  # noqa: F403

_lend(
    globals(),
    "numpy.testing",
    lambda name, _: name.startswith("assert_array_") or name.endswith(("_allclose", "_equal")),
)
