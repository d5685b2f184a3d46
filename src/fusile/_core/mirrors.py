"""Copies that stand where NumPy gives a view: `z.real`, `x.view(dtype)`, and a row picked on the device.

A node has one dtype and a window has a known offset, so none of these can be a window on its source. Such a
mirror is computed again after each write to the source, and refuses writes of its own. Once the source is
gone, as in `ifft(x).real`, it is an ordinary array.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from fusile._core.array import Array, Mode, owner_of, window
from fusile._fusion import boundary
from fusile._fusion.graph import Node, as_view, base_of
from fusile._fusion.layout import Shape

WriteBack = Callable[[Array, Array], None]


class _Mirror(NamedTuple):
    copy: weakref.ref[Array]
    owner: weakref.ref[Array]  #: of the source
    layout: tuple[Shape, Shape, int]  #: the source's shape, strides and offset
    compute: Callable[[Array], Array]
    write_back: WriteBack | None
    link: Array | None  #: the source, if that is a mirror too and must last to pass writes on

    def source(self) -> Array | None:
        owner = self.owner()
        return None if owner is None else window(owner, *self.layout)


#: By the id of the copy.
live: dict[int, _Mirror] = {}
#: The keys of `live`, by the id of the source's node.
_keys: dict[int, set[int]] = {}


def mirror(
    source: Array, compute: Callable[[Array], Array], mode: Mode, write_back: WriteBack | None = None
) -> Array:
    """`compute(source)`, kept up to date. `compute` must not hold on to the source."""
    copy, owner, view = compute(source), owner_of(source), as_view(source._value)
    copy = copy if copy._base is None else copy.copy()
    copy._mode, key, node = mode, id(copy), id(view.base)

    def release(_: object) -> None:
        found = live.pop(key, None)
        if found is None:
            return
        keys.remove(key)
        if not keys:
            _keys.pop(node, None)
        if (survivor := found.copy()) is not None:
            survivor._mode = Mode.WRITABLE

    keys = _keys.setdefault(node, set())
    keys.add(key)
    live[key] = _Mirror(
        weakref.ref(copy, release),
        weakref.ref(owner, release),
        (view.shape, view.strides, view.offset),
        compute,
        write_back,
        owner if id(owner) in live else None,
    )
    return copy


def _mirrors_of(node: Node) -> Iterator[tuple[Array, _Mirror]]:
    for key in list(_keys.get(id(node), ())):
        if (found := live.get(key)) and (copy := found.copy()) is not None:
            yield copy, found


def followers(nodes: Iterable[Node]) -> set[Node]:
    """The nodes that a write to these would bring up to date."""
    found = {base_of(copy._value) for node in nodes for copy, _ in _mirrors_of(node)}
    return found and found | followers(found)


def outdated_by(written: Node) -> Iterator[tuple[Array, Array]]:
    """The mirrors of a node that was written, each with its new value."""
    for copy, found in _mirrors_of(written):
        node = base_of(copy._value)
        if (not node.recorded or boundary.is_mine(node)) and (source := found.source()) is not None:
            yield copy, found.compute(source)


def write_back(copy: Array, value: Array) -> bool:
    """Writes to the elements that a mirror shows, if it knows how."""
    found = live.get(id(copy))
    if found is None or found.write_back is None or (source := found.source()) is None:
        return False
    found.write_back(source, value)
    return True
