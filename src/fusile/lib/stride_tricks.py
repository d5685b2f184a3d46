"""Read-only views with strides of your choice."""

from fusile._numpy.windows import as_strided, sliding_window_view
from fusile._stored_names import publish as _publish

__all__ = ["as_strided", "sliding_window_view"]

_publish(__name__, globals(), __all__)
