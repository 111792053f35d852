"""The held-out loss of local steps under several settings that send about the same bytes.

    python benchmarks/compress_quality.py FASHION_MNIST_FOLDER

Two simulated workers train two models, around AdamW and around Muon, for 1,500 steps.
"""

import argparse
import pathlib
import sys
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

import optix_ops as ox

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import compress_language as language
import image_data

WORKERS, STEPS, IMAGES_A_STEP = 2, 1500, 64
# An outer rate of 3 goes with this share of the dense learning rate inside.
INNER_SHARE = 0.4
SETTINGS = [
    {"every": 5, "sparsity": 0.95, "decay": 1.0, "outer": 1.0},
    {"every": 5, "sparsity": 0.95, "decay": 0.95, "outer": 1.0},
    {"every": 5, "sparsity": 0.95, "decay": 1.0, "outer": 3.0},
    {"every": 5, "sparsity": 0.95, "decay": 0.95, "outer": 3.0},
    {"every": 2, "sparsity": 0.982, "decay": 1.0, "outer": 3.0},
    {"every": 10, "sparsity": 0.89, "decay": 1.0, "outer": 3.0},
]
INNER = {
    "AdamW": lambda rate: optax.adamw(rate, b1=0.5, b2=0.99, weight_decay=0.1),
    "Muon": lambda rate: optax.contrib.muon(rate, beta=0.8, weight_decay=0.03),
}
# Dense training tries these, and local steps start from its best.
RATES = {"AdamW": (0.002, 0.005), "Muon": (0.005, 0.02)}


class Task(NamedTuple):
    params: optax.Params
    loss: Callable[[optax.Params, object], jax.Array]
    draw: Callable[[np.random.Generator], object]
    held_out: object


def text() -> Task:
    train, held_out = language.load_text(None)
    return Task(language.init(0), language.loss, lambda rng: language.draw(train, rng, 1), held_out)


def images(folder: str) -> Task:
    data = image_data.idx_folder(folder).for_validation()
    model = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(128), nn.relu, nn.Dense(10)])

    def loss(params: optax.Params, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits = model.apply(params, batch[0].reshape(len(batch[0]), -1))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        rows = rng.integers(len(data.train_y), size=IMAGES_A_STEP)
        return data.train_x[rows], data.train_y[rows]

    params = model.init(jax.random.key(0), data.train_x[:1].reshape(1, -1))
    return Task(params, loss, draw, (data.test_x, data.test_y))


def final_loss(task: Task, inner: str, rate: float, settings: dict | None = None) -> float:
    """Without `settings`, that of dense training."""
    schedule = optax.warmup_cosine_decay_schedule(0.0, rate, STEPS // 20, STEPS)
    tx = optax.chain(optax.clip_by_global_norm(1.0), INNER[inner](schedule))
    params, grad = task.params, jax.grad(task.loss)
    if settings:
        options = settings | {"outer": optax.sgd(settings["outer"]), "min_size": language.MIN_SIZE}
        tx = ox.local_steps(tx, WORKERS, **options)
        params = ox.replicate(params, WORKERS)
        grad = ox.local_grad(task.loss, WORKERS, replicas=True)

    @jax.jit
    def step(params: optax.Params, state: optax.OptState, batch: object) -> tuple:
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state, rng = tx.init(params), np.random.default_rng(0)
    for _ in range(STEPS):
        params, state = step(params, state, task.draw(rng))
    return float(task.loss(ox.shared_params(state, params) if settings else params, task.held_out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    for name, task in {"text": text(), "images": images(parser.parse_args().folder)}.items():
        for inner, rates in RATES.items():
            dense, rate = min((final_loss(task, inner, rate), rate) for rate in rates)
            print(f"{name}, {inner}: dense {dense:.3f} at the rate {rate}", flush=True)
            for settings in SETTINGS:
                share = 1.0 if settings["outer"] == 1 else INNER_SHARE
                loss = final_loss(task, inner, share * rate, settings)
                print(f"  {settings}: {loss:.3f} ({loss / dense - 1:+.1%})", flush=True)


if __name__ == "__main__":
    main()
