"""Taking trees apart and putting them together again. `tree` is the public face of this."""

from fusile._trees.hidden import Use, held_by, refuse_hidden
from fusile._trees.kinds import Kind, Role, by_position, children, kind_of, register
from fusile._trees.lending import LentModules
from fusile._trees.walks import LEAF, Structure, Walk, flatten, leaves_of, mapped, named, walk

__all__ = [
    "LEAF",
    "Kind",
    "LentModules",
    "Role",
    "Structure",
    "Use",
    "Walk",
    "by_position",
    "children",
    "flatten",
    "held_by",
    "kind_of",
    "leaves_of",
    "mapped",
    "named",
    "refuse_hidden",
    "register",
    "walk",
]
