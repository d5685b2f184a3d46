"""The objects that a function can get at, given the names that it has mentioned so far.

An attribute or a closure variable is looked up in *every* object that has been reached, since nothing says
which is meant. Containers are taken whole. So are the objects that Fusile reads, as its code is not followed.
"""

from __future__ import annotations

import abc
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fusile import _trees
from fusile._core.array import Array
from fusile._native import attributes_of, keys_of, signature_of
from fusile._transforms.jit import anatomy, purity
from fusile._transforms.jit.guards import Comparison
from fusile._transforms.jit.mentions import with_nested
from fusile._transforms.jit.snapshot import Snapshot, Unreplayable

#: NumPy's arrays are compared at every call, which for this much takes about a millisecond.
MOST_HOST_BYTES = 4 << 20

_MAY_HAVE_STATE = "may have state or effects that a replay would miss"

_BASE, _CODE, _CLOSURE, _GLOBALS = map(attrgetter, ("base", "__code__", "__closure__", "__globals__"))
_ARRAY_BASE = attrgetter("_base")  # the property would run Python for each of a model's arrays
_FUNCTION_LABELS = {
    name: attrgetter(name)
    for name in ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__")
}


class _WatchedNames:
    """A set of names that grows, and those who want to hear of each."""

    def __init__(self) -> None:
        self.names: dict[Any, None] = {}
        self._listeners: dict[Any, list[Callable[[Any], object]]] = {}  #: under None, those for any name

    def add(self, name: Any) -> None:
        if name not in self.names:
            self.names[name] = None
            for listener in (*self._listeners.pop(name, ()), *self._listeners.get(None, ())):
                listener(name)

    def listen(self, listener: Callable[[Any], object], names: Iterable[Any] | None = None) -> None:
        for name in (None, *self.names) if names is None else names:
            if name in self.names:
                listener(name)
            else:
                self._listeners.setdefault(name, []).append(listener)


class Reach:
    """Its methods raise `Unreplayable` when they come upon state that no guard can see."""

    def __init__(self, snapshot: Snapshot, hosts: Iterable[Any]) -> None:
        """`hosts` are NumPy arguments, whose contents are left out unless they have a second name."""
        self._hosts = {id(host) for host in hosts if type(host) in (np.ndarray, np.memmap)}
        self.codes: dict[int, CodeType] = {}  #: of the functions that have been reached, by id
        self.cells = _WatchedNames()
        self.entered = _WatchedNames()  #: the ids of the code that has begun to run
        self.has_kernels = self.is_reading_kernels = False
        self._snapshot = snapshot
        self._attributes = _WatchedNames()
        self._when_reflecting: list[Callable[[], None]] | None = []  #: None once it has happened
        self._waiting: deque[int] = deque()
        self._reached: set[int] = set()
        self._opened: set[int] = set()
        self._functions: list[int] = []
        self._unnamed: set[int] = set()  #: special methods, which were reached without being mentioned
        self._host_bytes = 0

    def add(self, number: int) -> None:
        if number not in self._reached:
            self._reached.add(number)
            self._waiting.append(number)

    def mention(self, attribute: str) -> None:
        if attribute in purity.STATEFUL_ATTRIBUTES and not self.is_reading_kernels:
            raise Unreplayable(f"{attribute} {_MAY_HAVE_STATE}", self._snapshot.line)
        if attribute in purity.REFLECTING_ATTRIBUTES:
            self._reflect()
        self._attributes.add(attribute)

    def open_all(self) -> None:
        """Guards the values that have been added, and all that they lead to."""
        while self._waiting:
            self._open(self._waiting.popleft())

    def named_functions(self) -> Iterator[FunctionType]:
        """With those that are reached meanwhile."""
        for number in self._functions:
            if not {number, self._snapshot.guards[number].parent} & self._unnamed:
                yield self._snapshot.values[number]

    def attributes(self) -> tuple[Collection[str], bool]:
        return self._attributes.names, self._when_reflecting is None

    def close(self) -> None:
        """The listeners refer back to this object, and would keep the user's alive until a collection."""
        self._attributes = self.cells = self.entered = _WatchedNames()
        self._when_reflecting = None

    def _refuse(self, number: int) -> None:
        snapshot = self._snapshot
        value, what = snapshot.values[snapshot.pin(number)], snapshot.path(number)
        if not self.is_reading_kernels:  # there `print` is the device's, and the rest does not compile
            what += "" if callable(value) else f", of type {type(value).__name__},"
            raise Unreplayable(f"{what} {_MAY_HAVE_STATE}", snapshot.line)

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._opened
        self._opened.add(id(value))
        return is_new

    def _reflect(self) -> None:
        """Code reads an attribute whose name is computed, so from here on all attributes count."""
        if not self.is_reading_kernels:
            actions, self._when_reflecting = self._when_reflecting or [], None
            for action in actions:
                action()

    def _on_reflection(self, action: Callable[[], None]) -> None:
        if self._when_reflecting is None:
            action()
        else:
            self._when_reflecting.append(action)

    def _offer(self, read: Callable[[str], None], names: Collection[str]) -> None:
        """Each of the attributes is read if it is mentioned, and all are upon reflection."""
        self._attributes.listen(read, names)
        self._on_reflection(partial(_for_each, read, [name for name in names if not _is_special(name)]))

    # Each kind of value

    def _open(self, number: int) -> None:
        snapshot = self._snapshot
        value = snapshot.values[number]
        cls = type(value)
        if cls is Array:
            if snapshot.identify(number) == number:
                snapshot.pin(snapshot.part(number, signature_of))
                snapshot.arrays.append(number)
                self._attributes.listen(partial(self._read_base, number), ["base"])
        elif id(value) in self._hosts and snapshot.identify(number) == number:
            if not value.flags.c_contiguous:  # its upload has other strides
                self._attributes.listen(lambda _: self._refuse(number), ["strides"])
        elif anatomy.is_atom(value):
            snapshot.pin(number)
        elif purity.is_pure(value):
            snapshot.pin(number)
            self.has_kernels |= cls is FunctionType and purity.compiles_python(value)
            if purity.is_reflecting(value):
                self._reflect()
            if cls.__module__ == "typing":
                self._read_registrations()
        elif issubclass(cls, type):
            snapshot.numbers.setdefault(id(value), number)
            self._open_class(snapshot.pin(number), value)
        elif issubclass(cls, ModuleType):
            snapshot.numbers.setdefault(id(value), number)
            self._open_module(snapshot.pin(number))
        elif cls is FunctionType:
            self._open_function(number)
        elif purity.is_ours(cls) and not _trees.kind_of(cls):
            self._open_our_object(number)
        elif anatomy.is_foreign(value):
            self._refuse(number)
        elif anatomy.native_base(cls) in anatomy.WITHOUT_IDENTITY and not cls.__dictoffset__:
            snapshot.expect(number, Comparison.TYPE, cls)
            self._open_object(number)
        else:
            number = snapshot.identify(number)
            if self._is_new(value):
                self._open_object(number)

    def _read_registrations(self) -> None:
        """`isinstance` depends on them."""
        self._snapshot.pin(self._snapshot.part(0, _registrations, "the count of ABC.register calls"))

    def _read_base(self, number: int, name: str) -> None:
        getter = _ARRAY_BASE if type(self._snapshot.values[number]) is Array else _BASE
        self.add(self._snapshot.part(number, getter, f"{self._snapshot.path(number)}.base"))

    def _open_object(self, number: int) -> None:
        snapshot = self._snapshot
        value, path = snapshot.values[number], snapshot.path(number)
        cls = type(value)
        base = anatomy.native_base(cls)
        if base is np.ndarray:
            self._host_bytes += value.nbytes
            if self._host_bytes > MOST_HOST_BYTES:
                reason = f"{path} is too large a NumPy array to compare at every call. Use fs.asarray on it"
                raise Unreplayable(reason, snapshot.line)
            self._attributes.listen(partial(self._read_base, number), ["base"])
        for getter in anatomy.PARTS[base]:
            self.add(snapshot.part(number, getter))
        if issubclass(base, list | tuple):
            count = snapshot.pin(snapshot.part(number, base.__len__, f"the length of {path}"))
            for place in range(snapshot.values[count]):
                self.add(snapshot.item(number, place, f"{path}[{place}]"))
        elif issubclass(base, dict):
            self._open_dict(number)
        if cls is not base and base is not np.generic:
            self._open_class(number, cls)
            self._attributes.listen(lambda _: snapshot.pin(snapshot.part(number, type)), ["__class__"])
        self._open_attributes(number)

    def _open_dict(self, number: int) -> None:
        snapshot, path = self._snapshot, self._snapshot.path(number)
        keys = snapshot.part(number, keys_of, f"the keys of {path}")
        self.add(keys)
        if anatomy.is_atom(snapshot.values[keys]):
            for key in snapshot.values[keys]:
                self.add(snapshot.item(number, key, f"{path}[{key!r}]"))
        else:
            self.add(snapshot.part(number, _values_of))

    def _open_attributes(self, number: int) -> None:
        snapshot = self._snapshot
        value, path = snapshot.values[number], snapshot.path(number)
        cls, slots, table = type(value), anatomy.slots_of(type(value)), -1
        names = list(slots)
        is_local = issubclass(cls, threading.local)
        if is_local or cls.__dictoffset__:
            table = snapshot.identify(
                snapshot.part(number, anatomy.thread_attributes if is_local else attributes_of)
            )
            names += snapshot.values[snapshot.pin(snapshot.part(table, keys_of, f"the attributes of {path}"))]

        def find(name: str) -> int:
            if name in slots:
                return snapshot.part(number, slots[name], f"{path}.{name}")
            return snapshot.item(table, name, f"{path}.{name}")

        def read(name: str) -> None:
            self.add(find(name))

        self._offer(read, names)
        if _trees.kind_of(cls) or any(map(purity.is_unfollowed, cls.__mro__)):
            for name in names:
                held = snapshot.values[find(name)]
                if purity.is_unfollowed(cls) or not anatomy.is_inert(held):
                    read(name)
                else:  # a walk of the tree passes it by, as it does a model's log file
                    snapshot.identify(find(name))
                    methods = [each for each in dir(type(held)) if not _is_special(each)]
                    self._attributes.listen(lambda _, name=name: read(name), methods)  # type: ignore[misc]

    def _open_our_object(self, number: int) -> None:
        """An optimizer, a generator or a decorated function. What it keeps in private tables are caches."""
        snapshot = self._snapshot
        value, path = snapshot.values[snapshot.pin(number)], snapshot.path(number)
        cls = type(value)
        snapshot.numbers.setdefault(id(value), number)
        self.has_kernels |= purity.compiles_python(cls)
        if purity.is_stateful(cls):
            self._refuse(number)
        elif cls.__dictoffset__ and self._is_new(value):
            self._open_class(number, cls)
            table = snapshot.part(number, attributes_of)
            snapshot.pin(snapshot.part(table, keys_of, f"the attributes of {path}"))
            for name, held in snapshot.values[table].items():
                if not name.startswith("_") or callable(held) or type(held) in (tuple, Array, type(None)):
                    self.add(snapshot.item(table, name, f"{path}.{name}"))
                elif purity.is_ours(type(held)):
                    snapshot.pin(snapshot.item(table, name, f"{path}.{name}"))

    def _open_class(self, number: int, cls: type) -> None:
        """`number` is the class or an instance."""
        if not self._is_new(cls):
            return
        if issubclass(cls, abc.ABCMeta):
            self._read_registrations()
        ours = [base for base in cls.__mro__ if purity.is_ours(base)]
        if any(map(purity.is_stateful, ours)):
            self._refuse(number)
        for base in cls.__mro__:
            if anatomy.is_written_in_python(base) and not purity.is_pure(base):
                self._open_class_attributes(base, ours)
            elif not (base in ours or base in anatomy.PARTS or purity.is_pure(base)):
                self._refuse(number)
        if (kind := _trees.kind_of(cls)) and not kind.role:  # `tree.register` takes the user's functions
            for function in (kind.split, kind.join):
                self.add(self._snapshot.constant(function, f"what is registered for {cls.__name__}"))
        if type(cls) is not type:
            self._open_class(number, type(cls))

    def _open_class_attributes(self, cls: type, ours: list[type]) -> None:
        """Python calls special methods without naming them. `ours` are the bases whose code is Fusile's."""
        snapshot, members = self._snapshot, anatomy.class_attributes(cls)
        table = snapshot.constant(members, cls.__name__)
        snapshot.class_dicts.add(table)
        snapshot.pin(snapshot.part(table, keys_of, f"the attributes of {cls.__name__}"))

        def read(name: str) -> None:
            number = snapshot.item(table, name, f"{cls.__name__}.{name}")
            self._unnamed.discard(number)
            self.add(number)

        if purity.is_ours(cls):
            self._attributes.listen(read, members)
            return read("__call__")
        itself = snapshot.constant(cls, cls.__name__)
        snapshot.pin(snapshot.part(itself, vars(type)["__bases__"]))
        self._attributes.listen(partial(self._read_label, itself), ["__name__", "__qualname__"])
        self._offer(read, members)
        used_by_ours = set().union(*map(_names_in, ours))
        for name, member in members.items():
            if name == "__call__" or (name in used_by_ours and not _is_special(name)):
                read(name)
            elif _is_special(name) and (callable(member) or type(member) in (property, classmethod)):
                number = snapshot.item(table, name, f"{cls.__name__}.{name}")
                if number not in self._reached:
                    self._unnamed.add(number)
                    self.add(number)

    def _open_module(self, number: int) -> None:
        snapshot = self._snapshot
        module = snapshot.values[number]
        if not self._is_new(module):
            return
        members = attributes_of(module)

        def read(name: str) -> None:
            self.add(self.module_attribute(number, name))

        def read_all() -> None:
            snapshot.pin(snapshot.part(snapshot.namespace(members), keys_of, snapshot.path(number)))
            _for_each(read, [name for name in members if not _is_special(name)])

        self._open_class(number, type(module))
        if purity.is_pure_module(members.get("__name__")):
            self._attributes.listen(read, dir(module))
        else:
            self._attributes.listen(read)
            self._on_reflection(read_all)

    def module_attribute(self, number: int, name: str) -> int:
        snapshot = self._snapshot
        module = snapshot.values[number]
        members = attributes_of(module)
        table = snapshot.namespace(members)
        if name not in members and purity.is_pure_module(members.get("__name__")):
            getattr(module, name, None)  # NumPy imports its parts on demand
        elif name not in members:
            self.add(snapshot.item(table, "__getattr__", f"{snapshot.path(number)}.{name}"))
        return snapshot.item(table, name, f"{snapshot.path(number)}.{name}")

    def _open_function(self, number: int) -> None:
        """A function counts by its code and what it holds, so a new closure of the same lambda passes."""
        snapshot = self._snapshot
        function = snapshot.values[number]
        if purity.is_stateful(function):
            return self._refuse(number)
        if snapshot.identify(number) != number:
            return
        code = function.__code__
        snapshot.pin(snapshot.part(number, _CODE))
        for name in code.co_freevars:  # a closure that is made inside may share a cell that nothing reads
            self._find_cell(number, name)
        if purity.is_ours(function):
            self.has_kernels |= purity.compiles_python(function)
            return _for_each(partial(self._read_cell, number), code.co_freevars)
        self._functions.append(number)
        for each in with_nested(code):
            self.codes[id(each)] = each
        self.cells.listen(partial(self._read_cell, number), code.co_freevars)
        self.entered.listen(partial(self._enter, number), [id(code)])
        self._attributes.listen(partial(self._read_label, number), _FUNCTION_LABELS)
        self._open_attributes(number)

    def _read_label(self, number: int, name: str) -> None:
        self.add(self._snapshot.part(number, _FUNCTION_LABELS[name], f"{self._snapshot.path(number)}.{name}"))

    def _enter(self, number: int, code: int) -> None:
        self._snapshot.pin(self._snapshot.part(number, _GLOBALS))
        _for_each(partial(self._read_label, number), ["__defaults__", "__kwdefaults__"])

    def _find_cell(self, number: int, name: str) -> int:
        snapshot = self._snapshot
        place = snapshot.values[number].__code__.co_freevars.index(name)
        return snapshot.identify(snapshot.item(snapshot.part(number, _CLOSURE), place, name))

    def _read_cell(self, number: int, name: str) -> None:
        self.add(self._snapshot.part(self._find_cell(number, name), anatomy.CELL))


def _registrations(_: object) -> object:
    return abc.get_cache_token()


def _values_of(table: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(dict.values(table))


def _names_in(cls: type) -> set[str]:
    """Those that a class defines, and that its methods mention."""
    methods = [getattr(member, "fget", member) for member in vars(cls).values()]
    codes = [method.__code__ for method in methods if type(method) is FunctionType]
    return {*vars(cls), *[name for code in codes for each in with_nested(code) for name in each.co_names]}


def _is_special(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _for_each(action: Callable[[str], None], names: Iterable[str]) -> None:
    for name in names:
        action(name)
