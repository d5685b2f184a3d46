"""A sample of the large random programs. `sweep.py` runs many more on a GPU."""

import large_programs
import pytest
from thinning import is_pocl


@pytest.mark.parametrize("family", range(len(large_programs.FAMILIES)))
def test_a_large_program_agrees_with_numpy(device, family):
    for turn in range(1 if is_pocl(device) else 3):
        assert large_programs.differences(family + turn * len(large_programs.FAMILIES), 1 << 17) == []
