"""The shape of the package: which part may import which, what an import loads, and what is documented."""

import ast
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import fusile as fs

PACKAGE = Path(fs.__file__).parent

#: From the top down. A part imports only from the rows below its own. "fusile" is the package's namespace.
LAYERS = [
    ["__main__", "optim"],
    ["nn", "random", "linalg", "fft"],
    ["fusile"],
    ["aio", "simt", "lib"],
    ["_numpy", "_interop", "_jit", "_kernels"],
    ["_autodiff"],
    ["_array"],
    ["_algorithms"],
    ["_fusion"],
    ["_backends"],
    ["_compiler"],
    ["_runtime"],
    ["tree"],
    ["_trees", "_dtypes", "_errors", "_files", "_integers", "_missing", "_stored_names", "_wrappers"],
]
DEPTH = {part: depth for depth, row in enumerate(LAYERS) for part in row}
PUBLIC_MODULES = [
    "fusile",
    "fusile.lib.stride_tricks",
    *[f"fusile.{name}" for name in fs.__all__ if name in DEPTH],
]


def imported_names(node):
    """The dotted name of all that is imported below `node`, in functions too, but not for type checkers."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "a relative import would hide its layer"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    is_for_checkers = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if is_for_checkers else ast.iter_child_nodes(node):
        yield from imported_names(child)


def part_of(dotted):
    second = dotted.removeprefix("fusile.").partition(".")[0]
    return second if second in DEPTH else "fusile"


def test_every_part_has_a_layer():
    parts = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert parts - {"__init__"} == DEPTH.keys() - {"fusile"}


def test_imports_point_down():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        importer = part_of(".".join(path.relative_to(PACKAGE.parent).parts))
        for name in imported_names(ast.parse(path.read_text(encoding="utf-8"))):
            part = part_of(name)
            if name.partition(".")[0] == "fusile" and part != importer and DEPTH[part] <= DEPTH[importer]:
                upward.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert upward == []


def test_importing_fusile_loads_no_driver_compiler_or_optional_library():
    code = "import sys, fusile; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, text=True).stdout
    unwanted = {"asyncio", "cuda", "dask", "llvmlite", "nvmath", "pyopencl", "safetensors"}
    assert "fusile.aio" in loaded.split() and "fusile._backends" not in loaded.split()
    assert unwanted.isdisjoint(loaded.split()) and "fusile._compiler.frontend" not in loaded.split()


def public_objects(module):
    """The module, its functions and classes, and those classes' own methods and properties, by name."""
    yield module.__name__, module
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value):
            yield name, value
        if inspect.isclass(value) and value.__module__.startswith("fusile"):
            for attribute, member in inspect.getmembers(value):
                is_ours = not attribute.startswith("_") and not hasattr(Exception, attribute)
                if is_ours and (callable(member) or inspect.isdatadescriptor(member)):
                    yield f"{name}.{attribute}", member


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_public_names_have_docstrings(module):
    objects = public_objects(importlib.import_module(module))
    assert [name for name, value in objects if not inspect.getdoc(value)] == []
