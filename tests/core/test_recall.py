"""A later process finds a kernel by what it is built from, and never finds one that it would not build."""

import math
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import fusile as fs
from fusile import _dtypes as dt
from fusile._algorithms import groups
from fusile._compiler.builder import Builder
from fusile._compiler.op import OPS, Op, OwnOp
from fusile._compiler.ops import table
from fusile._edition import edition
from fusile._fusion import operations, plan, recall
from fusile._fusion.schedules.simt_map import FlatOptions
from fusile._fusion.schedules.simt_reduce import _options
from fusile._runtime.cache import KernelCache

pytestmark = pytest.mark.skipif(edition() is None, reason="the library's files cannot tell its edition")

HOST = np.linspace(-1, 1, 37 * 50, dtype=np.float32).reshape(37, 50)


@pytest.fixture
def process(device, tmp_path, monkeypatch):
    """A block in which the device has only its disk cache. It gives the names of the kernels built."""
    engine, finish = device._engine, Builder.finish
    monkeypatch.setattr(engine, "cache", KernelCache(tmp_path))
    kept = list(plan.plans.values())

    @contextmanager
    def begin():
        built = []
        plan.plans.clear()
        monkeypatch.setattr(plan, "_kernel", lru_cache(plan._kernel.__wrapped__))
        monkeypatch.setattr(groups, "_program", lru_cache(groups._program.__wrapped__))
        monkeypatch.setattr(engine, "builds", {})
        monkeypatch.setattr(Builder, "finish", lambda b: built.append(b.kernel.name) or finish(b))
        yield built

    yield begin
    plan.plans.clear()
    del kept


def run(f, host=HOST):
    x = fs.asarray(host)
    with fs.profile() as p:
        result = fs.to_numpy(f(fs, x))
    assert np.allclose(result, f(np, host), atol=1e-4)
    return p


def slope(xp, x):
    return fs.grad(lambda x: fs.tanh(x).sum())(x) if xp is fs else 1 - np.tanh(x) ** 2


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x: xp.tanh(x[1:, 2:]) * 3 + x[:-1, :-2],
        lambda xp, x: x - x.max(axis=1, keepdims=True),
        lambda xp, x: (x.astype(xp.int32) + 1).sum(axis=0),
        lambda xp, x: xp.roll(x, 9, axis=1),
        lambda xp, x: xp.cumsum(x, axis=1),
        slope,
    ],
)
def test_a_later_process_builds_nothing(process, f):
    with process() as built:
        first = run(f)
        assert built and first.compiles
    with process() as built:
        later = run(f)
        assert [x.source for x in later.launches] == [x.source for x in first.launches]
        assert [x.name for x in later.launches] == [x.name for x in first.launches]
        assert built == later.compiles == []


def test_a_recalled_kernel_serves_other_sizes_and_constants(process):
    with process():
        run(lambda xp, x: x[1:, 2:] * 3)
    with process() as built:
        run(lambda xp, x: x[2:, 4:] * 5, np.tile(HOST, (2, 3)))
        assert built == []


def test_a_recalled_kernel_is_built_for_whoever_asks(process, device):
    with process():
        run(lambda xp, x: x * x)
    with process() as built:
        (launch,) = run(lambda xp, x: x * x).launches
        program = launch._program
        assert program.kernel is program.kernel and built == ["multiply"]
        assert device._engine.backend.toolchain().translate(program.kernel) == launch.source


def test_another_toolchain_makes_its_own_source(process, device, monkeypatch):
    with process():
        run(lambda xp, x: x * x)
    monkeypatch.setattr(device._engine.backend.toolchain(), "identity", lambda: "another")
    with process() as built:
        assert len(run(lambda xp, x: x * x).compiles) == 1 and built == ["multiply"]


@pytest.mark.parametrize("lost", [0, 1])
def test_either_entry_of_a_kernel_can_be_lost(process, device, lost):
    with process():
        (launch,) = run(lambda xp, x: x * x).launches
    entries = sorted(
        device._engine.cache.folder.iterdir(), key=lambda x: x.name == launch._program.build._key
    )
    entries[lost].write_bytes(entries[lost].read_bytes()[:-1])
    with process() as built:
        assert (len(run(lambda xp, x: x * x).compiles), len(built)) == (lost, 1 - lost)
    with process() as built:
        assert run(lambda xp, x: x * x).compiles == built == []


def test_a_users_function_is_built_in_every_process(process):
    for factor in (2, 3):

        @fs.elementwise
        def scaled(x):
            return factor * x  # noqa: B023

        with process():
            assert np.array_equal(fs.to_numpy(scaled(fs.asarray(HOST)) + 1), factor * HOST + 1)


def test_a_kernel_that_can_fault_still_does(process):
    for _ in range(2):
        with process(), pytest.raises(ValueError, match="negative"):
            fs.to_numpy(fs.asarray([2, 3]) ** fs.asarray([1, -1]))


def test_things_that_build_other_kernels_are_spelled_apart():
    things = [
        *[0, 1, True, False, None, 0.0, -0.0, 1.0, math.nan, -math.nan, "1", "float32", (), (1,), ((1,),)],
        *[(1, 2, 4), FlatOptions(1, 2, 4), operations.SUM, operations.DOT, *dt.ALL, _options, groups.launch],
        *[partial(_options, 1), partial(_options, 1, 2), partial(_options, a=1), partial(_options, ("a", 1))],
        *[operations.cast(dtype) for dtype in dt.ALL],
        *[op.resolve((dtype, dtype)) for op in (table.add, table.less) for dtype in dt.FLOATS],
    ]
    assert len({repr(recall._spelled(thing)) for thing in things}) == len(things)


class Options(NamedTuple):
    width: int


def test_what_is_not_the_librarys_has_no_spelling(monkeypatch):
    monkeypatch.setitem(OPS, "add", table.add)
    impostor = Op("add", 2, table.add._typing, np.add, {"f": table.subtract.code["f"]})
    closure, anonymous = table.sin.code["f"], table.subtract.slopes[1].formula
    unnamed = operations.Reducer("sum", "add", 0)
    for thing in (
        Options(4),
        OwnOp("roll", 4, run),
        impostor.resolve((dt.float32,) * 2),
        closure,
        anonymous,
        unnamed,
    ):
        with pytest.raises(recall._Foreign):
            recall._spelled((1, thing))


@pytest.fixture
def library(tmp_path):
    """Runs code on a copy of the library, which the code may `edit`, and gives what it printed."""
    shutil.copytree(Path(fs.__file__).parent, tmp_path / "fusile", ignore=shutil.ignore_patterns("*.pyc"))
    start = """
        from pathlib import Path

        def edit(name, old, new):
            path = Path("fusile", name)
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new))

        def swap_subtraction():
            edit("_compiler/ops/table.py", '{"iuf": IrCode("sub")', '{"iuf": IrCode("add")')

        def difference():
            print(float((fs.full(5000, 5.0) - fs.arange(5000.0))[3:4].sum()))
        """

    def run(code):
        environment = {"FUSILE_CACHE_DIR": str(tmp_path), "FUSILE_DEVICE": "cpu", "PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-B", "-c", textwrap.dedent(start) + code]
        return subprocess.check_output(command, env=os.environ | environment, cwd=tmp_path, text=True).split()

    return run


def test_an_edit_of_the_library_takes_effect_in_the_next_process(library):
    assert library("import fusile as fs; difference()") == ["2.0"]
    assert library("import fusile as fs; swap_subtraction(); difference()") == ["2.0"]
    assert library("import fusile as fs; difference()") == ["8.0"]


@pytest.mark.parametrize("load", ["import fusile._compiler.c", "importlib.reload(fs._integers)"])
def test_code_that_is_loaded_after_an_edit_is_of_no_edition(library, load):
    code = f"""
import importlib, fusile as fs
from fusile._edition import edition
before = edition()
for name in ("_compiler/c.py", "_integers.py"):
    edit(name, "def ", "def ")
print(before is not None, edition() == before)
{load}
print(edition())
"""
    assert library(code) == ["True", "True", "None"]
