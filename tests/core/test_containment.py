"""A fault costs its own result: not the arrays that were written, other results, or other tasks."""

import asyncio
import sys
import threading

import numpy as np
import pytest

import fusile as fs
from fusile import simt


def bad():
    return fs.asarray([1, 99])


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


@fs.kernel
def put_seven(table, indices):
    table[indices[simt.global_id()]] = 7


WRITES = {
    "number": ("table[bad()] = 7", [0, 7, 2, 3]),
    "values": ("table[bad()] = fs.asarray([7.0, 8.0], fs.float32)", [0, 7, 2, 3]),
    "at": ("fs.add.at(table, bad(), 6)", [0, 7, 2, 3]),
    "augmented": ("table[bad()] += 6", [0, 7, 2, 3]),
    "kernel": ("put_seven(table, bad(), size=2)", [0, 7, 2, 3]),
    "inherited": ("table -= fs.ones(4, fs.float32)[bad()].sum() * 0", [0, 1, 2, 3]),
}


@pytest.mark.parametrize("wait", [lambda table: fs.synchronize(), fs.to_numpy], ids=["stream", "array"])
@pytest.mark.parametrize("name", WRITES)
def test_an_array_that_was_written_can_be_read_once_the_error_is_raised(device, name, wait):
    line, expected = WRITES[name]
    table = fs.asarray(np.arange(4, dtype=np.float32))
    exec(line, globals(), {"table": table})
    with pytest.raises(IndexError, match="99"):
        wait(table)
    assert table.tolist() == expected


@pytest.mark.parametrize("name", ["number", "values", "at"])
def test_other_threads_do_not_see_a_dropped_write(device, name):
    line, expected = WRITES[name]
    table = fs.asarray(np.arange(4, dtype=np.float32))
    exec(line, globals(), {"table": table})
    assert in_thread(table.tolist) == expected
    with pytest.raises(IndexError):
        fs.synchronize()


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x[bad()] + 1,
        lambda x: fs.concat([x[bad()], x]),
        lambda x: fs.pad(x[bad()], 1),
        lambda x: fs.grad(lambda x: x[bad()].sum() + x[1:].sum())(x),
    ],
    ids=["sum", "concat", "pad", "grad"],
)
def test_a_result_stays_spoiled(device, compute):
    result = compute(fs.arange(4, dtype=fs.float32))
    for _ in range(2):
        with pytest.raises(IndexError):
            result.tolist()
    result[0] = 1
    for _ in range(2):
        with pytest.raises(IndexError):
            result.tolist()


def test_only_writes_before_the_error_are_forgiven(device):
    total, spoiled = fs.zeros(2, fs.float32), fs.arange(4, dtype=fs.float32)[bad()]
    fs.eval(spoiled)
    for _ in range(2):
        total += spoiled
        derived = total * 2
        with pytest.raises(IndexError):
            total.tolist()
        total.tolist()
        with pytest.raises(IndexError):
            derived.tolist()


def test_results_that_run_together_fail_apart(device):
    table = fs.asarray(np.arange(4, dtype=np.float32))
    results = [table[bad()], table[fs.asarray([2, 3])], table[[1, 2]]]
    with pytest.raises(IndexError):
        fs.synchronize(results)
    assert [result.tolist() for result in results[1:]] == [[2, 3], [1, 2]]


def test_a_task_that_writes_does_not_get_the_fault_of_one_that_reads(device):
    table = fs.asarray(np.arange(4, dtype=np.float32))

    async def look_up(indices):
        rows = table[fs.asarray(indices)]
        await asyncio.sleep(0)
        return (await fs.aio.to_numpy(rows)).tolist()

    async def update():
        table[...] += 1
        return (await fs.aio.to_numpy(table)).tolist()

    async def main():
        return await asyncio.gather(look_up([0, 99]), look_up([0, 1]), update(), return_exceptions=True)

    failed, *others = asyncio.run(main())
    assert isinstance(failed, IndexError) and others == [[0, 1], [1, 2, 3, 4]]


def test_a_task_that_writes_does_not_get_the_fault_of_a_negative_power(device):
    exponents = fs.asarray([1, -1])

    async def power():
        result = exponents**exponents
        await asyncio.sleep(0)
        return await fs.aio.to_numpy(result)

    async def update():
        exponents[...] = 2
        return (await fs.aio.to_numpy(exponents)).tolist()

    async def main():
        return await asyncio.gather(power(), update(), return_exceptions=True)

    failed, written = asyncio.run(main())
    assert isinstance(failed, ValueError) and written == [2, 2]


def test_an_expression_that_is_too_large_does_not_block_writes(device):
    count = 1 << 20
    a = fs.asarray(np.ones(count, np.float32))
    pairs, doubled = a[:, None] + a, a * 2
    corner = pairs[:2, :2].sum()
    a *= 3
    assert (float(a[0]), float(doubled[0]), float(corner)) == (3, 2, 8)
    for use in (lambda: fs.eval(pairs), lambda: float(pairs[0, 0]), lambda: a.__iadd__(pairs[0])):
        with pytest.raises(fs.OutOfMemoryError):
            use()
    assert float(a[0]) == 3


UPDATES = {
    "operator": lambda x: x.__iadd__(1),
    "slice": lambda x: x.__setitem__(slice(None), x[:].__iadd__(1)),
    "out": lambda x: fs.add(x, 1, out=x),
    "clip": lambda x: fs.clip(x.__iadd__(1), 0, 9999, out=x),
    "round": lambda x: fs.round(x.__iadd__(1), out=x),
    "sort": lambda x: x.__iadd__(1).sort(),
    "scan": lambda x: fs.cumsum(x.__iadd__(1)[None], 0, out=x[None]),
    "matmul": lambda x: fs.matmul(x.__iadd__(1), np.eye(4, dtype=x.dtype), out=x),
    "mask": lambda x: (x.__iadd__(1), x.__setitem__(x < 0, 0)),
}


@pytest.mark.parametrize("name", UPDATES)
def test_threads_that_update_one_array_lose_nothing(device, name, switching_often):
    total = fs.zeros(4, fs.int32)
    threads = [threading.Thread(target=lambda: [UPDATES[name](total) for _ in range(200)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total.tolist() == [800] * 4


@pytest.fixture
def switching_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_a_model_that_a_bad_step_has_updated_can_be_saved(device, tmp_path):
    @fs.jit
    def step(model, tokens):
        model.weight -= fs.grad(lambda m: m(tokens).sum())(model).weight

    model = fs.nn.Embedding(4, 2, rng=0)
    before = fs.to_numpy(model.weight)
    for _ in range(3):
        with pytest.raises(IndexError):
            step(model, bad())
            fs.synchronize()
    fs.nn.save(tmp_path / "model.safetensors", model)
    saved = fs.to_numpy(fs.nn.load(tmp_path / "model.safetensors", like=model).weight)
    np.testing.assert_allclose(saved, before - [[0], [3], [0], [0]], atol=1e-5)
