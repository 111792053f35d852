"""A whole study of scikit-learn's digits on one budget. Kill it at any moment, and start it again.

    python examples/private_study.py FOLDER

It centres the images with a private mean, trains at three learning rates, picks one by a private
validation score, and prints the statement. FOLDER holds the ledger, and all results so far.
"""

import argparse
import itertools
import os
import pathlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

import flax.serialization
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import optix_ops as ox

PyTree = Any
# Images of 64 pixels from 0 to 1, and their digits.
Examples = tuple[np.ndarray, np.ndarray]

RATES = 0.3, 3.0, 30.0
STEPS, SAVE_EVERY = 60, 10
METRICS = {"loss": (0.0, 4.0)}


class Results:
    """What has been paid for, as files. They are covered by the budget, and so may be published."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder

    def save(self, name: str, tree: PyTree) -> None:
        draft = self._folder / "draft"
        draft.write_bytes(flax.serialization.to_bytes(tree))
        draft.replace(self._folder / f"{name}.msgpack")  # A kill leaves the old file or the new.

    def load(self, name: str, like: PyTree) -> PyTree:
        """What was saved, or else `like`."""
        path = self._folder / f"{name}.msgpack"
        return flax.serialization.from_bytes(like, path.read_bytes()) if path.exists() else like

    def once(self, name: str, release: Callable[[], np.ndarray]) -> np.ndarray:
        """Each call of `budget.mean` is charged, so a restart must not ask again."""
        if (value := self.load(name, None)) is None:
            self.save(name, value := np.asarray(release()))
        return value


def logits(params: PyTree, images: jax.Array, centre: np.ndarray) -> jax.Array:
    return (images - centre[None]) @ params["w"] + params["b"][None]


def accuracy(params: PyTree, examples: Examples, centre: np.ndarray) -> jax.Array:
    images, digits = examples
    return (logits(params, images, centre).argmax(1) == digits).mean()


def loss(params: PyTree, examples: Examples, centre: np.ndarray) -> jax.Array:
    images, digits = examples
    scores = logits(params, images, centre)
    return optax.softmax_cross_entropy_with_integer_labels(scores, digits).mean()


def train(
    rate: float,
    examples: Examples,
    centre: np.ndarray,
    budget: ox.Budget,
    results: Results,
    after_step: Callable[[], None],
) -> PyTree:
    """Starts the run of this rate, goes on with it, or finds it done."""
    name = f"rate {rate}"
    plan = ox.PrivacyPlan(
        epsilon=3.5,
        delta=budget.delta,
        num_examples=len(examples[0]),
        batch_size=256,
        steps=STEPS,
        clip_norm=1.0,
        metrics=METRICS,
        metrics_share=0.05,
        budget=budget,
        name=name,
    )
    tx, grad = plan.optimizer(optax.sgd(rate)), plan.clipped_grad(loss)

    @jax.jit
    def step(params: PyTree, state: PyTree, batch: ox.Batch) -> tuple[PyTree, PyTree]:
        updates, state = tx.update(grad(params, batch, centre), state, params)
        return optax.apply_updates(params, updates), state

    params = {"w": np.zeros((64, 10), np.float32), "b": np.zeros(10, np.float32)}
    params, state = results.load(name, (params, tx.init(params)))
    # A run that was charged and never saved would be charged whole again.
    results.save(name, (params, state))
    batches = tqdm(plan.load(examples, state), name)
    for batch in batches:
        params, state = step(params, state, batch)
        batches.set_postfix(loss=f"{plan.metrics(state)['loss']:.2f}", refresh=False)
        if state.private_steps % SAVE_EVERY == 0:
            results.save(name, (params, state))
        after_step()
    results.save(name, (params, state))
    return params


def split_digits() -> Iterator[Examples]:
    """The private training and validation sets, and a test set that stands in for public data."""
    images, digits = load_digits(return_X_y=True)
    order, test = train_test_split(np.arange(len(digits)), test_size=297, random_state=0)
    for rows in order[:1200], order[1200:], test:
        yield np.float32(images[rows] / 16), digits[rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--kill-after", type=int, help="kill this process after so many steps")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    steps = itertools.count(1)

    def after_step() -> None:
        if next(steps) == args.kill_after:
            os.kill(os.getpid(), signal.SIGKILL)

    training, validation, test = split_digits()
    budget, results = ox.Budget(8.0, 1e-5, args.folder / "ledger.jsonl"), Results(args.folder)

    def mean(name: str, f: Callable[[Examples], PyTree], data: Examples, epsilon: float) -> PyTree:
        """All numbers that this study averages lie between 0 and 1."""
        return results.once(
            name, lambda: budget.mean(f, data, bounds=(0, 1), epsilon=epsilon, name=name).value
        )

    centre = mean("mean image", lambda batch: batch[0].mean(0), training, epsilon=1.0)
    models = [train(rate, training, centre, budget, results, after_step) for rate in RATES]

    def accuracies(batch: Examples) -> jax.Array:
        return jax.numpy.stack([accuracy(params, batch, centre) for params in models])

    scores = mean("validation accuracy", accuracies, validation, epsilon=1.5)
    best = int(scores.argmax())
    statement = str(budget.statement())
    (args.folder / "statement.md").write_text(statement, encoding="utf-8")
    print(statement)
    for rate, score in zip(RATES, scores, strict=True):
        print(f"rate {rate}: private validation accuracy {score:.3f}")
    print(f"chosen rate {RATES[best]}: test accuracy {accuracy(models[best], test, centre):.3f}")


if __name__ == "__main__":
    main()
