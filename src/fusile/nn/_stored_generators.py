"""Random generators as JSON, for checkpoints: Fusile's, NumPy's and Python's. This is a stored format."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

import fusile as fs
from fusile import tree

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def family(leaf: Any) -> str | None:
    """The stored name of a generator's type, or None for anything else."""
    types = {
        "fusile.random.RandomState": fs.random.RandomState,
        "fusile.random.Generator": fs.random.Generator,
        "numpy.random.RandomState": np.random.RandomState,
        "numpy.random.Generator": np.random.Generator,
        "random.Random": random.Random,
    }
    if isinstance(leaf, random.SystemRandom):  # it has no state
        return None
    return next((name for name, cls in types.items() if isinstance(leaf, cls)), None)


def encoded(rng: Any) -> dict[str, Any]:
    state: Any
    if isinstance(rng, fs.random.Generator):
        state = rng.__getstate__()["_state"]
    elif isinstance(rng, np.random.Generator):
        state = {"bits": rng.bit_generator.state, "seeds": getattr(rng.bit_generator.seed_seq, "state", {})}
    elif isinstance(rng, np.random.RandomState):
        state = {"bits": rng.get_state(legacy=False), "seeds": {}}
    else:
        state = rng.getstate()
    plain = tree.map(lambda x: x.tolist() if isinstance(x, np.ndarray | np.generic) else x, state)
    return {"type": family(rng), "state": plain}


def decoded(entry: dict[str, Any]) -> Any:
    """Raises a LookupError, TypeError or ValueError if the entry is damaged."""
    library, _, name = entry["type"].rpartition(".")
    state = entry["state"]
    rng: Any
    if library == "fusile.random":
        rng = {"Generator": fs.random.Generator, "RandomState": fs.random.RandomState}[name](0)
        rng.__setstate__({"_state": state})
    elif library == "numpy.random" and state["bits"]["bit_generator"] in _BIT_GENERATORS:
        bits = getattr(np.random, state["bits"]["bit_generator"])(np.random.SeedSequence(**state["seeds"]))
        if name == "Generator":
            bits.state, rng = state["bits"], np.random.Generator(bits)
        else:
            rng = np.random.RandomState(bits)
            rng.set_state(state["bits"])
    elif library == "random":
        version, words, gauss = state
        rng = random.Random()
        rng.setstate((version, tuple(words), gauss))
    else:
        raise ValueError(f"an unknown kind of {entry['type']}")
    return rng
