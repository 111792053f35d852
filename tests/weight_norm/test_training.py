"""Each framework trains split, with Adam, dropout and BatchNorm, and is saved, restored, exported.

The network is dense, BatchNorm, dropout, dense. The reference is the same framework's plain model,
with its weights made from `v` and `g` by the formula, its gradients turned into theirs by the
formula, and Adam in NumPy.
"""

import dataclasses
import functools
from collections.abc import Callable

import chex
import equinox as eqx
import flax.linen as nn
import flax.serialization
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optix_ops as ox
from tests.optimizers.checkpoints import through_orbax
from tests.optimizers.frameworks import import_nnx
from tests.weight_norm import reference

_rng = np.random.default_rng(0)
X, Y = _rng.standard_normal((8, 3), np.float32), _rng.standard_normal((8, 2), np.float32)
KEY, RATE, STEPS = jax.random.key(0), 0.05, 4
# BatchNorm leaves the first `g` a gradient near zero, whose rounding a small epsilon would magnify.
EPS = 1e-2
ADAM = optax.adam(RATE, eps=EPS)


@dataclasses.dataclass
class Setup:
    params: object
    state: object
    apply: Callable  # (params, state, key, is_training) gives the outputs and the new state.
    feature_axes: int = -1


def linen():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x, is_training):
            x = nn.BatchNorm(not is_training, momentum=0.5)(nn.Dense(4, use_bias=False)(x))
            return nn.Dense(2)(nn.Dropout(0.25, deterministic=not is_training)(x))

    def apply(params, state, key, is_training):
        options = {"rngs": {"dropout": key}, "mutable": "batch_stats"}
        return Network().apply({"params": params} | state, X, is_training, **options)

    variables = jax.jit(lambda: Network().init(KEY, X, False))()
    return Setup(variables.pop("params"), variables, apply)


def haiku():
    @hk.transform_with_state
    def network(is_training):
        x = hk.BatchNorm(True, True, 0.5)(hk.Linear(4, with_bias=False)(X), is_training)
        return hk.Linear(2)(hk.dropout(hk.next_rng_key(), 0.25 * is_training, x))

    return Setup(*jax.jit(lambda: network.init(KEY, True))(), network.apply)


def equinox():
    @eqx.nn.make_with_state
    def build():
        first, second = jax.random.split(KEY)
        layers = [
            eqx.nn.Linear(3, 4, use_bias=False, key=first),
            eqx.nn.BatchNorm(4, "batch", momentum=0.5, mode="batch"),
            eqx.nn.Dropout(0.25),
            eqx.nn.Linear(4, 2, key=second),
        ]
        return eqx.nn.Sequential(layers)

    def apply(model, state, key, is_training):
        model = eqx.nn.inference_mode(model, not is_training)
        each = jax.vmap(lambda x, key: model(x, state, key=key), 0, (0, None), "batch")
        return each(X, jax.random.split(key, len(X)))

    return Setup(*build(), apply, feature_axes=0)


def nnx_network():
    nnx = import_nnx()
    rngs = nnx.Rngs(0, dropout=jax.random.PRNGKey(1))
    return nnx.Sequential(
        nnx.Linear(3, 4, use_bias=False, rngs=rngs),
        nnx.BatchNorm(4, momentum=0.5, rngs=rngs),
        nnx.Dropout(0.25, rngs=rngs),
        nnx.Linear(4, 2, rngs=rngs),
    )


def nnx_state():
    nnx = import_nnx()
    graph, params, state = nnx.split(nnx_network(), nnx.Param, ...)

    def apply(params, state, key, is_training):
        model = nnx.merge(graph, params, state, copy=True)
        model.train() if is_training else model.eval()
        return model(X), nnx.state(model, nnx.Not(nnx.Param))

    return Setup(params, state, apply)


def where(path, leaf):
    """Haiku's BatchNorm has a scale and an offset of shape (1, features)."""
    return leaf.ndim == 2 and len(leaf) > 1


def loss_and_state(setup, params, state, step):
    outputs, state = setup.apply(params, state, jax.random.fold_in(KEY, step), True)
    return jnp.mean((outputs - Y) ** 2), state


def arrays(tree):
    """The floating-point leaves, which are all that is trained."""
    return jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))


@functools.cache
def expected(framework):
    """The weights, the statistics and the outputs for inference, after all steps."""
    setup = framework()
    trained, fixed = eqx.partition(setup.params, eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(trained)
    grad = eqx.filter_jit(eqx.filter_grad(functools.partial(loss_and_state, setup), has_aux=True))

    def to_pair(w):
        g_shape = (len(w), 1) if setup.feature_axes == 0 else (1, w.shape[1])
        return [w, reference.norm(w, g_shape)]

    def plain():
        weights = [reference.weight(*p) if len(p) == 2 else p[0] for p in parts]
        return eqx.combine(structure.unflatten([jnp.float32(w) for w in weights]), fixed)

    parts = [to_pair(w) if where((), w) else [w] for w in map(reference.double, leaves)]
    moments, state = {}, setup.state
    for t in range(1, STEPS + 1):
        grads, state = grad(plain(), state, jnp.int32(t))
        for i, d in enumerate(map(reference.double, arrays(grads))):
            for j, slope in enumerate(reference.gradients(*parts[i], d) if where((), d) else [d]):
                m, v = moments.get((i, j), (0, 0))
                m, v = moments[i, j] = 0.9 * m + 0.1 * slope, 0.999 * v + 0.001 * slope**2
                root = np.sqrt(v / (1 - 0.999**t))
                parts[i][j] = parts[i][j] - RATE * m / (1 - 0.9**t) / (root + EPS)
    return arrays(plain()), arrays(state), setup.apply(plain(), state, KEY, False)[0]


def assert_as_expected(framework, params, state, outputs):
    actual = arrays(params), arrays(state), outputs
    chex.assert_trees_all_close(actual, expected(framework), rtol=1e-5, atol=1e-5)


def restored(tree, blank, folder):
    """`tree` by way of a file, into the structure of `blank`."""
    if isinstance(tree[0], eqx.Module):
        eqx.tree_serialise_leaves(folder / "saved", tree)
        return eqx.tree_deserialise_leaves(folder / "saved", blank)
    return through_orbax(tree, blank, folder)


@pytest.mark.slow
@pytest.mark.parametrize("framework", [linen, haiku, equinox, nnx_state])
def test_train_save_restore_train_and_export(framework, tmp_path):
    setup = framework()

    @eqx.filter_jit
    def step(split, state, moments, t):
        def loss(split):
            return loss_and_state(setup, ox.merge_weight_norm(split), state, t)

        grads, state = eqx.filter_grad(loss, has_aux=True)(split)
        updates, moments = ADAM.update(grads, moments)
        return eqx.apply_updates(split, updates), state, moments

    split = ox.split_weight_norm(setup.params, where, setup.feature_axes)
    run = first = split, setup.state, ADAM.init(eqx.filter(split, eqx.is_inexact_array))
    for t in range(1, STEPS + 1):
        run = step(*(restored(run, first, tmp_path) if t == 3 else run), jnp.int32(t))
    exported, state = ox.merge_weight_norm(run[0]), run[1]
    assert jax.tree.structure(exported) == jax.tree.structure(setup.params)
    assert_as_expected(framework, exported, state, setup.apply(exported, state, KEY, False)[0])


def nnx_step(model, optimizer):
    grads = import_nnx().grad(lambda m: jnp.mean((ox.merge_weight_norm(m)(X) - Y) ** 2))(model)
    optimizer.update(model, grads)


@pytest.mark.parametrize("in_place", [False, True], ids=["split model", "split state"])
def test_an_nnx_model_trains_in_place_and_is_restored_and_exported(in_place, tmp_path):
    nnx, traces = import_nnx(), []

    def start():
        model = nnx_network()
        if in_place:
            nnx.update(model, ox.split_weight_norm(nnx.state(model, nnx.Param)))
        else:
            model = ox.split_weight_norm(model)
        return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)

    step, run = nnx.jit(lambda *run: traces.append(nnx_step(*run))), start()
    for t in range(1, STEPS + 1):
        if t == 3:
            saved, run = nnx.state(run), start()
            nnx.update(run, through_orbax(saved, nnx.state(run), tmp_path))
        step(*run)
    assert len(traces) == 1

    exported = nnx.clone(ox.merge_weight_norm(run[0]))
    step(*run)  # This must not reach the export.
    exported.eval()
    assert_as_expected(nnx_state, *nnx.state(exported, nnx.Param, ...), exported(X))


def test_nnx_trains_half_of_a_pair():
    nnx = import_nnx()
    model = ox.split_weight_norm(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    v, g = model.kernel.get_value().v, model.kernel.get_value().g
    labels = functools.partial(
        jax.tree.map_with_path, lambda path, _: jax.tree_util.keystr(path[-1:], simple=True) == "g"
    )
    tx = optax.chain(
        ADAM, optax.partition({True: optax.identity(), False: optax.set_to_zero()}, labels)
    )
    optimizer, step = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.jit(nnx_step)
    for _ in range(2):
        step(model, optimizer)
    np.testing.assert_array_equal(model.kernel.get_value().v, v)
    np.testing.assert_allclose(abs(model.kernel.get_value().g - g), 2 * RATE, rtol=0.1)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_layer_that_is_shared_stays_shared(in_place):
    nnx = import_nnx()
    layer = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))
    model, w = nnx.Sequential(layer, layer), reference.double(layer.kernel[...])
    if in_place:
        nnx.update(model, ox.split_weight_norm(nnx.state(model, nnx.Param)))
    else:
        model = ox.split_weight_norm(model)
    grads = nnx.jit(nnx.grad(lambda model: ox.merge_weight_norm(model)(X).sum()))(model)
    d = np.ones((8, 3))
    wanted = reference.gradients(w, reference.norm(w, (1, 3)), X.T @ d @ w.T + (X @ w).T @ d)
    chex.assert_trees_all_close(tuple(reversed(jax.tree.leaves(grads))), wanted, atol=1e-5)


def test_a_merged_nnx_model_shares_its_state_and_not_its_parameters():
    model = ox.split_weight_norm(nnx_network())
    merged = ox.merge_weight_norm(model)
    assert not np.array_equal(merged(X), ox.merge_weight_norm(model)(X))
    assert np.all(model.layers[1].mean[...])
    model.layers[3].bias[...] += 1
    assert not np.any(merged.layers[3].bias[...])


def test_init_weight_norm_leaves_the_state_of_an_nnx_model():
    split = ox.init_weight_norm(lambda model: model(X), ox.split_weight_norm(nnx_network()))
    assert split.layers[2].rngs.count[...] == 0
    assert not np.any(split.layers[1].mean[...])


def test_flax_is_left_as_it_is():
    nnx = import_nnx()
    ox.merge_weight_norm(ox.split_weight_norm(nnx_network()))
    assert nnx.OptVariable.set_raw_value is nnx.Variable.set_raw_value


def test_a_checkpoint_without_a_target_is_merged_and_initialized_and_not_split_again(tmp_path):
    split = ox.split_weight_norm({"layer": {"kernel": X.T, "bias": Y[0]}})
    from_flax = flax.serialization.msgpack_restore(flax.serialization.to_bytes(split))
    for tree in from_flax, through_orbax(split, None, tmp_path):
        np.testing.assert_allclose(ox.merge_weight_norm(tree)["layer"]["kernel"], X.T, 1e-6)
        for where in None, True, lambda _, leaf: leaf.ndim == 2:
            with pytest.raises(ValueError, match="'layer/kernel' is already split"):
                ox.split_weight_norm(tree, where)
    initialized = ox.init_weight_norm(
        lambda p: X @ p["layer"]["kernel"], {"layer": {"kernel": from_flax["layer"]["kernel"]}}
    )
    assert set(initialized["layer"]["kernel"]) == {"v", "g"}
    product = X @ ox.merge_weight_norm(initialized)["layer"]["kernel"]
    np.testing.assert_allclose(product.std(0), 1, rtol=1e-5)


@pytest.mark.parametrize(
    "layer", [{"v": X, "g": Y}, {"v": X, "g": X}, {"v": X, "g": X, "b": X}, {"v": X, "g": {}}]
)
def test_a_dictionary_that_cannot_be_a_pair_passes_in_silence(layer):
    chex.assert_trees_all_equal(ox.merge_weight_norm({"layer": layer}), {"layer": layer})
