"""Which of the GPU schedules a stretch of code has used."""

import pkgutil
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

from fusile._fusion import plan, schedules
from fusile._fusion.schedules.simt_rows import PARTS

#: For each builder of kernels, the forms that take different paths through it.
FORMS = {
    "simt_map._build_flat": {
        "vectors": lambda spec, options: options.width > 1,
        "single elements": lambda spec, options: options.width == 1,
        "a join": lambda spec, options: spec.picks,
    },
    "simt_map._build_strips": {
        "a stencil": lambda spec, options: options.adjacent and options.planes == 1 and not spec.folds,
        "planes": lambda spec, options: options.planes > 1,
        "long rows": lambda spec, options: options.width > 1 and not spec.folds,
        "products": lambda spec, options: options.width > 1 and spec.folds,
        "spread rows": lambda spec, options: not options.adjacent,
    },
    "simt_blocks._build": {
        "one column": lambda spec, block: not block.has_columns,
        "columns of small operands": lambda spec, block: block.has_columns and block.rows.width == 1,
        "columns of large rows": lambda spec, block: block.rows.width > 1,
    },
    "simt_tiles._build_map": {
        "vectors": lambda spec, options: options.width > 1,
        "single elements": lambda spec, options: options.width == 1,
    },
    "simt_rows.build": {
        "one item a row": lambda spec, options: options.lanes == 1,
        "rows in a warp's registers": lambda spec, o: o.along and o.items and 1 < o.lanes <= 32,
        "rows in a group's registers": lambda spec, o: o.along and o.items and o.lanes > 32,
        "rows in a cluster": lambda spec, options: options.along and options.cluster > 1,
        "columns in a cluster": lambda spec, options: not options.along and options.cluster > 1,
        "staged rows": lambda spec, options: options.staged,
        "looped rows": lambda spec, options: options.along and not options.items,
        "rows in parts": lambda spec, options: options.along and spec.ranks[PARTS],
        "columns in registers": lambda spec, options: not options.along and options.items,
        "looped columns": lambda spec, options: not options.along and not options.items,
        "columns in parts": lambda spec, options: not options.along and spec.ranks[PARTS],
        "a group of exactly the columns": lambda spec, options: int(options.rows).bit_count() > 1,
    },
}


def _forms(builder):
    return FORMS.get(builder, {"any": lambda spec, options: True})


def everything(limits):
    """The builders are looked up, so that a new schedule is missed until some program reaches it."""
    modules = [
        each.name for each in pkgutil.iter_modules(schedules.__path__) if each.name.startswith("simt_")
    ]
    builders = [
        f"{module}.{name}"
        for module in modules
        for name, value in vars(import_module(f"{schedules.__name__}.{module}")).items()
        if name.lstrip("_").startswith("build") and value.__module__.endswith(module)
    ]
    found = {f"{builder}: {form}" for builder in builders for form in _forms(builder)}
    return {name for name in found if limits.cluster > 1 or "cluster" not in name}


@contextmanager
def watching():
    """Gives a set, to which each schedule is added when a plan is made with it."""
    reached, schedule = set(), plan.schedule

    def noting(*arguments):
        launches, sizes = schedule(*arguments)
        for build, options, spec, *_ in launches:
            builder = f"{build.__module__.rpartition('.')[2]}.{build.__name__}"
            reached.update(
                f"{builder}: {form}" for form, is_it in _forms(builder).items() if is_it(spec, options)
            )
        return launches, sizes

    with patch.object(plan, "schedule", noting):
        yield reached
