"""Trees, and moving them between devices."""

import collections
import dataclasses
import warnings

import numpy as np
import pytest

import fusile as fs

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Box:
    def __init__(self, content, label):
        self.content, self.label = content, label


fs.tree.register(Box, lambda box: ([box.content], box.label), lambda label, children: Box(*children, label))


def test_map_keeps_the_structure():
    tree = {"a": [1, (2, Point(3, 4))], "b": Frozen(5), "c": collections.defaultdict(list, k=6), "d": ()}
    assert fs.tree.leaves(tree) == [1, 2, 3, 4, 5, 6]
    doubled = fs.tree.map(lambda a, b: a + b, tree, dict(reversed(tree.items())))
    assert doubled == {"a": [2, (4, Point(6, 8))], "b": Frozen(10), "c": {"k": 12}, "d": ()}
    assert (doubled["a"][1][1].y, doubled["c"]["new"]) == (8, [])


def test_a_registered_type_is_a_node():
    box = fs.tree.map(str, Box([1, None], "label"))
    assert (box.content, box.label) == (["1", "None"], "label")


def test_trees_that_differ_say_where():
    with pytest.raises(ValueError, match=r"differ at a\.1: Point"):
        fs.tree.map(max, {"a": [0, Point(1, 2)]}, {"a": [0, (1, 2)]})


def test_moving_converts_floats_and_keeps_ties(device):
    host = np.ones(3)
    with fs.profile() as profile:
        moved = fs.to_device({"a": host, "b": [host], "n": np.arange(2), "s": "text"}, device, fs.float16)
    assert len(profile.transfers) == 2
    assert moved["a"] is moved["b"][0] and moved["s"] == "text"
    assert (moved["a"].dtype, moved["n"].dtype, moved["a"].device) == (fs.float16, fs.int64, device)
    on_cpu = fs.cpu(moved)
    assert on_cpu["a"].device == fs.device("cpu")
    back = fs.to_numpy(on_cpu)
    assert back["a"] is back["b"][0] and back["a"].tolist() == [1, 1, 1]


def test_gpu_warns_once_if_there_is_none():
    fs._numpy.moving._warn_of_no_gpu.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x, _ = fs.gpu(np.ones(2)), fs.gpu(np.ones(2))
    has_gpu = any(device._engine.limits.gpu for device in fs.devices())
    assert (x.device._engine.limits.gpu, len(caught)) == (has_gpu, 0 if has_gpu else 1)
