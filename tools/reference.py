"""Writes the reference into a folder, from the docstrings, with pdoc. Fails if a public name has none.

pdoc expects plain functions and classes that were defined where they are found. Fusile's are gathered from
private modules, and some are objects, so its model of each module is put right before it is rendered.
"""

import inspect
import pkgutil
import sys
import warnings
from functools import partial
from pathlib import Path

import pdoc
from pdoc.doc import Class, Function, Module, Variable

import fusile


class Text(str):
    __repr__ = str.__str__


def as_written(annotation, *_):
    """The names in an annotation are those of a private module, where pdoc would not look for them."""
    annotation = getattr(annotation, "__forward_arg__", annotation)
    return Text(annotation) if isinstance(annotation, str) else annotation


def corrected(module, member):
    value = getattr(module.obj, member.name)
    variable = partial(Variable, member.modulename, member.qualname, taken_from=member.taken_from)
    if isinstance(value, fusile.ufunc):
        member = Function(member.modulename, member.qualname, value, member.taken_from)
        member.docstring = value.__doc__.partition("\n\n")[2]  # it opens with the signature
    elif not getattr(value, "__module__", "").startswith("fusile"):
        return variable(docstring=f"NumPy's `{member.fullname.replace('fusile', 'numpy', 1)}`.")
    elif inspect.isclass(value) and issubclass(value, fusile.generic):
        return variable(docstring=f"As `numpy.{member.name}`, with the 0-d arrays that stand for those.")
    elif isinstance(member, Class):
        hide_private_bases(member)
    elif inspect.isclass(value):
        return variable(docstring=f"Another name for `{value.__module__}.{value.__qualname__}`.")
    elif isinstance(member, Variable):
        return variable(docstring=member.docstring or inspect.getdoc(value))
    else:
        member.obj, member.decorators = value, []  # which leaves out the `self` of a bound method
    return member


def is_public(cls):
    return "._" not in cls.__module__ and getattr(sys.modules[cls.__module__], cls.__name__, None) is cls


def hide_private_bases(cls):
    """What a class inherits from them is shown as its own."""
    public = {(base.__module__, base.__qualname__) for base in cls.obj.__mro__[1:] if is_public(base)}
    cls.bases = [base for base in cls.bases if base[:2] in public]
    for name, member in cls.members.items():
        module, qualname = member.taken_from
        if (module, qualname.rpartition(".")[0]) not in public:
            member.taken_from = cls.taken_from[0], f"{cls.taken_from[1]}.{name}"
        if isinstance(member, Function):
            member.decorators = ["@classmethod"] * member.is_classmethod
        if name == "__call__":
            member.docstring = "@public " + inspect.cleandoc(member.obj.__doc__ or "")


def undocumented(namespace):
    for member in namespace.own_members:
        is_field = isinstance(member, Variable) and isinstance(namespace, Class)
        if not (member.docstring or is_field or member.name.startswith("_")):
            yield member.fullname
        if isinstance(member, Class):
            yield from undocumented(member)


def main(folder):
    pdoc.doc.safe_eval_type = pdoc.doc_types.safe_eval_type = as_written
    pdoc.render.configure(show_source=False, footer_text=f"Fusile {fusile.__version__}")
    warnings.filterwarnings("ignore", "Cannot determine where")  # said of fields that have only an annotation
    inspect.getmembers(fusile)  # which loads the names that wait for their first use
    names = ["fusile", *[each.name for each in pkgutil.walk_packages(fusile.__path__, "fusile.")]]
    modules = {name: Module.from_name(name) for name in names if "._" not in name}
    for module in modules.values():
        module.members = {name: corrected(module, member) for name, member in module.members.items()}

    pages = {"index.html": pdoc.render.html_index(modules), "search.js": pdoc.render.search_index(modules)}
    for name, module in modules.items():
        pages[f"{name.replace('.', '/')}.html"] = pdoc.render.html_module(module, modules)
    for name, text in pages.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    if missing := [name for module in modules.values() for name in undocumented(module)]:
        sys.exit(f"These have no docstring: {', '.join(missing)}")
    print(f"The reference is at {folder / 'index.html'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
