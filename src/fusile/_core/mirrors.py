"""Copies that stand where NumPy gives a view: `z.real`, `x.view(dtype)`, and a row picked on the device.

A node has one dtype and a window has a known offset, so none of these can be a window on its source. Such a
mirror is computed again after each write to the source, and refuses writes of its own. Once the source is
gone, as in `ifft(x).real`, it is an ordinary array.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusile._core.array import Array, Mode, owner_of, window
from fusile._fusion import boundary
from fusile._fusion.graph import Node, as_view
from fusile._fusion.layout import Shape

WriteBack = Callable[[Array, Array], None]


class _Mirror(NamedTuple):
    copy: weakref.ref[Array]
    owner: weakref.ref[Array]  #: of the source
    layout: tuple[Shape, Shape, int]  #: the source's shape, strides and offset
    compute: Callable[[Array], Array]
    write_back: WriteBack | None
    born: boundary.Boundary | None
    link: Array | None  #: the source, if that is a mirror too and must last to pass writes on

    def source(self) -> Array | None:
        """None if it is gone, or on the other side of a recording, whose replays would repeat the write."""
        owner = self.owner()
        return window(owner, *self.layout) if owner is not None and self.born is boundary.current() else None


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
        boundary.current(),
        owner if id(owner) in live else None,
    )
    return copy


def outdated_by(written: Node) -> Iterator[tuple[Array, Array]]:
    """The mirrors of a node that was written, each with its new value."""
    for key in list(_keys.get(id(written), ())):
        found = live.get(key)
        if found and (copy := found.copy()) is not None and (source := found.source()) is not None:
            yield copy, found.compute(source)


def write_back(copy: Array, value: Array) -> bool:
    """Writes to the elements that a mirror shows, if it knows how."""
    found = live.get(id(copy))
    if found is None or found.write_back is None or (source := found.source()) is None:
        return False
    found.write_back(source, value)
    return True
