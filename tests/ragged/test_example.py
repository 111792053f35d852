import itertools
import pathlib
import re
import runpy
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = str(pathlib.Path(__file__).parents[2] / "examples" / "ragged_text.py")
EXAMPLE = runpy.run_path(SCRIPT)


@pytest.fixture
def folder(tmp_path):
    for label, word in {"cats": "miaow", "dogs": "woof"}.items():
        (tmp_path / label).mkdir()
        for i, words in enumerate(itertools.permutations(["Café", "au.", "lait,", "oui!", word])):
            (tmp_path / label / f"{i}.txt").write_text(" ".join(words), encoding="utf-8")
    return tmp_path


@pytest.mark.parametrize("options", ["", "--devices 2", "--devices 2 --epsilon 50"])
def test_it_learns_the_classes_of_a_folder(folder, options):
    options = f"--epochs 30 --width 8 --batch-size 256 {options}".split()
    command = [sys.executable, SCRIPT, "--folder", folder, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
    assert float(re.search(r"held-out accuracy ([\d.]+)%", done.stdout)[1]) >= 90
    assert ("is protected at epsilon" in done.stdout) == ("--epsilon" in options)


def test_no_document_changes_how_another_is_read_or_held_out(folder):
    before = EXAMPLE["load"](folder, 64)
    (folder / "cats" / "0.txt").unlink()
    after = EXAMPLE["load"](folder, 64)
    pairs = [(old.documents, new.documents) for old, new in zip(before[:2], after[:2], strict=True)]
    assert sorted(len(old) - len(new) for old, new in pairs) == [0, 1]
    assert all(new in (old, old[1:]) for old, new in pairs)


def test_the_default_text_has_every_class():
    train, held_out, classes = EXAMPLE["load"](None, 64)
    assert len(train.documents) > 500
    assert set(train.labels) == set(held_out.labels) == set(range(len(classes)))


def test_an_empty_folder_is_explained(tmp_path):
    with pytest.raises(SystemExit, match="one subfolder for each"):
        EXAMPLE["load"](tmp_path, 64)


def losses_of_the_transformer(options):
    script = pathlib.Path(SCRIPT).with_name("ragged_transformer.py")
    command = [sys.executable, script, *f"--layers 1 --batch-size 16 {options}".split()]
    output = subprocess.check_output(command, text=True, timeout=600)
    return {name: float(x) for name, x in re.findall(r"(\w+): ([\d.]+) nats", output)}


def test_the_transformer_trains_as_its_padded_twin():
    losses = losses_of_the_transformer("--steps 10")
    assert losses["ragged"] == pytest.approx(losses["padded"], abs=2e-4)
    assert losses["ragged"] < losses["start"] - 1


def test_the_transformer_trains_privately():
    losses = losses_of_the_transformer("--steps 40 --epsilon 50")
    assert losses["private"] < losses["start"] - 0.5
