"""Naming, finding and choosing devices."""

import asyncio
import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from runtime_rig import in_thread, run_script

import fusile as fs
from fusile._errors import DeviceError


@pytest.fixture
def icd_text(device):
    """The contents of the .icd files in use."""
    if not device.name.startswith("opencl"):
        pytest.skip("about OpenCL")
    folder = Path(os.environ.get("OCL_ICD_VENDORS", "/etc/OpenCL/vendors"))
    return [path.read_text() for path in sorted(folder.glob("*.icd"))]


def test_a_name_serves_as_its_device(device):
    assert fs.device() is fs.device(device.name) is fs.device(device) is device
    assert fs.device(device.name.partition(":")[0]) is device
    assert device == device.name == str(device) and {device.name: 1}[device] == 1
    assert pickle.loads(pickle.dumps(device)) is device
    assert fs.devices().count(device) == 1


def test_the_default_device_is_inherited_by_tasks_and_not_by_threads(device):
    async def ask():
        return fs.device()

    elsewhere = in_thread(fs.device)
    assert asyncio.run(ask()) is device
    with fs.default_device("cpu"):
        assert fs.device() == "cpu" and in_thread(fs.device) is elsewhere
    assert fs.device() is device


@pytest.mark.parametrize("name", ["cuda:99", "opencl:99", "cpu:1", "tpu", "cuda:", "cuda:-1", ""])
def test_a_missing_device_says_what_was_found(name):
    with pytest.raises(DeviceError, match=rf'(?s)"{name}".*Found: .*cpu'):
        fs.device(name)


def test_a_device_is_not_a_number():
    with pytest.raises(TypeError, match="cuda:0"):
        fs.device(0)


def test_the_environment_chooses_the_default_and_the_threads():
    code = "print(fs.device(), fs.device()._engine.limits.cores)"
    assert run_script(code, FUSILE_DEVICE="cpu", FUSILE_NUM_THREADS=3) == "cpu 3"
    with pytest.raises(AssertionError, match="FUSILE_NUM_THREADS is 'many'"):
        run_script(code, FUSILE_DEVICE="cpu", FUSILE_NUM_THREADS="many")
    with pytest.raises(AssertionError, match='FUSILE_DEVICE: "abacus" is not'):
        run_script(code, FUSILE_DEVICE="abacus")


def test_with_no_gpu_driver_the_error_says_what_to_install(tmp_path):
    code = """
        os.environ.pop("OCL_ICD_FILENAMES", None)
        for name in ("cuda", "opencl"):
            try:
                fs.device(name)
            except RuntimeError as error:
                print(str(error).splitlines()[0])
        print(fs.device(), fs.devices())
    """
    environment = {"OCL_ICD_VENDORS": tmp_path, "CUDA_VISIBLE_DEVICES": "", "FUSILE_DEVICE": ""}
    *errors, rest = run_script(code, **environment).splitlines()
    if "opencl" in rest:
        pytest.skip("pyopencl has a driver inside its own package, which cannot be hidden")
    cuda, opencl = errors
    assert "fusile[cuda]" in cuda or "nvidia-smi" in cuda
    assert "fusile[opencl]" in opencl or "pocl-opencl-icd" in opencl
    assert rest == "cpu [Device('cpu')]"


def test_broken_and_repeated_platforms_are_skipped(icd_text, tmp_path):
    entries = ["libmissing.so", "libm.so.6", "", *icd_text, *icd_text]
    for number, text in enumerate(entries):
        (tmp_path / f"{number}.icd").write_text(text)
    code = "rig = rig_for('opencl'); print(rig.read(rig.full(5)), fs.devices())"
    assert run_script(code, OCL_ICD_VENDORS=tmp_path) == f"5 {fs.devices()}"


def test_a_platform_that_fails_when_asked_is_skipped(icd_text):
    code = """
        import pyopencl as cl

        class Broken:
            def get_devices(self):
                raise cl.RuntimeError("clGetDeviceIDs failed")

        good = cl.get_platforms()
        cl.get_platforms = lambda: [Broken(), *good]
        print(fs.device("opencl"))
    """
    assert run_script(code) == "opencl:0"


@cache
def info():
    return subprocess.run([sys.executable, "-m", "fusile", "info"], capture_output=True, text=True)


def test_info_runs_a_kernel_on_the_device(device):
    sections = info().stdout.split("\n\n")
    assert any(s.startswith(f"{device}: ") and s.endswith("test kernel: ok") for s in sections), info()


def test_info_accounts_for_every_device_and_back_end():
    report = info().stdout
    # A device that the suite does not run on may be broken, and the report then says so.
    assert report.count("test kernel: ok") + report.count("FAILED") == len(fs.devices()), info()
    assert info().returncode == ("FAILED" in report), info()
    for kind in ("cuda", "opencl"):
        assert (f"{kind}: not available" in report) != (f"{kind}:0" in fs.devices())
