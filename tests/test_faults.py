"""`tools/faults.py` keeps up with the kernels."""

import pytest

from tests.compiling import ROOT
from tools.faults import FAULTS


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_has_one_place(name):
    fault = FAULTS[name]
    assert (ROOT / "src/headway" / fault.file).read_text().count(fault.right) == 1
    assert (ROOT / "tests" / fault.tests).exists()
