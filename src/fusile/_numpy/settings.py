"""NumPy's settings. Those for printing are NumPy's own, and those for floating-point errors are fixed."""

from __future__ import annotations

from contextlib import ContextDecorator, nullcontext

from numpy import get_printoptions, printoptions, set_printoptions

__all__ = ["errstate", "get_printoptions", "geterr", "printoptions", "set_printoptions", "seterr"]


_How = str | None


def geterr() -> dict[str, str]:
    """What happens on each kind of floating-point error, which on a device is always nothing."""
    return dict.fromkeys(["divide", "over", "under", "invalid"], "ignore")


def seterr(
    all: _How = None, divide: _How = None, over: _How = None, under: _How = None, invalid: _How = None
) -> dict[str, str]:
    """Accepts "ignore" for any kind of floating-point error, and refuses every other treatment."""
    treatments = {"all": all, "divide": divide, "over": over, "under": under, "invalid": invalid}
    for kind, treatment in treatments.items():
        if treatment not in (None, "ignore"):
            raise ValueError(
                f"{kind}={treatment!r} is not supported, since devices report no floating-point errors. "
                "Check results with isfinite."
            )
    return geterr()


class errstate(nullcontext[None], ContextDecorator):
    """A `with` block or a decorator for `seterr`. It changes nothing, since "ignore" is all that there is."""

    def __init__(
        self,
        *,
        all: _How = None,
        divide: _How = None,
        over: _How = None,
        under: _How = None,
        invalid: _How = None,
    ) -> None:
        super().__init__()
        seterr(all, divide, over, under, invalid)
