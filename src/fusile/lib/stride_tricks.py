"""Read-only views with strides of your choice."""

from fusile._numpy.windows import as_strided, sliding_window_view

__all__ = ["as_strided", "sliding_window_view"]
