import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optix_ops as ox
from tests.compression.reference import assert_close, mesh_of, normal

TEAMS = {
    "simulated": 2,
    "auto": mesh_of("Auto", data=2),
    "explicit": mesh_of("Explicit", data=2),
    "auto, two axes": mesh_of("Auto", model=2, data=2),
    "explicit, two axes": mesh_of("Explicit", model=2, data=2),
}
PARAMS, BATCH = normal(0, {"w": (3, 4)}), normal(1, {"x": (6, 3), "y": (6, 4)})


def loss(params, batch, scale, *, squared):
    error = batch["x"] @ params["w"] - batch["y"]
    # A scan from a constant carry, as in every recurrent network.
    total, _ = jax.lax.scan(lambda total, e: (total + jnp.sum(e**2), None), 0.0, error)
    return scale * (total if squared else 0.0), {"error": error}


def expected():
    x, y = BATCH["x"].reshape(2, 3, 3).astype(np.float64), BATCH["y"].reshape(2, 3, 4)
    error = x @ PARAMS["w"] - y
    return (0.5 * (error**2).sum(axis=(1, 2)), {"error": error}), {"w": x.mT @ error}


@pytest.mark.parametrize("team", TEAMS)
def test_each_worker_differentiates_its_own_part(team):
    local = ox.local_value_and_grad(loss, TEAMS[team], axis_name="data", has_aux=True)
    step = jax.jit(lambda params, batch: local(params, batch, jnp.float32(0.5), squared=True))
    compiled = step.lower(PARAMS, BATCH).compile()
    assert_close(compiled(PARAMS, BATCH), expected())
    for collective in ("all-reduce", "all-gather", "all-to-all", "collective-permute"):
        assert collective not in compiled.as_text()
    exported = jax.export.export(step, platforms=("cuda", "tpu"))(PARAMS, BATCH)
    assert [x.shape for x in exported.out_avals] == [x.shape for x in jax.tree.leaves(expected())]


@pytest.mark.parametrize("team", ["auto, two axes", "explicit, two axes"])
def test_sharded_inputs_outside_jit(team):
    mesh = TEAMS[team]
    params = jax.device_put(PARAMS, NamedSharding(mesh, P(None, "model")))
    batch = jax.device_put(BATCH, NamedSharding(mesh, P("data")))
    grad = ox.local_grad(loss, mesh, axis_name="data", has_aux=True)
    grads, aux = grad(params, batch, 0.5, squared=True)
    assert_close((aux, grads), (expected()[0][1], expected()[1]))
    assert grads["w"].addressable_shards[0].data.shape[0] == 1


def test_one_worker_has_no_worker_axis():
    grads, _ = ox.local_grad(loss, None, has_aux=True)(PARAMS, BATCH, 0.5, squared=True)
    assert_close(grads["w"], expected()[1]["w"].sum(axis=0))


@pytest.mark.parametrize("team", ["simulated", "auto", "explicit"])
def test_the_key_is_split_and_the_loss_may_use_the_axis(team):
    def noisy(w, x, key):
        return w * (jax.random.normal(key) + jax.lax.pmean(x.mean(), "data"))

    key, x = jax.random.key(0), np.arange(4, dtype=np.float32)
    grads = jax.jit(ox.local_grad(noisy, TEAMS[team], axis_name="data"))(jnp.ones(()), x, key=key)
    assert_close(grads, jax.vmap(jax.random.normal)(jax.random.split(key)) + 1.5)


@pytest.mark.parametrize("team", ["simulated", "auto", "explicit"])
def test_gradients_through_a_collective_average_to_that_of_the_whole_batch(team):
    def centred(w, x):  # As batch normalization across workers is.
        return jnp.mean((w * x - jax.lax.pmean(jnp.mean(w * x), "data")) ** 3)

    x = np.array([0.0, 0.5, 1.0, 2.5], np.float32)
    grads = jax.jit(ox.local_grad(centred, TEAMS[team], axis_name="data"))(jnp.ones(()), x)
    assert_close(np.asarray(grads).mean(), 3 * np.mean((x - x.mean()) ** 3))


KEY = jax.random.key(3)
DROPOUTS = {
    "by position": (lambda key: key, (KEY,)),
    "raw": (lambda key: key, (jax.random.PRNGKey(3),)),
    "in rngs": (lambda rngs: rngs["dropout"], ({"dropout": KEY},)),
    "closed over": (lambda: KEY, ()),
    "from the step": (lambda step: jax.random.fold_in(KEY, step), (jnp.int32(7),)),
    "marked": (lambda key: key, (ox.per_worker(jax.random.split(KEY)),)),
}


@pytest.mark.sweep
@pytest.mark.parametrize("source", DROPOUTS)
@pytest.mark.parametrize(("team", "size"), [("simulated", 1), ("explicit", 2), ("auto", None)])
def test_no_two_rows_share_a_mask_and_random_features_stay(source, team, size):
    key_of, arguments = DROPOUTS[source]

    def masked(w, x, *arguments):
        mask = jax.random.bernoulli(key_of(*arguments), 0.5, x.shape)
        features = jax.random.normal(KEY, (64, 1))
        return jnp.mean(jnp.where(mask, w * x, 0) @ features), (mask, features)

    grad = ox.local_grad(masked, TEAMS[team], has_aux=True, microbatch_size=size)
    grads, (masks, features) = jax.device_get(
        jax.jit(grad)(jnp.ones(()), np.ones((8, 64), "f"), *arguments)
    )
    assert len(np.unique(masks.reshape(8, 64), axis=0)) == 8
    assert len(np.unique(features.reshape(-1, 64), axis=0)) == 1
    assert_close(grads, (masks.reshape(2, 4, 64) @ features.reshape(-1, 64)[0]).mean(1))


@pytest.mark.parametrize("team", ["simulated", "explicit"])
def test_only_marked_arguments_are_divided(team):
    def shifted(w, x, stats, *, pair):
        return w * (stats["mean"] + pair.sum()), {"mean": stats["mean"] + x.mean()}

    grad, x = ox.local_grad(shifted, TEAMS[team], has_aux=True), np.float32([1, 1, 5, 5])
    stats, pair = {"mean": np.float32([10, 20])}, np.uint32([1, 2])  # It looks like a raw key.
    grads, new = grad(jnp.ones(()), x, ox.per_worker(stats), pair=pair)
    assert (grads.tolist(), new["mean"].tolist()) == ([13, 23], [11, 25])
    with pytest.raises(ValueError, match=r"a row for each of the 2 workers, but 'mean' .* \(3,\)"):
        grad(jnp.ones(()), x, ox.per_worker({"mean": np.ones(3)}), pair=pair)


def test_a_model_with_leaves_that_are_not_arrays():
    def mean_output(model, x):
        return jax.vmap(model)(x).mean()

    model = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0))
    grads = eqx.filter_jit(ox.local_grad(mean_output, TEAMS["auto"]))(model, BATCH["x"])
    assert_close(
        jax.tree.map(lambda g: np.asarray(g)[1], grads),
        eqx.filter_jit(eqx.filter_grad(mean_output))(model, BATCH["x"][3:]),
    )


@pytest.mark.parametrize(
    ("params", "batch", "message"),
    [
        (PARAMS, np.ones((7, 3)), "a batch of 7 examples does not divide among 2 workers"),
        (PARAMS, np.ones((0, 3)), "a batch of 0 examples"),
        (PARAMS, (np.ones(4), np.ones(6)), "must share a leading axis"),
        (PARAMS, (np.ones(4), 0.5), "must share a leading axis"),
        ({"w": 1.0}, np.ones(4), "no floating-point array"),
    ],
)
def test_bad_input(params, batch, message):
    with pytest.raises((TypeError, ValueError), match=f"local_grad: .*{message}"):
        ox.local_grad(loss, 2)(params, batch)


@pytest.mark.parametrize("team", TEAMS)
def test_replicas_are_differentiated_at_their_own_copy_in_microbatches(team):
    def mean_loss(params, batch):
        return jnp.mean((batch["x"] @ params["w"] - batch["y"]) ** 2)

    copies, workers = normal(2, {"w": (3, 4)}, (2,)), TEAMS[team]
    x, y = BATCH["x"].reshape(2, 3, 3).astype(np.float64), BATCH["y"].reshape(2, 3, 4)
    error = x @ copies["w"] - y
    if "two axes" in team:
        copies = jax.device_put(copies, NamedSharding(workers, P("data", None, "model")))
    local = ox.local_value_and_grad(
        mean_loss, workers, axis_name="data", replicas=True, microbatch_size=2
    )
    losses, grads = jax.jit(local)(copies, BATCH)
    assert_close((losses, grads), ((error**2).mean(axis=(1, 2)), {"w": x.mT @ error / 6}))
    if "two axes" in team:
        assert grads["w"].addressable_shards[0].data.shape == (1, 3, 2)


@pytest.mark.parametrize("workers", [None, 2])
def test_each_microbatch_has_its_own_key_and_aux(workers):
    def noisy(w, x, key):
        return jnp.mean(w * x), (x, jax.random.normal(key))

    x, front = np.arange(8, dtype=np.float32), (workers,) if workers else ()
    grad = ox.local_grad(noisy, workers, has_aux=True, microbatch_size=2)
    grads, (seen, draws) = grad(jnp.ones(()), x, key=jax.random.key(0))
    assert_close((grads, seen), (x.reshape(*front, -1).mean(axis=-1), x.reshape(*front, -1, 2)))
    assert len(np.unique(draws)) == 4


def test_microbatches_are_added_up_in_float32():
    grad = ox.local_grad(lambda w, x: jnp.mean(w * x), None, microbatch_size=1)
    result = grad(jnp.ones((), jnp.bfloat16), jnp.ones(1024, jnp.bfloat16))
    assert (result, result.dtype) == (1, jnp.bfloat16)  # In bfloat16 the sum would stall at 1/4.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": True}, r"parameter 'w' has shape \(3, 4\), without a leading worker axis"),
        ({"microbatch_size": 0}, "microbatch_size must be an integer of at least 1"),
        ({"microbatch_size": 2, "has_aux": True}, "must divide each worker's 3 examples, got 2"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=f"local_grad: .*{message}"):
        ox.local_grad(loss, 2, **options)(PARAMS, BATCH)
