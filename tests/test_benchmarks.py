"""The command for a GPU runs here too, and the roofline costs a program as worked out by hand."""

import importlib
import re
import subprocess
import sys

import pytest

from tests.processes import ROOT, worker_environment

PROGRAM = """
%doubled (p: f32[1000000000]) -> f32[1000000000] {
  %p = f32[1000000000]{0} parameter(0)
  ROOT %sum = f32[1000000000]{0} add(%p, %p)
}

%body (x: f32[1000000000]) -> f32[1000000000] {
  %x = f32[1000000000]{0} parameter(0)
  ROOT %twice = f32[1000000000]{0} fusion(%x), kind=kLoop, calls=%doubled
}

ENTRY %main (a: bf16[10000,20000], v: f32[1000000000]) -> bf16[10000,10000] {
  %a = bf16[10000,20000]{1,0} parameter(0)
  %v = f32[1000000000]{0} parameter(1)
  %fixed = f32[1000000000]{0} while(%v), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %open = f32[1000000000]{0} while(%fixed), body=%body
  ROOT %gram = bf16[10000,10000]{1,0} dot(%a, %a), lhs_contracting_dims={1}
}
"""


def test_the_roofline_of_two_loops_and_a_product(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    hlo, roofline = map(importlib.import_module, ["hlo", "roofline"])
    found = [x.seconds for x in roofline.kernels(hlo.entry_of(PROGRAM), lambda loop: 1.5)]
    assert found == pytest.approx([3 * 8e9 / 3.35e12, 1.5 * 8e9 / 3.35e12, 4e12 / 989e12])


@pytest.mark.slow
def test_the_command_for_a_gpu_runs_its_tests_and_prints_its_table():
    script = ROOT / "benchmarks" / "private_gpu.py"
    command = [sys.executable, script, "--models", "mlp", "--tests", "ordinary_rows"]
    output = subprocess.check_output(command, env=worker_environment(), text=True)
    assert "1 passed" in output
    assert re.search(r"\| mlp \| 64 \| [\d.]+ ms \| \d+\.\d\d \|", output)
