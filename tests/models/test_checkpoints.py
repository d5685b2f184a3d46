"""nn.save and nn.load."""

import dataclasses
import errno
import functools
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import resumable
import safetensors.numpy
from numpy.testing import assert_array_equal

import fusile as fs
from fusile import nn

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def network(seed, width=3):
    model = nn.Chain(
        nn.Dense(3, 3, nn.relu, rng=seed), nn.BatchNorm(3), nn.Dense(3, 3), nn.Dense(3, width, rng=seed)
    )
    model[2].weight = model[0].weight
    return model


def assert_same(found, expected):
    for a, b in zip(*map(fs.tree.leaves, fs.to_numpy((found, expected))), strict=True):
        assert type(a) is type(b)
        assert_array_equal(a, b, strict=True)


def test_a_model_and_its_optimizer_come_back(path, device):
    optimizer, model, fresh = fs.optim.Adam(), network(0), network(1)
    model, state = optimizer.update(model, model, optimizer.init(model))
    run = {"model": model, "state": state, "epoch": 3, "note": "good", "losses": np.arange(3.0)}
    nn.save(path, run)
    like = {"model": fresh, "state": optimizer.init(fresh), "epoch": 0, "note": "", "losses": np.zeros(3)}
    loaded = nn.load(path, like)
    assert_same(loaded, run)
    assert loaded["model"][0].weight is loaded["model"][2].weight
    assert loaded["model"][0].weight.device == device
    assert_same(fresh, network(1))


def test_the_file_is_plain_safetensors_with_tied_weights_stored_once(path):
    model = network(0)
    nn.save(path, model)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["fusile.format"] == "1"
        assert "layers.2.weight" not in set(file.keys())
        assert_array_equal(file.get_tensor("layers.0.weight"), fs.to_numpy(model[0].weight))
    found = nn.load(path)
    assert found["layers.2.weight"] is found["layers.0.weight"]


def test_every_dtype_and_layout_comes_back(path):
    grid = np.arange(6).reshape(2, 3)
    names = ["bool", "int8", "uint16", "int64", "float16", "bfloat16", "float32", "complex64"]
    arrays = {name: fs.asarray(grid.astype(getattr(fs, name))) for name in names}
    arrays |= {"view": fs.asarray(grid).T, "scalar": fs.asarray(7), "empty": fs.zeros((0, 2), fs.float32)}
    nn.save(path, arrays | {"host": grid.T})
    found = nn.load(path)
    assert_same([found[name] for name in arrays], list(arrays.values()))
    assert_array_equal(fs.to_numpy(found["host"]), grid.T)


def test_loading_takes_the_precision_of_the_tree(path):
    nn.save(path, network(0))
    half = [fs.to_device(network(seed), fs.device(None), fs.float16) for seed in (0, 1)]
    assert_same(nn.load(path, half[1]), half[0])


def test_a_file_of_format_1_still_loads():
    found = nn.load(Path(__file__).parent / "data" / "format-1.safetensors")
    assert found["model.layers.1.weight"] is found["model.layers.0.weight"]
    assert_same(found["model.layers.0.weight"], np.float32([[1, 2], [3, 4]]))
    assert_same(found["model.layers.1.bias"], np.array([0.5, -1]).astype(fs.bfloat16))
    assert found["epoch"] == 7


def test_a_file_from_pytorch_loads_as_a_dict(path):
    torch = pytest.importorskip("torch", reason="PyTorch writes the file")
    from safetensors.torch import save_file

    weights = torch.nn.Linear(2, 3, dtype=torch.bfloat16).state_dict()
    save_file(weights, path, {"format": "pt"})
    expected = {name: weights[name].float().numpy().astype(fs.bfloat16) for name in sorted(weights)}
    assert_same(nn.load(path), expected)
    save_file({"tiny": torch.zeros(2, dtype=torch.float8_e4m3fn)}, path)
    with pytest.raises(ValueError, match=r"model\.safetensors: 'tiny' is F8_E4M3"):
        nn.load(path)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda: network(0, width=4), r"'layers\.3\.weight' is float32 of shape \(3, 3\), .*\(3, 4\)"),
        (lambda: network(0)[:3], r"no place for 'layers\.3\.bias', 'layers\.3\.weight'"),
        (lambda: nn.Chain(*network(0), nn.RMSNorm(3)), r"lacks 'layers\.4\.weight'"),
        (
            lambda: nn.Chain(*network(0)[:2], *[nn.Dense(3, 3)] * 2),
            r"'layers\.0\.weight' and 'layers\.3\.weight' differ",
        ),
    ],
)
def test_a_mismatch_names_the_file_and_the_key(path, like, message):
    model = network(0)
    model[3].weight += 1
    nn.save(path, model)
    with pytest.raises(ValueError, match=r"model\.safetensors.*" + message):
        nn.load(path, like())


def test_a_damaged_file_is_named(path):
    nn.save(path, {"first": fs.zeros(4, fs.float32), "second": fs.zeros(4, fs.float32)})
    whole = path.read_bytes()
    for contents, message in [(whole[:-3], "within 'second'"), (whole[:20], "or is no"), (b"", "or is no")]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=rf"model\.safetensors is truncated,? {message}"):
            nn.load(path)
    for metadata, message in [
        ({"fusile.format": "2"}, "format 2"),
        ({"fusile.generators": '{"a": {"type": "os.system", "state": 0}}'}, "damaged"),
        ({"fusile.tied": '{"a": "b"}'}, "damaged"),
    ]:
        safetensors.numpy.save_file({"x": np.zeros(1)}, path, metadata)
        with pytest.raises(ValueError, match=rf"model\.safetensors has {message}"):
            nn.load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        nn.load(path.with_name("absent"))


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    nn.save(path, network(0))
    before = path.read_bytes()
    with pytest.raises(TypeError, match="'z' to"):
        nn.save(path, {"z": np.zeros(2, complex)})
    with pytest.raises(ValueError, match=r"both named 'a\.b'"):
        nn.save(path, {"a.b": 1, "a": {"b": 2}})

    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = fs.to_numpy(network(1))
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        nn.save(path, model)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_links_and_permissions(path):
    nn.save(path, {"epoch": 1})
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    nn.save(link, {"epoch": 2})
    assert (link.is_symlink(), path.stat().st_mode & 0o777, nn.load(path)) == (True, 0o600, {"epoch": 2})


def test_what_a_file_cannot_hold_is_refused_and_the_old_one_stays(path):
    model = nn.Dense(1, 1)
    nn.save(path, {"model": model, "activation": nn.relu, "dtype": fs.float32, "nothing": None, "epoch": 1})
    for leaf in [
        object(),
        2j,
        np.complex64(1),
        {1},
    ]:
        with pytest.raises(TypeError, match=f"cannot save 'extra' .* a {type(leaf).__name__} is no array"):
            nn.save(path, {"extra": leaf})
    with pytest.raises(ValueError, match="keeps that name"):
        nn.save(path, {"__metadata__": model.bias})
    assert sorted(nn.load(path)) == ["epoch", "model.bias", "model.weight"]


def test_a_run_that_is_resumed_in_a_new_process_equals_an_unbroken_one(tmp_path, device):
    for mode in ("plain", "jit"):
        resumable.train(tmp_path / f"whole-{mode}", until=resumable.STEPS, jit=mode == "jit", seed=0)
        resumable.train(tmp_path / f"broken-{mode}", until=3, jit=mode == "jit", seed=0)
    environment = os.environ | {"FUSILE_DEVICE": device.name}
    command = [sys.executable, resumable.__file__, *tmp_path.glob("broken-*")]
    subprocess.run(command, check=True, env=environment)
    for mode in ("plain", "jit"):
        whole, broken = (nn.load(tmp_path / f"{run}-{mode}") for run in ("whole", "broken"))
        assert int(broken["state.step"]) == resumable.STEPS and whole.keys() == broken.keys()
        for name in ("data", "random", "model.layers.3.rng", "model.layers.4.rng"):
            assert float(whole.pop(name).random()) == float(broken.pop(name).random())
        assert_same([broken[name] for name in whole], list(whole.values()))


@pytest.mark.parametrize(
    "make",
    [
        fs.random.default_rng,
        lambda seed: fs.random.RandomState([seed, 2**80]).spawn(2)[1],
        lambda seed: np.random.default_rng(np.array([seed, 1])),
        lambda seed: np.random.Generator(np.random.Philox(seed)),
        np.random.RandomState,
        random.Random,
    ],
)
def test_a_generator_goes_on_where_it_was_saved(path, make):
    rng, like = make(1), make(2)
    rng.random()
    spawns = hasattr(rng, "spawn") and rng.spawn(1)
    nn.save(path, {"rng": rng, "same": rng})
    loaded = nn.load(path, {"rng": like, "same": make(3)})
    assert loaded["rng"] is loaded["same"] and type(loaded["rng"]) is type(rng)
    assert float(loaded["rng"].random()) == float(rng.random())
    assert not spawns or float(loaded["rng"].spawn(1)[0].random()) == float(rng.spawn(1)[0].random())
    assert float(like.random()) == float(make(2).random())
    with pytest.raises(ValueError, match=r"'rng' is the \w+ .*, but the tree has the int"):
        nn.load(path, {"rng": 0, "same": like})


def test_a_layers_generator_does_not_decide_whether_a_file_fits(path):
    own, default = nn.Chain(nn.Dropout(0.5, rng=1)), nn.Chain(nn.Dropout(0.5))
    nn.save(path, own)
    assert nn.load(path, default)[0].rng.random().item() == own[0].rng.random().item()
    assert nn.load(path, nn.Chain(nn.relu))[0] is nn.relu
    nn.save(path, default)
    assert nn.load(path, own)[0].rng is own[0].rng
    with pytest.raises(ValueError, match="lacks 'rng'"):
        nn.load(path, {"rng": own[0].rng})
    rng = own[0].rng
    with pytest.raises(TypeError, match=r"'layers\.0' is .* holds a Generator"):
        nn.save(path, nn.Chain(lambda x: x + rng.normal()))


def test_a_run_that_the_first_release_saved_loads_into_the_same_tree():
    @dataclasses.dataclass
    class Settings:
        rate: float

        def __post_init__(self):
            self.half = self.rate / 2

    leaky = functools.partial(nn.leaky_relu, slope=0.2)
    model = nn.Chain(nn.Dense(2, 2), nn.Dropout(0.5, rng=1), nn.BatchNorm(2), leaky)
    model.config = SimpleNamespace(width=2)
    optimizer = fs.optim.Adam(fs.optim.cosine_decay(0.1, 10))
    like = {"model": model, "optimizer": optimizer, "state": optimizer.init(model)}
    like |= {"settings": Settings(1.0), "epoch": 0}
    stored = Path(__file__).parent / "data" / "format-1-run.safetensors"
    run = nn.load(stored, like)
    assert (run["epoch"], run["settings"].rate, int(run["state"].step)) == (4, 0.25, 3)
    assert run["model"][0].weight.tolist() == [[1, 2], [3, 4]] and run["model"][1].rng is model[1].rng

    model.config.table = fs.ones(2)
    with pytest.warns(RuntimeWarning, match=r"did not save 'model\.config\.table'"):
        assert nn.load(stored, like)["model"].config.table is model.config.table
    model.table = fs.ones(2)
    with pytest.raises(ValueError, match=r"lacks 'model\.table'"):
        nn.load(stored, like)


def test_a_generators_state_is_neither_read_nor_set_in_a_replay():
    rng = fs.random.default_rng(0)
    start = rng.get_state()
    for action in (rng.get_state, lambda: rng.set_state(start)):
        with pytest.raises(RuntimeError, match="state cannot be"):
            fs.jit(action)()
