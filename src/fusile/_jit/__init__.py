"""Replay: running a function's launches again without running its Python."""

from fusile._jit.function import jit

__all__ = ["jit"]
