"""Finding the user's line, for errors and warnings."""

from __future__ import annotations

import linecache
import os
import sys
import warnings
from types import FrameType
from typing import NamedTuple

import numpy as np

#: NumPy counts too, since its functions hand our arrays on to ours.
_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (__file__, np.__file__))


def users_frame() -> tuple[FrameType, int]:
    """The innermost frame that is not a library's, and the `stacklevel` at which the caller finds it."""
    frame, level = sys._getframe(1), 1
    while frame.f_code.co_filename.startswith(_LIBRARIES) and (outer := frame.f_back):
        frame, level = outer, level + 1
    return frame, level


class Line(NamedTuple):
    filename: str
    number: int

    def __str__(self) -> str:
        """As a traceback shows it."""
        text = linecache.getline(self.filename, self.number).strip()
        return f'  File "{self.filename}", line {self.number}\n    {text}'


def users_line() -> Line:
    frame, _ = users_frame()
    return Line(frame.f_code.co_filename, frame.f_lineno)


def warn_at_users_line(message: str, category: type[Warning] = RuntimeWarning) -> None:
    warnings.warn(message, category, stacklevel=users_frame()[1])
