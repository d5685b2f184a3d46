"""The names that each line of a function mentions. This is all that `fs.jit` knows of bytecode."""

from __future__ import annotations

import dis
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

#: Their second argument names an attribute.
ACCESSORS = frozenset(["getattr", "hasattr", "setattr", "delattr", "__setattr__"])

_ATTRIBUTE_ACCESS = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_SECOND_ARGUMENT_IS_LITERAL = re.compile(
    r"LOAD_(?:FAST\w*|DEREF|GLOBAL) (?:LOAD_ATTR )*LOAD_CONST (?P<third>LOAD_(?:CONST|FAST) )?(?:PRE)?CALL "
)


class Global(NamedTuple):
    name: str
    attributes: tuple[str, ...]  #: those that follow at once, as in `np.linalg.norm`
    is_spelled_out: bool  #: it is one of the `ACCESSORS`, called with a literal name


@dataclass
class Mentions:
    globals: list[Global] = field(default_factory=list)
    cells: list[str] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)  #: of any object
    imports: list[str] = field(default_factory=list)  #: with a dot in front for each level


def with_nested(code: CodeType) -> list[CodeType]:
    inner = [constant for constant in code.co_consts if type(constant) is CodeType]
    return [code, *[each for nested in inner for each in with_nested(nested)]]


def by_line(code: CodeType) -> dict[int | None, Mentions]:
    return _by_line(code, id(code))  # equal code objects may differ in their lines


@lru_cache(maxsize=1024)
def _by_line(code: CodeType, identity: int) -> dict[int | None, Mentions]:
    steps = list(_instructions(code))
    lines: defaultdict[int | None, Mentions] = defaultdict(Mentions)
    chained = 0
    for place, step in enumerate(steps):
        line = lines[step.positions.lineno if step.positions else None]
        name, opname = step.argval, step.opname
        if chained:
            chained -= 1
        elif opname == "MATCH_CLASS":  # it reads the attributes that the pattern or the class lists
            line.attributes.append("__dict__")
        elif opname == "IMPORT_NAME":
            line.imports.append("." * steps[place - 2].argval + name)
        elif step.opcode in dis.hasfree:
            line.cells += [name] * ("DEREF" in opname)
        elif step.opcode in dis.hasname:
            literal = _literal_name(steps[place + 1 : place + 9]) if name in ACCESSORS else None
            line.attributes += [literal] if literal else []
            if "GLOBAL" in opname or opname == "LOAD_NAME":
                chain = list(takewhile(_continues_a_chain, steps[place + 1 :])) if "LOAD" in opname else []
                line.globals.append(Global(name, tuple(each.argval for each in chain), bool(literal)))
                chained = len(chain)
            elif not literal:
                line.attributes.append(name)
    return dict(lines)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Without those that do nothing to a value. A jump to one of those must still end a chain."""
    for step in dis.get_instructions(code):
        if step.opname not in ("EXTENDED_ARG", "PUSH_NULL") or step.is_jump_target:
            yield step


def _continues_a_chain(step: dis.Instruction) -> bool:
    return step.opname in _ATTRIBUTE_ACCESS and not step.is_jump_target


def _literal_name(steps: Sequence[dis.Instruction]) -> str | None:
    """The "dt" of `getattr(self, "dt", None)`, from the instructions after the one that loads `getattr`."""
    found = _SECOND_ARGUMENT_IS_LITERAL.match("".join(f"{step.opname} " for step in steps))
    if found is None:
        return None
    call, third = len(found[0].split()) - 1, bool(found["third"])
    name = steps[call - 1 - third].argval
    return name if steps[call].arg == 2 + third and isinstance(name, str) else None
