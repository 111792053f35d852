"""Trains a causal transformer on the sentences of Python's language reference, with no padding.

python examples/ragged_transformer.py               # Beside its padded twin, on the same batches.
python examples/ragged_transformer.py --epsilon 8   # Each sentence is private.
"""

import argparse
import re
from collections.abc import Callable, Iterable
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import optix_ops as ox
from optix_ops import ragged

BYTES, LONGEST = 128, 128
WIDTH, HEADS = 64, 2
Loss = Callable[[optax.Params, object], jax.Array]


class Block(nn.Module):
    """All but the attention treats each row by itself, so both twins use these methods."""

    def setup(self) -> None:
        self.qkv = nn.Sequential([nn.LayerNorm(), nn.DenseGeneral((3, HEADS, WIDTH // HEADS))])
        self.out = nn.DenseGeneral(WIDTH, axis=(-2, -1))
        self.mlp = nn.Sequential([nn.LayerNorm(), nn.Dense(4 * WIDTH), nn.gelu, nn.Dense(WIDTH)])

    def after_attention(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        x += self.out(attended)
        return x + self.mlp(x)


class Transformer(nn.Module):
    layers: int

    def setup(self) -> None:
        self.bytes, self.places = nn.Embed(BYTES, WIDTH), nn.Embed(LONGEST, WIDTH)
        self.blocks = [Block() for _ in range(self.layers)]
        self.head = nn.Sequential([nn.LayerNorm(), nn.Dense(BYTES)])

    def embed(self, previous: jax.Array, place: jax.Array) -> jax.Array:
        return self.bytes(previous) + self.places(place)

    def surprise(self, x: jax.Array, byte: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(self.head(x), byte)

    def __call__(self, text: ragged.Ragged) -> jax.Array:
        """The mean over the sentences of each one's nats a byte."""
        previous = ragged.windows(text, [-1]).map(lambda x: x[:, 0])  # Zero at a sentence's start.
        xs = ragged.map(self.embed, previous, ragged.positions(text))
        for block in self.blocks:
            qkv = xs.map(block.qkv)
            q, k, v = (qkv.map(lambda x, i=i: x[:, i]) for i in range(3))
            xs = ragged.map(block.after_attention, xs, ragged.attention(q, k, v, causal=True))
        return ragged.pool(ragged.map(self.surprise, xs, text), "mean").mean()

    def padded(self, batch: tuple[jax.Array, tuple[jax.Array]]) -> jax.Array:
        """The same, as it is written without `ragged`."""
        text, (lengths,) = batch
        places = jnp.arange(text.shape[1])[None]
        x = self.embed(jnp.pad(text[:, :-1], ((0, 0), (1, 0))), places)
        for block in self.blocks:
            q, k, v = jnp.unstack(block.qkv(x), axis=2)
            x = block.after_attention(x, jax.nn.dot_product_attention(q, k, v, is_causal=True))
        return self.surprise(x, text).mean(1, where=places < lengths[:, None]).mean()


def sentences() -> tuple[ragged.Ragged, ragged.Ragged]:
    """The bytes of each sentence, cut to `LONGEST`: those to train on, and 64 that are held out."""
    pieces = re.split(r"(?<=\.)\s|\n\n", "\n\n".join(topics.values()))
    texts = dict.fromkeys(" ".join(x.split()).encode("ascii", "ignore")[:LONGEST] for x in pieces)
    whole = ragged.pack([np.frombuffer(x, np.uint8).astype(np.int32) for x in texts if x])
    order = np.random.default_rng(0).permutation(len(whole))
    return whole[order[64:]], whole[order[:64]]


def train(
    params: optax.Params,
    tx: optax.GradientTransformation,
    grad: Callable[..., optax.Updates],
    batches: Callable[[optax.OptState], Iterable[object]],
) -> tuple[optax.Params, optax.OptState]:
    @jax.jit
    def step(params: optax.Params, state: optax.OptState, batch: object) -> tuple:
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for batch in batches(state):
        params, state = step(params, state, batch)
    return params, state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--epsilon", type=float)
    args = parser.parse_args()

    data, held_out = sentences()
    model, adam = Transformer(args.layers), optax.adam(0.005)
    start, evaluate = jax.jit(model.init)(jax.random.key(0), held_out), jax.jit(model.apply)
    print(f"start: {evaluate(start, held_out):.4f} nats a byte")

    if args.epsilon:
        sizes = {"num_examples": len(data), "batch_size": args.batch_size, "steps": args.steps}
        plan = ox.PrivacyPlan(epsilon=args.epsilon, delta=1e-5, clip_norm=1.0, **sizes)
        grad = plan.clipped_grad(model.apply)
        params, state = train(start, plan.optimizer(adam), grad, lambda s: plan.load(data, s))
        print(f"private: {evaluate(params, held_out):.4f} nats a byte\n{plan.report(state)}")
        return

    draws = np.random.default_rng(0).integers(len(data), size=(args.steps, args.batch_size))
    twins: dict[str, tuple[Loss, Callable[[ragged.Ragged], object]]] = {
        "ragged": (model.apply, lambda xs: xs),
        "padded": (
            lambda params, batch: model.apply(params, batch, method="padded"),
            lambda xs: ragged.to_padded(xs, max_lengths=(LONGEST,)),
        ),
    }
    for name, (loss, prepare) in twins.items():
        batches = [prepare(data[indices]) for indices in draws]
        params, _ = train(start, adam, jax.grad(loss), lambda _, batches=batches: batches)
        print(f"{name}: {evaluate(params, held_out):.4f} nats a byte")


if __name__ == "__main__":
    main()
