"""Drawing classes, such as a language model's next tokens, from their logits."""

from __future__ import annotations

import math
import operator
from typing import Any

import fusile as fs
from fusile import Array
from fusile import _dtypes as dt
from fusile.nn._activations import lead, softmax
from fusile.nn._operands import as_floating, chances, smallest_normal, widened


def sample(
    logits: Any, *, temperature: float = 1.0, top_k: int | None = None, top_p: float = 1.0, rng: Any = None
) -> Array:
    """A class for each row of `logits` (..., classes), with the chances softmax(logits / temperature).

    Only the `top_k` likeliest are drawn, and of those only the fewest whose shares add up to `top_p`. Of
    equal logits the first counts as the likelier. A temperature of 0 gives the likeliest.
    """
    x = widened(as_floating(fs.stop_gradient(logits)))
    if not x.ndim or not x.shape[-1]:
        raise ValueError(f"sample: expected logits of shape (..., classes), got {x.shape}")
    if not 0 <= temperature < math.inf or not 0 < top_p <= 1 or (top_k is not None and top_k < 1):
        raise ValueError(
            "sample: needs a finite temperature of at least 0, top_k of at least 1 and top_p in (0, 1], "
            f"got temperature={temperature}, top_k={top_k} and top_p={top_p}"
        )
    if temperature == 0:
        return x.argmax(-1)
    count = x.shape[-1] if top_k is None else min(operator.index(top_k), x.shape[-1])
    if count == x.shape[-1] and top_p == 1:
        return _drawn(lead(x, x.max(-1, keepdims=True)) / float(temperature), rng)

    best, classes = fs.top_k(x, count)
    best = lead(best, best[..., :1]) / float(temperature)
    if top_p < 1:
        shares = softmax(best)
        best = fs.where(shares.cumsum(-1) - shares < float(top_p), best, -math.inf)
    return fs.take_along_axis(classes, _drawn(best, rng)[..., None], -1)[..., 0]


def _drawn(logits: Array, rng: Any) -> Array:
    """With Gumbel's noise added, each logit is the greatest with just its own chance."""
    uniform = fs.maximum(chances(rng, logits), smallest_normal(dt.float32))  # so the noise is finite
    return (logits - fs.log(-fs.log(uniform))).argmax(-1)
