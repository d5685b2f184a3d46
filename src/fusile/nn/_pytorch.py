"""Where PyTorch keeps the arrays of each layer, and in what layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fusile import _trees
from fusile.nn._attention import MultiHeadAttention
from fusile.nn._layers import Chain, Dense
from fusile.nn._normalization import BatchNorm
from fusile.nn._operands import is_array
from fusile.nn._recurrent import GRU, LSTM


class Source(NamedTuple):
    """One of our arrays is `convert` of the arrays with these names."""

    names: tuple[str, ...]
    convert: Callable[..., Any] = np.asarray


class Translation(NamedTuple):
    arrays: dict[str, Any]  #: by our names, in our layouts
    missing: dict[str, str]  #: for each name of ours that has no array, one of PyTorch's that is lacking
    unexpected: list[str]


def translated(given: dict[str, Any], tree: Any) -> Translation:
    """What a state dict holds for a tree."""
    arrays, missing, used = {}, {}, set[str]()
    for name, source in _sources(tree, "", "", given):
        used.update(source.names)
        if name is None:
            continue
        if lacking := [each for each in source.names if each not in given]:
            missing[name] = lacking[0]
        else:
            arrays[name] = source.convert(*[given[each] for each in source.names])
    return Translation(arrays, missing, [name for name in given if name not in used])


def _sources(node: Any, ours: str, theirs: str, given: dict[str, Any]) -> Iterator[tuple[str | None, Source]]:
    """`ours` and `theirs` are how the names below the node start. An array for None has no use here."""
    children = _trees.children(node)
    if children is None:
        if is_array(node):
            yield ours[:-1], Source((theirs[:-1],))
        return
    special = _special(node, theirs, given)
    if isinstance(node, BatchNorm):
        yield None, Source((f"{theirs}num_batches_tracked",))
    for key, child in children.items():
        step = "" if isinstance(node, Chain) and key == "layers" else f"{key}."  # as in `Sequential`
        for name, source in _sources(child, f"{ours}{key}.", theirs + step, given):
            yield name, special.get(name.removeprefix(ours), source) if name else source


def _special(layer: Any, prefix: str, given: dict[str, Any]) -> dict[str, Source]:
    """The arrays of a layer that PyTorch names or lays out otherwise."""

    def source(convert: Callable[..., Any], *names: str) -> Source:
        return Source(tuple(prefix + name for name in names), convert)

    if isinstance(layer, Dense):
        return {"weight": source(np.transpose, "weight")}
    if isinstance(layer, LSTM):
        return {
            "input_weight": source(np.transpose, "weight_ih_l0"),
            "hidden_weight": source(np.transpose, "weight_hh_l0"),
            "bias": source(lambda a, b: a.astype(np.float64) + b, "bias_ih_l0", "bias_hh_l0"),
        }
    if isinstance(layer, GRU):
        return {
            f"{ours}_{kind}": source(np.transpose, f"{kind}_{theirs}_l0")
            for ours, theirs in [("input", "ih"), ("hidden", "hh")]
            for kind in ("weight", "bias")
        }
    if isinstance(layer, MultiHeadAttention) and f"{prefix}query.weight" not in given:
        found = {
            "output.weight": source(np.transpose, "out_proj.weight"),
            "output.bias": source(np.asarray, "out_proj.bias"),
        }
        for number, part in enumerate(("query", "key", "value")):
            for kind in ("weight", "bias"):
                found[f"{part}.{kind}"] = source(
                    lambda x, n=number: np.array_split(x, 3)[n].T, f"in_proj_{kind}"
                )
        return found
    return {}
