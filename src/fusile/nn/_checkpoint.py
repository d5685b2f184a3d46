"""Trees in safetensors files, each array under its dotted path.

Format 1 adds three entries to the file's metadata. "fusile.format" is the version. "fusile.tied" is a
JSON object that gives, for each further name of a tied array, the name it is stored under. "fusile.values"
is one of the plain numbers and strings outside modules, such as an epoch; those inside are settings, and
belong to the code.
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

import fusile as fs
from fusile import Array, _trees, tree
from fusile._array.host_data import refuse_mask
from fusile._files import replacing
from fusile.nn._module import Module
from fusile.nn._operands import is_array, is_floating

_FORMAT = "1"

_Path = str | os.PathLike[str]
_Plain = bool | int | float | str


def save(path: _Path, tree: Any) -> None:
    """Writes the arrays of a tree, and its numbers and strings outside modules, to a safetensors file.

    Whatever happens, `path` holds either its old contents or all of the new ones.
    """
    stored: dict[str, Any] = {}
    tied: dict[str, str] = {}
    values: dict[str, _Plain] = {}
    first_names: dict[int, str] = {}
    for name, leaf in _state(tree).items():
        if not _is_storable(leaf):
            _refuse_loss(path, name, leaf)
        elif not is_array(leaf):
            values[name] = leaf.item() if isinstance(leaf, np.generic) else leaf
        elif name == "__metadata__":
            raise ValueError(
                f"cannot save {name!r} to {os.fspath(path)}: safetensors keeps that name for itself"
            )
        elif first_names.setdefault(id(leaf), name) != name:
            tied[name] = first_names[id(leaf)]
        elif leaf.dtype == fs.complex128 or not (is_floating(leaf) or leaf.dtype.kind in "biu"):
            raise TypeError(f"cannot save {name!r} to {os.fspath(path)}: safetensors has no {leaf.dtype}")
        else:
            refuse_mask(f"saving {name!r}", leaf)
            stored[name] = leaf

    hosts = {name: np.asarray(host, order="C") for name, host in fs.to_numpy(stored).items()}
    metadata = {
        "fusile.format": _FORMAT,
        "fusile.tied": json.dumps(tied),
        "fusile.values": json.dumps(values),
    }
    with replacing(path) as file:
        file.write(safetensors.numpy.save(hosts, metadata))


def load(path: _Path, like: Any = None) -> Any:
    """A safetensors file as a dict by name, with arrays on the default device, or as a new tree like `like`.

    The file must then hold just the names and shapes of `like`, whose devices and floating dtypes the new
    tree takes. What is tied in either of them is tied in the result. `like` itself is never changed.
    """
    path = os.fspath(path)
    found = _read(path)
    if like is None:
        return fs.to_device(found, fs.device(None))

    wanted = {name: leaf for name, leaf in _state(like).items() if _is_storable(leaf)}
    groups = _tied_groups(wanted, found)
    missing = [names[0] for names in groups if not any(name in found for name in names)]
    extra = [name for name in found if name not in wanted]
    if missing or extra:
        problems = [f"it lacks {_listed(missing)}"] * bool(missing)
        problems += [f"the tree has no place for {_listed(extra)}"] * bool(extra)
        raise ValueError(f"{path} does not match the tree: {', and '.join(problems)}")

    leaves, structure = _trees.named(like), _trees.flatten(like)[1]
    for names in groups:
        leaves |= dict.fromkeys(names, _restored(path, names, found, wanted))
    return structure.build(leaves.values())


def _state(root: Any) -> dict[str, Any]:
    """The leaves by name, but for the settings of modules."""
    pairs = zip(_trees.named(root).items(), _within_modules(root), strict=True)
    return {name: leaf for (name, leaf), is_within in pairs if is_array(leaf) or not is_within}


def _is_storable(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, _Plain | np.integer | np.floating | np.bool_)


def _refuse_loss(path: _Path, name: str, leaf: Any) -> None:
    """Functions, dtypes and devices belong to the code. Anything else would be missed on loading."""
    if leaf is None or isinstance(leaf, np.dtype | fs.Device):
        return
    if not callable(leaf) or any(isinstance(part, Array) for part in _trees.held_by(leaf)):
        raise TypeError(
            f"cannot save {repr(name) if name else 'the tree'} to {os.fspath(path)}: "
            f"a {type(leaf).__name__} is no array, real number, string or tree. "
            "Convert it or leave it out, or use fs.tree.register."
        )


def _within_modules(node: Any) -> list[bool]:
    if isinstance(node, Module):
        return [True] * len(tree.leaves(node))
    children = _trees.children(node)
    if children is None:
        return [False]
    return [within for child in children.values() for within in _within_modules(child)]


def _read(path: str) -> dict[str, Any]:
    """All that the file holds, on the host. Tied names give the same array."""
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
        tied, values = (json.loads(metadata.get(f"fusile.{key}", "{}")) for key in ("tied", "values"))
        return found | {name: found[first] for name, first in tied.items()} | values
    except (AttributeError, KeyError, TypeError, ValueError) as error:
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
    """The names of the first dict, with those together that share an array in any of the dicts."""
    groups = {name: [name] for name in trees[0]}
    for leaves in trees:
        first_names: dict[int, str] = {}
        for name, leaf in leaves.items():
            if name in groups and is_array(leaf):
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
        if found[name] is not value and not np.array_equal(found[name], value):
            raise ValueError(f"{path}: {first!r} and {name!r} differ, but are tied in the tree")
    if isinstance(template, Array):
        array = fs.asarray(value, template.dtype, device=template.device)
        fs.eval(array)
        return array
    return value.astype(template.dtype) if is_array(template) else value


def _fits(value: Any, template: Any) -> bool:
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
