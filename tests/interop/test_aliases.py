"""Two arrays on the same foreign memory behave like two views of one array."""

import sys
import threading

import numpy as np
import pytest

import fusile as fs
from fusile._numpy import indexing


class Foreign:
    """Hides that an array is Fusile's."""

    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


@pytest.fixture(params=["two imports", "our own export"])
def aliases(request, device):
    if device.name.startswith("opencl"):
        pytest.skip("OpenCL memory cannot be shared")
    x = fs.arange(4096, dtype=fs.int32)
    return x if request.param == "our own export" else fs.from_dlpack(Foreign(x)), fs.from_dlpack(Foreign(x))


def test_a_shifted_assignment_reads_the_old_contents(aliases):
    a, b = aliases
    a[1:] = b[:-1]
    assert b.tolist() == [0, *range(4095)]


def test_a_repeated_scatter_reads_the_old_contents(aliases):
    a, b = aliases
    indexing._put_by_recipe(a, (fs.arange(4096)[::-1],), b, 0)  # as `a[places] = b` does on a GPU
    assert b.tolist() == list(range(4096))[::-1]


def test_may_share_memory_compares_addresses(aliases):
    a, b = aliases
    assert fs.may_share_memory(a[:9], b[8:]) and not fs.may_share_memory(a[:8], b[8:])
    assert fs.may_share_memory(a[5:6], fs.from_dlpack(Foreign(b[5:])))
    assert not fs.may_share_memory(a, fs.from_dlpack(Foreign(a.copy())))


def test_a_kernel_sees_its_own_store_through_the_other_array(aliases):
    @fs.kernel
    def store_and_load(a, b, out):
        before = b[0]
        a[0] = 7
        out[0] = b[0] - before

    out = fs.zeros(1, fs.int32)
    store_and_load(*aliases, out, size=1)
    assert out.tolist() == [7]


@pytest.mark.filterwarnings("ignore:fs.jit")
def test_a_jitted_function_gives_what_it_gives_on_views(aliases):
    def step(a, b):
        before = b * 2
        a[1:] = b[:-1] + 1
        return before + b

    jitted, host = fs.jit(step), np.arange(4096, dtype=np.int32)
    jitted(*[fs.from_dlpack(Foreign(x.copy())) for x in aliases])  # a recording for arrays that are apart
    for _ in range(3):
        np.testing.assert_array_equal(fs.to_numpy(jitted(*aliases)), step(host, host))
    np.testing.assert_array_equal(fs.to_numpy(aliases[1]), host)


def test_threads_that_add_through_either_lose_nothing(aliases):
    def add(x):
        for _ in range(100):
            x += 1

    threads = [threading.Thread(target=add, args=(x,)) for x in aliases * 2]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    sys.setswitchinterval(interval)
    np.testing.assert_array_equal(fs.to_numpy(aliases[0]), np.arange(4096) + 400)
