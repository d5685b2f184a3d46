"""Following a running function, one line ahead of it.

Before a line runs for the first time, the names that it mentions are looked up, and what they lead to is
reached. A line can get at an object only in this way, so each value is in the snapshot before it can be read
or changed. Only the code of functions that have been reached is followed. Any other is a library's own.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Collection, Iterable
from functools import partial
from types import CodeType, FrameType, ModuleType
from typing import Any

from fusile._frames import Line
from fusile._native import ABSENT, keys_of
from fusile._transforms.jit import mentions, purity
from fusile._transforms.jit.mentions import Global, Mentions
from fusile._transforms.jit.reach import Reach
from fusile._transforms.jit.snapshot import Snapshot, Unreplayable


class Follower:
    """Fills a snapshot whose roots are a function, its arguments, its keyword arguments and some settings."""

    def __init__(self, snapshot: Snapshot, hosts: Iterable[Any]) -> None:
        self.users_lines: set[Line] = set()  #: those that have run
        self.refusal: Unreplayable | None = None
        self._snapshot = snapshot
        self._reach = Reach(snapshot, hosts)
        self.watched = self._reach.codes
        self._lines: set[tuple[int, int, int | None]] = set()
        self._explore(self._read_roots)

    def notice(self, frame: FrameType) -> None:
        """A line is about to run."""
        code, namespace = frame.f_code, frame.f_globals
        if id(code) not in self.watched:
            if not purity.is_library(namespace) and self.refusal is None:  # it may be a finalizer
                reason = f"{code.co_qualname} is called in a way that cannot be followed"
                self.refusal = Unreplayable(reason, self._snapshot.line, may_pass=True)
        elif (key := (id(code), id(namespace), frame.f_lineno)) not in self._lines:
            self._lines.add(key)
            if not purity.is_library(namespace):
                self._snapshot.line = Line(code.co_filename, frame.f_lineno or code.co_firstlineno)
                self.users_lines.add(self._snapshot.line)
            caller = frame.f_back
            # Fusile may run a library's code for itself, and only once, as when it compiles a kernel.
            may_pass = (
                purity.is_library(namespace) and caller is not None and id(caller.f_code) not in self.watched
            )
            self._explore(partial(self._read_lines, code, namespace, [None, frame.f_lineno]))
            if self.refusal:
                self.refusal.may_pass |= may_pass

    def finish(self) -> None:
        """A kernel's Python is compiled and never run, so any line of any function may be part of one."""
        reach = self._reach
        if reach.has_kernels:
            reach.is_reading_kernels = True
            for function in reach.named_functions():
                namespace = function.__globals__
                for code in [] if purity.is_library(namespace) else mentions.with_nested(function.__code__):
                    self._explore(partial(self._read_lines, code, namespace, mentions.by_line(code)))

    def attributes(self) -> tuple[Collection[str], bool]:
        """Those that the lines have named, and whether they may have computed other names."""
        return self._reach.attributes()

    def close(self) -> None:
        self.refusal = None
        self._reach.close()

    def _explore(self, read: Callable[[], None]) -> None:
        try:
            if self.refusal is None:
                read()
                self._reach.open_all()
        except Unreplayable as refusal:
            self.refusal = refusal.with_traceback(None)
            self.watched.clear()

    def _read_roots(self) -> None:
        snapshot, reach = self._snapshot, self._reach
        _, args, kwargs, *settings = snapshot.values[0]
        for place in range(len(settings)):
            snapshot.pin(snapshot.item(0, 3 + place, "a setting of the caller"))
        positional, named = snapshot.item(0, 1, "the arguments"), snapshot.item(0, 2, "the keywords")
        snapshot.pin(snapshot.part(positional, len, "the number of arguments"))
        snapshot.pin(snapshot.part(named, keys_of))
        for place in range(len(args)):
            reach.add(snapshot.item(positional, place, f"argument {place + 1}"))
        for name in kwargs:
            reach.add(snapshot.item(named, name, f"argument {name}"))
        reach.add(snapshot.item(0, 0, "self"))

    def _read_lines(self, code: CodeType, namespace: dict[str, Any], lines: Iterable[int | None]) -> None:
        reach, by_line = self._reach, mentions.by_line(code)
        reach.entered.add(id(code))
        for line in lines:
            found = by_line.get(line) or Mentions()
            for each in found.globals:
                self._read_global(each, namespace, code)
            for name in found.cells:
                reach.cells.add(name)
            for name in found.attributes:
                reach.mention(name)
            for name in found.imports:
                self._read_import(name, namespace)

    def _read_global(self, mention: Global, namespace: dict[str, Any], code: CodeType) -> None:
        """`np.sqrt` reaches one function. Were `np` reached, any line's `.random` would lead to its state."""
        snapshot, reach, (name, attributes, is_spelled_out) = self._snapshot, self._reach, mention
        number = snapshot.item(snapshot.namespace(namespace), name, name)
        is_rebound = snapshot.values[number] is not namespace.get(name, ABSENT)
        if snapshot.values[number] is ABSENT:
            snapshot.pin(number)
            builtins = namespace.get("__builtins__", {})
            table = snapshot.namespace(builtins if type(builtins) is dict else vars(builtins))
            number = snapshot.item(table, name, name)
        while attributes and type(snapshot.values[number]) is ModuleType and not is_rebound:
            if attributes[0] in purity.REFLECTING_ATTRIBUTES:
                break
            number, attributes = reach.module_attribute(snapshot.pin(number), attributes[0]), attributes[1:]
        value = snapshot.values[number]
        is_lookup = value is hash and code.co_name == "__hash__"  # of an enum's member in a dict, say
        if is_lookup or (is_spelled_out and purity.is_pure(value)):
            snapshot.pin(number)
        else:
            reach.add(number)
        for attribute in attributes:
            reach.mention(attribute)

    def _read_import(self, name: str, namespace: dict[str, Any]) -> None:
        if namespace.get("__package__") or not name.startswith("."):
            name = importlib.util.resolve_name(name, namespace.get("__package__"))
            for each in (name, name.partition(".")[0]):
                self._reach.add(self._snapshot.item(self._snapshot.namespace(sys.modules), each, each))
