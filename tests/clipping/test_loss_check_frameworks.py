"""The check of the loss on models as each framework builds them. Nothing here is run."""

import functools
import re

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.clipping.losses import assert_followed, check, load
from tests.optimizers.frameworks import import_nnx
from tests.privacy.reference import normal, tokens

N, T, D = 40, 6, 8
KEY = jax.random.key(0)
DATA = {
    "x": normal(N, D),
    "image": normal(N, 8, 8, 4),
    "sequence": normal(N, T, D),
    "tokens": tokens(N, T, below=D),
    "lengths": np.full(N, 3, np.int32),
    "y": tokens(N, below=D),
    "weight": abs(normal(N)),
}
ONE = jax.tree.map(lambda x: x[:1], DATA)
# Each framework's BatchNorm is found in its own file, and the error goes on to the user's line.
OF_BATCH_NORM = rf"(?s)mixes its examples.*rows meet in .* called at {re.escape(__file__)}"


@pytest.fixture(autouse=True)
def as_frameworks_broadcast():
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(scope="module")
def batch():
    return load(DATA, num_examples=N)


def models(named):
    return pytest.mark.parametrize("model", named.values(), ids=list(named))


def blank(init):
    """What `init` would give, as zeros."""
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(init))


# Flax linen.


def linen_attention(b):
    real = b["tokens"] > 0
    mask = nn.combine_masks(nn.make_attention_mask(real, real), nn.make_causal_mask(real))
    x = nn.LayerNorm()(nn.Embed(D, D)(b["tokens"]))
    x += nn.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=False)(x, mask=mask)
    return nn.Dropout(0.1, deterministic=False)(nn.RMSNorm()(x))


def linen_convolutions(b):
    x = nn.GroupNorm(2)(nn.Conv(4, (3, 3), padding="CIRCULAR")(b["image"]))
    x = nn.InstanceNorm()(nn.ConvTranspose(4, (2, 2), (2, 2))(nn.max_pool(x, (2, 2), (2, 2))))
    x = nn.avg_pool(nn.PReLU()(x), (3, 3), padding="SAME", count_include_pad=False)
    return nn.ConvLocal(2, (3, 3))(nn.BatchNorm(use_running_average=True)(x))


def linen_both_ways(b):
    forward, backward = nn.RNN(nn.GRUCell(D)), nn.RNN(nn.OptimizedLSTMCell(D))
    both = nn.Bidirectional(forward, backward)
    last, states = both(b["sequence"], seq_lengths=b["lengths"], return_carry=True)
    return states.mean(1) + jnp.concatenate(last[1], 1)


def linen_normalized_weights(b):
    x = nn.SpectralNorm(nn.Dense(D))(b["x"], update_stats=True)
    return nn.remat(nn.Dense)(D)(nn.WeightNorm(nn.Dense(D))(x))


def linen_loss(forward):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, b):
            return forward(b)

    rest = blank(lambda: Model().init(KEY, ONE))
    params = rest.pop("params")

    def each_loss(params, b, key):
        variables = rest | {"params": params}
        return Model().apply(variables, b, rngs={"dropout": key}, mutable=True)[0] ** 2

    return each_loss, params


@pytest.mark.sweep
@models(
    {
        "attention": linen_attention,
        "convolutions": linen_convolutions,
        "both ways": linen_both_ways,
        "normalized weights": linen_normalized_weights,
    }
)
def test_linen(model, batch):
    assert_followed(*linen_loss(model), batch, KEY)


def test_linens_batch_norm_in_training_mode_is_refused(batch):
    with pytest.raises(ValueError, match=OF_BATCH_NORM):
        check(*linen_loss(lambda b: nn.BatchNorm(use_running_average=False)(b["x"])), batch, KEY)


# Flax NNX.


@pytest.mark.slow
def test_nnx(batch):
    nnx = import_nnx()

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(D, D, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, D, dropout_rate=0.1, decode=False, rngs=rngs)
            self.rnn = nnx.RNN(nnx.LSTMCell(D, D, rngs=rngs), rngs=rngs)
            self.layers = nnx.vmap(lambda key: nnx.Linear(D, D, rngs=nnx.Rngs(key)))(
                jax.random.split(KEY, 3)
            )
            self.dropout, self.norm = nnx.Dropout(0.1, rngs=rngs), nnx.BatchNorm(D, rngs=rngs)
            self.head = nnx.LoRALinear(D, D, lora_rank=2, rngs=rngs)

        def __call__(self, b):
            x = self.attention(self.embed(b["tokens"]), mask=nnx.make_causal_mask(b["tokens"]))
            x = self.rnn(x, seq_lengths=b["lengths"])
            x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)
            return self.head(self.norm(self.dropout(x))) ** 2

    model = Model(nnx.Rngs(0))
    model.train()
    with pytest.raises(ValueError, match=OF_BATCH_NORM):
        check(lambda model, b: model(b).mean(), model, batch)
    model.norm.use_running_average = True
    assert_followed(lambda model, b: model(b), model, batch)


# Haiku.


def haiku_attention(b):
    x = hk.LayerNorm(-1, True, True)(hk.Embed(D, D)(b["tokens"]))
    attention = hk.MultiHeadAttention(2, 4, w_init=hk.initializers.VarianceScaling())
    x = attention(x, x, x, (b["tokens"] > 0)[:, None, None] & np.tri(T, dtype=bool))
    return hk.BatchApply(hk.nets.MLP([D, D]))(hk.dropout(hk.next_rng_key(), 0.1, x))


def haiku_recurrence(b):
    core = hk.DeepRNN([hk.LSTM(D), jax.nn.relu, hk.GRU(D)])
    return hk.dynamic_unroll(core, b["sequence"], core.initial_state(len(b["x"])), False)[0]


def haiku_convolutions(b):
    x = hk.GroupNorm(2)(hk.SeparableDepthwiseConv2D(2, 3)(b["image"]))
    x = hk.InstanceNorm(True, True)(hk.avg_pool(x, (1, 2, 2, 1), 1, "SAME"))
    return hk.Linear(D)(hk.Flatten()(hk.Conv2DTranspose(2, 3)(x)))


def haiku_loss(forward):
    model = hk.transform_with_state(forward)
    params, state = blank(lambda: model.init(KEY, ONE))
    return lambda params, b, key: model.apply(params, state, key, b)[0] ** 2, params


@pytest.mark.sweep
@models(
    {
        "attention": haiku_attention,
        "recurrence": haiku_recurrence,
        "convolutions": haiku_convolutions,
    }
)
def test_haiku(model, batch):
    assert_followed(*haiku_loss(model), batch, KEY)


def test_haikus_batch_norm_in_training_mode_is_refused(batch):
    with pytest.raises(ValueError, match=OF_BATCH_NORM):
        check(*haiku_loss(lambda b: hk.BatchNorm(True, True, 0.9)(b["x"], True)), batch, KEY)


# Equinox, whose models take one example.


class Tagger(eqx.Module):
    layers: list

    def __init__(self):
        self.layers = [
            eqx.nn.Embedding(D, D, key=KEY),
            eqx.nn.MultiheadAttention(2, D, dropout_p=0.1, key=KEY),
            eqx.nn.GRUCell(D, D, key=KEY),
            eqx.nn.Conv2d(8, D, 3, key=KEY),
            eqx.nn.MLP(D, D, D, 1, key=KEY),
        ]

    def __call__(self, b, key):
        embed, attention, cell, conv, head = self.layers
        x = eqx.nn.RotaryPositionalEmbedding(D)(jax.vmap(embed)(b["tokens"]))
        x = attention(x, x, x, key=key)
        start = eqx.nn.AdaptiveAvgPool2d(1)(eqx.nn.MaxPool2d(2)(conv(b["image"]))).ravel()
        last, _ = jax.lax.scan(lambda h, x: (cell(x, h), None), start, x)
        return eqx.filter_checkpoint(head)(last)[b["y"]]


@pytest.mark.slow
def test_equinox(batch):
    @eqx.filter_jit
    def each_loss(model, b, key):
        return jax.vmap(model)(b, jax.random.split(key, len(b["y"]))) ** 2

    assert_followed(each_loss, Tagger(), batch, KEY)


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_equinoxs_batch_norm_in_training_mode_is_refused(mode, batch):
    def each_loss(model, b, state):
        return jax.vmap(model, (0, None), (0, None), "batch")(b["x"], state)[0] ** 2

    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(D, "batch", mode=mode)
    assert_followed(each_loss, eqx.nn.inference_mode(model), batch, state)
    with pytest.raises(ValueError, match=OF_BATCH_NORM):
        check(each_loss, model, batch, state)


# Keras, with its own losses.


@functools.cache
def import_keras():
    import keras

    return keras


def keras_loss(name, layers, loss, labels=lambda b: b["y"], weights=lambda b: None):
    keras = import_keras()
    model = keras.Sequential([keras.Input(DATA[name].shape[1:], dtype=DATA[name].dtype), *layers])
    model.compile(loss=loss)
    model.compute_loss(None, labels(ONE), model(ONE[name]))  # Builds the loss.

    def loss_of(trained, b, fixed):
        result, fixed, _ = model.stateless_call(
            trained, fixed, b[name], training=True, return_losses=True
        )
        metrics = [x.value for x in model.metrics_variables]
        arguments = b[name], labels(b), result, weights(b)
        return model.stateless_compute_loss(trained, fixed, metrics, *arguments)[0]

    trained, fixed = model.trainable_variables, model.non_trainable_variables
    return functools.partial(loss_of, fixed=[x.value for x in fixed]), [x.value for x in trained]


SPARSE = "sparse_categorical_crossentropy"
KERAS = {
    "convolutions": lambda k: (
        "image",
        [
            *(k.RandomFlip(), k.RandomRotation(0.1), k.RandomZoom(0.1), k.RandomContrast(0.1)),
            *(k.Conv2D(4, 3), k.GroupNormalization(2), k.MaxPooling2D(), k.SpatialDropout2D(0.1)),
            *(k.BatchNormalization(trainable=False), k.Flatten(), k.Dense(D, "softmax")),
        ],
        SPARSE,
    ),
    "recurrence": lambda k: (
        "tokens",
        [k.Embedding(D, D), k.Bidirectional(k.LSTM(D, dropout=0.1)), k.Dense(D, "softmax")],
        SPARSE,
    ),
    "masked tokens": lambda k: (
        "tokens",
        [k.Embedding(D, D, mask_zero=True), k.Dense(D, "softmax")],
        SPARSE,
        lambda b: b["tokens"],
    ),
    "masked mean": lambda k: (
        "sequence",
        [k.Masking(), k.Dense(D), k.GlobalAveragePooling1D(), k.Dense(1)],
        "huber",
    ),
    "ignored class": lambda k: (
        "sequence",
        [k.TimeDistributed(k.Dense(D)), k.LayerNormalization()],
        import_keras().losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0),
        lambda b: b["tokens"],
    ),
    "sample weights": lambda k: (
        "x",
        [k.Dense(D, "softmax", kernel_regularizer="l2", activity_regularizer="l1")],
        SPARSE,
        lambda b: b["y"],
        lambda b: b["weight"],
    ),
}


@pytest.mark.slow
@models(KERAS)
def test_keras(model, batch):
    assert_followed(*keras_loss(*model(import_keras().layers)), batch)


@pytest.mark.slow
def test_kerass_batch_norm_and_its_weighted_mean_are_refused(batch):
    keras = import_keras()
    with pytest.raises(ValueError, match=OF_BATCH_NORM):
        check(*keras_loss("x", [keras.layers.BatchNormalization()], SPARSE), batch)
    loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    with pytest.raises(ValueError, match=r"sum\(w \* l\) / sum\(w\)"):
        check(*keras_loss("x", [keras.layers.Dense(1)], loss, weights=lambda b: b["weight"]), batch)
