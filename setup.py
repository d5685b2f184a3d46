"""Builds the C extension, which needs no CUDA or OpenCL SDK. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

native = Extension(
    "fusile._native.__init__",
    sources=sorted(glob("src/fusile/_native/**/*.c", recursive=True)),
    depends=sorted(glob("src/fusile/_native/**/*.h", recursive=True)),
    libraries=["dl"],
    extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-fvisibility=hidden", "-fno-plt", "-pthread"],
    extra_link_args=["-pthread"],
)

setup(ext_modules=[native])
