"""Numba's disk cache only ever saves time."""

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow

# One small kernel. It prints how often that was compiled, and not loaded.
PROGRAM = """
import numpy as np
from framefeed.plan.loops import write_offsets
{}
write_offsets(np.array([2, 3]), np.array([0, 2]), ends := np.zeros(3, np.int64))
assert ends.tolist() == [0, 2, 5]
print(write_offsets.stats.cache_misses.total())
"""


def compilations(cache, first=""):
    return int(run_python(PROGRAM.format(first), env={"NUMBA_CACHE_DIR": str(cache)}).stdout)


def test_damaged_files_are_compiled_again_and_replaced(tmp_path):
    assert compilations(tmp_path) == 1
    for pattern in ("*.nbc", "*.nbi"):
        (damaged,) = tmp_path.rglob(pattern)
        damaged.write_bytes(damaged.read_bytes()[:40])
        assert [compilations(tmp_path), compilations(tmp_path)] == [1, 0]


def test_a_full_cache_costs_only_compiling(tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1, -1))"
    assert compilations(tmp_path, full) == 1


def test_a_numba_without_the_private_short_cut_still_loads_the_cache(tmp_path):
    other_numba = """
from numba.core.caching import Cache
private = Cache._load_overload
del Cache._load_overload
Cache.load_overload = lambda self, sig, context: context.refresh() or private(self, sig, context)
"""
    assert [compilations(tmp_path, other_numba), compilations(tmp_path, other_numba)] == [1, 0]
