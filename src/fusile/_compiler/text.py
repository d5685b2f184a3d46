"""Users' text in generated source. Whatever it holds, it comes out as ASCII that a compiler won't act on."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from fusile import _dtypes as dt
from fusile._compiler import ir

_LONGEST_NAME = 48  # some OpenCL drivers name files after kernels
_PRINTF_ARGUMENTS = 32  # CUDA's limit


def identifier(text: str) -> str:
    """Letters, digits and inner underscores, starting with a letter. Possibly empty."""
    words = re.findall("[A-Za-z0-9]+", text.encode("ascii", "backslashreplace").decode())
    name = "_".join(words)[:_LONGEST_NAME].rstrip("_")
    return f"n{name}" if name[:1].isdigit() else name


class Names(dict[ir.Register | ir.Buffer, str]):
    """Hands out distinct names, which depend only on the order of the requests.

    A hinted name ends in one underscore, as no keyword, built-in or macro of any target does.
    """

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}

    def __missing__(self, thing: ir.Register | ir.Buffer) -> str:
        name = self[thing] = self.fresh(thing.name)
        return name

    def fresh(self, hint: str = "") -> str:
        stem = hint and identifier(hint)
        while True:
            count = self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}{count if count > 1 else ''}_" if stem else f"t{count}"
            if name not in self._taken:
                self._taken.add(name)
                return name


def comment(text: str) -> str:
    """One line that does not run on into the next, by a backslash or by the trigraph for one."""
    line = " ".join(text.split()).encode("ascii", "backslashreplace").decode()
    return re.sub("[^ -~]", " ", line).replace("??/", "?? /").rstrip("\\ ")


def printf_calls(pieces: Sequence[str | ir.Operand], long: str) -> Iterator[tuple[bytes, list[ir.Operand]]]:
    """The formats and operands that print one line. Integers are to be widened to 64 bits, called `long`."""
    template, operands = "", list[ir.Operand]()
    for piece in pieces:
        if isinstance(piece, str):
            template += piece.replace("%", "%%").replace("\0", "\\x00")
            continue
        if len(operands) == _PRINTF_ARGUMENTS:
            yield template.encode(errors="backslashreplace"), operands
            template, operands = "", []
        operands.append(piece)
        if piece.dtype.kind == "f":
            template += "%.7g" if piece.dtype is dt.float32 else "%.16lg"  # without the l, PoCL narrows it
        else:
            template += f"%{long}u" if piece.dtype is dt.uint64 else f"%{long}d"
    yield (template + "\n").encode(errors="backslashreplace"), operands


def escaped(data: bytes, escape: str) -> str:
    """The inside of a string literal. `escape` formats a byte that cannot stand for itself."""
    return "".join(chr(c) if 32 <= c < 127 and c not in b'"\\?' else escape.format(c) for c in data)
