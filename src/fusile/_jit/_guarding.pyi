from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from fusile._array.array import Array
from fusile._runtime import Memory

ABSENT: Any

def check(guards: tuple[tuple[Any, ...], ...], roots: object, /) -> list[Any] | int:
    """The value that each guard has fetched, or the number of a guard that fails."""

def fetch(how: int, parent: object, operand: object, /) -> Any: ...
def is_same(a: object, b: object, /) -> bool:
    """Numbers, strings and tuples compare by type and value, and all else by identity."""

def attributes_of(value: object, /) -> dict[str, Any]:
    """The `__dict__` of an instance, a function or a module, without asking its class."""

def keys_of(table: dict[Any, Any], /) -> tuple[Any, ...]: ...
def signature_of(x: Array, /) -> tuple[Any, ...]:
    """Shape, dtype, strides unless contiguous, engine, mode, and the node's `exposed` and `recorded`."""

def locate(values: list[Any], numbers: list[int], /) -> tuple[list[Memory], list[int]] | None:
    """The memories and offsets of the arrays at those places in `values`, or None if one is pending."""

def watch(
    watched: Mapping[int, object],
    notice: Callable[[FrameType], None],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    /,
) -> tuple[Any, bool]:
    """Calls the function. Gives its result, and whether all of the call could be followed.

    `notice` is called before each line of the code objects whose ids are in `watched`, which may grow
    meanwhile, and at the start of any Python function that they call.
    """
