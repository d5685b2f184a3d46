"""Sharing memory with PyTorch, CuPy and JAX. A test is skipped where its peer is missing."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import fusile as fs

SIZE = 1 << 22
DELAY_CYCLES = 200_000_000


@pytest.fixture
def torch(sharing_device):
    module = pytest.importorskip("torch")
    if sharing_device != "cpu" and not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


@pytest.fixture
def cupy(cuda):
    return pytest.importorskip("cupy")


def interface_of(x):
    """Only the CUDA array interface of `x`."""
    return SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__, owner=x)


def test_torch_shares_both_ways(torch, device):
    tensor = torch.arange(12.0, device=str(device)).reshape(3, 4)
    x = fs.from_dlpack(tensor.T[1:])
    assert x.device == device
    x += 100
    assert tensor[0].tolist() == [0, 101, 102, 103]
    doubled = x * 2
    tensor.zero_()
    assert doubled[:, 0].tolist() == [202, 204, 206] and float(x.sum()) == 0
    torch.from_dlpack(doubled[1]).fill_(7)
    assert doubled[:, 0].tolist() == [202, 7, 206]
    assert torch.from_dlpack(x).data_ptr() == tensor.T[1:].data_ptr()


@pytest.mark.parametrize("name", ["bool", "uint8", "float16", "bfloat16", "complex64"])
def test_torch_dtypes(torch, name):
    x = fs.asarray(np.arange(3).astype(getattr(fs, name)))
    tensor = torch.from_dlpack(x)
    assert tensor.dtype == getattr(torch, name)
    assert tensor.tolist() == x.tolist() == fs.from_dlpack(tensor).tolist()


def test_torch_survives_a_reversed_view(torch):
    assert torch.from_dlpack(fs.arange(3)[::-1]).tolist() == [2, 1, 0]


def test_jax_both_ways(sharing_device):
    jax = pytest.importorskip("jax")
    if sharing_device != "cpu" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    theirs = jax.numpy.from_dlpack(fs.arange(SIZE, dtype=fs.int32) * 2) + 1
    x = fs.from_dlpack(theirs)
    assert x.device == sharing_device
    assert x[-2:].tolist() == [2 * SIZE - 3, 2 * SIZE - 1]


def test_a_producer_on_its_own_stream_is_waited_for(cuda, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(SIZE, device="cuda")
        torch.cuda._sleep(DELAY_CYCLES)
        tensor += 1
        x = fs.asarray(tensor)
    assert np.all(fs.to_numpy(x) == 1)


def test_a_consumer_on_its_own_stream_waits(cuda, torch):
    a = fs.asarray(np.ones((4096, 4096), np.float32))
    with torch.cuda.stream(torch.cuda.Stream()):
        for scale in (1, 2):  # the first round waits for compilers anyway
            assert torch.from_dlpack((a @ a @ a) * scale).min().item() == scale * 4096**2


@pytest.mark.parametrize("own_stream", [False, True])
def test_memory_is_not_reused_under_a_consumer(cuda, torch, own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for _ in range(2):  # nothing is compiled or loaded in the second round
            tensor = torch.from_dlpack(fs.full(SIZE, 1.0))
            torch.cuda._sleep(DELAY_CYCLES)
            total = tensor.sum()
            del tensor
            others = [fs.full(SIZE, 2.0) for _ in range(4)]
            fs.synchronize(others)
            assert total.item() == SIZE


def wait_until_used_is(most):
    deadline = time.monotonic() + 10
    while fs.memory_stats().used > most:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_lent_memory_comes_back(cuda, torch):
    tensor = torch.from_dlpack(fs.ones(SIZE, fs.uint8))
    with_it = fs.memory_stats().used
    del tensor
    wait_until_used_is(with_it - SIZE)


@pytest.mark.parametrize("own_stream", [False, True])
def test_the_end_of_a_loan_does_not_ruin_a_capture(cuda, torch, own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        tensor = torch.from_dlpack(fs.ones(SIZE, fs.uint8))
    graph, count = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph):
        count += 1
        with_it = fs.memory_stats().used
        del tensor
        wait_until_used_is(with_it - SIZE)
        count += 1
    graph.replay()
    assert count.item() == 2


def test_work_in_another_thread_does_not_ruin_a_capture(cuda, torch):
    async def work():
        x = fs.asarray(np.arange(SIZE + 12_345.0), device=cuda)
        return await fs.aio.to_numpy((x * 3).max())

    asyncio.run(work())
    fs.reclaim()
    graph, count = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph), ThreadPoolExecutor() as pool:
        count += 1
        assert pool.submit(asyncio.run, work()).result() == 3 * (SIZE + 12_344)
    graph.replay()
    assert count.item() == 1


@pytest.mark.parametrize("wrap", [lambda x: x, interface_of], ids=["dlpack", "interface"])
def test_cupy_shares_both_ways(cupy, wrap):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        theirs = cupy.arange(SIZE, dtype=cupy.float64)
        x = fs.asarray(wrap(theirs[::-2]), copy=False)
        x += 0.5
        back = cupy.asarray(x) if wrap is interface_of else cupy.from_dlpack(x[::-1])
        assert float(back.min()) == 1.5
        assert theirs[:4].tolist() == [0, 1.5, 2, 3.5]
        back[...] = 0
        stream.synchronize()
    assert float(x.sum()) == 0


def test_the_cuda_interface(cuda):
    x = fs.arange(6, dtype=fs.int32).reshape(2, 3)
    whole, part = x.__cuda_array_interface__, x.T[1:].__cuda_array_interface__
    assert (whole["typestr"], whole["shape"], whole["strides"]) == ("<i4", (2, 3), None)
    assert (part["data"], part["strides"]) == ((whole["data"][0] + 4, False), (4, 12))
    fs.asarray(interface_of(x.T[1:]))[...] = 9
    assert x.tolist() == [[0, 9, 9], [3, 9, 9]]
    assert fs.asarray(interface_of(x[:0])).shape == (0, 3)
