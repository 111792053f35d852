import re
import runpy
import subprocess
import sys

import pytest

from tests.processes import ROOT, host_name_is_loopback, worker_environment

pytestmark = pytest.mark.slow


def test_compression_learns_the_digits_with_fewer_bytes(tmp_path, monkeypatch, capsys):
    chart = tmp_path / "chart.png"
    monkeypatch.syspath_prepend(ROOT / "examples")
    arguments = ["--epochs=5", "--seeds=1", "--sparsity=0.97", f"--plot={chart}"]
    monkeypatch.setattr(sys, "argv", ["", *arguments])
    runpy.run_path(str(ROOT / "examples" / "compress_accuracy.py"), run_name="__main__")
    dense, sparse = re.findall(r"mean: (\S+)% after (\S+) MB", capsys.readouterr().out)
    assert min(float(dense[0]), float(sparse[0])) > 85
    assert float(sparse[1]) < float(dense[1]) / 5
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not host_name_is_loopback(), reason="Gloo would listen beyond loopback.")
@pytest.mark.processes
def test_the_example_starts_its_own_workers():
    script = ROOT / "examples" / "compress_workers.py"
    output = subprocess.check_output(
        [sys.executable, script, "--steps=40", "--sparsity=0.97"],
        env=worker_environment(),
        text=True,
    )
    first, second = re.findall(r"accuracy (\S+)%, 0 steps skipped, parameters (\w+)", output)
    assert first == second
    assert float(first[0]) > 85


@pytest.mark.skipif(not host_name_is_loopback(), reason="Gloo would listen beyond loopback.")
@pytest.mark.processes
def test_the_language_model_learns_in_two_processes_with_fewer_bytes(tmp_path):
    script, chart = ROOT / "examples" / "compress_language.py", tmp_path / "chart.png"
    arguments = ["--steps=150", "--seeds=1", f"--plot={chart}", "--methods", "dense", "local_steps"]
    output = subprocess.check_output(
        [sys.executable, script, *arguments], env=worker_environment(), text=True
    )
    dense, local = re.findall(r"loss (\S+) .* after (\S+) MB", output)
    assert max(float(dense[0]), float(local[0])) < 2.8  # Knowing only how common bytes are: 3.25.
    assert float(local[1]) < float(dense[1]) / 200
    assert chart.read_bytes().startswith(b"\x89PNG")
