"""NumPy's file formats: what is saved loads again, and a save that fails costs nothing."""

import io
import os
import stat
import threading

import ml_dtypes
import numpy as np
import pytest

import fusile as fs

SAVES = [(fs.save, "x.npy"), (fs.savez, "x.npz"), (fs.savez_compressed, "x.npz"), (fs.savetxt, "x.txt")]


def read(path):
    return (fs.loadtxt(path) if path.suffix == ".txt" else fs.tree.leaves(fs.load(path))[0]).tolist()


def test_files_are_numpys(device, tmp_path):
    x = fs.arange(6.0).reshape(2, 3).T
    fs.save(tmp_path / "x", x)
    fs.savez_compressed(tmp_path / "x", x, twice=2 * x)
    fs.savetxt(tmp_path / "x.csv", x, delimiter=",")
    assert np.load(tmp_path / "x.npy").tolist() == x.tolist()
    with fs.load(tmp_path / "x.npz") as archive:
        assert sorted(archive.files) == ["arr_0", "twice"]
        loaded = [archive["twice"] / 2, fs.load(tmp_path / "x.npy")]
    loaded += [read(tmp_path / "x.csv", delimiter=",") for read in (fs.loadtxt, fs.genfromtxt)]
    assert all(each.device == device and fs.array_equal(each, x) for each in loaded)


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz"])
def test_text_is_compressed_as_its_name_says(tmp_path, suffix):
    path = tmp_path / f"x.txt{suffix}"
    fs.savetxt(path, fs.arange(3), "%d", header="µ")
    assert np.loadtxt(path, encoding="utf-8").tolist() == [0, 1, 2]


def test_every_dtype_loads_as_it_was_saved(device, tmp_path):
    dtypes = [bool, np.uint64, np.float16, ml_dtypes.bfloat16, np.complex64]
    arrays = {np.dtype(dtype).name: fs.asarray(np.array([[1, 0, 3]], dtype)) for dtype in dtypes}
    fs.savez(tmp_path / "all.npz", **arrays)
    stream = io.BytesIO()
    for x in arrays.values():
        fs.save(stream, x)
    stream.seek(0)
    for name, found in fs.load(tmp_path / "all.npz").items():
        for each in found, fs.load(stream):
            assert (each.dtype, each.tolist()) == (arrays[name].dtype, arrays[name].tolist())


def test_bfloat16_is_told_from_raw_bytes(tmp_path):
    np.savez(tmp_path / "x.npz", halves=np.array([1.5], ml_dtypes.bfloat16), raw=np.zeros(1, "V2"))
    found = fs.load(tmp_path / "x.npz")
    assert found["halves"].tolist() == [1.5] and found["raw"].dtype == "V2"


def test_labels_beside_numbers_load_as_numpy_arrays(device, tmp_path):
    fs.savez(tmp_path / "x.npz", w=fs.ones(2), labels=["cat", "dog"], swapped=np.arange(2, dtype=">i4"))
    found = fs.load(tmp_path / "x.npz")
    assert type(found["labels"]) is np.ndarray and found["labels"].tolist() == ["cat", "dog"]
    assert found["w"].device == found["swapped"].device == device


@pytest.mark.parametrize("save, name", SAVES)
@pytest.mark.parametrize("bad", [{"w": 1}, [[1, 2], [3]], np.ma.masked_less([1, 2], 2), np.array([1, None])])
def test_a_refused_save_keeps_the_old_file(tmp_path, save, name, bad):
    save(tmp_path / name, fs.arange(3))
    with pytest.raises((TypeError, ValueError)):
        save(tmp_path / name, bad)
    assert read(tmp_path / name) == [0, 1, 2] and os.listdir(tmp_path) == [name]


def test_a_dtype_that_would_not_load_is_refused_before_anything_is_written():
    stream = io.BytesIO()
    with pytest.raises(TypeError, match=r"savez of 'small'.*float8_e4m3fn"):
        fs.savez(stream, fine=fs.ones(2), small=np.ones(2, ml_dtypes.float8_e4m3fn))
    assert stream.getvalue() == b""


def save_a_profile(path, x):
    with fs.profile() as profile:
        fs.synchronize(x + 1)
    profile.save(path)


@pytest.mark.parametrize("save, name", [*SAVES, (save_a_profile, "trace.json")])
def test_a_full_disk_keeps_the_old_file(tmp_path, monkeypatch, save, name):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / name).write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=name):
        save(tmp_path / name, fs.arange(3))
    assert (tmp_path / name).read_bytes() == b"old" and os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("save, name", SAVES)
def test_a_save_keeps_links_and_permissions(tmp_path, save, name):
    target, link = tmp_path / name, tmp_path / f"link-{name}"
    target.touch(0o600)
    link.symlink_to(target)
    save(link, fs.arange(2))
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600 and read(target) == [0, 1]


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    pipe, received = tmp_path / "pipe", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    fs.savetxt(pipe, fs.arange(2), "%d")
    reader.join(30)
    assert received == ["0\n1\n"] and pipe.is_fifo()


@pytest.mark.parametrize("load", [fs.loadtxt, fs.genfromtxt])
def test_unpacked_columns_have_their_own_dtypes(device, load):
    lines = [f"{2**62 + 1} 0.25 a", "3 2.0 b"]
    ids, values, labels = load(lines, dtype="i8,f4,U1", unpack=True)
    assert (ids.tolist(), values.dtype, labels.tolist()) == ([2**62 + 1, 3], fs.float32, ["a", "b"])
    records = load(lines, dtype="i8,f4,U1")
    assert (type(records), records.tolist()) == (np.ndarray, [(2**62 + 1, 0.25, "a"), (3, 2.0, "b")])


def test_load_takes_numpys_options(device, tmp_path):
    np.savez(tmp_path / "run.npz", u=np.arange(2.0), settings={"steps": 3})
    found = fs.load(tmp_path / "run.npz", "r", allow_pickle=True)
    assert (type(found["u"]), found["u"].tolist(), found["settings"].item()) == (
        fs.Array,
        [0, 1],
        {"steps": 3},
    )
    with pytest.raises(ValueError, match="allow_pickle"):
        fs.load(tmp_path / "run.npz")
    with pytest.raises(ValueError, match="would not reach the file"):
        fs.load(tmp_path / "run.npz", mmap_mode="r+")


@pytest.mark.parametrize("options", [{}, {"unpack": True, "dtype": "i8,f8"}])
def test_a_mask_from_a_file_is_refused(options):
    with pytest.raises(TypeError, match="has no mask"):
        fs.genfromtxt(["1,-1", "2,5"], delimiter=",", missing_values="-1", usemask=True, **options)


@pytest.mark.parametrize("load", [fs.loadtxt, fs.genfromtxt])
def test_a_spreadsheets_file_reads_as_a_clean_one(tmp_path, load):
    path = tmp_path / "sheet.csv"
    path.write_bytes("1,2\r\n3,4\r\n".encode("utf-8-sig"))
    with open(path, encoding="utf-8") as text, open(path, "rb") as binary:
        for source in path, str(path), text, binary:
            assert load(source, delimiter=",").tolist() == [[1, 2], [3, 4]]
