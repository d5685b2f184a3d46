"""What the specifications allow a device or a neighbouring library to do. Mocks play the rare devices."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
from runtime_rig import run_script

import fusile as fs
from fusile import _dtypes as dt
from fusile._algorithms.tiled_matmul import TILINGS, simt
from fusile._backends.cuda import discovery
from fusile._compiler import c
from fusile._errors import DeviceError


def driver_with(*capabilities):
    def answer(reference, value):
        reference._obj.value = value
        return 0

    return SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=lambda count: answer(count, len(capabilities)),
        cuDriverGetVersion=lambda version: answer(version, 13000),
        cuDeviceGetName=lambda name, size, index: setattr(name, "value", f"card {index}".encode()),
        cuDeviceGetAttribute=lambda value, which, index: answer(value, capabilities[index][which - 75]),
    )


def test_a_gpu_that_is_too_old_for_the_compiler_is_passed_over(monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver_with((7, 0)))
    with pytest.raises(fs.DeviceError, match=r"card 0 has compute capability 7\.0.*OpenCL"):
        discovery.discover()
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver_with((6, 1), (7, 5)))
    assert [bool(each.problem) for each in discovery.discover()] == [True, False]


def test_the_others_keep_their_numbers_beside_a_gpu_that_is_too_old():
    code = """
        import fusile as fs
        from fusile._backends import discovery
        from fusile._runtime.protocol import DeviceInfo

        cards = [DeviceInfo("old", True, "it is too old"), DeviceInfo("new", True)]
        discovery.findings.update(cuda=discovery.Finding(cards), opencl=discovery.Finding([]))
        print(fs.device(), *fs.devices())
        try:
            fs.device("cuda:0")
        except fs.DeviceError as error:
            print(str(error).splitlines()[0])
    """
    assert run_script(code, FUSILE_DEVICE="").splitlines() == [
        "cuda:1 cuda:1 cpu",
        'there is no device "cuda:0": it is too old',
    ]


def test_another_librarys_context_stays_current(cuda):
    code = """
        import gc
        import fusile as fs
        from cuda.bindings import driver

        driver.cuInit(0)
        theirs = int(driver.cuCtxCreate(None, 0, 0)[1])
        x = fs.asarray(np.eye(64, dtype=np.float32))
        step = fs.jit(lambda x: ((x @ x) @ x + 1).sum(0))
        works = [
            lambda: (x * 2).sum(),
            lambda: fs.linalg.inv(x).sum(),
            lambda: fs.fft.fft(x)[0, 0].real,
            lambda: [float(step(x).sum()) for _ in range(50)][-1],
            lambda: fs.asarray(np.ones(1 << 22)).sum(),
        ]
        for work in works:
            print(float(work()), int(driver.cuCtxGetCurrent()[1]) == theirs)
        del step, works
        gc.collect()
        fs.reclaim()
        print(int(driver.cuCtxGetCurrent()[1]) == theirs)
    """
    lines = run_script(code, FUSILE_DEVICE=cuda).splitlines()
    assert lines == [*(f"{float(value)} True" for value in (128, 64, 1, 65 * 64, 1 << 22)), "True"]


def test_the_driver_says_how_large_a_cluster_can_be(cuda, monkeypatch):
    monkeypatch.setattr("fusile._backends.cuda.backend.AMPLE_MULTIPROCESSORS", 1 << 30)
    engine = cuda._engine
    if engine.limits.cluster == 1:
        pytest.skip("this GPU has no clusters")
    assert engine.backend._largest_cluster() == engine.limits.cluster


@pytest.fixture
def opencl(device):
    if not device.name.startswith("opencl"):
        pytest.skip("about OpenCL")
    return device


def test_a_device_with_no_wide_atomics_sorts_instead(opencl):
    code = """
        import fusile as fs
        from fusile._backends.opencl import backend

        backend.WIDE_ATOMICS.add("an extension that no device has")
        picks = fs.asarray([2, 0, 2])
        with fs.profile() as p:
            for dtype in (fs.int64, fs.float64):
                fs.add.at(total := fs.zeros(3, dtype), picks, fs.asarray([1, 2, 3], dtype))
                print(total.tolist())
            print(fs.bincount(picks, fs.asarray([0.5, 1, 2])).tolist())
        print(any("int64_base_atomics" in launch.source for launch in p.launches))
    """
    assert run_script(code, FUSILE_DEVICE=opencl).splitlines() == [
        *("[2, 0, 4]", "[2.0, 0.0, 4.0]", "[1.0, 0.0, 2.5]", "False")
    ]


def test_kernels_keep_to_the_groups_that_a_driver_allows_them(opencl):
    code = """
        import re
        import fusile as fs
        from fusile._backends.opencl.backend import OpenClToolchain

        OpenClToolchain.group_allowed = lambda *_: 64
        host = np.arange(90_000, dtype=np.int32).reshape(300, 300) % 7
        with fs.profile() as p:
            for f in (lambda x: x + x.T, lambda x: x - x.max(0), lambda x: x @ x, lambda x: x.cumsum(1)):
                np.testing.assert_array_equal(fs.to_numpy(f(fs.asarray(host))), f(host))
        sources = "".join(launch.source for launch in p.launches)
        print(max(map(int, re.findall("reqd_work_group_size.([0-9]+)", sources))))
    """
    assert run_script(code, FUSILE_DEVICE=opencl) == "64"


def test_the_largest_tile_tells_nvidias_assembler_its_share_of_the_registers(opencl):
    from fusile._backends.opencl.backend import with_resident_groups

    def source_of(tiling):
        variant = simt.Variant(dt.float32, dt.float32, dt.int32, tiling, False, False, True)
        return c.translate(simt.build(variant), "opencl")

    large, small = source_of(TILINGS[0]), source_of(TILINGS[1])
    ptx = b"//\n// Generated by NVIDIA NVVM Compiler\n.entry fs_matmul()\n.reqntid 256, 1, 1\n{ ret; }"
    assert b"()\n.minnctapersm 2\n.reqntid 256, 1, 1\n{" in with_resident_groups(ptx, large)
    assert with_resident_groups(ptx, small) == ptx
    assert with_resident_groups(b"archive" + ptx, large) == b"archive" + ptx
    assembly = opencl._engine.backend.toolchain().assembly(large)
    assert (".minnctapersm 2" in assembly) == (".reqntid" in assembly)


def test_atomic_sums_keep_subnormal_numbers(device):
    tiny, least = np.float32(1e-40), np.finfo(np.float32).tiny
    host = np.array([0, tiny, tiny, 2 * least, tiny], np.float32)
    picks, terms = np.array([0, 0, 1, 2, 3, 4]), np.array([tiny, tiny, 0, 1, -1.5 * least, least], np.float32)
    found = fs.asarray(host)
    fs.add.at(found, fs.asarray(picks), fs.asarray(terms))
    np.add.at(host, picks, terms)
    np.testing.assert_array_equal(fs.to_numpy(found), host)
    gradient = fs.grad(lambda x: (x[fs.asarray([1, 1])] * tiny).sum())(found)
    assert gradient.tolist() == [0, float(2 * tiny), 0, 0, 0]


def test_other_threads_run_while_cublas_is_opened():
    pytest.importorskip("cuda.bindings")
    code = """
        from fusile._backends.cuda import blas, driver

        def find(name, find=driver.load_nvidia_dynamic_lib):
            print(find(name).was_already_loaded_from_elsewhere)  # or it would open it, with the GIL held
            driver.load_nvidia_dynamic_lib = find
            return find(name)

        driver.load_nvidia_dynamic_lib = find
        print(blas.version().split(".")[0], "nvmath" in sys.modules)
    """
    assert run_script(code).split() == ["True", "13", "False"]


def test_a_missing_nvidia_library_says_what_to_install(monkeypatch):
    driver = pytest.importorskip("fusile._backends.cuda.driver")
    pathfinder = pytest.importorskip("cuda.pathfinder")

    def find_nothing(name):
        raise pathfinder.DynamicLibNotFoundError(f"no lib{name}")

    monkeypatch.setattr(driver, "load_nvidia_dynamic_lib", find_nothing)
    message = r"cuFFT or its bindings were not found \(no libcufft\).*fusile\[cuda\]"
    with pytest.raises(DeviceError, match=message), driver.loading("cuFFT"):
        pass
