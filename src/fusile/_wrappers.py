"""What the objects that decorators make have in common."""

from __future__ import annotations

import sys
from typing import Any


def importable_name(wrapper: Any) -> str | None:
    """The name under which a wrapper has taken its function's place, if it has. Pickle finds it by that."""
    name: str = getattr(wrapper, "__qualname__", "")
    found: Any = sys.modules.get(wrapper.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else None
