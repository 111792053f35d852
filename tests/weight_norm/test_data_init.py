import chex
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import optix_ops as ox
from tests.optimizers.frameworks import import_nnx
from tests.weight_norm import reference

_rng = np.random.default_rng(0)
IMAGES = 1 + 3 * _rng.random((16, 6, 6, 2), np.float32)
X = 1 + 3 * _rng.random((16, 4), np.float32)
W1, W2 = _rng.standard_normal((2, 4, 4), np.float32)
B1, B2 = _rng.standard_normal((2, 4), np.float32)
PARAMS = {"one": {"w": W1, "b": B1}, "two": {"w": W2, "b": B2}}


def random_like(shapes):
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda s: rng.normal(size=s.shape).astype(s.dtype) if hasattr(s, "dtype") else s, shapes
    )


def dense(layer, x):
    return x @ layer["w"] + layer["b"][None]


def two_layers(params, x):
    return dense(params["two"], jnp.tanh(dense(params["one"], x)))


def assert_standard(z, axes, atol=3e-6):
    z = reference.double(z)
    chex.assert_trees_all_close(z.mean(axes), 0 * z.mean(axes), atol=atol)
    chex.assert_trees_all_close(z.var(axes), 1 + 0 * z.mean(axes), atol=atol)


def test_the_papers_formula_layer_after_layer():
    split = ox.init_weight_norm(two_layers, ox.split_weight_norm(PARAMS), X)
    x, expected = reference.double(X), {}
    for name, layer in PARAMS.items():
        t = x @ reference.weight(layer["w"], np.ones((1, 4)))
        g, b = 1 / t.std(0), -t.mean(0) / t.std(0)
        expected[name] = {"w": ox.WeightNormed(layer["w"], g[None]), "b": b}
        x = np.tanh(g * t + b)
    chex.assert_trees_all_close(split, expected, rtol=1e-5, atol=1e-6)
    jitted = jax.jit(lambda s, x: ox.init_weight_norm(two_layers, s, x))
    chex.assert_trees_all_close(jitted(split, X), split, rtol=1e-5, atol=1e-6)


# Each gives parameters, a forward pass that returns pre-activations with the features last, and
# the weights' output axis.


class Linen(nn.Module):
    dtype: object = jnp.float32
    param_dtype: object = jnp.float32

    @nn.compact
    def __call__(self, x):
        dtypes = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        a = nn.Conv(4, (3, 3), strides=2, feature_group_count=2, **dtypes)(x)
        b = nn.remat(nn.ConvTranspose)(4, (2, 2), **dtypes)(nn.relu(a))
        c = nn.Dense(4, **dtypes)(nn.relu(a + b).reshape(len(x), -1))
        return a, b, c


def linen(**dtypes):
    model = Linen(**dtypes)
    return random_like(jax.eval_shape(model.init, jax.random.key(0), IMAGES)), model.apply, -1


def haiku():
    @hk.without_apply_rng
    @hk.transform
    def model(x):
        a = hk.Conv2D(4, 3, data_format="NCHW")(x.transpose(0, 3, 1, 2))
        return a.transpose(0, 2, 3, 1), hk.Linear(4)(hk.Flatten()(jax.nn.relu(a)))

    shapes = jax.eval_shape(model.init, jax.random.key(0), IMAGES)
    return random_like(shapes), jax.jit(model.apply), -1


def nnx_model():
    nnx = import_nnx()

    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Conv(2, 4, (3, 3), rngs=rngs), nnx.Linear(4, 4, rngs=rngs))

    def apply(model, x):
        a = model.layers[0](x)
        return a, model.layers[1](nnx.relu(a))

    return random_like(nnx.eval_shape(build)), apply, -1


def equinox():
    def build(key):
        return eqx.nn.Conv2d(2, 4, 3, key=key), jax.nn.relu, eqx.nn.Linear(64, 4, key=key)

    def apply(model, x):
        conv, activation, linear = model
        a = jax.vmap(conv)(x.transpose(0, 3, 1, 2))
        return a.transpose(0, 2, 3, 1), jax.vmap(linear)(activation(a).reshape(len(x), -1))

    return random_like(eqx.filter_eval_shape(build, jax.random.key(0))), apply, 0


def assert_initializes(params, apply, axis):
    before = ox.split_weight_norm(params, feature_axes=axis)
    split = ox.init_weight_norm(apply, before, IMAGES)
    chex.assert_trees_all_equal_shapes_and_dtypes(*eqx.filter([split, before], eqx.is_array))
    for z in eqx.filter_jit(lambda s: apply(ox.merge_weight_norm(s), IMAGES))(split):
        # The product and the bias are each rounded to z's dtype before they cancel.
        biases = [b for b in jax.tree.leaves(split) if np.ndim(b) == 1]
        rounding = float(jnp.finfo(z.dtype).eps) * (1 + np.abs(np.concatenate(biases)).max())
        assert_standard(z, tuple(range(z.ndim - 1)), atol=1e-5 + rounding)


@pytest.mark.sweep
@pytest.mark.parametrize("framework", [linen, haiku, nnx_model, equinox])
def test_dense_and_convolutional_layers(framework):
    assert_initializes(*framework())


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "param_dtype"), [(jnp.bfloat16, jnp.float32), (jnp.float16, jnp.float16)]
)
def test_mixed_precision(dtype, param_dtype):
    assert_initializes(*linen(dtype=dtype, param_dtype=param_dtype))


def test_features_that_share_a_g_and_a_bias_that_was_split():
    model = nn.DenseGeneral((2, 3))
    split = ox.split_weight_norm(random_like(jax.eval_shape(model.init, jax.random.key(0), X)))
    assert split["params"]["kernel"].g.shape == (1, 1, 3)
    assert isinstance(split["params"]["bias"], ox.WeightNormed)
    split = ox.init_weight_norm(model.apply, split, X)
    z = reference.double(jax.jit(lambda s: model.apply(ox.merge_weight_norm(s), X))(split))
    chex.assert_trees_all_close(z.mean(0), np.zeros((2, 3)), atol=1e-6)
    chex.assert_trees_all_close(z.var(0).mean(0), np.ones(3), atol=1e-6)


def test_an_ensemble_under_vmap():
    def apply(members, x):
        return jax.vmap(dense)(members, jnp.stack([x, x**2]))

    members = {"w": np.stack([W1, W2]), "b": np.stack([B1, B2])}
    split = ox.split_weight_norm(members, {"w": True, "b": False}, (0, -1))
    split = ox.init_weight_norm(apply, split, X)
    assert_standard(jax.jit(apply)(ox.merge_weight_norm(split), X), 1)


def test_an_explicitly_sharded_batch_and_layer():
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)):
        specs = {"w": PartitionSpec(None, "model"), "b": PartitionSpec("model")}
        before = ox.split_weight_norm(jax.device_put(PARAMS["one"], specs))
        split = ox.init_weight_norm(dense, before, jax.device_put(X, PartitionSpec("data")))
    assert jax.tree.map(jax.typeof, split) == jax.tree.map(jax.typeof, before)
    assert_standard(X @ reference.weight(*split["w"]) + np.asarray(split["b"]), 0)


def test_where_and_the_arguments_of_the_forward_pass():
    def apply(params, x, name, *, train):
        assert (name, train) == ("model", True)
        return two_layers(params, x), "any result"

    before = ox.split_weight_norm(PARAMS)
    split = ox.init_weight_norm(
        apply, before, X, "model", train=True, where=lambda path, _: path[0].key == "two"
    )
    chex.assert_trees_all_equal(split["one"], before["one"])
    assert_standard(jax.jit(two_layers)(ox.merge_weight_norm(split), X), 0)


@pytest.mark.parametrize("offset", [np.float32(IMAGES[:, 0, :4, 0]), np.ones((1, 1), np.float32)])
def test_an_addend_without_one_entry_for_each_feature_is_not_a_bias(offset):
    split = {"w": ox.split_weight_norm(W1), "offset": offset}
    split = ox.init_weight_norm(lambda p: X @ p["w"] + p["offset"], split)
    assert split["offset"] is offset
    t = X @ reference.weight(*split["w"])
    chex.assert_trees_all_close(t.var(0), np.ones(4), atol=1e-6)


def test_a_constant_feature_keeps_its_g_and_a_zero_column_wakes():
    x, w = X[:15].copy(), W1.copy()
    x[:, 0], w[:, 0], w[:, 1] = 0.3, [7, 0, 0, 0], 0
    split = ox.init_weight_norm(dense, ox.split_weight_norm({"w": w, "b": B1}), x)
    assert split["w"].g[0, 0] == 7
    z = x @ reference.weight(*split["w"]) + np.asarray(split["b"])
    chex.assert_trees_all_close(z[:, 0], np.zeros(15), atol=1e-6)
    assert_standard(z[:, 1:], 0)


def test_a_batch_that_cannot_set_the_scale():
    split = ox.split_weight_norm(PARAMS)
    for batch in X[:1], np.ones_like(X), np.where(X > 3.9, np.nan, X):
        with pytest.raises(ValueError, match="pre-activations of 'one/w' are not finite, or"):
            ox.init_weight_norm(two_layers, split, batch)
    with pytest.raises(ValueError, match="'one/w' is given an empty batch"):
        ox.init_weight_norm(two_layers, split, X[:0])


def scanned(params, x):
    return jax.lax.scan(lambda x, _: (dense(params["one"], x), None), x, length=2)


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda p, x: x, "'one/w' is used 0 times"),
        (lambda p, x: dense(p["one"], x @ p["one"]["w"].T), "'one/w' is used 2 times"),
        (lambda p, x: p["one"]["w"][x.astype(int)], "'one/w' goes into gather"),
        (scanned, "'one/w' goes into scan"),
        (lambda p, x: x @ (p["one"]["w"] @ p["two"]["w"]), "'one/w' goes into dot_general"),
        (lambda p, x: x @ p["one"]["w"].T, r"'one/w' has g of shape \(1, 4\), which runs along"),
        (lambda p, x: x @ p["one"]["w"] * 2 + p["one"]["b"][None], "'one/b' is shared, or is not"),
    ],
)
def test_weights_that_are_not_plain_layers(apply, message):
    where = {"one": True, "two": False}
    with pytest.raises(ValueError, match=f"^init_weight_norm: {message}.* with where"):
        ox.init_weight_norm(apply, ox.split_weight_norm(PARAMS), X, where=where)


def test_nothing_to_initialize():
    with pytest.raises(ValueError, match="hold no WeightNormed"):
        ox.init_weight_norm(two_layers, PARAMS, X)
    split = ox.split_weight_norm(PARAMS)
    with pytest.raises(ValueError, match="init_weight_norm: where matches nothing"):
        ox.init_weight_norm(two_layers, split, X, where=False)
    with pytest.raises(ValueError, match=r"no split weight. Choose among \['one/w', 'two/w'\]"):
        ox.init_weight_norm(two_layers, split, X, where=lambda _, leaf: leaf.ndim == 1)


@pytest.mark.parametrize(
    "batch",
    [np.ones_like(IMAGES), np.ones_like(IMAGES[:1]), np.repeat(IMAGES[:1], len(IMAGES), 0)],
    ids=["ones", "one of ones", "copies"],
)
def test_a_blank_batch_is_an_error_though_padding_makes_it_vary(batch):
    model = nn.Conv(4, (3, 3))
    split = ox.split_weight_norm(random_like(jax.eval_shape(model.init, jax.random.key(0), batch)))
    with pytest.raises(ValueError, match="the same for every example"):
        ox.init_weight_norm(model.apply, split, batch)
