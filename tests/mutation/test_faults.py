"""The faults still fit the source. `python -m tests.mutation` plants them."""

import ast

from tests.mutation import faults
from tests.mutation.safeguards import SAFEGUARDS


def test_each_safeguard_can_be_taken_out_and_has_a_test():
    for safeguard in SAFEGUARDS:
        fault = faults.without(safeguard)
        original = ast.parse((faults.PACKAGE / fault.file).read_text())
        assert ast.dump(ast.parse(fault.source)) != ast.dump(original), fault.name
        assert faults.tests_of(safeguard)


def test_a_small_fault_changes_its_file():
    path = faults.PACKAGE / "_privacy/_schemes/_sampling.py"
    planted = [ast.dump(ast.parse(fault.source)) for fault in faults.every_fault(path)]
    assert planted
    assert ast.dump(ast.parse(path.read_text())) not in planted
