"""Integer expressions in which a negation meets a comparison or a widening, where NVIDIA's assembler errs."""

import fusile as fs


@fs.elementwise
def _largest_by_branches(a, b, c):
    best = 0 - a
    if b * -1 > best:
        best = b * -1
    if ~c + 1 > best:
        best = ~c + 1
    return best


PATTERNS = {
    "max": lambda xp, a, b, c: (-a).max(-1),
    "min": lambda xp, a, b, c: (-a).min(-1),
    "max of columns": lambda xp, a, b, c: (-a).max(0),
    "argmax": lambda xp, a, b, c: (-a).argmax(-1),
    "widened max": lambda xp, a, b, c: (-a).astype("int64").max(-1),
    "max of abs": lambda xp, a, b, c: abs(a).max(-1),
    "max of a difference": lambda xp, a, b, c: (b - a - b).max(-1),
    "max of inverted": lambda xp, a, b, c: (~a).max(-1),
    "maximum": lambda xp, a, b, c: xp.maximum(xp.maximum(-a, -b), -c),
    "minimum": lambda xp, a, b, c: xp.minimum(xp.minimum(a, -b), c),
    "abs as a maximum": lambda xp, a, b, c: xp.maximum(xp.maximum(a, -a), b),
    "clip": lambda xp, a, b, c: xp.clip(-a, -b, c).max(-1),
    "where": lambda xp, a, b, c: xp.where((top := xp.where(-a > -b, -a, -b)) > -c, top, -c),
    "branches": lambda xp, a, b, c: _largest_by_branches(a, b, c) if xp is fs else xp.max([-a, -b, -c], 0),
    "running maximum": lambda xp, a, b, c: xp.maximum.accumulate(-a, 1),
    "sum": lambda xp, a, b, c: (-a).sum(-1),
    "sum of abs": lambda xp, a, b, c: abs(a).sum(-1),
    "narrowed and widened": lambda xp, a, b, c: (-a).astype("int16").astype("int32"),
    "widened": lambda xp, a, b, c: abs(a).astype("int32") + (-b).astype("float32"),
    "unsigned": lambda xp, a, b, c: (
        (-a.astype("uint8")).astype("int16") + (-b.astype("uint16")).astype("int32")
    ),
    "remainder of abs": lambda xp, a, b, c: abs(a) % (b & 63 | 3),
    "quotient of abs": lambda xp, a, b, c: abs(a) // (b & 63 | 3) + (abs(c) >> (b & 7)),
    "less": lambda xp, a, b, c: abs(a) < -b,
    "sum that is zero": lambda xp, a, b, c: a + b == 0,
    "sums that are not zero": lambda xp, a, b, c: (a + b[:, :1]).all(-1),
    "shift": lambda xp, a, b, c: -a >> (b & 7),
    "quotient": lambda xp, a, b, c: -a // (b | 1),
}
