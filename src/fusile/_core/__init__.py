"""`Array`, its views and elementwise ops, the tape, and how a primitive is applied."""

from fusile._core import native_state as native_state
