"""Builds the C extension, which needs no CUDA or OpenCL SDK. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

native = Extension(
    "fusile._runtime._native",
    sources=sorted(glob("src/fusile/_runtime/native/*.c")),
    depends=sorted(glob("src/fusile/_runtime/native/*.h")),
    libraries=["dl"],
    extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
)

setup(ext_modules=[native])
