"""The IR as LLVM assembly for the CPU. Only text is made here: nothing in this package imports llvmlite."""

from fusile._compiler.llvm.module import ENTRY, translate
from fusile._compiler.llvm.rare import count_checks
from fusile._compiler.llvm.work_items import MAX_GROUP

__all__ = ["ENTRY", "MAX_GROUP", "count_checks", "translate"]
