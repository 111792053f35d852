import chex
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optix_ops as ox
from optix_ops._weight_norm._reparameterize import as_pair, is_pair
from tests.optimizers.checkpoints import round_trips
from tests.optimizers.frameworks import import_nnx
from tests.weight_norm import reference

_rng = np.random.default_rng(0)
W, X = _rng.standard_normal((3, 4), np.float32), _rng.standard_normal((5, 3), np.float32)
B = _rng.standard_normal(4, np.float32)
TREE = {"a": {"w": W, "b": B}, "c": {"w": 2 * W}, "ids": np.ones((2, 2), np.int32), "f": jnp.tanh}


def pairs(tree):
    """The pairs of a tree, by path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): as_pair(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_pair)
        if is_pair(leaf)
    }


def test_paddles_own_test():
    x, ones = np.random.default_rng(1).random((3, 10), np.float32), np.ones((10, 5), np.float32)
    model = nn.Dense(5, use_bias=False)
    split = ox.split_weight_norm({"params": {"kernel": ones}}, feature_axes=None)
    grads = jax.jit(jax.grad(lambda s: model.apply(ox.merge_weight_norm(s), x).sum()))(split)
    v, g = split["params"]["kernel"]
    _, grad_g = reference.gradients(ones, np.full((1, 1), 50**0.5), x.T @ np.ones((3, 5)))
    chex.assert_trees_all_close(
        (v, g, grads["params"]["kernel"].g), (ones, np.full((1, 1), 50**0.5), grad_g), rtol=1e-6
    )


# Each gives the parameters of the layer X @ W + B, its forward pass, and its output axis.


def linen():
    return {"params": {"kernel": W, "bias": B}}, nn.Dense(4).apply, -1


def haiku():
    model = hk.without_apply_rng(hk.transform(lambda x: hk.Linear(4)(x)))
    return {"linear": {"w": W, "b": B}}, model.apply, -1


def nnx_model():
    nnx = import_nnx()
    model = nnx.Linear(3, 4, kernel_init=lambda *_: jnp.asarray(W), rngs=nnx.Rngs(0))
    model.bias[...] = B
    return model, lambda model, x: model(x), -1


def nnx_state():
    nnx = import_nnx()
    graph, state = nnx.split(nnx_model()[0])
    return state, lambda state, x: nnx.merge(graph, state)(x), -1


def equinox():
    model = eqx.filter_eval_shape(eqx.nn.MLP, 3, 4, 0, 0, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: (m.layers[0].weight, m.layers[0].bias), model, (W.T, B))
    return model, lambda model, x: jax.vmap(model)(x), 0


@pytest.mark.parametrize("framework", [linen, haiku, nnx_model, nnx_state, equinox])
def test_an_unchanged_model_keeps_its_function_and_gets_gradients(framework):
    params, apply, axis = framework()
    split = ox.split_weight_norm(params)
    assert jax.tree.structure(ox.merge_weight_norm(split)) == jax.tree.structure(params)

    def loss(split):
        y = apply(ox.merge_weight_norm(split), X)
        return (y**2).sum() / 2, y

    grads, y = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))(split)
    (pair,) = pairs(grads).values()
    expected = reference.gradients(W, reference.norm(W, (1, 4)), X.T @ (X @ W + B))
    chex.assert_trees_all_close(y, X @ W + B, atol=1e-6)
    chex.assert_trees_all_close(tuple(x.T if axis == 0 else x for x in pair), expected, atol=2e-6)
    # A boolean tree for a model is itself a callable model.
    where = jax.tree.map(lambda leaf: np.ndim(leaf) == 2, params)
    assert pairs(ox.split_weight_norm(params, where, axis)).keys() == pairs(split).keys()


def test_a_split_nnx_model_trains_through_its_optimizer():
    nnx = import_nnx()
    model = ox.split_weight_norm(nnx_model()[0])
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: ox.merge_weight_norm(m)(X).sum())(model))

    step(model, optimizer)
    g = reference.norm(W, (1, 4))
    grad_v, grad_g = reference.gradients(W, g, X.T @ np.ones((5, 4)))
    expected = reference.weight(W - 0.1 * grad_v, g - 0.1 * grad_g)
    chex.assert_trees_all_close(ox.merge_weight_norm(model).kernel[...], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "magnitudes"),
    [
        (jnp.float16, [0, 1e-4, 300, 6e4]),
        (jnp.bfloat16, [0, 1e-30, 1, 1e20]),
        (jnp.float32, [0, 1e-30, 1, 1e20]),
        (jnp.complex64, [0, 1e-30j, 1 + 1j, 1e20]),
    ],
)
def test_the_split_changes_no_weight(dtype, magnitudes):
    w = (np.random.default_rng(2).uniform(-1, 1, (64, 4)) * magnitudes).astype(dtype)
    pair = ox.split_weight_norm(w)
    chex.assert_type(list(pair), [dtype, jnp.float32])
    chex.assert_trees_all_close(pair.g, reference.norm(w, (1, 4)), rtol=3e-7)
    chex.assert_trees_all_equal(np.asarray(pair.v)[:, 1:], w[:, 1:])
    merged = ox.merge_weight_norm(pair)
    assert merged.dtype == dtype
    chex.assert_trees_all_close(reference.double(merged), reference.double(w), rtol=2e-7)


@pytest.mark.parametrize("feature_axes", [-1, None])
def test_a_zero_layer_learns_even_from_inputs_that_sum_to_zero(feature_axes):
    x = np.float32([[1, -1, 0], [0, 1, -1], [-1, 0, 1]])

    def loss(split):
        return jnp.mean((x @ ox.merge_weight_norm(split) - x @ W) ** 2)

    def step(_, split):
        return optax.tree.add_scale(split, -0.2, jax.grad(loss)(split))

    split = ox.split_weight_norm(np.zeros_like(W), feature_axes=feature_axes)
    chex.assert_trees_all_equal(ox.merge_weight_norm(split), np.zeros_like(W))
    assert jax.jit(lambda s: loss(jax.lax.fori_loop(0, 2000, step, s)))(split) < 1e-8


def test_stacked_layers_have_one_norm_for_each_layer_and_feature():
    stacked = np.stack([W, 3 * W[::-1]])
    pair = ox.split_weight_norm(stacked, feature_axes=(0, -1))
    chex.assert_trees_all_close(pair.g, reference.norm(stacked, (2, 1, 4)), rtol=1e-6)
    chex.assert_trees_all_close(jax.vmap(ox.split_weight_norm)(stacked), pair, rtol=1e-6)
    chex.assert_trees_all_close(jax.lax.map(ox.merge_weight_norm, pair), stacked, rtol=1e-6)


def test_pairs_survive_checkpoints(tmp_path):
    split = ox.split_weight_norm({"w": W, "b": jnp.asarray(B)})
    blank = jax.tree.map(np.zeros_like, split)
    chex.assert_trees_all_equal(split, *round_trips(split, blank, tmp_path))


@pytest.mark.parametrize(
    ("where", "chosen"),
    [
        (None, ["a/w", "c/w"]),
        (lambda path, leaf: path[0].key == "c", ["c/w"]),
        (lambda path, leaf: leaf.shape == (3, 4) and leaf[0, 0] == W[0, 0], ["a/w"]),
        ({"a": {"w": True, "b": False}, "c": False, "ids": False, "f": False}, ["a/w"]),
        ({"a": False, "c": np.True_, "ids": False, "f": False}, ["c/w"]),
    ],
)
def test_selection(where, chosen):
    split = ox.split_weight_norm(TREE, where)
    assert list(pairs(split)) == chosen
    assert split["ids"] is TREE["ids"]
    assert split["a"]["b"] is ox.merge_weight_norm(split)["a"]["b"] is B


def test_a_second_split_may_take_other_leaves_along_other_axes():
    first = ox.split_weight_norm(TREE, lambda path, _: path[0].key == "c")
    second = ox.split_weight_norm(first, lambda path, x: path[0].key == "a" and x.ndim == 2, 0)
    assert {name: pair.g.shape for name, pair in pairs(second).items()} == {
        "a/w": (3, 1),
        "c/w": (1, 4),
    }


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"where": lambda path, _: "kernal" in str(path)}, ValueError, "nothing.*'a/b', 'a/w'"),
        ({"where": False}, ValueError, "where matches nothing"),
        ({"where": "w"}, TypeError, "where must be .* holds 'w'"),
        ({"where": {"a": True}}, ValueError, "where must be .* matches the parameters"),
        ({"where": lambda _, x: x.shape == (2, 2)}, TypeError, "'ids' has dtype int32"),
        ({"where": dict.fromkeys(TREE, False) | {"f": True}}, TypeError, "'f' is .*tanh"),
        ({"feature_axes": 2}, ValueError, r"'a/w' has shape \(3, 4\).*=2 is out of range"),
        ({"feature_axes": (0, -3)}, ValueError, "out of range"),
        ({"feature_axes": (1, -1)}, ValueError, "repeats an axis"),
        ({"feature_axes": 1.0}, TypeError, "feature_axes must be .* got 1.0"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=f"^split_weight_norm: .*{message}"):
        ox.split_weight_norm(TREE, **options)


@pytest.mark.parametrize("where", [None, True, lambda path, _: path[-1].key == "w"])
def test_splitting_twice(where):
    with pytest.raises(ValueError, match="split_weight_norm: 'w' is already split"):
        ox.split_weight_norm(ox.split_weight_norm({"w": W}), where)


@pytest.mark.parametrize("params", [{}, {"b": B, "ids": TREE["ids"]}])
def test_a_tree_without_weights(params):
    with pytest.raises(ValueError, match="the default selection matches nothing"):
        ox.split_weight_norm(params)


def test_by_default_each_output_of_an_equinox_or_haiku_layer_has_a_norm():
    key = jax.random.key(0)

    def split():
        transposed = hk.transform(lambda x: hk.Conv2DTranspose(4, 3)(x))
        return ox.split_weight_norm(
            {
                "conv": eqx.nn.Conv1d(2, 4, 3, key=key),
                "up": eqx.nn.ConvTranspose1d(2, 4, 3, key=key),
                "stack": jax.vmap(lambda key: eqx.nn.Linear(2, 4, key=key))(
                    jax.random.split(key, 5)
                ),
                "table": eqx.nn.Embedding(9, 4, key=key),
                **transposed.init(key, np.ones((1, 5, 5, 2))),
            }
        )

    assert {name: pair.g.shape for name, pair in pairs(jax.eval_shape(split)).items()} == {
        "conv/weight": (4, 1, 1),
        "up/weight": (4, 1, 1),
        "stack/weight": (5, 4, 1),
        "table/weight": (1, 4),
        "conv2_d_transpose/w": (1, 1, 4, 1),
    }
