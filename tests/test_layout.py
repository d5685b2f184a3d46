"""The shape of the package: what an import loads, and what is documented. import-linter checks the layers."""

import importlib
import inspect
import subprocess
import sys

import pytest

import fusile as fs

PUBLIC_MODULES = [
    "fusile",
    "fusile.lib.stride_tricks",
    *[f"fusile.{name}" for name in fs.__all__ if inspect.ismodule(getattr(fs, name))],
]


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
