"""`sparse_grad`, `Rows` and `decayed_adagrad(lazy=True)`."""

import chex
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optix_ops as ox
from tests.optimizers.frameworks import import_nnx

ERRORS = ValueError, TypeError, jax.errors.JaxRuntimeError
KEY, RNG = jax.random.key(0), np.random.default_rng(0)
TABLE, IDS = RNG.standard_normal((12, 3), np.float32), np.array([[4, 1, 4], [-1, 11, 0]])
eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def is_rows(node):
    return isinstance(node, ox.Rows)


def dense(rows, shape=TABLE.shape):
    table = np.zeros(shape)
    np.add.at(table, np.asarray(rows.indices), np.asarray(rows.values, np.float64))
    return table


LOOKUPS = {
    "index": lambda t, ids: t[ids],
    "take": lambda t, ids: jnp.take(t, ids, axis=0),
    "twice": lambda t, ids: t[ids] * t[ids[::-1]],
    "mapped": lambda t, ids: jax.vmap(lambda i: t[i], out_axes=1)(ids[0]),
    "one row": lambda t, ids: t[ids[0, 0]],
    "slices": lambda t, ids: jax.vmap(lambda i: jax.lax.dynamic_slice_in_dim(t, i, 2))(ids[0]),
    "a slice": lambda t, ids: jax.lax.dynamic_slice_in_dim(t, ids[1, 1], 2),
    "cast": lambda t, ids: t.astype(jnp.float16)[ids[1, 1:]].astype(np.float32),
    "remat": jax.checkpoint(lambda t, ids: jnp.sin(jax.jit(jnp.take, static_argnums=2)(t, ids, 0))),
    "clip": lambda t, ids: t.at[5 * ids].get(mode="clip"),
    "fill": lambda t, ids: t.at[5 * ids].get(mode="fill", fill_value=0),
    "masked": lambda t, ids: jnp.where((ids < 3)[..., None], t[3 * ids], 0),
    "stopped": lambda t, ids: t[ids] + jax.lax.stop_gradient(t).sum(),
}
WHOLE = {
    "tied": lambda t, ids: t[ids] @ t.T,
    "columns": lambda t, ids: t[:, ids[0, 1:2]],
    "entries": lambda t, ids: t[ids, 1],
    "scaled first": lambda t, ids: (2 * t)[ids],
    "in a loop": lambda t, ids: jax.lax.map(lambda i: t[i], ids),
}


@pytest.mark.parametrize("name", [*LOOKUPS, *WHOLE])
def test_the_gradient_is_that_of_jax_as_rows_where_only_rows_are_read(name):
    def loss(table, ids):
        return jnp.cos((LOOKUPS | WHOLE)[name](table, ids)).sum()

    got, wanted = jax.jit(lambda *x: (ox.sparse_grad(loss)(*x), jax.grad(loss)(*x)))(TABLE, IDS)
    assert is_rows(got) == (name in LOOKUPS)
    np.testing.assert_allclose(dense(got) if is_rows(got) else got, wanted, rtol=1e-5, atol=1e-6)


def linen():
    model = nn.Sequential([nn.Embed(12, 3), nn.Dense(2)])
    return model.init(KEY, IDS), model.apply


def haiku():
    model = hk.without_apply_rng(hk.transform(lambda ids: hk.Linear(2)(hk.Embed(12, 3)(ids))))
    return model.init(KEY, IDS), model.apply


def equinox():
    layers = eqx.nn.Embedding(12, 3, key=KEY), eqx.nn.Linear(3, 2, key=KEY)
    return eqx.nn.Sequential(layers), lambda model, ids: jax.vmap(model)(ids.ravel())


def flax_nnx():
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    graph, state = nnx.split(
        nnx.Sequential(nnx.Embed(12, 3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs))
    )
    return state, lambda state, ids: nnx.merge(graph, state)(ids)


def trained(tx, grad, params, batches, wrap=jax.jit):
    @wrap
    def step(params, state, batch):
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return jax.block_until_ready(params)


@pytest.mark.parametrize("framework", [linen, haiku, equinox, flax_nnx])
def test_a_frameworks_embedding_trains_as_with_the_dense_optimizer(framework):
    params, apply = framework()

    def loss(params, ids):
        return jnp.cos(apply(params, ids)).sum()

    batches = np.random.default_rng(1).integers(12, size=(6, 2, 3))
    kinds = jax.tree.leaves(jax.eval_shape(ox.sparse_grad(loss), params, batches[0]), is_rows)
    assert sorted(map(is_rows, kinds)) == [False, False, True]
    got = trained(ox.decayed_adagrad(0.1, 0.7, lazy=True), ox.sparse_grad(loss), params, batches)
    wanted = trained(ox.decayed_adagrad(0.1, 0.7), jax.grad(loss), params, batches)
    chex.assert_trees_all_close(got, wanted, rtol=1e-5, atol=1e-6)


def test_an_nnx_model_trains_through_its_optimizer():
    nnx = import_nnx()

    def loss(model, ids):
        return jnp.cos(model(ids)).sum()

    def table_after(tx, grad):
        model = nnx.Embed(12, 3, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step = nnx.jit(lambda model, optimizer, ids: optimizer.update(model, grad(model, ids)))
        for ids in BATCHES:
            step(model, optimizer, ids)
        return model.embedding[...]

    wanted = table_after(ox.decayed_adagrad(0.1), nnx.grad(loss))
    np.testing.assert_allclose(table_after(LAZY, ox.sparse_grad(loss)), wanted, rtol=1e-5)


@pytest.mark.parametrize(
    "decays", [[0.8] * 9, [0.0] * 9, [0.5, 0.5, 0.5, 0.9, 0.9, 0.9, 0.2, 0.3, 0.3]]
)
def test_each_step_follows_the_formula_with_repeats_gaps_arrays_and_schedules(decays):
    def rate(step):
        return 0.5 / (1 + step)

    inject = optax.inject_hyperparams(ox.decayed_adagrad, static_args="learning_rate")
    tx = inject(rate, lambda step: jnp.array(decays)[step], 1e-3, lazy=True)
    rng, update = np.random.default_rng(2), jax.jit(tx.update)
    moment = rng.random(TABLE.shape)
    state = optax.tree.set(tx.init(TABLE), moment=moment.astype(np.float32))
    for step, decay in enumerate(decays):
        rows = ox.Rows(rng.integers(-4, 4, 5), rng.standard_normal((5, 3), np.float32))
        g = dense(rows)
        updates, state = update(np.float32(g) if step == 4 else rows, state)
        moment = decay * moment + (1 - decay) * g**2
        assert is_rows(updates) == (step != 4)
        wanted = -rate(step) * g / (np.sqrt(moment) + 1e-3)
        np.testing.assert_allclose(np.zeros_like(TABLE) + updates, wanted, rtol=1e-5, atol=1e-7)


def cosine_loss(params, ids):
    return jnp.cos(params["table"][ids] * params["gain"]).sum()


PARAMS, BATCHES = {"table": jnp.array(TABLE), "gain": jnp.ones(())}, RNG.integers(12, size=(4, 4))


@pytest.fixture(scope="module")
def densely():
    return trained(ox.decayed_adagrad(0.1), jax.grad(cosine_loss), PARAMS, BATCHES)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("x"), pytest.param(P(), marks=pytest.mark.slow)])
def test_a_sharded_table_and_its_state_stay_sharded(kind, spec, densely):
    mesh = jax.make_mesh((4,), ("x",), (kind,))

    def loss(params, ids):
        options = {"out_sharding": P("x")} if kind == AxisType.Explicit else {}
        return jnp.cos(params["table"].at[ids].get(**options) * params["gain"]).sum()

    with jax.set_mesh(mesh):
        params = jax.device_put(PARAMS, {"table": spec, "gain": P()})
        tx, batches = ox.decayed_adagrad(0.1, lazy=True), jax.device_put(list(BATCHES), P("x"))
        assert is_rows(jax.eval_shape(ox.sparse_grad(loss), params, batches[0])["table"])
        assert (
            tx.init(params)
            .written_at["table"]
            .sharding.is_equivalent_to(NamedSharding(mesh, spec), 1)
        )
        got = trained(tx, ox.sparse_grad(loss), params, batches)
    assert got["table"].sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
    chex.assert_trees_all_close(jax.device_get(got), densely, rtol=1e-5, atol=1e-6)


def test_a_step_on_a_donated_table_makes_no_copy_of_it():
    tx = ox.decayed_adagrad(optax.linear_schedule(0.1, 0, 10), lazy=True)

    def step(params, state, ids):
        updates, state = tx.update(ox.sparse_grad(cosine_loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    params = PARAMS | {"table": jax.ShapeDtypeStruct((10**6, 64), np.float32)}
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        params, jax.eval_shape(tx.init, params), IDS
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 256e6 / 10


LAZY = ox.decayed_adagrad(0.1, lazy=True)
RIGHT = {
    "partition": optax.partition(
        {"a": LAZY, "b": ox.decayed_adagrad(0.1)}, {"table": "a", "gain": "b"}
    ),
    "apply_if_finite": optax.apply_if_finite(LAZY, 3),
    "zero_nans": optax.chain(
        optax.identity(), LAZY, optax.masked(optax.zero_nans(), {"table": False, "gain": True})
    ),
}
WRONG = {
    "scale": optax.chain(LAZY, optax.scale(0.5)),
    "sign": optax.chain(optax.scale(-1), LAZY),
    "schedule": optax.chain(LAZY, optax.scale_by_schedule(lambda _: 0.5)),
    "clip": optax.chain(optax.clip(1), LAZY),
    "not lazy": ox.decayed_adagrad(0.1),
    "heavy ball": ox.heavy_ball(0.1),
    "sgd": optax.sgd(0.1),
}


@pytest.mark.parametrize("name", RIGHT)
def test_wrappers_that_leave_the_rows_alone_are_right(name, densely):
    got = trained(RIGHT[name], ox.sparse_grad(cosine_loss), PARAMS, BATCHES)
    chex.assert_trees_all_close(got, densely, rtol=1e-5, atol=1e-6)


@eager_and_jit
@pytest.mark.parametrize("name", WRONG)
def test_a_transformation_that_does_not_know_rows_is_an_error(name, wrap):
    with pytest.raises(ERRORS, match=r"decayed_adagrad\(lazy=True\)"):
        trained(WRONG[name], ox.sparse_grad(cosine_loss), PARAMS, BATCHES[:1], wrap)


@eager_and_jit
def test_an_index_outside_its_table_is_an_error(wrap):
    for name in ("index", "take"):
        grad = wrap(ox.sparse_grad(lambda t, ids, name=name: LOOKUPS[name](t, ids).sum()))
        with pytest.raises(ERRORS, match="'<root>' is looked up at an index outside its 12 rows"):
            jax.block_until_ready(grad(TABLE, np.array([1, 12])))
    for index in (12, -13, 2**32 + 1):
        with pytest.raises(ERRORS, match="an index is outside the table of 12 rows"):
            jax.block_until_ready(wrap(LAZY.update)(ox.Rows([index], TABLE[:1]), LAZY.init(TABLE)))
    updates, _ = wrap(LAZY.update)(ox.Rows([12], np.zeros((1, 3))), LAZY.init(TABLE))
    np.testing.assert_array_equal(TABLE + updates, TABLE)


def test_aux_other_leaves_half_precision_and_no_rows():
    def loss(params, ids, *, factor):
        return params["f"](params["table"][ids]).sum() * factor, ids.sum()

    params = {"table": jnp.ones((4, 2), jnp.bfloat16), "f": jnp.negative}
    value_and_grad = ox.sparse_value_and_grad(loss, has_aux=True)
    (value, aux), grads = value_and_grad(params, np.array([3, 3]), factor=2)
    assert (value, aux, grads["f"]) == (-8, 6, None)
    table = params["table"]
    updates, state = ox.decayed_adagrad(0.25, 0.75, lazy=True).update(
        grads["table"], LAZY.init(table), table
    )
    assert (table + updates).dtype == jnp.bfloat16
    assert (table + updates)[:, 0].tolist() == [1, 1, 1, 1.5]
    updates, _ = LAZY.update(ox.Rows(np.zeros(0, int), np.zeros((0, 2))), state)
    np.testing.assert_array_equal(table + updates, table)
    with pytest.raises(
        ValueError, match=r"rows of shape \(3,\), but the table has the shape \(4, 2\)"
    ):
        LAZY.update(ox.Rows([0], TABLE[:1]), state)
