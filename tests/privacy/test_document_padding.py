"""A loss that counts the padding of its document is refused, and no other is."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optix_ops as ox
from optix_ops.ragged import Ragged, pack, pool

REFUSAL = r"counts the padding.*ragged\.pool"
RNG = np.random.default_rng(0)
LENGTHS = 11, 3, 5, 8
FLOATS = pack([RNG.normal(size=(n, 3)).astype("f") for n in LENGTHS])
TOKENS = pack([RNG.integers(1, 7, n) for n in LENGTHS])
NESTED = pack([[np.ones((2, 3), "f")] * n for n in (1, 2, 3, 2)])
TAGS = pack([[1.0] * n for n in (1, 2, 3, 2)])  # One for each sentence of NESTED.
# Zeros, as at the start of a run, at which most wrong losses are right.
PARAMS = {"w": np.zeros(3, "f"), "b": np.zeros((), "f"), "table": np.zeros((7, 3), "f")}


def trace(loss, data, *args, params=PARAMS, **options):
    grad = ox.clipped_grad(loss, 1.0, **options)
    return jax.eval_shape(lambda params, *args: grad(params, data, *args), params, *args)


def of_one(loss):
    """`loss`, which takes all rows for one document's, and on several would mix its examples."""

    def checked(p, xs):
        assert len(xs) == 1
        return loss(p, xs)

    return checked


def scores(p, xs):
    return xs.values @ p["w"] + p["b"]


def is_real(xs):
    return jnp.arange(len(xs.values)) < xs.lengths[-1].sum()


def mean(p, xs):
    return (xs.values @ p["w"]).mean()


def dropped(x):
    return x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape[::-1]).T


def attention(p, xs, mask):
    x = xs.values * p["w"][None]
    y = jax.nn.softmax(jnp.where(mask, x @ x.T, -1e9)) @ x
    return pool(Ragged(y**2, xs.lengths), "mean").sum()


def loop_over_rows(p, xs, count):
    return jax.lax.fori_loop(0, count, lambda i, x: x + 1, 0.0) * p["b"]


def recurrent(p, xs, key=None):
    def cell(h, x, *key):
        return jnp.tanh(h * p["w"] + x * (jax.random.bernoulli(*key) if key else 1)), h

    return ox.ragged.scan(cell, jnp.zeros(3), xs, key=key)


def blown_up_rounding(p, xs):
    """The second term is zero but for roundings, which differ between sizes."""
    x = xs.map(lambda x: x @ p["w"]).values
    return x.sum() + 1e6 * (
        (x / len(x) / 3).sum() * 3 * len(x) - (x * (len(x) + 1)).sum() / (len(x) + 1)
    )


WRONG = {
    "mean": (mean, FLOATS),
    "maximum": (of_one(lambda p, xs: (xs.values @ p["w"]).max()), FLOATS),
    "maximum of tokens": (of_one(lambda p, xs: (p["table"][xs.values] @ p["w"]).max()), TOKENS),
    "sum after a bias": (lambda p, xs: scores(p, xs).sum(), FLOATS),
    "sum of embeddings": (lambda p, xs: p["table"][xs.values].sum(), TOKENS),
    "softmax": (of_one(lambda p, xs: jax.nn.softmax(scores(p, xs))[0]), FLOATS),
    "last row": (lambda p, xs: scores(p, xs)[-1], FLOATS),
    "len": (lambda p, xs: pool(xs, "sum")[0] @ p["w"] / len(xs.values), FLOATS),
    "mean after map": (lambda p, xs: xs.map(lambda x: p["table"][x]).values.mean(), TOKENS),
    "mean in a new Ragged": (
        lambda p, xs: pool(
            ox.ragged.Ragged((xs.values - xs.values.mean(0, keepdims=True)) @ p["w"], xs.lengths),
            "first",
        ).sum(),
        FLOATS,
    ),
    "mean of sentences": (lambda p, xs: mean(p, pool(xs, "sum")), NESTED),
    "mean of lengths": (lambda p, xs: p["b"] * xs.lengths[1].mean(), NESTED),
    "mean of to_padded": (lambda p, xs: (ox.ragged.to_padded(xs)[0] @ p["w"]).mean(), FLOATS),
    "mean of a scan": (lambda p, xs: recurrent(p, xs)[1].values.mean(), FLOATS),
    "mean after dropout": (lambda p, xs: dropped(xs.values * p["w"][None]).mean(), FLOATS),
    "mean in bfloat16": (lambda p, xs: scores(p, xs).astype(jnp.bfloat16).mean(), FLOATS),
    "mean at 32 rows only": (
        lambda p, xs: (scores(p, xs) * np.ones(32)[: len(xs.values)]).mean(),
        FLOATS,
    ),
    "mean of at most 3 words": (
        lambda p, xs: mean(p, xs) + ox.ragged.to_padded(xs, max_lengths=(3,))[0].sum(),
        pack([np.ones((2, 3), "f")] * 4),
    ),
    "mean beside tags": (lambda p, both: mean(p, both[0]), (NESTED, TAGS)),
    "attention": (of_one(lambda p, xs: attention(p, xs, True)), FLOATS),
    "loop": (lambda p, xs: loop_over_rows(p, xs, jnp.array(len(xs.values))), FLOATS),
}
RIGHT = {
    "pool": (lambda p, xs: pool(xs.map(lambda x: x @ p["w"]), "max").sum(), FLOATS),
    "sum of zeros": (lambda p, xs: (xs.values @ p["w"]).sum() / xs.lengths[0].sum(), FLOATS),
    "sum after map": (lambda p, xs: xs.map(lambda x: p["table"][x]).values.sum(), TOKENS),
    "masked mean": (lambda p, xs: scores(p, xs).mean(where=is_real(xs)), FLOATS),
    "mask of tokens": (
        lambda p, xs: p["table"][xs.values].sum(1).mean(where=xs.values != 0),
        TOKENS,
    ),
    "masked attention": (of_one(lambda p, xs: attention(p, xs, is_real(xs))), FLOATS),
    "causal attention": (of_one(lambda p, xs: attention(p, xs, np.tri(len(xs.values)))), FLOATS),
    "dropout": (lambda p, xs: dropped(xs.values * p["w"][None]).sum(), FLOATS),
    "dropout in a cell": (lambda p, xs: recurrent(p, xs, jax.random.key(0))[0].sum(), FLOATS),
    "bfloat16": (
        of_one(lambda p, xs: (xs.values @ p["w"]).astype(jnp.bfloat16).cumsum()[-1]),
        FLOATS,
    ),
    "rounding": (blown_up_rounding, FLOATS),
    "tags of sentences": (
        lambda p, both: jnp.sum(
            ((x := pool(both[0], "sum").values @ p["w"]) - both[1].values[: len(x)]) ** 2
        ),
        (NESTED, TAGS),
    ),
    "loop": (lambda p, xs: loop_over_rows(p, xs, xs.lengths[0].sum()), FLOATS),
    # It ends for the real tokens, of which each document has a 2 or more.
    "endless loop": (
        of_one(
            lambda p, xs: p["b"] * jax.lax.while_loop(lambda n: n < 2, jnp.square, xs.values.max())
        ),
        TOKENS,
    ),
}


def load(data, people=None, **unit):
    plan = ox.PrivacyPlan(
        noise_multiplier=1.0,
        delta=1e-5,
        clip_norm=1.0,
        steps=1,
        batch_size=2,
        **unit or {"num_examples": 4},
    )
    state = plan.optimizer(optax.sgd(0.1), key=0).init(PARAMS)
    return plan.load(data, state, people=people)[0]


@pytest.mark.sweep
@pytest.mark.parametrize("name", WRONG)
def test_a_loss_that_counts_the_padding_is_refused(name):
    loss, data = WRONG[name]
    with pytest.raises(ValueError, match=REFUSAL):
        trace(loss, load(data))


@pytest.mark.sweep
@pytest.mark.parametrize("name", RIGHT)
def test_a_loss_that_leaves_the_padding_out_passes(name):
    loss, data = RIGHT[name]
    assert trace(loss, load(data))["w"].value.shape == (3,)


def test_a_map_that_mixes_rows_is_refused_for_that_and_not_for_its_length():
    def loss(p, xs):
        return pool(xs.map(lambda x: (x - x.mean(0, keepdims=True)) @ p["w"]), "first").sum()

    with pytest.raises(ValueError, match=r"^Ragged\.map: f mixes its rows"):
        trace(loss, load(FLOATS))


def test_the_mean_of_a_document_is_right_or_refused():
    xs = pack([np.full(11, 11.9, "f")])
    with pytest.raises(ValueError, match=REFUSAL):
        ox.clipped_grad(lambda w, xs: w * xs.values.mean(), 100.0)(1.0 * np.ones((), "f"), xs)
    grad = ox.clipped_grad(lambda w, xs: w * pool(xs, "mean").sum(), 100.0)
    np.testing.assert_allclose(jax.jit(grad)(1.0, xs).value, 11.9, 1e-6)


def test_the_check_can_be_turned_off():
    assert trace(mean, FLOATS, check_loss=False)["w"].value.shape == (3,)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "way", ["people", "aux", "key", "closure", "debug_nans", "auto", "explicit", "shard_map"]
)
def test_the_padding_is_checked_in_every_kind_of_call(way):
    def loss(p, xs, key=None, scale=1.0):
        value = scale * mean(p, xs) + 0 * jnp.log(xs.values[0, 0])
        return (value, value) if way == "aux" else value

    grad, batch = ox.clipped_grad(loss, 1.0, has_aux=way == "aux"), load(FLOATS)
    kind = AxisType.Explicit if way == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))
    rows = PartitionSpec("data")

    def step(p, batch, number):
        if way == "key":
            return grad(p, FLOATS, key=jax.random.key(number))
        if way == "closure":
            return ox.clipped_grad(lambda p, xs: loss(p, xs, scale=number + 1.0), 1.0)(p, batch)
        if way == "shard_map":
            on_device = jax.shard_map(
                lambda p, batch: grad(p, batch)["w"].value,
                mesh=mesh,
                in_specs=(PartitionSpec(), rows),
                out_specs=rows,
            )
            return on_device(p, batch)
        return grad(p, batch, scale=number + 1.0)

    if way == "people":
        batch = load(FLOATS, [0, 0, 1, 1], num_people=2, rows_per_person=2)
    if way in ("auto", "explicit"):
        batch = jax.device_put(batch, NamedSharding(mesh, rows))
    with (
        jax.set_mesh(mesh) if way in ("auto", "explicit") else jax.debug_nans(way == "debug_nans"),
        pytest.raises(ValueError, match=REFUSAL),
    ):
        jax.jit(step).trace(PARAMS, batch, 1)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("loss", "data", "argument"),
    [
        (
            lambda p, xs, mask: attention(p, xs, mask[: len(xs.values), : len(xs.values)]),
            FLOATS,
            np.tri(64, dtype=bool),
        ),
        (lambda p, xs, table: (table[xs.values] @ p["w"]).sum(), TOKENS, np.eye(7, 3, -1, "f")),
        (lambda p, xs, pad_id: (xs.values != pad_id).sum() * p["b"], TOKENS, 0),
    ],
)
def test_a_traced_argument_may_be_what_leaves_the_padding_out(loss, data, argument):
    assert trace(loss, data, argument)["w"].value.shape == (3,)


def test_made_up_numbers_reach_no_callback():
    seen = []

    def printing(p, xs):
        jax.debug.callback(seen.append, xs.values)
        return mean(p, xs)

    def calling(p, xs):
        shift = jax.pure_callback(
            lambda x: seen.append(x) or x, xs.values[0], xs.values[0], vmap_method="sequential"
        )
        return shift @ p["w"]

    with pytest.raises(ValueError, match=REFUSAL):
        trace(printing, FLOATS)
    trace(calling, FLOATS)
    jax.effects_barrier()
    assert not seen


class Transformer(nn.Module):
    masks_keys: bool
    masks_mean: bool
    dtype: np.dtype

    @nn.compact
    def __call__(self, tokens):
        x, mask = ox.ragged.to_padded(tokens)[0], None
        is_token = x != 0
        if self.masks_keys:
            mask = nn.make_attention_mask(is_token, is_token)
        x = nn.Embed(7, 32, dtype=self.dtype)(x) + nn.Embed(64, 32)(jnp.arange(x.shape[1])[None])
        for _ in range(2):
            attend = nn.MultiHeadDotProductAttention(4, dtype=self.dtype)
            x += nn.Dropout(0.1, deterministic=False)(attend(nn.LayerNorm()(x), mask=mask))
            x += nn.Dense(32, dtype=self.dtype)(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x))))
        return nn.Dense(2)(x.mean(1, where=is_token[..., None] if self.masks_mean else None))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("masks", [(True, True), (True, False), (False, True)])
def test_a_transformer_passes_only_with_both_of_its_masks(masks, dtype):
    model, key = Transformer(*masks, dtype), jax.random.key(0)

    def loss(params, batch, key):
        logits = model.apply(params, batch[0], rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    params, batch = jax.eval_shape(model.init, key, TOKENS), load((TOKENS, np.arange(4) % 2))
    if all(masks):
        assert jax.tree.leaves(trace(loss, batch, key, params=params))
    else:
        with pytest.raises(ValueError, match=REFUSAL):
            trace(loss, batch, key, params=params)
