"""Builds the C extensions, which need no CUDA or OpenCL SDK. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup


def extension(package: str, name: str) -> Extension:
    folder = f"src/fusile/{package}/native"
    return Extension(
        f"fusile.{package}.{name}",
        sources=sorted(glob(f"{folder}/*.c")),
        depends=sorted(glob("src/fusile/*/native/*.h")),
        libraries=["dl"],
        extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-fvisibility=hidden", "-pthread"],
        extra_link_args=["-pthread"],
    )


setup(
    ext_modules=[
        extension("_runtime", "_native"),
        extension("_fusion", "_warm"),
        extension("_jit", "_guarding"),
    ]
)
