"""What a work-item can do inside an `@fs.kernel`.

These functions have meaning only there: the kernel compiler replaces each call, and calling one from
ordinary Python is an error. Axes are numbered 0 to 2, and axis 0 varies fastest.

On every device a subgroup is 32 neighbouring work-items of a group, its lanes. Like a barrier, a `subgroup_`
call must be reached by the whole group.
"""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any


def _outside(name: str) -> RuntimeError:
    return RuntimeError(
        f"fs.simt.{name} can only be called in a kernel. Decorate the function with @fs.kernel."
    )


def global_id(axis: int = 0) -> int:
    """This work-item's position among all of them, from 0 up to `size`."""
    raise _outside("global_id")


def local_id(axis: int = 0) -> int:
    """This work-item's position within its group."""
    raise _outside("local_id")


def group_id(axis: int = 0) -> int:
    """The position of this work-item's group."""
    raise _outside("group_id")


def group_size(axis: int = 0) -> int:
    """How many work-items a group has along `axis`. It is a constant if the launch gives `group`."""
    raise _outside("group_size")


def shared(shape: int | tuple[int, ...], dtype: Any) -> Any:
    """An uninitialized array that the work-items of a group share. The shape must be known at the launch."""
    raise _outside("shared")


def local(shape: int | tuple[int, ...], dtype: Any) -> Any:
    """An uninitialized array of this work-item's own. The shape must be known at the launch."""
    raise _outside("local")


def barrier() -> None:
    """Waits for the whole group. Afterwards each work-item sees what the others wrote before it."""
    raise _outside("barrier")


def lane_id() -> int:
    """This work-item's position within its subgroup, from 0 to 31."""
    raise _outside("lane_id")


def subgroup_id() -> int:
    """The position of this work-item's subgroup within its group."""
    raise _outside("subgroup_id")


def subgroup_sum(value: Any) -> Any:
    """The sum over the subgroup, in a fixed order. Bools are counted, and integers widen to 64 bits."""
    raise _outside("subgroup_sum")


def subgroup_min(value: Any) -> Any:
    """The least value in the subgroup, or NaN if there is one."""
    raise _outside("subgroup_min")


def subgroup_max(value: Any) -> Any:
    """The greatest value in the subgroup, or NaN if there is one."""
    raise _outside("subgroup_max")


def subgroup_any(condition: Any) -> bool:
    """Whether it holds in any lane of the subgroup."""
    raise _outside("subgroup_any")


def subgroup_all(condition: Any) -> bool:
    """Whether it holds in every lane of the subgroup."""
    raise _outside("subgroup_all")


def subgroup_ballot(condition: Any) -> Any:
    """A uint32 whose bit `i` is set if the condition holds in lane `i`."""
    raise _outside("subgroup_ballot")


def subgroup_shuffle(value: Any, lane: int) -> Any:
    """The value that lane `lane % 32` of the subgroup has passed."""
    raise _outside("subgroup_shuffle")


def subgroup_shuffle_up(value: Any, distance: int) -> Any:
    """The value of lane `lane_id() - distance`, or this lane's own if there is no such lane."""
    raise _outside("subgroup_shuffle_up")


def subgroup_shuffle_down(value: Any, distance: int) -> Any:
    """The value of lane `lane_id() + distance`, or this lane's own if there is no such lane."""
    raise _outside("subgroup_shuffle_down")


def subgroup_shuffle_xor(value: Any, distance: int) -> Any:
    """The value of lane `lane_id() ^ distance`, or this lane's own if there is no such lane."""
    raise _outside("subgroup_shuffle_xor")


def fma(x: Any, y: Any, z: Any) -> Any:
    """`x * y + z` in one instruction, with one rounding. Written with operators, it is rounded twice."""
    raise _outside("fma")


def atomic_add(array: Any, index: int | tuple[int, ...], value: Any) -> Any:
    """Adds `value` to `array[index]` in one indivisible step, and returns the old value."""
    raise _outside("atomic_add")


def atomic_sub(array: Any, index: int | tuple[int, ...], value: Any) -> Any:
    """Subtracts `value` from `array[index]` in one indivisible step, and returns the old value."""
    raise _outside("atomic_sub")


def atomic_min(array: Any, index: int | tuple[int, ...], value: Any) -> Any:
    """Lowers `array[index]` to at most `value` in one indivisible step, and returns the old value."""
    raise _outside("atomic_min")


def atomic_max(array: Any, index: int | tuple[int, ...], value: Any) -> Any:
    """Raises `array[index]` to at least `value` in one indivisible step, and returns the old value."""
    raise _outside("atomic_max")


def atomic_exchange(array: Any, index: int | tuple[int, ...], value: Any) -> Any:
    """Puts `value` in `array[index]` in one indivisible step, and returns the old value."""
    raise _outside("atomic_exchange")


def atomic_and(array: Any, index: int | tuple[int, ...], value: Any) -> Any:
    """Does `array[index] &= value` on integers in one indivisible step, and returns the old value."""
    raise _outside("atomic_and")


def atomic_or(array: Any, index: int | tuple[int, ...], value: Any) -> Any:
    """Does `array[index] |= value` on integers in one indivisible step, and returns the old value."""
    raise _outside("atomic_or")


def atomic_xor(array: Any, index: int | tuple[int, ...], value: Any) -> Any:
    """Does `array[index] ^= value` on integers in one indivisible step, and returns the old value."""
    raise _outside("atomic_xor")


def atomic_cas(array: Any, index: int | tuple[int, ...], expected: Any, value: Any) -> Any:
    """Puts `value` in `array[index]` if that has the same bits as `expected`, and returns the old value."""
    raise _outside("atomic_cas")


if not TYPE_CHECKING:
    __all__ = sorted(name for name, x in globals().items() if name[0] != "_" and inspect.isfunction(x))

    def __dir__():
        return __all__
