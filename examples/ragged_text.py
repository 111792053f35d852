"""Classifies documents with one GRU over the characters of each word and another over the words.

python examples/ragged_text.py                  # Which Python package is a docstring from?
python examples/ragged_text.py --folder DIR     # DIR/<class>/<one text file a document>
"""

import argparse
import ast
import pathlib
import re
import sysconfig
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import optix_ops as ox

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest")
MAX_CHARACTERS = 16

Document = list[np.ndarray]  # The UTF-8 bytes of each word.


class Classifier(nn.Module):
    classes: int
    width: int

    @nn.compact
    def __call__(self, characters: ox.ragged.Ragged) -> jax.Array:
        init = jnp.zeros(self.width)
        embedded = ox.ragged.Ragged(nn.Embed(256, 32)(characters.values), characters.lengths)
        words, _ = ox.ragged.scan(nn.GRUCell(self.width), init, embedded)
        _, in_context = ox.ragged.scan(nn.GRUCell(self.width), init, words)
        return nn.Dense(self.classes)(ox.ragged.pool(in_context, "max"))


def docstrings() -> Iterator[tuple[str, str]]:
    """Each docstring of ten words or more in some packages of the standard library."""
    for package in PACKAGES:
        for file in sorted(pathlib.Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    text = ast.get_docstring(node) or ""
                    if len(text.split()) >= 10:
                        yield text, package


def files(folder: pathlib.Path) -> Iterator[tuple[str, str]]:
    """Each file in the folder's subfolders, with the subfolder's name."""
    for file in sorted(folder.glob("[!.]*/[!.]*")):
        if file.is_file():
            yield file.read_text(encoding="utf-8", errors="replace"), file.parent.name


def load(folder: pathlib.Path | None, max_words: int) -> tuple[list[Document], np.ndarray]:
    """Documents and the names of their classes, without repeats that could cross the split."""
    unique = {
        tuple(re.findall(r"\w+", text.lower())[:max_words]): label
        for text, label in (files(folder) if folder else docstrings())
    }
    unique.pop((), None)
    if len(unique) < 5 or len(set(unique.values())) < 2:
        raise SystemExit(
            f"Found {len(unique)} different documents in {folder or 'the standard library'}. "
            "--folder needs at least five, as text files in one subfolder for each of two or more "
            "classes."
        )
    documents = [
        [np.frombuffer(word.encode()[:MAX_CHARACTERS], np.uint8) for word in words]
        for words in unique
    ]
    return documents, np.array(list(unique.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=pathlib.Path, help="one subfolder of text files a class")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--max-words", type=int, default=64, help="read this much of a document")
    args = parser.parse_args()

    documents, names = load(args.folder, args.max_words)
    classes, labels = np.unique(names, return_inverse=True)
    rng = np.random.default_rng(0)
    held_out, train = np.split(rng.permutation(len(labels)), [len(labels) // 5])
    print(f"{len(train)} documents to train on, {len(held_out)} held out: {', '.join(classes)}")

    def batch(indices: np.ndarray) -> ox.ragged.Ragged:
        return ox.ragged.pack([documents[i] for i in indices])

    model, tx = Classifier(len(classes), args.width), optax.adamw(1e-2, weight_decay=0.1)
    params = jax.jit(model.init)(jax.random.key(0), batch(train[:1]))
    state = tx.init(params)

    @jax.jit
    def step(params: Any, state: Any, xs: ox.ragged.Ragged, y: jax.Array) -> tuple[Any, Any, Any]:
        def loss(params: Any) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(
                model.apply(params, xs), y
            ).mean()

        value, grads = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    size = min(args.batch_size, len(train))
    for epoch in range(1, args.epochs + 1):
        losses = []
        for indices in rng.permutation(train)[len(train) % size :].reshape(-1, size):
            params, state, loss = step(params, state, batch(indices), labels[indices])
            losses.append(loss)
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")

    predict = jax.jit(lambda params, xs: model.apply(params, xs).argmax(-1))
    parts = np.split(held_out, range(512, len(held_out), 512))
    predictions = np.concatenate([predict(params, batch(part)) for part in parts])
    accuracy = np.mean(predictions == labels[held_out])
    baseline = np.mean(np.bincount(labels[train]).argmax() == labels[held_out])
    print(f"held-out accuracy {accuracy:.1%}, majority class {baseline:.1%}")


if __name__ == "__main__":
    main()
