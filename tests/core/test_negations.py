"""Negated integers, over their whole range."""

import numpy as np
import pytest
from checks import assert_same
from negations import PATTERNS
from thinning import thin

import fusile as fs


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
@pytest.mark.parametrize("name", PATTERNS)
def test_a_negation_is_kept_and_wraps(device, name, dtype):
    thin(device, keep=name == "maximum")
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    hosts = rng.integers(limits.min, limits.max, (3, 300, 64), dtype)
    hosts[rng.random(hosts.shape) < 0.01] = hosts[:, 0, 0] = limits.min
    with np.errstate(all="ignore"):
        expected = PATTERNS[name](np, *hosts)
    assert_same(PATTERNS[name](fs, *map(fs.asarray, hosts)), expected)
