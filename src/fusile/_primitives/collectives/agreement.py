"""Making sure that all ranks are at the same call, before any data moves.

A library that is given different sizes hangs, or mixes up the data. So each rank first shows the others a
ticket with a digest of its call. Only if those differ do the calls travel, as JSON, for the message.
"""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fusile._backends.mpi import Ranks, has_ended

#: A digest, and the two ranks of an exchange.
_TICKET = struct.Struct("<8sii")
NOBODY = -1


class Call(NamedTuple):
    """What must be the same on all ranks, in words."""

    title: str  #: such as "all_reduce with op='sum'"
    leaves: tuple[tuple[str, str], ...] = ()  #: the name of each, and what it is

    def qualified(self, words: str) -> Call:
        return self._replace(title=words.format(self.title))


def ticket(call: Call, to: int | None = None, source: int | None = None) -> bytes:
    digest = hashlib.blake2b(json.dumps(call).encode(), digest_size=8).digest()
    return _TICKET.pack(digest, *[NOBODY if rank is None else rank for rank in (to, source)])


#: MPI may still write to the buffers of a request that has timed out.
_abandoned: list[object] = []


class Meeting:
    """It begins when it is made. All ranks make theirs in one order, and conclude them in that order."""

    def __init__(self, ranks: Ranks, call: Call, own: bytes) -> None:
        self._ranks, self._call, self._own = ranks, call, own
        self._tickets = bytearray(len(own) * ranks.size)
        self._request = ranks.tickets.Iallgather(own, self._tickets)

    def has_agreed(self, seconds: float) -> bool:
        """Whether all ranks have come within that time, and fit together."""
        return has_ended(self._request, seconds) and self._fits()

    def conclude(self, seconds: float) -> None:
        """Raises TimeoutError if a rank does not come, and on all ranks ValueError if they disagree."""
        self._wait(self._request, seconds)
        if self._fits():
            return
        if len({digest for digest, *_ in _TICKET.iter_unpack(self._tickets)}) == 1:
            raise ValueError(f"{self._call.title}: {_crossed(bytes(self._tickets))}")
        raise ValueError(_difference(self._all_calls(seconds)))

    def _fits(self) -> bool:
        return _fit(bytes(self._tickets))

    def _all_calls(self, seconds: float) -> list[Call]:
        details, own = self._ranks.details, json.dumps(self._call).encode()
        lengths = np.empty(self._ranks.size, np.int64)
        self._wait(details.Iallgather(np.array([len(own)], np.int64), lengths), seconds)
        texts = np.empty((len(lengths), lengths.max()), np.uint8)
        self._wait(details.Iallgather(own.ljust(texts.shape[1]), texts), seconds)
        return [Call(*json.loads(text.tobytes())) for text in texts]

    def _wait(self, request: Any, seconds: float) -> None:
        if not has_ended(request, seconds):
            _abandoned.append(request)
            raise TimeoutError(f"not all ranks arrived within {seconds:g} s")


@lru_cache(maxsize=256)
def _fit(tickets: bytes) -> bool:
    return len({digest for digest, *_ in _TICKET.iter_unpack(tickets)}) == 1 and not _crossed(tickets)


def _crossed(tickets: bytes) -> str:
    """Which two ranks of an exchange do not name each other, if any."""
    _, receivers, senders = zip(*_TICKET.iter_unpack(tickets), strict=True)
    for rank in range(len(senders)):
        for ours, theirs, words in (
            (receivers, senders, "rank {} has to={}, but rank {} has source={}"),
            (senders, receivers, "rank {} has source={}, but rank {} has to={}"),
        ):
            if (other := ours[rank]) != NOBODY and theirs[other] != rank:
                return words.format(rank, other, other, None if theirs[other] == NOBODY else theirs[other])
    return ""


def _difference(calls: Sequence[Call]) -> str:
    titles = [call.title for call in calls]
    if len(set(titles)) > 1:
        return f"the ranks are at different calls: {_by_rank(titles)}. All must make the same ones."
    leaves = [dict(call.leaves) for call in calls]
    for name in dict.fromkeys(name for each in leaves for name in each):
        if len(set(found := [each.get(name, "missing") for each in leaves])) > 1:
            what = f"the leaf {name!r}" if name else "the whole argument"
            return f"{titles[0]}: the ranks disagree on {what}. It is {_by_rank(found)}."
    row = next(names for names in zip(*leaves, strict=True) if len(set(names)) > 1)
    return f"{titles[0]}: the ranks have their leaves in different orders: {_by_rank(map(repr, row))}."


def _by_rank(texts: Iterable[str]) -> str:
    holders: dict[str, list[str]] = {}
    for rank, text in enumerate(texts):
        holders.setdefault(text, []).append(str(rank))

    def listed(ranks: list[str]) -> str:
        more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
        return f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks[:8])}{more}"

    return "; ".join(f"{text} on {listed(ranks)}" for text, ranks in holders.items())
