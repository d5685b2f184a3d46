import copy
import gzip
import io
import os
import pickle
import pickletools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import picklable
import pytest

import fusile as fs
from fusile._interop import pickling

#: Format 1, of an array on "cuda:77". Every later release has to load it.
STORED = (
    b"\x80\x04cfusile._interop.pickling\nrestore\n(K\x01\x8c\x05int16K\x02K\x02\x86\x8c\x07cuda:77\x89"
    b"C\x08\x01\x00\x02\x00\x03\x00\xfc\xfftR."
)


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("dtype", [fs.bool, fs.bfloat16, fs.complex64])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_round_trip(device, protocol, dtype, shape):
    host = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    data = pickle.dumps(fs.asarray(host), protocol)
    with fs.default_device("cpu"):
        x = pickle.loads(data)
    assert (x.device, x.dtype, x.shape, x.tolist()) == (device, dtype, shape, host.tolist())


def test_a_view_carries_only_its_elements_and_they_can_travel_out_of_band(device):
    buffers = []
    data = pickle.dumps((fs.arange(1000.0) * 2)[::-100], 5, buffer_callback=buffers.append)
    assert [buffer.raw().nbytes for buffer in buffers] == [80]
    assert pickle.loads(data, buffers=buffers)[:2].tolist() == [1998, 1798]


def test_a_stored_pickle_loads_on_a_machine_without_its_device(device):
    with pytest.warns(RuntimeWarning, match="cuda:77"):
        x = pickle.loads(STORED)
    assert (x.device, x.dtype, x.tolist()) == (device, fs.int16, [[1, 2], [3, -4]])


def test_a_later_format_is_refused():
    with pytest.raises(pickle.UnpicklingError, match="Upgrade"):
        fs.unpickle_array(pickling.VERSION + 1)


def test_a_tracked_array_is_refused():
    with pytest.raises(TypeError, match=r"pickle.*gradient"):
        fs.grad(pickle.dumps)(fs.ones(2, device="cpu"))


def test_copies_are_independent_and_stay_on_the_device(device):
    x = fs.zeros(2)
    with fs.profile() as profile:
        shallow, (deep, again) = copy.copy(x), copy.deepcopy([x, x])
        x += 1
    assert deep is again and not profile.transfers
    assert shallow.tolist() == deep.tolist() == [0, 0]


def forward(x):
    return x, None


def backward(_, g):
    return (-g,)


@fs.custom_vjp
def reversal(x):
    return x


@pytest.mark.parametrize(
    "function", [reversal, fs.custom_vjp(fs.stop_gradient)], ids=["decorated", "wrapped"]
)
def test_a_model_keeps_its_gradient_rules(function):
    function.defvjp(forward, backward)
    model = pickle.loads(pickle.dumps(fs.nn.Chain(function)))
    assert float(fs.grad(model)(2.0)) == -1


# Stored names

RELEASED = Path(__file__).parent / "data" / "pickles-1.pickle.gz"
OLD = pickle.loads(gzip.decompress(RELEASED.read_bytes()))
OLD_NAMES = OLD.pop("names")


def assert_behaves(name, x, expected):
    with fs.default_device("cpu"):
        found = picklable.behavior(name, x)
    assert len(found) == len(expected)
    for a, b in zip(found, expected, strict=True):
        if isinstance(b, tuple):
            assert a[:2] == b[:2]
            np.testing.assert_allclose(a[2], b[2], rtol=1e-4, atol=1e-4)
        else:
            assert a == b


@pytest.mark.parametrize("name", OLD)
def test_what_the_first_release_pickled_opens_whole(name):
    pickles, expected = OLD[name]
    for data in pickles:
        assert_behaves(name, pickle.loads(data), expected)


def test_every_function_and_class_that_the_first_release_pickled_is_found():
    entries = []
    for (module, name), data in OLD_NAMES.items():
        expected = getattr(__import__(module, fromlist=[name]), name)
        try:
            found = pickle.loads(data)
        except AttributeError:
            found = None
        if found is not expected and found is not getattr(np, name, expected):  # it stored NumPy's `floating`
            stored = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
            entries.append(f'"{":".join(stored[:2])}": "{module}:{name}",')
    assert not entries, "add to _MOVED in _stored_names.py:\n" + "\n".join(entries)


@pytest.mark.parametrize("stored", ["array\nArray.flatten", "methods\nMethods.cumsum"])
def test_an_unbound_method_that_the_first_release_pickled_is_found(stored):
    method = pickle.loads(b"\x80\x04cfusile._array.%b\n." % stored.encode())
    assert method is getattr(fs.Array, stored.partition(".")[2])


def test_new_pickles_name_only_public_paths():
    with fs.default_device("cpu"):
        objects = picklable.objects()
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    for protocol in (2, 5):
        Noting(io.BytesIO(pickle.dumps([objects, picklable.public_names()], protocol))).load()
    assert {("fusile", "unpickle_array"), ("fusile.nn", "Dense"), ("fusile.optim", "State")} <= named
    assert {path for path in named if path[0].startswith("fusile")} - picklable.public_names().keys() == {
        ("fusile", name) for name in ("mgrid", "ogrid", "r_", "c_")
    }
    for name, x in objects.items():
        loaded = pickle.loads(pickle.dumps(x))
        with fs.default_device("cpu"):
            assert_behaves(name, loaded, picklable.behavior(name, x))


def test_old_pickles_open_after_the_private_modules_are_renamed(tmp_path):
    package = shutil.copytree(
        Path(fs.__file__).parent, tmp_path / "fusile", ignore=lambda *_: ["__pycache__"]
    )
    private = (
        "_core|_primitives|_errors|_interop|_exchange|_kernels|_numpy|_runtime|_layers|_draws|_decompositions"
    )
    for path in sorted(package.rglob("*"), reverse=True):
        if path.suffix == ".py" and path.stem != "_stored_names":
            path.write_text(re.sub(rf"\b({private})\b", r"\1_moved", path.read_text("utf-8")), "utf-8")
        if re.fullmatch(private, path.stem):
            path.rename(path.with_stem(f"{path.stem}_moved"))
    code = f"""if True:
        import gzip, pickle, sys
        stored = pickle.load(gzip.open({str(RELEASED)!r}))
        found = [pickle.loads(data) for data in stored.pop("names").values()]
        found = {{name: pickle.loads(pickles[0]) for name, (pickles, _) in stored.items()}}
        print("fusile._core_moved" in sys.modules, found["array dtypes"][1].tolist(), found["model tied"][0])
    """
    paths = os.pathsep.join([str(tmp_path), str(Path(__file__).parent)])
    environment = os.environ | {"PYTHONPATH": paths, "FUSILE_DEVICE": "cpu"}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert done.stdout.startswith("True [[0, 1, 2], [3, 4, 5]] Dense(weight=float32[2, 2]"), done.stderr
