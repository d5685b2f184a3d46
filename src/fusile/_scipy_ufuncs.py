"""Recognizes SciPy's own special functions, without importing SciPy."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import fusile


def counterpart(function: Any) -> Any:
    """What `fs.scipy.special` has for a function of `scipy.special`, or None."""
    name = str(getattr(function, "__name__", ""))
    theirs: Any = getattr(sys.modules.get("scipy.special"), name, None)
    # With SCIPY_ARRAY_API set, the public name is a wrapper around the ufunc.
    is_scipys = theirs is not None and (theirs is function or inspect.unwrap(theirs) is function)
    return getattr(fusile.scipy.special, name, None) if is_scipys else None
