"""Times a private step on a `Ragged` of documents against one on the same documents, padded.

python benchmarks/private_documents.py [--only flat|nested]

The model is an embedding, a GRU for each level, and a dense layer. Both sides have the same weights
and the same batches, and their times include loading. The padded side uses `flax.linen.RNN`.
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import hardware, time_in_turn

import optix_ops as ox
from optix_ops.ragged import Ragged

VOCABULARY, WIDTH, CLASSES = 2000, 64, 4
DOCUMENTS, BATCH_SIZE, STEPS = 2000, 128, 3

Padded = tuple[np.ndarray, Sequence[np.ndarray]]  # The words, and the lengths of each level.


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, documents: Ragged | Padded) -> jax.Array:
        embed = nn.Embed(VOCABULARY, WIDTH)
        if isinstance(documents, Ragged):
            rows = documents.map(embed)
            for _ in documents.lengths:
                rows, _ = ox.ragged.scan(nn.GRUCell(WIDTH), jnp.zeros(WIDTH), rows)
        else:
            rows = embed(documents[0])
            for lengths in reversed(documents[1]):
                rnn = nn.RNN(nn.GRUCell(WIDTH), return_carry=True)  # It takes one batch axis.
                last, _ = rnn(jax.lax.collapse(rows, 0, -2), seq_lengths=lengths.ravel())
                rows = last.reshape(*lengths.shape, WIDTH)
        return nn.Dense(CLASSES)(rows)


def loss(params: optax.Params, batch: tuple[Ragged | Padded, jax.Array]) -> jax.Array:
    logits = Classifier().apply(params, batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def corpus(kind: str) -> tuple[Ragged, tuple[int, ...]]:
    """Documents of log-normal lengths, and the longest that each level may be."""
    rng = np.random.default_rng(0)

    def length(mean: float, sigma: float, longest: int) -> int:
        return int(np.clip(round(rng.lognormal(mean, sigma)), 1, longest))

    def words(*distribution: float) -> np.ndarray:
        return rng.integers(VOCABULARY, size=length(*distribution), dtype=np.int32)

    if kind == "flat":
        return ox.ragged.pack([words(3.2, 0.8, 200) for _ in range(DOCUMENTS)]), (200,)
    nested = [[words(2.4, 0.5, 32) for _ in range(length(1.2, 0.7, 12))] for _ in range(DOCUMENTS)]
    return ox.ragged.pack(nested), (12, 32)


def private_steps(
    documents: Ragged | Padded,
    params: optax.Params,
    microbatch_size: int | None = None,
    check_loss: bool = True,
) -> Callable[[], optax.Params]:
    """A function that takes the first steps of a run, and returns the parameters."""
    plan = ox.PrivacyPlan(
        noise_multiplier=1.0,
        delta=1e-5,
        num_examples=DOCUMENTS,
        batch_size=BATCH_SIZE,
        steps=STEPS,
        clip_norm=1.0,
    )
    tx = plan.optimizer(optax.sgd(0.1), key=0)
    grad = plan.clipped_grad(loss, microbatch_size=microbatch_size, check_loss=check_loss)
    first = tx.init(params)
    loader = plan.load((documents, np.arange(DOCUMENTS) % CLASSES), first)

    @jax.jit
    def step(
        params: optax.Params, state: optax.OptState, batch: ox.Batch
    ) -> tuple[optax.Params, optax.OptState]:
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    def run() -> optax.Params:
        new, state = params, first
        for i in range(STEPS):  # By index, since a loader can be iterated over only once.
            new, state = step(new, state, loader[i])
        return new

    return run


def compare(kind: str) -> None:
    xs, longest = corpus(kind)
    padded = jax.tree.map(np.asarray, ox.ragged.to_padded(xs, max_lengths=longest))
    params = jax.jit(Classifier().init)(jax.random.key(0), xs[:1])
    rivals = {
        "ragged": private_steps(xs, params),
        "ragged, check_loss=False": private_steps(xs, params, check_loss=False),
        "padded": private_steps(padded, params),
        "padded, microbatch_size=8": private_steps(padded, params, 8),
    }
    results, compiling = {}, {}
    for name, run in rivals.items():
        start = time.perf_counter()
        results[name] = jax.block_until_ready(run())
        compiling[name] = time.perf_counter() - start
    agree = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-6)
    jax.tree.map(agree, results["ragged"], results["padded"])

    seconds = time_in_turn(rivals, rounds=5)
    print(f"{kind}, padded to {longest}, {xs.lengths[-1].sum() / padded[0].size:.0%} full:")
    for name in rivals:
        print(
            f"  {name}: {1e3 * seconds[name] / STEPS:.0f} ms a step, "
            f"{seconds[name] / seconds['ragged']:.1f}x the ragged step's time, "
            f"{compiling[name] - seconds[name]:.1f} s to compile"
        )


if __name__ == "__main__":
    kinds = ["flat", "nested"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=kinds, help="run one kind of documents")
    only = parser.parse_args().only
    print(hardware())
    for kind in [only] if only else kinds:
        compare(kind)
