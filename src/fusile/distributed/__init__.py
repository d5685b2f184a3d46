"""Many GPUs and many machines, with one process for each device. Start with `init`."""

from fusile import _stored_names
from fusile.distributed._split import SplitOptimizer, SplitState
from fusile.distributed._start import init
from fusile.distributed._world import World

__all__ = ["SplitOptimizer", "SplitState", "World", "init"]

_stored_names.publish(__name__, globals(), __all__)


def __dir__() -> list[str]:
    return __all__
