"""The shape of the package: what an import loads, and what is documented. import-linter checks the layers."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusile as fs

#: The code in these is NumPy's.
NUMPYS = {"char", "dtypes", "exceptions", "ma", "polynomial", "rec", "strings", "testing", "typing"}

PUBLIC_MODULES = [
    "fusile",
    "fusile.lib.stride_tricks",
    "fusile.scipy.sparse.linalg",
    *[f"fusile.scipy.{name}" for name in fs.scipy.__all__],
    *[f"fusile.{name}" for name in fs.__all__ if inspect.ismodule(getattr(fs, name)) and name not in NUMPYS],
]


def test_importing_fusile_loads_no_driver_compiler_or_optional_library():
    code = "import sys, fusile; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, text=True).stdout
    unwanted = {"asyncio", "cuda", "dask", "llvmlite", "nvmath", "pyopencl", "safetensors"}
    of_back_ends = {
        name.split(".")[3] for name in loaded.split() if re.match(r"fusile._backends.\w+\.", name)
    }
    assert "fusile.aio" in loaded.split() and of_back_ends == {"discovery"}
    assert unwanted.isdisjoint(loaded.split()) and "fusile._compiler.frontend" not in loaded.split()


def public_objects(module):
    """The module, its functions and classes, and those classes' own methods and properties, by name."""
    yield module.__name__, module
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value) and value is not vars(np).get(name):
            yield name, value
        if (
            inspect.isclass(value)
            and value.__module__.startswith("fusile")
            and not issubclass(value, np.generic)
        ):
            for attribute, member in inspect.getmembers(value):
                is_ours = not attribute.startswith("_") and not hasattr(Exception, attribute)
                if is_ours and (callable(member) or inspect.isdatadescriptor(member)):
                    yield f"{name}.{attribute}", member


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_public_names_have_docstrings(module):
    objects = public_objects(importlib.import_module(module))
    assert [name for name, value in objects if not inspect.getdoc(value)] == []


#: They take any number of one thing, or pass arguments on to a function of the user's.
VARIADIC = {
    *[
        "atleast_1d",
        "atleast_2d",
        "atleast_3d",
        "broadcast_arrays",
        "broadcast_shapes",
        "einsum",
        "einsum_path",
    ],
    *["gradient", "ix_", "meshgrid", "ndindex", "result_type", "savez", "savez_compressed"],
    *["item", "reshape", "transpose", "rand", "randn", "Chain"],
    *["eval", "synchronize", "map", "map_with_path", "vjp", "unpickle_array"],
    *["apply_along_axis", "broadcast", "common_type", "fromfunction", "piecewise"],
    *["Array", "ndarray"],  # which refuse every call, with advice
}


def is_vague(name, function):
    is_numpys = str(getattr(function, "__module__", "")).startswith("numpy")
    is_inherited = inspect.isclass(function) and issubclass(function, Exception | np.generic)
    if is_numpys or is_inherited or name.rpartition(".")[2] in VARIADIC:
        return False
    parameters = inspect.signature(function).parameters.values()
    return any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_public_functions_name_their_parameters(module):
    objects = public_objects(importlib.import_module(module))
    assert [name for name, value in objects if callable(value) and is_vague(name, value)] == []


def test_callable_objects_show_their_own_signatures():
    def scaled(x, factor=2):
        """Some help."""
        return x * factor

    for decorator in (fs.jit, fs.grad, fs.elementwise, fs.vectorize, fs.kernel, fs.custom_vjp):
        made = decorator(scaled)
        assert (str(inspect.signature(made)), made.__doc__) == ("(x, factor=2)", "Some help.")
    assert str(inspect.signature(fs.sin)).startswith("(x, /, out=None, *, where=True")
    assert str(inspect.signature(fs.add)).startswith("(x1, x2, /, out=None, *, where=True")


def test_layers_document_their_shapes():
    classes = [value for _, value in public_objects(fs.nn) if inspect.isclass(value)]
    layers = [cls for cls in classes if issubclass(cls, fs.nn.Module) and cls is not fs.nn.Module]
    assert len(layers) >= 13 and not any(is_vague("__call__", cls.__call__) for cls in layers)
    words = ("Input ", " output ", " Parameters: ")
    assert [cls for cls in layers if not all(word in " ".join(cls.__doc__.split()) for word in words)] == []


def test_no_line_of_c_is_longer_than_120_columns():
    sources = list((Path(__file__).parents[1] / "src").rglob("*.[ch]"))
    too_long = [path.name for path in sources if max(map(len, path.read_text().splitlines())) > 120]
    assert sources and not too_long


def test_the_library_uses_plain_dtypes():
    """It compares them with `is`, which `fs.float32` would fail in silence. `dt.float32` is the plain one."""
    names = {f"fs.{name}" for name in fs.__all__ if type(getattr(fs, name)) is type(fs.float32)}
    sources = {path: path.read_text() for path in Path(fs.__file__).parent.rglob("*.py")}
    assert len(names) > 15 and not [
        f"{path.name}:{node.lineno}"
        for path, text in sources.items()
        if "import fusile as fs" in text
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Attribute) and ast.unparse(node) in names
    ]
