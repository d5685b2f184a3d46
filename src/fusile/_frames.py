"""Finding the user's line, for errors and warnings."""

from __future__ import annotations

import linecache
import os
import sys
import warnings
from types import FrameType

import numpy as np

#: NumPy counts too, since its functions hand our arrays on to ours.
_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (__file__, np.__file__))


def users_frame() -> tuple[FrameType, int]:
    """The innermost frame that is not a library's, and the `stacklevel` at which the caller finds it."""
    frame, level = sys._getframe(1), 1
    while frame.f_code.co_filename.startswith(_LIBRARIES) and (outer := frame.f_back):
        frame, level = outer, level + 1
    return frame, level


def quote_users_line() -> str:
    """As a traceback shows it."""
    frame, _ = users_frame()
    filename, lineno = frame.f_code.co_filename, frame.f_lineno
    line = linecache.getline(filename, lineno, frame.f_globals).strip()
    return f'  File "{filename}", line {lineno}\n    {line}'


def warn_at_users_line(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=users_frame()[1])
