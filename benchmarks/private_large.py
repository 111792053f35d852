"""Models of the sizes that people train on a GPU."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from private_models import Llama, Perceptron, ResNet


class Layers(nn.Module):
    """Transformer layers that compute in bfloat16, on float32 weights."""

    count: int
    is_causal: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]

        def dense(x: jax.Array, features: int) -> jax.Array:
            return nn.Dense(features, dtype=jnp.bfloat16)(x)

        def normed(x: jax.Array) -> jax.Array:
            return nn.LayerNorm(dtype=jnp.bfloat16)(x)

        positions = self.param("positions", nn.initializers.normal(), (1, *x.shape[1:]))
        x += positions.astype(x.dtype)
        for _ in range(self.count):
            heads = dense(normed(x), 3 * width).reshape(*x.shape[:2], -1, 64)
            mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=self.is_causal)
            x += dense(mixed.reshape(x.shape), width)
            x += dense(nn.gelu(dense(normed(x), 4 * width)), width)
        return normed(x)


class Encoder(nn.Module):
    width: int
    layers: int
    vocabulary: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = Layers(self.layers)(nn.Embed(self.vocabulary, self.width, jnp.bfloat16)(tokens))
        return nn.Dense(2)(x[:, 0])


class Decoder(nn.Module):
    """Its output layer is its embedding, as GPT-2's is."""

    width: int
    layers: int
    vocabulary: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width, jnp.bfloat16)
        return embed.attend(Layers(self.layers, is_causal=True)(embed(tokens))).astype(np.float32)


class Vision(nn.Module):
    width: int
    layers: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        patches = nn.Conv(self.width, (16, 16), 16, dtype=jnp.bfloat16)(images)
        x = Layers(self.layers)(patches.reshape(len(images), -1, self.width))
        return nn.Dense(1000)(x.mean(1))


class Job(NamedTuple):
    """`shape` is that of the inputs of a batch on one device."""

    model: nn.Module
    shape: tuple[int, ...]
    dtype: type

    def loss(self, params: optax.Params, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits = self.model.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    def init(self) -> optax.Params:
        return self.model.init(jax.random.key(0), np.zeros((1, *self.shape[1:]), self.dtype))

    def data(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        random, shape = np.random.default_rng(0), (rows, *self.shape[1:])
        if self.dtype is np.int32:
            inputs = np.int32(random.zipf(1.2, shape) % self.model.vocabulary)
        else:
            inputs = random.random(shape, np.float32)
        *labels, classes = jax.eval_shape(self.model.apply, jax.eval_shape(self.init), inputs).shape
        return inputs, random.integers(classes, size=labels, dtype=np.int32)


# The transformers have the widths of BERT, GPT-2, ViT-B and a Llama of 1B, and few of their layers.
LARGE = {
    "encoder": Job(Encoder(768, 4, 30_522), (256, 128), np.int32),
    "decoder": Job(Decoder(768, 4, 50_257), (64, 512), np.int32),
    "llama": Job(Llama(jnp.bfloat16, 2048, 32_000), (64, 512), np.int32),
    "vit": Job(Vision(768, 4), (256, 224, 224, 3), np.float32),
    "resnet": Job(ResNet(), (1024, 32, 32, 3), np.float32),
    "mlp": Job(Perceptron(), (4096, 784), np.float32),
}
SMALL = {
    "encoder": Job(Encoder(64, 1, 500), (16, 16), np.int32),
    "decoder": Job(Decoder(64, 1, 500), (16, 16), np.int32),
    "llama": Job(Llama(jnp.bfloat16, 128, 500), (16, 16), np.int32),
    "vit": Job(Vision(64, 1), (16, 32, 32, 3), np.float32),
    "resnet": Job(ResNet(), (16, 8, 8, 3), np.float32),
    "mlp": Job(Perceptron(), (64, 16), np.float32),
}
