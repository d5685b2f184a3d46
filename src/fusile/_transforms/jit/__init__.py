"""Replay: running a function's launches again without running its Python, while that is the same.

`function` chooses between replaying, recording and running plain. `tracing` runs a function once, while
`following` and `reach` fill a `snapshot` with all that it can read or change. That gives the `guards`, and a
`recording` with its `outputs`. `loops` records a `while_loop` as one of its steps.
"""

from fusile._transforms.jit.function import jit

__all__ = ["jit"]
