"""`Array`, and the functions that users call on it."""

# The class comes first: its methods and the functions need each other.
from fusile._array.array import Array

__all__ = ["Array"]
