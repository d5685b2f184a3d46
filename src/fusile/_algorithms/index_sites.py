"""A *site* is a number for a line of the user's and an axis. It is an argument, so that lines share kernels.

A line is remembered while some code that has indexed there lives, since a recording of it may hold the site.
It is also remembered while it is among the latest, for the expressions and launches of code that has gone.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from dataclasses import dataclass

from fusile._frames import Line, users_frame

MOST_RECENT = 4096
#: A site is an int32, with the axis in its last byte.
_AXES, _LINES = 1 << 8, 1 << 23


@dataclass(frozen=True)
class _Numbered:
    line: Line
    number: int


_counter = itertools.count(1)
_by_number: weakref.WeakValueDictionary[int, _Numbered] = weakref.WeakValueDictionary()
#: Code that is made again and again gets the same sites, and so the same recipes.
_by_line: weakref.WeakValueDictionary[Line, _Numbered] = weakref.WeakValueDictionary()
_by_code: dict[int, dict[int, _Numbered]] = {}  # by address, since code is slow to hash
_recent: deque[_Numbered] = deque(maxlen=MOST_RECENT)


def calling_site(axis: int) -> int:
    frame, _ = users_frame()
    code, lineno = frame.f_code, frame.f_lineno
    if (lines := _by_code.get(id(code))) is None:
        weakref.finalize(code, _by_code.pop, id(code), None).atexit = False
        lines = _by_code.setdefault(id(code), {})
    numbered = lines.get(lineno) or lines.setdefault(lineno, _numbered(Line(code.co_filename, lineno)))
    return numbered.number * _AXES + axis % _AXES


def _numbered(line: Line) -> _Numbered:
    if (numbered := _by_line.get(line)) is None:
        while (number := next(_counter) % _LINES) in _by_number:
            pass
        numbered = _by_line[line] = _by_number[number] = _Numbered(line, number)
    _recent.append(numbered)
    return numbered


def line_and_axis(site: int) -> tuple[Line | None, int]:
    """The line is None if it has been forgotten."""
    numbered = _by_number.get(site // _AXES)
    return numbered.line if numbered else None, site % _AXES
