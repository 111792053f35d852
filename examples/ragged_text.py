"""Classifies documents with a hierarchical attention network (Yang et al., NAACL 2016).

python examples/ragged_text.py                  # Which Python package is a docstring from?
python examples/ragged_text.py --folder DIR     # DIR/<class>/<one text file a document>
python examples/ragged_text.py --devices 2      # Each device gets whole documents.
python examples/ragged_text.py --epsilon 8      # Each training document is private.
"""

import argparse
import ast
import pathlib
import re
import sysconfig
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optix_ops as ox
from optix_ops.ragged import Ragged

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest")
# Words are hashed to this many ids. A vocabulary made from private text would reveal it.
BUCKETS = 4096

Document = list[list[int]]  # The ids of the words of each sentence.
Labelled = tuple[Ragged, np.ndarray]


class Level(nn.Module):
    """Reads each segment with a GRU, and sums it up in one row by attention."""

    width: int
    train: bool

    @nn.compact
    def __call__(self, rows: Ragged) -> Ragged | jax.Array:
        gru, dropout = nn.GRUCell(self.width), nn.Dropout(0.3, deterministic=not self.train)
        score = nn.Sequential([nn.Dense(self.width), nn.tanh, nn.Dense(1, use_bias=False)])

        def cell(state: jax.Array, row: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            return gru(state, dropout(row, rng=key))

        _, states = ox.ragged.scan(cell, jnp.zeros(self.width), rows, key=self.make_rng("dropout"))
        attention = ox.ragged.softmax(states.map(score))
        return ox.ragged.pool(states.map(lambda state: attention.values * state), "sum")


class Classifier(nn.Module):
    classes: int
    width: int

    @nn.compact
    def __call__(self, words: Ragged, *, train: bool) -> jax.Array:
        sentences = Level(self.width, train)(words.map(nn.Embed(BUCKETS, self.width)))
        documents = Level(self.width, train)(sentences)
        return nn.Dense(self.classes)(documents)


class Corpus(NamedTuple):
    documents: list[Document]
    labels: np.ndarray

    def batch(self, indices: np.ndarray, shards: int | None = None) -> Labelled:
        documents = [self.documents[i] for i in indices]
        return ox.ragged.pack(documents, shards=shards), self.labels[indices]


class Training(NamedTuple):
    """All that differs between plain and private training."""

    tx: optax.GradientTransformation
    grad: Callable[..., optax.Updates]
    batches: Callable[[optax.OptState], Iterable[Labelled | ox.Batch]]
    report: Callable[[optax.OptState], str] | None = None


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


def encode(text: str, max_words: int) -> Document:
    """The first words of a text, in sentences."""
    document = []
    for sentence in re.split(r"[.!?]\s|\n\s*\n", text.lower()):
        if words := re.findall(r"[^\W_]+", sentence)[:max_words]:
            document.append([zlib.crc32(word.encode()) % BUCKETS for word in words])
            max_words -= len(words)
    return document


def load(folder: pathlib.Path | None, max_words: int) -> tuple[Corpus, Corpus, list[str]]:
    """The documents to train on, a fifth that is held out, and the names of the classes."""
    classes = sorted(path.name for path in folder.glob("[!.]*/")) if folder else list(PACKAGES)
    train, held_out = [], []
    for text, name in files(folder) if folder else docstrings():
        if document := encode(text, max_words):
            # By its own words, so that no document moves another, and repeats stay together.
            is_held_out = zlib.crc32(repr(document).encode()) % 5 == 0
            (held_out if is_held_out else train).append((document, classes.index(name)))
    if not train or not held_out or len(classes) < 2:
        raise SystemExit(
            f"Found too few documents in {folder or 'the standard library'}. --folder needs text "
            "files in one subfolder for each of two or more classes."
        )

    def corpus(pairs: list[tuple[Document, int]]) -> Corpus:
        return Corpus([document for document, _ in pairs], np.array([y for _, y in pairs]))

    return corpus(train), corpus(held_out), classes


def plain(loss: Callable[..., jax.Array], train: Corpus, args: argparse.Namespace) -> Training:
    count, rng = len(train.labels), np.random.default_rng(0)
    size = max(min(args.batch_size or 32, count) // args.devices, 1) * args.devices

    def batches(_: optax.OptState) -> Iterator[Labelled]:
        for _ in range(args.epochs or 10):
            for indices in rng.permutation(count)[count % size :].reshape(-1, size):
                yield train.batch(indices, args.devices if args.devices > 1 else None)

    return Training(optax.adamw(1e-2, weight_decay=0.1), jax.grad(loss), batches)


def private(loss: Callable[..., jax.Array], train: Corpus, args: argparse.Namespace) -> Training:
    count = len(train.labels)
    plan = ox.PrivacyPlan(
        epsilon=args.epsilon,
        delta=1e-5,
        num_examples=count,
        batch_size=min(args.batch_size or 256, count),
        epochs=args.epochs or 20,
        clip_norm=0.1,
    )
    print(f"Each training document is protected at epsilon {plan.epsilon:.2f}, delta {plan.delta}.")
    data = train.batch(np.arange(count))
    return Training(
        plan.optimizer(optax.adam(0.04)),
        plan.clipped_grad(loss),
        lambda state: plan.load(data, state, multiple_of=args.devices),
        plan.report,
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=pathlib.Path, help="one subfolder of text files a class")
    parser.add_argument("--epochs", type=int, help="10, or 20 with --epsilon")
    parser.add_argument("--batch-size", type=int, help="32, or 256 with --epsilon")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--max-words", type=int, default=64, help="read this much of a document")
    parser.add_argument("--devices", type=int, default=1, help="a CPU is divided into this many")
    parser.add_argument("--epsilon", type=float, help="train privately")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    jax.config.update("jax_num_cpu_devices", args.devices)
    mesh = jax.make_mesh((args.devices,), ("data",), (AxisType.Auto,))
    train, held_out, classes = load(args.folder, args.max_words)
    print(f"{len(train.labels)} documents to train on, of the classes {', '.join(classes)}")
    model, key = Classifier(len(classes), args.width), jax.random.key(0)

    def loss(params: optax.Params, batch: Labelled, key: jax.Array) -> jax.Array:
        words, labels = batch
        logits = model.apply(params, words, train=True, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    tx, grad, batches, report = (plain if args.epsilon is None else private)(loss, train, args)

    @jax.jit
    def step(
        params: optax.Params, state: optax.OptState, batch: Labelled | ox.Batch, number: int
    ) -> tuple[optax.Params, optax.OptState]:
        grads = grad(params, batch, jax.random.fold_in(key, number))
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = jax.jit(lambda: model.init(key, ox.ragged.pack([[[0]]]), train=False))()
    params, state = jax.device_put((params, tx.init(params)), NamedSharding(mesh, PartitionSpec()))
    for number, batch in enumerate(batches(state)):
        batch = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))
        params, state = jax.block_until_ready(step(params, state, batch, number))
    # No training loss is printed: in a private run it would be an exact figure of private text.
    if report:
        print(report(state))  # It raises if a step was refused, which several devices cannot do.

    @jax.jit
    def predict(params: optax.Params, words: Ragged) -> jax.Array:
        return model.apply(params, words, train=False, rngs={"dropout": key}).argmax(-1)

    words, labels = held_out.batch(np.arange(len(held_out.labels)))
    parts = [predict(params, words[start : start + 512]) for start in range(0, len(words), 512)]
    accuracy, majority = np.mean(np.concatenate(parts) == labels), np.bincount(labels).max()
    print(
        f"held-out accuracy {accuracy:.1%}, majority class {majority / len(labels):.1%}, "
        f"on {len(labels)} documents that are not protected"
    )


if __name__ == "__main__":
    main()
