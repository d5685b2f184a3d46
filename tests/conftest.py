"""Runs each test that takes `device` once for each back end, with that device as the default.

A back end with no device is skipped, with the reason. FUSILE_TEST_DEVICES=cpu,opencl runs on exactly those
devices, and fails if one is missing. With `--all-packages`, a test that lacks a package fails too.
"""

import importlib
import os
from pathlib import Path

import older_gpu
import pytest

import fusile as fs
from fusile._backends import discovery

os.environ.setdefault("FUSILE_CACHE_DIR", str(Path(__file__).parent.parent / ".kernel-cache"))
os.environ.setdefault("SCIPY_ARRAY_API", "1")  # SciPy reads it once, whichever test imports it first

REQUIRED = [name.strip() for name in os.environ.get("FUSILE_TEST_DEVICES", "").split(",") if name.strip()]


def pytest_addoption(parser):
    parser.addoption("--all-packages", action="store_true", help="fail, not skip, where a package is missing")
    parser.addoption(
        "--capability", help="an older compute capability for the GPU to pretend to, such as 7.6"
    )


def pytest_configure(config):
    if config.getoption("--all-packages"):
        pytest.importorskip = lambda name, **_: importlib.import_module(name)
    older_gpu.pretend(config.getoption("--capability"))


@pytest.fixture(params=REQUIRED or discovery.KINDS)
def device(request):
    if not REQUIRED:
        descriptions, reason = discovery.find(request.param)
        if not descriptions:
            pytest.skip(f"no {request.param} device: {reason}")
    with fs.default_device(request.param) as chosen:
        yield chosen


@pytest.fixture
def cuda(device):
    if not device.name.startswith("cuda"):
        pytest.skip("it needs a CUDA device")
    return device
