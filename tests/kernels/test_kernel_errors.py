"""Mistakes in users' code: found when it is compiled, when it is launched, or on the device."""

import asyncio
import math
import re
import runpy
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from thinning import is_pocl

import fusile as fs
from fusile import simt

#: The body of a kernel, with `#!` on the line that the error must mark, and what it must say.
MISTAKES = [
    ("y = [i, i]  #!", "a list is not supported.*Use a tuple"),
    ("y = sum(k for k in (1, 2))  #!", "comprehension.*for loop"),
    ("try:  #!\n    pass\nfinally:\n    pass", "try is not supported"),
    ("g = lambda v: v  #!", "nested definition"),
    ("a[i] = a[i] & 1  #!", "bitwise_and: not defined for float64"),
    ("a[i / 2] = 0  #!", "index must be an integer.*//"),
    ("a[i, i] = 0  #!", "2 indices are too many for a 1-d array"),
    ("a[i] = a + 1  #!", "expected a number, not a 1-d array"),
    ("a[i] = a.sum()  #!", "no attribute `sum`"),
    ("a[i] = fs.sum(a)  #!", "works on whole arrays"),
    ("a[i] = 1j  #!", r"complex number cannot become a real one"),
    ("a[i] = np.int8(i) + 300  #!", "300 out of bounds for int8"),
    ("a[i] = math.sin(i, i)  #!", "sin takes 1"),
    ("a[i] = math.hypot((1, 2))  #!", "math.hypot cannot be called like this"),
    ("a[i] = len(str(i))  #!", "str cannot be called"),
    ("a[i] = (a[0] > 0) + (a[1] > 0)  #!", r"Write int\(a\) \+ int\(b\) to count"),
    ("a[i] = i // 2**64  #!", "18446744073709551616 is too large here"),
    ("a[i] = nowhere  #!", "`nowhere` is not defined"),
    ("x, y = a.shape  #!", "cannot unpack a tuple of 1 into 2"),
    ("f(a)  #!", "f calls itself"),
    ("if i:\n    y = 1\na[i] = y  #!", "`y` may be unset"),
    ("for k in range(i):\n    y = k\na[i] = y  #!", "`y` may be unset"),
    ("for k in range(3):\n    a[i] = y  #!\n    y = k", "`y` may be unset"),
    ("y = 1\nif i:\n    y = (1, 2)\na[i] = y  #!", "`y` is a tuple of 2 on one path and a number"),
    ("s = simt.shared(i + 1, 'f4')  #!", "shape of a shared array must be known"),
    ("s = simt.shared(1 << 24, 'f4')  #!\ns[i] = 0", "bytes of shared memory"),
    ("s = simt.local(4, 'f4')\nsimt.atomic_add(s, 0, 1)  #!", "needs no atomics"),
    ("simt.atomic_or(a, 0, 1)  #!", "integers, not of float64"),
    ("if i < 2:\n    simt.barrier()  #!", r"only some work-items.*`if i < 2:`"),
    ("if a[i] > 0:\n    return\nsimt.barrier()  #!", r"only some work-items.*`if a\[i\] > 0:`"),
    ("for k in range(i):\n    simt.barrier()  #!", "only some work-items"),
    ("for k in range(4):\n    simt.barrier()  #!\n    if k == i:\n        break", "`if k == i:`"),
    ("n = 1\nif i:\n    n = 2\nwhile n:\n    simt.barrier()  #!\n    n -= 1", "only some work-items"),
    ("if simt.atomic_add(a, 0, 1):\n    simt.barrier()  #!", "only some work-items"),
]


@pytest.mark.parametrize(("body", "message"), MISTAKES)
def test_a_mistake_is_a_short_error_at_its_line(tmp_path, body, message):
    text = "def f(a):\n" + textwrap.indent(f"i = simt.global_id()\n{body}\n", "    ")
    (path := tmp_path / "mistake.py").write_text(text)
    function = runpy.run_path(str(path), {"fs": fs, "simt": simt, "np": np, "math": math})["f"]
    with pytest.raises(fs.CompileError, match=message) as caught:
        fs.kernel(function)(fs.zeros(4), size=4, group=4)
    lineno, line = next(pair for pair in enumerate(text.splitlines(), 1) if "#!" in pair[1])
    _, place, shown, marks = str(caught.value).splitlines()
    assert f'"{path}", line {lineno}' in place and shown.strip() == line.strip() and set(marks) == {" ", "^"}


def test_mistakes_in_what_is_returned():
    def sometimes(v):
        if v > 0:
            return v

    with pytest.raises(fs.CompileError, match=r"what sometimes returns is a number.*None on another"):
        fs.elementwise(sometimes)(fs.ones(2))
    with pytest.raises(fs.CompileError, match=r"cannot return a number.*Write it to an array"):
        fs.kernel(lambda a: a[0])(fs.ones(2), size=1)
    with pytest.raises(fs.CompileError, match="no meaning in an elementwise function"):
        fs.elementwise(lambda v: simt.global_id())(fs.ones(2))


def test_missing_source_and_misuse():
    with pytest.raises(fs.CompileError, match=r"source of <lambda>.*cannot be found.*in a file"):
        fs.elementwise(eval("lambda v: v"))(1.0)
    with pytest.raises(TypeError, match=r"<lambda>\(v\): too many"):
        fs.elementwise(lambda v: v)(1.0, 2.0)
    with pytest.raises(fs.KernelArgumentError, match=r"argument 2 \(k\) is of type NoneType"):
        fs.elementwise(lambda v, k: v * k)(1.0, None)
    with pytest.raises(RuntimeError, match="only be called in a kernel"):
        simt.barrier()


@pytest.mark.parametrize(
    ("size", "group", "message"),
    [
        (8, None, "barrier needs the size of the group"),
        (10, 4, r"multiple of group \(4,\). Launch \(12,\)"),
        (1 << 20, 1 << 20, "too large"),
        (8, 0, "at least 1"),
        (-1, 1, "at least 0"),
        (8, (2, 2), "more axes"),
        ((1, 1, 1, 1), 1, "one to three"),
    ],
)
def test_an_impossible_launch(size, group, message):
    with pytest.raises(fs.CompileError, match=message) as caught:
        fs.kernel(lambda: simt.barrier())(size=size, group=group)
    assert isinstance(caught.value, ValueError) and __file__ in str(caught.value)


# On the device


@fs.kernel
def take(source, indices, out):
    i = simt.global_id()
    out[i] = source[1, indices[i]]


def test_a_bad_index_names_everything_and_spoils_only_the_outputs(device):
    source, out = fs.arange(6).reshape(2, 3), fs.zeros(4, dtype=fs.int64)
    take(source, fs.asarray([0, -3, -(2**32), 2]), out, size=4)
    message = "index (1, -4294967296) is out of bounds for source of shape (2, 3), in work-item 2"
    for spoiled in (out, out + 1):
        with pytest.raises(fs.KernelError, match=re.escape(message)) as caught:
            np.asarray(spoiled)
    error = caught.value
    assert isinstance(error, IndexError) and "out[i] = source[1, indices[i]]" in str(error)
    assert (error.filename, error.lineno) == (__file__, take.__wrapped__.__code__.co_firstlineno + 3)

    assert_array_equal(np.asarray(out), [3, 3, 0, 5])  # it was written in place

    take(source, fs.asarray([0, 1, 2, -1]), spoiled, size=3)
    with pytest.raises(IndexError):
        np.asarray(spoiled)
    take(source, fs.asarray([0, 1, 2, -1]), spoiled, size=4)
    assert_array_equal(np.asarray(spoiled), [3, 4, 5, 5])


def test_a_check_that_was_left_out_returns_when_it_is_needed(device):
    @fs.kernel
    def shift(x, n, out):
        i = simt.global_id()
        if i < n - 1:
            out[i] = x[i + 1]

    x, out = fs.arange(8), fs.zeros(8, dtype=fs.int64)
    for arguments in [(x, 9, out), (x[1:], 8, out), (x, 8, out[:6])]:
        with fs.profile() as p:
            shift(x, 8, fs.zeros(8, dtype=fs.int64), size=8)
            fs.synchronize()
        assert "fault" not in p.launches[-1].source
        shift(*arguments, size=8)
        with pytest.raises(IndexError):
            fs.synchronize()


def test_a_faulting_item_goes_on_harmlessly(device, capfd):
    @fs.kernel
    def search(x):
        print("loaded", x[4])
        x[4] = i = 0
        while x[i] != 99:
            i += 1

    search(fs.full(8, 7)[:4], size=1)
    with pytest.raises(IndexError, match="index 4"):
        fs.synchronize()
    assert capfd.readouterr().out == "loaded 0\n"


def test_assert_and_raise(device):
    @fs.kernel(bounds_check=False)
    def checked(x):
        value = x[simt.global_id(1), simt.global_id(0)]
        assert value >= 0, f"{value} is negative"
        if value > 1:
            raise OverflowError('over 100% "full"')

    checked(fs.asarray([[0, 0, -0.25]], dtype="f4"), size=(3, 1))
    with pytest.raises(fs.KernelError, match=r"AssertionError: -0.25 is negative, in work-item \(2, 0\)"):
        fs.synchronize()
    checked(fs.asarray([[0], [2]], dtype="f4"), size=(1, 2))
    with pytest.raises(fs.KernelError, match='OverflowError: over 100% "full"') as caught:
        fs.synchronize()
    assert not isinstance(caught.value, IndexError)
    fs.synchronize()


@pytest.mark.parametrize("mistake", range(4))
def test_a_fault_in_one_item_leaves_no_barrier_waiting(device, mistake):
    @fs.kernel
    def cooperate(x, mistake):
        me, tile = simt.local_id(), simt.shared(8, fs.int64)
        slot = me + (1 << 28) * (me == 3 and mistake == 0)
        if slot >= 8:
            raise ValueError
        tile[slot] = k = 0
        while me == 5 and mistake == 1 and x[k] != 99:
            k += 1
        rounds = 1
        while rounds < x.size:
            rounds *= 2
        while rounds > 0 or mistake == 2:
            simt.barrier()
            rounds -= 1 + x[-rounds] * 0
        for k in range(1 << 40 if mistake == 3 else 0):
            x[me] = x[me + k]

    cooperate(fs.arange(8), mistake, size=16, group=8)
    with pytest.raises(fs.KernelError, match="out of bounds" if mistake else "ValueError, in work-item"):
        fs.synchronize()


def test_other_tasks_do_not_see_a_fault(device):
    async def task(index):
        take(fs.ones((2, 3)), fs.asarray([index]), out := fs.zeros(1), size=1)
        await asyncio.sleep(0)
        return await fs.aio.to_numpy(out)

    async def main():
        return await asyncio.gather(task(3), task(0), return_exceptions=True)

    bad, good = asyncio.run(main())
    assert isinstance(bad, IndexError) and good == [1]


def test_a_kernel_with_hundreds_of_checks_is_right_and_names_the_first_that_fails(device, tmp_path):
    count = 20 if is_pocl(device) else 260  # past where the other compilers are spared work
    head = ["import math, fusile as fs", "@fs.kernel", "def window(out, x, starts):"]
    body = ["i = fs.simt.global_id()", "start, total = starts[i], 0.0"]
    body += [f"total += x[start + {k}]" for k in range(count)] + ["out[i] = math.sin(total)"]
    (path := tmp_path / "window.py").write_text("\n".join([*head, *[f"    {line}" for line in body]]))
    window, out, x = runpy.run_path(str(path))["window"], fs.zeros(3), fs.arange(300)
    window(out, x, fs.asarray([0, 7, -300]), size=3)
    np.testing.assert_allclose(out, [math.sin(sum(range(k, k + count))) for k in (0, 7, 0)], atol=1e-6)
    with pytest.raises(IndexError, match=r"(?s)index 300 is out of bounds .* work-item 1.*start \+ 10\]"):
        window(out, x, fs.asarray([0, 290, 0]), size=3)
        fs.synchronize(out)
