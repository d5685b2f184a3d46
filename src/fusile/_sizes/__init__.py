"""Working something out once for a whole class of sizes.

Plans and recipes are made by ordinary Python, which is given a `Size` in place of each integer. The sizes
note what is computed from them and which way each comparison went. The C extension repeats that arithmetic on
other integers, and if every comparison goes the same way, the Python would have decided the same.
"""

from fusile._sizes.cases import Case, Cases, Key
from fusile._sizes.symbols import Arithmetic, Register, Size, pinned, with_registers

__all__ = ["Arithmetic", "Case", "Cases", "Key", "Register", "Size", "pinned", "with_registers"]
