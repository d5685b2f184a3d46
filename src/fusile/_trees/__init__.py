"""Taking trees apart and putting them together again. `tree` is the public face of this."""

from fusile._trees.hidden import Use, held_by, is_array, refuse_hidden
from fusile._trees.kinds import Kind, Role, by_position, children, kind_of, register
from fusile._trees.lending import LentModules
from fusile._trees.paths import Where, chosen, replaced
from fusile._trees.vectors import raveled
from fusile._trees.walks import LEAF, Structure, Walk, flatten, leaves_of, mapped, named, walk

__all__ = [
    "LEAF",
    "Kind",
    "LentModules",
    "Role",
    "Structure",
    "Use",
    "Walk",
    "Where",
    "by_position",
    "children",
    "chosen",
    "flatten",
    "held_by",
    "is_array",
    "kind_of",
    "leaves_of",
    "mapped",
    "named",
    "raveled",
    "refuse_hidden",
    "register",
    "replaced",
    "walk",
]
