"""Whatever is wrong with the disk cache costs a compile and nothing more."""

import os
import stat

import pytest
from runtime_rig import add_kernel, finish_script, start_script

from fusile import _runtime as rt
from fusile._runtime.cache import KernelCache


@pytest.fixture
def cache(rig, tmp_path, monkeypatch):
    cache = KernelCache(tmp_path / "cache")
    monkeypatch.setattr(rig.engine, "cache", cache)
    return cache


@pytest.fixture
def compiles(rig):
    """Runs a kernel as a new process would, and counts its compiles."""

    def count():
        with rt.profile() as p:
            program = rig.engine.program(add_kernel("cached_add"))
            assert rig.read(rig.add(rig.full(1), 1, program=program)) == 2
        del rig.engine.builds[program.build._key]
        return len(p.compiles)

    return count


def test_a_damaged_entry_is_compiled_again_and_repaired(cache, compiles):
    assert [compiles(), compiles()] == [1, 0]
    (entry,) = cache.folder.iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-1] + bytes([whole[-1] ^ 1])):
        entry.write_bytes(damaged)
        assert [compiles(), compiles()] == [1, 0]


def test_a_binary_that_the_driver_refuses_is_compiled_again(cache, compiles):
    compiles()
    (entry,) = cache.folder.iterdir()
    cache.write(entry.name, b"left by another version of the driver\0")
    assert [compiles(), compiles()] == [1, 0]


def test_a_cache_that_cannot_be_written_costs_a_compile(cache, compiles):
    cache.folder.parent.write_text("a file where the folder should be, which stops root too")
    assert [compiles(), compiles()] == [1, 1]


def test_the_cache_is_private(tmp_path):
    cache = KernelCache(tmp_path)
    cache.write("key", b"code")
    assert stat.S_IMODE(cache.folder.stat().st_mode) == 0o700
    assert stat.S_IMODE((cache.folder / "key").stat().st_mode) == 0o600
    assert cache.read("key") == b"code"
    cache.folder.chmod(0o777)
    cache.write("other", b"code")
    assert cache.read("key") is None and not (cache.folder / "other").exists()


def test_an_entry_under_the_wrong_name_is_not_used(tmp_path):
    cache = KernelCache(tmp_path)
    cache.write("key", b"code")
    (cache.folder / "key").rename(cache.folder / "other")
    assert cache.read("other") is None


def test_the_cache_is_bounded_and_keeps_what_was_used_last(tmp_path):
    cache = KernelCache(tmp_path, max_bytes=20_000)
    for number in range(100):
        cache.write(f"key{number}", bytes(1000))
        os.utime(cache.folder / f"key{number}", (number, number))
        assert cache.read("key0") is not None
        assert sum(entry.stat().st_size for entry in cache.folder.iterdir()) <= 20_000
    assert cache.read("key99") is not None and cache.read("key1") is None


def test_processes_share_a_cache(tmp_path):
    code = """
        with rt.profile() as p:
            rig = rig_for("cpu")
        print(rig.read(rig.add(rig.full(1), 1)), len(p.compiles))
    """
    racing = [start_script(code, FUSILE_CACHE_DIR=tmp_path) for _ in range(2)]
    assert [finish_script(process).stdout.split()[0] for process in racing] == ["2", "2"]
    assert finish_script(start_script(code, FUSILE_CACHE_DIR=tmp_path)).stdout.split() == ["2", "0"]
