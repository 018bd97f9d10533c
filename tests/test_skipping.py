"""The rule on skipping, in a pytest run of its own."""

import re

import pytest

from tests.support import ROOT, run_python

CASES = """
import pytest
from tests.skipping import NO_NAMESPACE

def test_other(): pytest.importorskip("a_missing_peer")
def test_data(): pytest.skip("FRAMEFEED_REAL_DATA is not set")
def test_ray(): pytest.skip(NO_NAMESPACE)
@pytest.mark.gpu
def test_card(): pytest.skip("this needs two GPUs")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("marks", "expected"),
    [("not extras", "1 failed, 3 skipped in"), ("not gpu", "1 failed, 2 skipped, 1 des.*1 error")],
)
def test_only_cases_on_real_data_a_gpu_or_ray_may_skip(tmp_path, marks, expected):
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "test_peer.py").write_text("import pytest\npytest.importorskip('a_missing_peer')")
    options = ["-c", ROOT / "pyproject.toml", "--rootdir", tmp_path, "-m", marks, tmp_path]
    options.append("--continue-on-collection-errors")
    output = run_python("import pytest; pytest.main()", *options).stdout
    assert re.search(expected, output.splitlines()[-1])
    assert re.search(r"FAILED \S*::test_other", output)
