"""DLPack with NumPy, which is always there. Other peers are in test_exchange.py."""

import ctypes
import gc
import subprocess
import sys
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusile as fs
from fusile import _dtypes

VIEWS = [np.s_[...], np.s_[1:], np.s_[::-1, 1::2], np.s_[1, 2, ...], np.s_[:0], np.s_[None, :, 3]]


class Through:
    """Hides a Fusile array's type, and exports it with these arguments."""

    def __init__(self, x, **arguments):
        self.__dlpack__ = lambda **given: x.__dlpack__(**{**given, **arguments})
        self.__dlpack_device__ = x.__dlpack_device__


def contents_of(capsule, name):
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


def producer_of(capsule):
    return SimpleNamespace(__dlpack__=lambda **arguments: capsule, __dlpack_device__=lambda: (1, 0))


@pytest.mark.parametrize("index", VIEWS)
def test_imports_share_memory(index):
    host = np.arange(35, dtype=np.float32).reshape(5, 7)
    expected = host.copy()
    x = fs.from_dlpack(host[index], copy=False)
    assert x.device == "cpu"
    x *= 2
    expected[index] *= 2
    assert_array_equal(host, expected)
    host += 1
    assert_array_equal(fs.to_numpy(x), host[index], strict=True)


@pytest.mark.parametrize("index", VIEWS)
def test_exports_share_memory(index):
    x = fs.arange(35.0, device="cpu").reshape(5, 7)
    earlier = x + 0
    host = np.from_dlpack(x[index], copy=False)
    host[...] = -1
    expected = np.arange(35.0).reshape(5, 7)
    assert_array_equal(fs.to_numpy(earlier), expected)
    expected[index] = -1
    assert_array_equal(fs.to_numpy(x), expected)


@pytest.mark.parametrize("dtype", _dtypes.ALL)
@pytest.mark.parametrize("max_version", [None, (1, 3)])
def test_every_dtype_in_both_versions(sharing_device, dtype, max_version):
    host = np.arange(6).astype(dtype)
    found = fs.to_numpy(fs.from_dlpack(Through(fs.asarray(host), max_version=max_version)))
    assert (found.dtype, found.tobytes()) == (host.dtype, host.tobytes())


def test_shared_memory_is_read_at_its_line():
    host = np.ones(1 << 20, np.float32)
    x = fs.from_dlpack(host)
    square = x.reshape(1024, 1024)
    results = [x * 3, x.sum(), square @ square, fs.fft.rfft(x)]
    host[:] = 0
    assert [complex(y.ravel()[0]) for y in results] == [3, 1 << 20, 1024, 1 << 20]


def test_two_names_for_the_same_memory(sharing_device):
    size = 1 << 20
    x = fs.arange(size)
    first, second = (fs.from_dlpack(Through(x)) for _ in range(2))
    before = second + 0
    with fs.Stream():
        first += 1
    first[...] = second[::-1]
    assert_array_equal(fs.to_numpy(before), np.arange(size))
    assert_array_equal(fs.to_numpy(x), np.arange(size, 0, -1))


def test_read_only_goes_both_ways():
    host = np.arange(3.0)
    host.flags.writeable = False
    x = fs.from_dlpack(host)
    with pytest.raises(ValueError, match="read-only"):
        x[1:] += 1
    assert not np.from_dlpack(x).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        x.__dlpack__(copy=False)
    fs.from_dlpack(Through(x, max_version=None))[...] = 9
    assert host.tolist() == [0, 1, 2]


def test_overlapping_imports_cannot_be_written():
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(5.0), 3, writeable=True)
    x = fs.from_dlpack(windows)
    assert_array_equal(fs.to_numpy(x), windows)
    with pytest.raises(ValueError, match="share memory"):
        x += 1


def test_misaligned_memory_is_copied():
    host = np.zeros(9)
    odd = host[1:] if host.ctypes.data % 16 == 0 else host[:-1]
    odd[:] = range(8)
    assert fs.from_dlpack(odd.view(complex)[::-1]).tolist() == [6 + 7j, 4 + 5j, 2 + 3j, 1j]
    with pytest.raises(BufferError, match="multiple of 16"):
        fs.from_dlpack(odd.view(complex), copy=False)


def test_copies(device):
    host = np.arange(3.0)
    x = fs.from_dlpack(host, device=device, copy=True)
    back = np.from_dlpack(x, device="cpu", copy=True)
    host[0] = back[1] = 9
    assert (x.device, x.tolist(), back.tolist()) == (device, [0, 1, 2], [0, 9, 2])
    if device != "cpu":
        with pytest.raises(BufferError, match="needs a copy"):
            np.from_dlpack(x, device="cpu", copy=False)
        with pytest.raises(BufferError, match="needs a copy"):
            fs.from_dlpack(host, device=device, copy=False)


def test_bad_requests(device):
    x = fs.ones(2)
    with pytest.raises(BufferError if str(device).startswith("opencl") else ValueError):
        x.__dlpack__(stream=0)
    with pytest.raises(AttributeError, match="asarray"):
        fs.from_dlpack([1.0])
    with pytest.raises(TypeError, match="gradient"):
        fs.grad(lambda x: x.__dlpack__())(x)
    assert hasattr(x, "__cuda_array_interface__") == str(device).startswith("cuda")


def test_a_capsule_serves_once():
    producer = producer_of(np.ones(2).__dlpack__())
    assert fs.from_dlpack(producer).tolist() == [1, 1]
    with pytest.raises(BufferError, match="unused"):
        fs.from_dlpack(producer)


def test_a_negative_stride_as_cupy_writes_it():
    capsule = np.arange(6.0)[::-2].__dlpack__()
    strides = ctypes.c_void_p.from_address(contents_of(capsule, b"dltensor") + 32).value
    ctypes.c_int64.from_address(strides).value = (2**64 - 16) // 8
    assert fs.from_dlpack(producer_of(capsule)).tolist() == [5, 3, 1]


def test_a_fault_is_not_exported(sharing_device):
    with pytest.raises(IndexError):
        fs.ones(3)[fs.asarray([5])].__dlpack__()


def test_each_side_keeps_the_other_alive_and_then_lets_go():
    host = np.ones(4)
    x, producer = fs.from_dlpack(host), weakref.ref(host)
    consumer, unused, exported = np.from_dlpack(x), x.__dlpack__(), weakref.ref(x)
    del host, x, unused
    fs.synchronize()
    assert producer() is not None and consumer.sum() == 4
    del consumer
    gc.collect()
    fs.reclaim()
    assert exported() is None and producer() is None


def test_a_deleter_on_a_foreign_thread():
    x = fs.ones(4, device="cpu")
    capsule, exported = x.__dlpack__(max_version=(1, 0)), weakref.ref(x)
    managed = contents_of(capsule, b"dltensor_versioned")
    ctypes.pythonapi.PyCapsule_SetDestructor(ctypes.py_object(capsule), None)
    del x
    libc, thread, deleter = ctypes.CDLL(None), ctypes.c_ulong(), ctypes.c_void_p.from_address(managed + 16)
    assert libc.pthread_create(ctypes.byref(thread), None, deleter, ctypes.c_void_p(managed)) == 0
    libc.pthread_join(thread, None)
    time.sleep(0.01)
    assert exported() is None


def test_exiting_with_memory_on_loan():
    program = "import numpy as np, fusile as fs; a = np.from_dlpack(fs.from_dlpack(np.ones(3)) + 1)"
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (finished.returncode, finished.stderr) == (0, "")
