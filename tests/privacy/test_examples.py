import gzip
import json
import pathlib
import re
import runpy
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import optix_ops as ox
from tests.privacy.reference import normal
from tests.processes import worker_environment

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        capsys.readouterr()
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("secrets.token_bytes", np.random.default_rng(0).bytes)
    return run


@pytest.fixture
def run_and_resume(run, tmp_path):
    """The output of private_images.py, after a first process died past its first checkpoint."""

    def die_once_saved(progress, text, refresh):
        if any((tmp_path / "saved").iterdir()):
            raise InterruptedError

    def run_and_resume(*arguments):
        arguments = "private_images.py", *arguments, "--checkpoints", tmp_path / "saved"
        with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr("tqdm.tqdm.set_postfix_str", die_once_saved)
            run(*arguments)
        return run(*arguments)

    return run_and_resume


def accuracy(output):
    return float(re.search(r"after the last step: ([\d.]+)%", output)[1])


@pytest.mark.slow
def test_the_demo_learns_the_digits_and_shows_its_private_loss(run, tmp_path):
    output = run("private_images.py", "--epochs", 20, "--plot", tmp_path / "demo.png")
    assert accuracy(output) > 85
    assert "epsilon = 2.99" in output
    first, *_, last = map(float, re.findall(r"private loss (-?[\d.]+)", output))
    assert first > 1.5 and last < 1
    assert (tmp_path / "demo.png").stat().st_size


@pytest.mark.slow
def test_the_study_is_killed_and_resumes_within_its_budget(run, tmp_path):
    command = [sys.executable, EXAMPLES / "private_study.py", tmp_path, "--kill-after", "85"]
    killed = subprocess.run(command, env=worker_environment(), capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    output = run("private_study.py", tmp_path)
    assert float(re.search(r"test accuracy ([\d.]+)", output)[1]) > 0.8
    assert (tmp_path / "statement.md").read_text() in output

    statement = ox.Budget(8.0, 1e-5, tmp_path / "ledger.jsonl").statement().to_dict()
    charged = {release["name"]: release["charged_steps"] for release in statement["releases"]}
    # The second run was saved at step 20 and killed at 25, within a block that ends at 26.
    assert charged == {
        "mean image": 1,
        "rate 0.3": 60,
        "rate 3.0": 66,
        "rate 30.0": 60,
        "validation accuracy": 1,
    }


@pytest.mark.slow
def test_the_haiku_example_learns_the_digits(run):
    assert accuracy(run("private_haiku.py")) > 80


@pytest.mark.slow
def test_the_example_of_people_learns(run):
    output = run("private_people.py")
    assert accuracy(output) > 80
    assert "one person" in output


def write_idx_files(folder, examples):
    for split, size in [("train", examples), ("t10k", 100)]:
        labels = np.arange(size, dtype=np.uint8) % 2
        stripes = np.uint8(255) * (np.indices((28, 28)) // 4 % 2 == 0)
        images = stripes[labels]
        for name, x in [("images-idx3", images), ("labels-idx1", labels)]:
            header = bytes([0, 0, 8, x.ndim]) + np.array(x.shape, ">i4").tobytes()
            (folder / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(header + x.tobytes()))


@pytest.mark.slow
def test_the_scattering_example_learns_with_bands(run, tmp_path):
    write_idx_files(tmp_path, 400)
    arguments = ["--batch-size", 200, "--bands", 2, "--epochs", 5, "--epsilon", 8]
    with jax.numpy_rank_promotion("allow"):  # Kymatio relies on it.
        output = run("private_scattering.py", tmp_path, *arguments, "--learning-rate", 1)
    assert accuracy(output) == 100
    assert "2 bands" in output
    assert "earlier releases" in output


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_a_run_with_bands_resumes_at_its_full_length(run_and_resume):
    output = run_and_resume("--bands", 3, "--epochs", 2, "--noise-multiplier", 2)
    assert "The run was resumed" in output
    assert "12 steps on 1500 examples" in output
    assert "shorter" not in output


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_the_cnn_reads_idx_files_resumes_and_plots(run_and_resume, tmp_path):
    write_idx_files(tmp_path, 2048)
    arguments = ["--data", tmp_path, "--epochs", 2, "--noise-multiplier", 2]
    output = run_and_resume(*arguments, "--plot", tmp_path / "curve.png")
    assert "0/2" not in output
    assert "2 steps on 2048 examples" in output
    assert accuracy(output) == 100
    assert (tmp_path / "curve.png").stat().st_size


@pytest.mark.slow
def test_a_tiny_gpt2_from_a_folder_is_fine_tuned(run, tmp_path):
    import gpt2
    import safetensors.numpy
    import tokenizers

    config = {"vocab_size": 8, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shapes = jax.eval_shape(gpt2.GPT2(**config).init, jax.random.key(0), np.zeros((1, 1), int))
    weights = {
        ".".join(["transformer", *keys[1:-1], gpt2.STORED_AS[keys[-1]]]): normal(*x.shape) / 4
        for keys, x in gpt2.flatten_dict(shapes).items()
    }
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    words = {word: i for i, word in enumerate(["?", "the", "noise", "hides"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = tmp_path / "text.txt"
    text.write_text("".join(f"the noise\r\nhides {i}\r\n\r\n" for i in range(200)))
    arguments = ["--model", tmp_path, "--length", 6, "--learning-rate", 0.03, "--epsilon", 3]
    (tmp_path / "public.txt").write_text("the noise hides it")
    arguments += ["--held-out", tmp_path / "public.txt"]
    output = run("private_gpt2.py", text, *arguments, "--output", tmp_path / "tuned")
    before, after = map(float, re.findall(r"Held-out loss \w+: ([\d.]+)", output))
    assert after < 0.9 * before
    assert "on 200 examples" in output
    assert (tmp_path / "tuned").stat().st_size


@pytest.fixture
def tiny_bert(run, tmp_path):
    """A folder with a model of one layer and 6 positions, which knows three words."""
    import safetensors.numpy
    import tokenizers

    config = {"model_type": "bert", "hidden_act": "gelu", "hidden_size": 8, "layer_norm_eps": 1e-6}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 6}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tables = {"word": 4, "position": 6, "token_type": 1}
    weights = {f"embeddings.{x}_embeddings.weight": normal(n, 8) for x, n in tables.items()}
    dense = "attention.self.query", "attention.self.key", "attention.self.value"
    dense += "attention.output.dense", "intermediate.dense", "output.dense"
    layers = {f"encoder.layer.0.{x}": normal(8, 8) / 8 for x in dense}
    norms = "embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"
    for name, x in (layers | {f"{x}.LayerNorm": np.ones(8, np.float32) for x in norms}).items():
        weights |= {f"{name}.weight": x, f"{name}.bias": np.zeros(8, np.float32)}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    words = {word: i for i, word in enumerate(["?", "so", "good", "bad"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return weights


@pytest.mark.slow
def test_a_tiny_bert_learns_a_folder_of_sentences(run, tiny_bert, tmp_path):
    import safetensors.numpy

    rows = "".join(f"{'so ' * (i % 5)}{['bad', 'good'][i % 2]},{i % 2}\n" for i in range(400))
    (tmp_path / "train.csv").write_text("sentence,label\n" + rows)
    (tmp_path / "dev.tsv").write_text("label\ttext\n1\tso good\n0\tbad\n")
    arguments = tmp_path, tmp_path / "out", "--model", tmp_path, "--lora-rank", 2
    output = run("private_sentences.py", *arguments, "--batch-size", 40, "--epochs", 30)
    assert "Accuracy on dev.tsv: 100.00%" in output and "on 400 examples" in output
    assert "Fine-tuning of" in (tmp_path / "out/statement.md").read_text()
    saved = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    changed = {name.split(".")[-2] for name, x in saved.items() if np.any(x != tiny_bert[name])}
    assert saved.keys() == tiny_bert.keys() and changed == {"query", "value"}
    (tmp_path / "train.csv").write_text("sentence,label\n" + "so " * 7 + ",1\n")
    with pytest.raises(SystemExit, match=r"7 tokens, which is longer than the model takes"):
        run("private_sentences.py", *arguments)


def test_sentences_are_read_as_spreadsheets_save_them(run, tmp_path):
    from private_sentences import read

    path = tmp_path / "train.csv"
    path.write_bytes('\ufeff Label,Text\r\n1.0 ,"a, ""b"""\r\n,\r\n0,NA\r\n'.encode())
    texts, labels = read(path, ["0", "1"], None)
    assert (texts, labels.tolist()) == (['a, "b"', "NA"], [1, 0])
    for text, message in [
        ("label;text\n1;a", "parted by commas"),
        ("label,text\n1,a,b", "Expected 2 fields in line 2"),
        ("label,text\n1,a\nyes,b", "row 2: the label 'yes'"),
    ]:
        path.write_text(text)
        with pytest.raises(SystemExit, match=message):
            read(path, ["0", "1"], None)
