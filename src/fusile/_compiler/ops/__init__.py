"""The op table: every elementwise op is an attribute of this package, and is declared once, in `table`."""

from fusile._compiler.ops.promotion import result_type as result_type
from fusile._compiler.ops.shortcuts import simplify as simplify
from fusile._compiler.ops.table import *  # noqa: F403
