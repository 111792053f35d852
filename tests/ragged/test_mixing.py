"""A layer that would leak across segments, or give all rows one mask, is an error."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optix_ops as ox
from tests.optimizers.frameworks import import_nnx
from tests.ragged import reference as ref

KEY, W = jax.random.key(0), ref.normal(0, 8, 8)
XS = ox.ragged.pack([ref.normal(1, 5, 8), ref.normal(2, 3, 8)])  # As many rows as columns.


def linen(module, **options):
    variables = jax.eval_shape(lambda: module.init(KEY, XS.values, **options))
    variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), variables)
    return lambda x: module.apply(variables, x, rngs=KEY, mutable=True, **options)[0]


def sorted_by_expert(x):
    order = jnp.argsort(x.argmax(1))
    return (x[order] @ W)[jnp.argsort(order)]


@jax.custom_jvp
def centred(x):
    return x - x.mean(0)[None]


centred.defjvp(lambda values, tangents: (centred(*values), centred(*tangents)))


@jax.custom_vjp
def with_centred_gradient(x):
    return x


with_centred_gradient.defvjp(lambda x: (x, None), lambda _, g: (centred(g),))

MIXING = {
    "convolution": linen(nn.Conv(4, (3,))),
    "attention": linen(nn.MultiHeadAttention(2)),
    "BatchNorm": linen(nn.Sequential([nn.BatchNorm(use_running_average=False), nn.relu])),
    "Equinox's convolution": lambda x: eqx.nn.Conv1d(8, 8, 3, padding=1, key=KEY)(x.T).T,
    "JAX's attention": lambda x: jax.nn.dot_product_attention(*[x[:, None]] * 3),
    "softmax": lambda x: jax.nn.softmax(x, axis=0),
    "custom derivative": centred,
    "custom derivative in jit": jax.jit(centred),
    "pooling": lambda x: nn.max_pool(x, (2,), padding="SAME"),
    "cumsum": lambda x: jax.checkpoint(lambda x: x.cumsum(0))(x),
    "roll": lambda x: x + jnp.roll(x, 1, 0),
    "shift": lambda x: jnp.pad(x[:-1], ((1, 0), (0, 0))),
    "first row": lambda x: x - x[:1],
    "recurrence": lambda x: jax.lax.scan(lambda h, row: (h + row,) * 2, jnp.zeros(8), x)[1],
    "transpose": lambda x: x.T,
}
ROW_BY_ROW = {
    "MLP": linen(
        nn.Sequential([nn.Dense(8), nn.gelu, nn.LayerNorm(), nn.Dropout(0.5, deterministic=False)])
    ),
    "BatchNorm for inference": linen(nn.BatchNorm(use_running_average=True)),
    "convolution of one tap": linen(nn.Conv(4, (1,))),
    "convolution within a row": lambda x: nn.Conv(2, (3,)).init_with_output(KEY, x[..., None])[0],
    "attention within a row": lambda x: jax.nn.dot_product_attention(*[x.reshape(8, 2, 2, 2)] * 3),
    "Equinox": lambda x: jax.vmap(eqx.nn.MLP(8, 8, 8, 1, key=KEY))(x),
    "embedding": lambda x: jnp.asarray(W)[x.argmax(1)] + x,
    "pick": lambda x: jnp.take_along_axis(jax.nn.log_softmax(x), x.argmax(1)[:, None], 1) + x,
    "from the left": lambda x: (W @ x.T).T + jnp.einsum("ij,rj->ri", W, x),
    "in halves": lambda x: jnp.concatenate([2 * half for half in jnp.split(x, 2)]),
    "rotary": lambda x: jnp.stack([x[:, ::2], -x[:, 1::2]], -1).reshape(8, 8) + x.cumsum(1),
    "lax.map": lambda x: jax.lax.map(jnp.sin, x, batch_size=3),
    "layers in a scan": lambda x: jax.lax.scan(lambda x, w: (x @ w, None), x, np.stack([W, W]))[0],
    "custom derivatives": lambda x: with_centred_gradient(jax.nn.softmax(centred(x.T).T)),
    "solve": lambda x: jnp.linalg.solve(W, x.T).T + jax.nn.logsumexp(x, 1, keepdims=True),
    "experts": sorted_by_expert,
    "a check of all rows": lambda x: eqx.error_if(x, jnp.isnan(x).any(), "NaN"),
    "a statistic that is not used": lambda x: (x.mean(0), x)[1],
}
WAYS = {
    "eager": lambda f: XS.map(f),
    "jit and grad": lambda f: jax.eval_shape(
        jax.grad(lambda x: ox.ragged.Ragged(x, XS.lengths).map(f).values.sum()), XS.values
    ),
}


@pytest.mark.parametrize("way", ["jit and grad", pytest.param("eager", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", MIXING)
def test_a_layer_that_mixes_rows_is_an_error(name, way):
    if way == "eager":
        MIXING[name](XS.values)  # JAX may then take its fast way to the compiled operations.
    with pytest.raises(ValueError, match=r"Ragged\.map: f mixes its rows, in .* ragged\.windows"):
        WAYS[way](MIXING[name])


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_a_layer_on_each_row_is_accepted(name):
    assert WAYS["jit and grad"](ROW_BY_ROW[name]).shape == (8, 8)


def test_haiku_creates_its_parameters_once_and_its_convolution_is_an_error():
    model = hk.transform(lambda xs: xs.map(lambda x: hk.Linear(2)(x)))
    assert list(jax.eval_shape(model.init, KEY, XS)) == ["linear"]
    with pytest.raises(ValueError, match="a convolution along them"):
        jax.eval_shape(hk.transform(lambda xs: xs.map(hk.Conv1D(2, 3))).init, KEY, XS)


def test_nnx_counts_its_draws_and_its_batch_norm_is_an_error():
    nnx = import_nnx()
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    masked = nnx.jit(lambda dropout: XS.map(dropout).values)
    assert not np.array_equal(masked(dropout), masked(dropout))
    with pytest.raises(ValueError, match="mixes its rows, in reduce_sum"):
        nnx.jit(XS.map)(nnx.BatchNorm(8, rngs=nnx.Rngs(0)))


def test_a_layer_with_a_shard_map_inside_is_accepted():
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    double = jax.shard_map(lambda x: 2 * x, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    np.testing.assert_array_equal(jax.jit(lambda xs: xs.map(double))(XS).values, 2 * XS.values)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: nn.Dropout(0.5, deterministic=False).apply({}, x, rng=KEY),
        lambda x: x + jax.random.normal(KEY, x.shape),
    ],
    ids=["dropout", "noise"],
)
def test_a_cell_that_would_give_all_rows_one_draw_is_an_error(change):
    def cell(h, x):
        return h + change(x), None

    with pytest.raises(ValueError, match=r"the cell draws random numbers .* key=key"):
        ox.ragged.scan(cell, jnp.zeros(8), XS)
    nested = ox.ragged.pack([[np.ones((2, 8), np.float32)]])
    with pytest.raises(ValueError, match="the cell draws random numbers"):
        jax.eval_shape(lambda: ox.ragged.scan_nested(cell, cell, jnp.zeros(8), nested))


def test_a_cell_may_draw_fixed_weights():
    def cell(h, x):
        return h + x @ jax.random.normal(KEY, (8, 8)), None

    wanted = np.float64(XS[1]).sum(0) @ np.float64(jax.random.normal(KEY, (8, 8)))
    np.testing.assert_allclose(ox.ragged.scan(cell, jnp.zeros(8), XS)[0][1], wanted, atol=1e-5)
