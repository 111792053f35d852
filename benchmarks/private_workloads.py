"""The models and batches on which private steps are timed."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

VOCABULARY, WIDTH, HEADS = 8192, 256, 4


class Tiny(nn.Module):
    """The network of `make demo`, whose step is mostly fixed costs."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(10)(nn.tanh(nn.Dense(64)(x)))


class Linear(nn.Module):
    """The model on scattering features, whose step is mostly the reading of its data."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(10)(x)


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.relu(nn.Dense(1024)(x))
        return nn.Dense(10)(x)


class CNN(nn.Module):
    """The network of Tramer and Boneh (ICLR 2021)."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.max_pool(nn.tanh(nn.Conv(16, (8, 8), 2, padding=2)(x)), (2, 2))
        x = nn.max_pool(nn.tanh(nn.Conv(32, (4, 4), 2, padding="VALID")(x)), (2, 2))
        return nn.Dense(10)(nn.tanh(nn.Dense(32)(x.reshape(len(x), -1))))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, None]:
        x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))), None


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        x += self.param("positions", nn.initializers.normal(), x.shape[1:])[None]
        for _ in range(2):
            x, _ = Block()(x, None)
        return nn.Dense(10)(nn.LayerNorm()(x).mean(1))


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(VOCABULARY, WIDTH)
        x = embed(tokens)
        x += self.param("positions", nn.initializers.normal(), x.shape[1:])[None]
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        layers = nn.scan(Block, in_axes=nn.broadcast, length=4, **axes)
        x, _ = layers(name="layers")(x, nn.make_causal_mask(tokens[:1]))
        return embed.attend(nn.LayerNorm()(x))


class Workload(NamedTuple):
    loss: Callable[[optax.Params, tuple[jax.Array, jax.Array]], jax.Array]
    params: optax.Params
    batch: tuple[jax.Array, jax.Array]


MODELS = {
    "tiny": Tiny,
    "linear": Linear,
    "mlp": MLP,
    "cnn": CNN,
    "encoder": Encoder,
    "decoder": Decoder,
}
BATCH_SIZES = {"tiny": 250, "linear": 1024, "mlp": 256, "cnn": 256, "encoder": 64, "decoder": 32}
INPUT_SHAPES = {"tiny": (64,), "linear": (3969,), "mlp": (784,), "cnn": (28, 28, 1)}


def data(name: str, size: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    if name == "decoder":
        tokens = rng.integers(VOCABULARY, size=(size, 65))
        return tokens[:, :-1], tokens[:, 1:]
    labels = rng.integers(10, size=size)
    if name == "encoder":
        return rng.integers(VOCABULARY, size=(size, 32)), labels
    return rng.random((size, *INPUT_SHAPES[name]), np.float32), labels


def workload(name: str, size: int | None = None) -> Workload:
    model, batch = MODELS[name](), jax.device_put(data(name, size or BATCH_SIZES[name]))

    def loss(params: optax.Params, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits = model.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return Workload(loss, jax.jit(model.init)(jax.random.key(0), batch[0][:1]), batch)
