"""Finds the syntax tree of a function, and points at places in it."""

from __future__ import annotations

import ast
import inspect
import linecache
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType, FunctionType
from typing import Any, TypeAlias

from fusile._errors import CompileError
from fusile._runtime.interrupts import uninterrupted

Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Source:
    """The text of a function's file as it was when the function was first seen."""

    def __init__(self, code: CodeType, lines: list[str]) -> None:
        self.code = code
        self.lines = lines

    @cached_property
    def definition(self) -> Definition:
        code = self.code
        matches = [node for node in _definitions("".join(self.lines)) if _defines(node, code)]
        if not matches:
            problem = "has changed since it was loaded" if self.lines else "cannot be found"
            raise CompileError(
                f"the source of {code.co_name} ({code.co_filename}, line {code.co_firstlineno}) {problem}. "
                "Define the function in a file or a notebook cell, not with exec or at a bare prompt."
            )
        return matches[-1]  # of nested lambdas, the innermost


@uninterrupted  # reading a file swallows OSError, which a signal handler's TimeoutError is
def source_of(function: FunctionType) -> Source:
    code = function.__code__
    source = _source(code, code.co_filename, id(code))
    if not source.lines:
        linecache.checkcache(code.co_filename)
        source.lines = linecache.getlines(code.co_filename, function.__globals__)
    if not source.lines:
        with suppress(OSError):  # newer Pythons keep what is typed at their prompt
            source.lines = inspect.findsource(code)[0]
    return source


@lru_cache(maxsize=1024)
def _source(code: CodeType, filename: str, identity: int) -> Source:
    """Code objects of different files, or of different versions of a file, can be equal."""
    return Source(code, [])


@lru_cache(maxsize=16)
def _definitions(text: str) -> list[Definition]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has given them once
            tree = ast.parse(text)
    except SyntaxError:
        return []
    return [node for node in ast.walk(tree) if isinstance(node, Definition)]


def _defines(node: Definition, code: CodeType) -> bool:
    parameters = tuple(parameter.arg for parameter in node.args.posonlyargs + node.args.args)
    if parameters != code.co_varnames[: code.co_argcount]:
        return False
    if not isinstance(node, ast.Lambda):
        first = node.decorator_list[0] if node.decorator_list else node
        return node.name == code.co_name and first.lineno == code.co_firstlineno
    if code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    return all(start <= first and last <= end for first, last in _spans(code))


def _spans(code: CodeType) -> Iterator[tuple[Any, Any]]:
    for line, end_line, column, end_column in code.co_positions():
        if end_column:
            yield (line, column), (end_line, end_column)


@dataclass(frozen=True, slots=True)
class Location:
    source: Source
    node: Any
    caller: Location | None

    @property
    def filename(self) -> str:
        return self.source.code.co_filename

    @property
    def lineno(self) -> int:
        return self.node.lineno

    @property
    def text(self) -> str:
        return self.source.lines[self.lineno - 1].strip()

    def __str__(self) -> str:
        """The line with its culprit underlined, then the calls that led to it."""
        node, line = self.node, self.source.lines[self.lineno - 1].rstrip().encode()
        before = line[: node.col_offset].decode().lstrip()
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        marked = line[node.col_offset : end].decode()
        report = [f"  {self._heading()}", f"    {self.text}", f"    {' ' * len(before)}{'^' * len(marked)}"]
        caller = self.caller
        while caller:
            report.append(f"  called from {caller._heading()}")
            caller = caller.caller
        return "\n".join(report)

    def _heading(self) -> str:
        return f'File "{self.filename}", line {self.lineno}, in {self.source.code.co_name}'

    def mark(self, error: Any) -> Any:
        """Points an error here, unless it points somewhere already."""
        if not hasattr(error, "lineno"):
            error.args = (f"{error}\n{self}",)
            error.filename, error.lineno = self.filename, self.lineno
        return error
