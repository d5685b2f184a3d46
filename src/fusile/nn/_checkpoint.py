"""Trees in safetensors files, each array under its dotted path.

Format 1 adds four entries to the file's metadata. "fusile.format" is the version, and the others are JSON
objects. "fusile.tied" gives, for each further name of a tied array or generator, the name it is stored under.
"fusile.values" has the plain numbers and strings, such as an epoch, but not a module's settings, which belong
to the code. "fusile.generators" has the random generators. Files of version 0.1.0 lack that entry.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

import fusile as fs
from fusile import Array, _trees
from fusile import _dtypes as dt
from fusile._core.host_data import refuse_mask
from fusile._files import replacing
from fusile.nn import _pytorch
from fusile.nn import _stored_generators as generators
from fusile.nn._layers import Dense
from fusile.nn._module import Module
from fusile.nn._operands import is_array, is_floating, leaves_weights_pending

_FORMAT = "1"

_Path = str | os.PathLike[str]
_Plain = bool | int | float | str


def save(path: _Path, tree: Any) -> None:
    """Writes a tree's arrays, generators, numbers and strings to a safetensors file, without settings.

    Whatever happens, `path` holds either its old contents or all of the new ones.
    """
    stored: dict[str, Any] = {}
    tied: dict[str, str] = {}
    values: dict[str, _Plain] = {}
    states: dict[str, Any] = {}
    first_names: dict[int, str] = {}
    for name, (leaf, is_setting, *_) in _places("save", _trees.walk(tree)).items():
        if is_setting:
            continue
        if not _is_storable(leaf):
            _refuse_loss(path, name, leaf)
        elif not _can_be_tied(leaf):
            values[name] = leaf.item() if isinstance(leaf, np.generic) else leaf
        elif name == "__metadata__":
            raise ValueError(
                f"cannot save {name!r} to {os.fspath(path)}: safetensors keeps that name for itself"
            )
        elif first_names.setdefault(id(leaf), name) != name:
            tied[name] = first_names[id(leaf)]
        elif not is_array(leaf):
            states[name] = generators.encoded(leaf)
        elif leaf.dtype == dt.complex128 or not (is_floating(leaf) or leaf.dtype.kind in "biu"):
            raise TypeError(f"cannot save {name!r} to {os.fspath(path)}: safetensors has no {leaf.dtype}")
        else:
            refuse_mask(f"saving {name!r}", leaf)
            stored[name] = leaf

    hosts = {name: np.asarray(host, order="C") for name, host in fs.to_numpy(stored).items()}
    metadata = {
        "fusile.format": _FORMAT,
        "fusile.tied": json.dumps(tied),
        "fusile.values": json.dumps(values),
        "fusile.generators": json.dumps(states),
    }
    with replacing(path) as file:
        file.write(safetensors.numpy.save(hosts, metadata))


def load(
    path: _Path,
    like: Any = None,
    *,
    layout: Literal["fusile", "pytorch"] | None = None,
    rename: Callable[[str], str | None] | None = None,
) -> Any:
    """A safetensors file as a dict by name, with arrays on the default device, or as a new tree like `like`.

    The file must then hold just the names and shapes of `like`, whose devices and floating dtypes the new
    tree takes. What is tied in either of them is tied in the result. `like` itself is never changed. It may
    be a class or a function that makes the tree, whose layers then compute no first weights.

    With `layout="pytorch"` the file is a state dict of PyTorch's layers. `rename` is given each of the file's
    names, and gives the one to use, or None to leave the entry out.
    """
    path = os.fspath(path)
    if layout not in (None, "fusile", "pytorch"):
        raise ValueError(f'load: layout is "fusile" or "pytorch", not {layout!r}')
    if like is None and layout == "pytorch":
        raise ValueError('load: layout="pytorch" needs a model to fill. Pass it as `like`.')
    found, metadata = _read(path)
    found = found if rename is None else _renamed(path, found, rename)
    if like is None:
        return fs.to_device(found, fs.device(None))

    walked = _trees.walk(_built(like))
    places = _places("load", walked)
    wanted = {name: at.leaf for name, at in places.items() if _is_storable(at.leaf) and not at.is_setting}
    is_early = "fusile.format" in metadata and "fusile.generators" not in metadata  # from version 0.1.0
    aliases: dict[str, str] = {}
    extra: list[str] = []
    if layout == "pytorch":
        found, aliases, extra = _pytorch.translated(found, walked.tree)
    elif (
        layout is None
        and metadata.get("format") == "pt"
        and any(isinstance(m, Dense) for m in walked.modules)
    ):
        raise ValueError(
            f"{path} is from PyTorch, whose Linear weights are the transposes of Dense's. "
            'Pass layout="pytorch" to convert them, or layout="fusile" to take them as they are.'
        )
    # Whether a layer has a generator of its own is no difference between two models.
    modules = tuple({at.module for at in places.values() if at.module is not None})
    for name in [name for name in found if generators.family(found[name]) and name.startswith(modules)]:
        if name in places and places[name].leaf is None:
            wanted[name] = found[name]
        elif name not in wanted:
            del found[name]

    def may_lack(at: _NamedLeaf) -> bool:
        return (is_early and not at.was_stored) or (
            at.module is not None and bool(generators.family(at.leaf))
        )

    groups = _tied_groups(wanted, found)
    absent = [names for names in groups if not any(name in found for name in names)]
    missing = [names[0] for names in absent if not all(may_lack(places[name]) for name in names)]
    extra += [name for name in found if name not in wanted]
    if missing or extra:
        missing = list(dict.fromkeys(aliases.get(name, name) for name in missing))
        problems = [f"it lacks {_listed(missing)}"] * bool(missing)
        problems += [f"the tree has no place for {_listed(extra)}"] * bool(extra)
        raise ValueError(f"{path} does not match the tree: {', and '.join(problems)}")
    if kept := [names[0] for names in absent if is_array(wanted[names[0]])]:
        message = (
            f"{path} is from Fusile 0.1.0, which did not save {_listed(kept)}. Those of `like` are kept."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    leaves = {name: at.leaf for name, at in places.items()}
    for names in groups:
        if any(name in found for name in names):
            leaves |= dict.fromkeys(names, _restored(path, names, found, wanted))
    return walked.structure.build(leaves.values())


def _built(like: Any) -> Any:
    maker = like.func if isinstance(like, functools.partial) else like
    if not isinstance(maker, type) and not isinstance(like, FunctionType):
        return like
    token = leaves_weights_pending.set(True)
    try:
        return like()
    finally:
        leaves_weights_pending.reset(token)


def _renamed(path: str, found: dict[str, Any], rename: Callable[[str], str | None]) -> dict[str, Any]:
    old_names: dict[str, str] = {}
    for old in found:
        if (new := rename(old)) is not None and old_names.setdefault(new, old) != old:
            raise ValueError(f"{path}: {old_names[new]!r} and {old!r} are both renamed to {new!r}")
    return {new: found[old] for new, old in old_names.items()}


class _NamedLeaf(NamedTuple):
    leaf: Any
    is_setting: bool = False  #: it belongs to the code, and is not stored
    module: str | None = None  #: how the names in the outermost module above it start
    was_stored: bool = True  #: by version 0.1.0, or refused


def _places(action: str, walked: _trees.Walk) -> dict[str, _NamedLeaf]:
    _trees.refuse_hidden(f"nn.{action}", walked, _trees.Use.KEEP, _is_own_generator)
    return dict(zip(walked.named(), _places_below(_NamedLeaf(walked.tree), ""), strict=True))


def _is_own_generator(value: Any) -> bool:
    """The functions of `fs.random` are methods of the default one, which `get_state` gives for saving."""
    return isinstance(value, fs.random.Generator) and value.get_state != fs.random.get_state


def _places_below(at: _NamedLeaf, prefix: str) -> Iterator[_NamedLeaf]:
    node = at.leaf
    children = _trees.children(node)
    if children is None:
        was_stored = at.was_stored and (is_array(node) or at.module is None)
        yield at._replace(is_setting=at.is_setting and not _can_be_tied(node), was_stored=was_stored)
        return
    if advice := getattr(type(node), "_storing_advice", None):
        raise TypeError(f"{repr(prefix[:-1]) if prefix else 'the tree'} {advice}")
    module = prefix if at.module is None and isinstance(node, Module) else at.module
    for key, child in children.items():
        is_setting = at.is_setting or isinstance(node, functools.partial)
        if isinstance(node, Module):
            is_setting = key not in node.buffers
        below = _NamedLeaf(child, is_setting, module, at.was_stored and _was_child(node, key))
        yield from _places_below(below, f"{prefix}{key}.")


def _was_child(node: Any, key: Any) -> bool:
    """Whether the trees of version 0.1.0 had this child."""
    if isinstance(node, dict):
        return key in node
    if isinstance(node, list | tuple):
        return isinstance(key, int) or key in getattr(node, "_fields", ())
    if dataclasses.is_dataclass(node) and not isinstance(node, Module):
        return isinstance(key, int) or any(field.name == key for field in dataclasses.fields(node))
    return not isinstance(node, deque | SimpleNamespace | functools.partial)


def _can_be_tied(leaf: Any) -> bool:
    return is_array(leaf) or generators.family(leaf) is not None


def _is_storable(leaf: Any) -> bool:
    return _can_be_tied(leaf) or isinstance(leaf, _Plain | np.integer | np.floating | np.bool_)


def _refuse_loss(path: _Path, name: str, leaf: Any) -> None:
    """Functions, dtypes and devices belong to the code. Anything else would be missed on loading."""
    if leaf is None or isinstance(leaf, np.dtype | fs.Device):
        return
    if not callable(leaf) or any(isinstance(part, Array) for part in _trees.held_by(leaf)):
        raise TypeError(
            f"cannot save {repr(name) if name else 'the tree'} to {os.fspath(path)}: "
            f"a {type(leaf).__name__} is no array, generator, real number, string or tree. "
            "Convert it or leave it out, or use fs.tree.register."
        )


def _read(path: str) -> tuple[dict[str, Any], dict[str, str]]:
    """All that the file holds, on the host, and its metadata. Ties are kept."""
    with open(path, "rb"):  # for Python's own errors, which name the path
        pass
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if (version := metadata.get("fusile.format", _FORMAT)) != _FORMAT:
                raise ValueError(
                    f"{path} has format {version}, and this Fusile reads format {_FORMAT}. Upgrade it."
                )
            found = {name: _tensor(path, file, name) for name in file.keys()}  # noqa: SIM118  (it is no dict)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} {_damage(path)}: {error}") from None
    try:
        entries = [metadata.get(f"fusile.{key}", "{}") for key in ("tied", "values", "generators")]
        tied, values, states = map(json.loads, entries)
        found |= {name: generators.decoded(state) for name, state in states.items()}
        found |= {name: found[first] for name, first in tied.items()} | values
        return found, metadata
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{path} has damaged metadata: {error!r}") from None


def _tensor(path: str, file: Any, name: str) -> Any:
    try:
        return file.get_tensor(name)
    except (AttributeError, TypeError):
        dtype = file.get_slice(name).get_dtype()
        raise ValueError(f"{path}: {name!r} is {dtype}, which Fusile arrays cannot hold") from None


def _damage(path: str) -> str:
    """Says where a file that safetensors refuses was cut, if its header is there to tell."""
    size = os.path.getsize(path)
    with open(path, "rb") as file, contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length) if length < size else b"")
        ends = sorted(
            (entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__"
        )
        lost = [name for end, name in ends if 8 + length + end > size]
        return f"is truncated within {lost[0]!r}"
    return "is truncated, or is no safetensors file"


def _tied_groups(*trees: dict[str, Any]) -> list[list[str]]:
    """The names of the first dict, with those together that share an array or generator in any dict."""
    groups = {name: [name] for name in trees[0]}
    for leaves in trees:
        first_names: dict[int, str] = {}
        for name, leaf in leaves.items():
            if name in groups and _can_be_tied(leaf):
                earlier, later = groups[first_names.setdefault(id(leaf), name)], groups[name]
                if earlier is not later:
                    earlier += later
                    groups |= dict.fromkeys(later, earlier)
    return [names for name, names in groups.items() if name == names[0]]


def _restored(path: str, names: list[str], found: dict[str, Any], wanted: dict[str, Any]) -> Any:
    """The one new leaf for a group of tied names."""
    first, *others = (name for name in names if name in found)
    value, template = found[first], wanted[first]
    for name in names:
        if not _fits(value, wanted[name]):
            raise ValueError(
                f"{path}: {name!r} is {_described(value)}, but the tree has {_described(wanted[name])}"
            )
    for name in others:
        if found[name] is not value and not _are_equal(found[name], value):
            raise ValueError(f"{path}: {first!r} and {name!r} differ, but are tied in the tree")
    if isinstance(template, Array):
        array = fs.asarray(value, template.dtype, device=template.device)
        fs.eval(array)
        return array
    return value.astype(template.dtype) if is_array(template) else value


def _are_equal(a: Any, b: Any) -> bool:
    return np.array_equal(a, b) if is_array(a) else generators.encoded(a) == generators.encoded(b)


def _fits(value: Any, template: Any) -> bool:
    if generators.family(value) or generators.family(template):
        return generators.family(value) == generators.family(template)
    if not is_array(value) or not is_array(template):
        return (
            not is_array(value)
            and not is_array(template)
            and isinstance(value, str) == isinstance(template, str)
        )
    real = all(is_floating(x) and x.dtype.kind != "c" for x in (value, template))
    return bool(value.shape == template.shape and (real or value.dtype == template.dtype))


def _described(leaf: Any) -> str:
    return f"{leaf.dtype} of shape {leaf.shape}" if is_array(leaf) else f"the {type(leaf).__name__} {leaf!r}"


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
