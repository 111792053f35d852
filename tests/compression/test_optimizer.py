import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optix_ops as ox
from tests.compression.reference import assert_close, mesh_of, normal, reference_step
from tests.paddle import recorded
from tests.weight_norm import reference as weight_norm

SHAPES = {"kernel": (60, 52), "conv": (3, 3, 40), "bias": (52,), "scale": ()}
EVERYTHING = {
    "learning_rate": optax.linear_schedule(0.1, 0.02, 10),
    "momentum": 0.8,
    "sparsity": (0.5, 0.6, 0.995),
    "rampup_begin_step": 2,
    "rampup_steps": 5,
    "min_size": 360,
    "weight_decay": 0.05,
    "weight_decay_mask": {"kernel": True, "conv": False, "bias": False, "scale": True},
    "clip_norm": 29.7,  # Times 2, this clips about half of the gradients.
}
TEAMS = {
    "alone": {"workers": None, "nesterov": True},
    "simulated": {"workers": 4},
    "auto": {"workers": mesh_of("Auto", data=4)},
    "explicit": {"workers": mesh_of("Explicit", data=2, model=2), "axis_name": "data"},
}
FRONT = {"alone": (), "simulated": (4,), "auto": (4,), "explicit": (2,)}


def stepper(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step)


@functools.cache
def full_optimizer(team):
    tx = ox.dgc_momentum(**EVERYTHING, **TEAMS[team])
    return tx, stepper(tx)


def nonzero_start(team):
    tx, _ = full_optimizer(team)
    params, front = normal(0, SHAPES), FRONT[team]
    state = tx.init(params)
    state = jax.device_put(
        state._replace(velocity=normal(1, SHAPES, front), residual=normal(2, SHAPES, front)),
        jax.tree.map(lambda x: x.sharding, state),
    )
    return jax.device_put(params, state.count.sharding), state


def as_rows(tree, front):
    return jax.tree.map(lambda x: np.asarray(x) if front else np.asarray(x)[None], tree)


@pytest.mark.sweep
@pytest.mark.parametrize("team", TEAMS)
def test_follows_the_reference_through_every_stage(team):
    (params, state), (_, step), front = nonzero_start(team), full_optimizer(team), FRONT[team]
    step = step.lower(params, state, normal(0, SHAPES, front)).compile()  # One for all steps.
    expected = params, *as_rows((state.velocity, state.residual), front)
    first = state
    for t in range(14):
        grads = normal(10 + t, SHAPES, front)
        params, state = step(params, state, grads)
        expected = reference_step(
            t, expected[0], as_rows(grads, front), *expected[1:],
            **EVERYTHING, nesterov=team == "alone",
        )  # fmt: skip
        # Roundings add up over the 14 steps.
        assert_close((params, *as_rows((state.velocity, state.residual), front)), expected, 5e-6)
    assert (state.count, state.skipped) == (14, 0)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, first)
    for leaf in jax.tree.leaves(params):
        assert len({np.asarray(shard.data).tobytes() for shard in leaf.addressable_shards}) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("team", TEAMS)
def test_a_gradient_that_is_not_finite_makes_all_skip(team):
    (params, state), (_, step), front = nonzero_start(team), full_optimizer(team), FRONT[team]
    for t in range(9):
        grads = normal(t, SHAPES, front)
        grads[("kernel", "bias")[t % 2]].flat[-7] = (np.nan, np.inf, -np.inf)[t % 3]
        new_params, new_state = step(params, state, grads)
        chex.assert_trees_all_equal(
            jax.device_get((new_params, new_state)),
            jax.device_get((params, state._replace(count=t + 1, skipped=t + 1))),
        )
        state = new_state


@pytest.mark.parametrize("team", ["auto", "explicit"])
def test_each_device_holds_only_its_workers_state(team):
    tx, step = full_optimizer(team)
    params, state = nonzero_start(team)
    stepped = step(params, state, normal(0, SHAPES, FRONT[team]))[1]
    for state in (tx.init(params), jax.jit(tx.init)(params), stepped):
        for leaf in jax.tree.leaves((state.velocity, state.residual)):
            assert {shard.data.shape for shard in leaf.addressable_shards} == {(1, *leaf.shape[1:])}


@pytest.mark.parametrize("team", TEAMS)
def test_lowers_for_accelerators(team):
    arguments = *nonzero_start(team), normal(0, SHAPES, FRONT[team])
    exported = jax.export.export(full_optimizer(team)[1], platforms=("cuda", "tpu"))(*arguments)
    assert [x.shape for x in exported.out_avals] == [
        x.shape for x in jax.tree.leaves(arguments[:2])
    ]


def test_clips_a_gradient_whose_squared_norm_overflows():
    (params, state), (_, step) = nonzero_start("alone"), full_optimizer("alone")
    grads = jax.tree.map(lambda g: np.asarray(g * np.float32(5e37)), normal(3, SHAPES))
    rows = as_rows((grads, state.velocity, state.residual), ())
    expected = reference_step(0, params, *rows, **EVERYTHING, nesterov=True)[0]
    assert_close(step(params, state, grads)[0], expected)


def test_paddles_own_test():
    params, grads = normal(0, {"w": (123, 321)}), normal(1, {"w": (123, 321)}, (2,))
    tx = ox.dgc_momentum(0.001, 0.0001, workers=2, sparsity=0.0, rampup_begin_step=10)
    update, mean = jax.jit(tx.update), grads["w"].sum(axis=0, dtype=np.float64) / 2
    updates, state = update(grads, tx.init(params))
    assert_close(state.velocity["w"].mean(axis=0), mean)
    assert_close(updates["w"] / -0.001, mean)
    for _ in range(14):
        updates, state = update(grads, state)
    assert_close(updates["w"] / -0.001, mean)  # Step 14; with momentum it would be 1.0001 times.
    assert_close(update(grads, state)[0]["w"] / -0.001, mean)


@pytest.mark.parametrize("case", ["plain_2", "nesterov_2", "plain_many", "nesterov_many"])
def test_numbers_recorded_from_paddle(case):
    paddle = recorded("dgc_momentum", case)
    workers, begin = int(paddle.nranks), int(paddle.rampup_begin_step)
    tx = ox.dgc_momentum(
        paddle.lr, paddle.mu, workers=workers, nesterov=bool(paddle.nesterov),
        sparsity=0.0, rampup_begin_step=begin, min_size=0,
    )  # fmt: skip
    step, params = stepper(tx), paddle.param0
    state = tx.init(params)._replace(velocity=np.stack([paddle.velocity0] * workers))
    shares = np.random.default_rng(0).dirichlet(np.ones(workers)).astype(np.float32)
    assert 0 < begin < len(paddle.grads) - 1
    for t, total in enumerate(paddle.grads):
        params, state = step(params, state, np.multiply.outer(shares, total))
        if t < begin:
            assert_close(state.velocity.mean(axis=0), paddle.velocities[t])
        elif paddle.nesterov:
            break
        elif t == begin:  # Paddle abandons the leftover momentum, and we apply it.
            params += paddle.lr * paddle.mu * paddle.velocities[t]
        assert_close(params, paddle.params[t])


def test_clipping_recorded_from_paddle():
    paddle = recorded("dgc_clip_by_norm", "ramp")
    tx = ox.scale_by_dgc(0.0, clip_norm=paddle.max_norm)
    for t in range(int(paddle.rampup_begin_step), len(paddle.grads)):
        assert_close(tx.update(paddle.grads[t], tx.init(paddle.grads[t]))[0], paddle.grads_out[t])


def sent_by_step(tx, grads, params=None):
    def step(state, g):
        return tx.update(g, state, params)[::-1]

    start = tx.init(jax.tree.map(lambda g: g[0], grads))
    return jax.jit(lambda: jax.lax.scan(step, start, grads))()


def test_momentum_is_applied_once_and_before_selection():
    tx = ox.scale_by_dgc(0.5, sparsity=0.5, min_size=0)
    _, sent = sent_by_step(tx, np.array([[4.0, 1.0]] * 3, np.float32))
    # The second entry builds up 1, 1 + 1.5 and 1 + 1.5 + 1.75, and then wins.
    np.testing.assert_array_equal(sent, [[4, 0], [4, 0], [0, 4.25]])


def test_weight_decay_enters_before_the_momentum_and_honours_the_mask():
    params = {"dense": {"w": np.ones(1, np.float32)}, "norm": {"w": np.ones(1, np.float32)}}
    tx = ox.scale_by_dgc(
        0.5, weight_decay=0.25, weight_decay_mask=lambda p: {k: k != "norm" for k in p}
    )
    _, sent = sent_by_step(tx, jax.tree.map(lambda _: np.zeros((2, 1), np.float32), params), params)
    assert_close(
        sent, {"dense": {"w": np.array([[0.25], [0.375]])}, "norm": {"w": np.zeros((2, 1))}}
    )


def test_zeros_ties_and_tiny_leaves_lose_nothing():
    grads = {
        "zeros": np.zeros((6, 1500), np.float32),
        "ties": np.ones((6, 1500), np.float32),
        "empty": np.ones((6, 0), np.float32),
        **normal(0, {"tiny": (3,), "scalar": ()}, (6,)),
    }
    state, sent = sent_by_step(ox.scale_by_dgc(0.0, min_size=0), grads)
    counts = {
        name: set((x != 0).reshape(6, x[0].size).sum(axis=1).tolist())
        for name, x in jax.device_get(sent).items()
    }
    assert counts == {"zeros": {0}, "ties": {2}, "empty": {0}, "tiny": {1}, "scalar": {1}}
    assert_close(
        jax.tree.map(lambda x, v: np.sum(np.asarray(x), axis=0) + v, sent, state.residual),
        jax.tree.map(lambda g: g.sum(axis=0), grads),
    )


def test_half_precision_keeps_a_float32_residual():
    tx = ox.dgc_momentum(2.0**-10, 0.0, sparsity=0.5, min_size=0)
    grads = {
        "bfloat16": np.array([[1024, 1]] * 300, jnp.bfloat16),
        "float16": np.array([[60_000, 50_000]] * 300, np.float16),
    }
    state, updates = sent_by_step(tx, grads, jax.tree.map(lambda g: g[0], grads))
    chex.assert_trees_all_equal_dtypes(updates, grads)
    assert state.residual["bfloat16"][1] == 300  # In bfloat16 the sum would stall at 256.
    assert updates["float16"][1, 1] == np.float16(-100_000 / 1024)
    assert state.skipped == 0


def test_float64_is_selected_and_sent_in_float64():
    with jax.enable_x64():
        grads = {"w": 1 + np.random.default_rng(0).permutation(6000).reshape(2, 3000) * 1e-13}
        grads["narrow"] = normal(0, {"w": (2, 100)})["w"]
        tx = ox.scale_by_dgc(workers=2, sparsity=0.997, min_size=0, clip_norm=1e3)
        start = tx.init(jax.tree.map(lambda g: g[0], grads))
        sent, state = jax.jit(tx.update)(grads, start)
    chex.assert_trees_all_equal_dtypes(state, start)
    chosen = grads["w"] >= np.sort(grads["w"])[:, -9, None]
    np.testing.assert_array_equal(sent["w"], (grads["w"] * chosen).mean(axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [None, 2])
def test_inject_hyperparams_may_trace_every_number(workers):
    options = {**EVERYTHING, "sparsity": 0.9, "weight_decay_mask": None}
    tx = optax.inject_hyperparams(ox.dgc_momentum)(**options, workers=workers)
    params, front = normal(0, SHAPES), (workers,) if workers else ()
    state, step = tx.init(params), stepper(tx)
    expected = params, *as_rows((state.inner_state.velocity, state.inner_state.residual), front)
    for t in range(5):
        grads, sparsity = normal(t, SHAPES, front), 0.9 if t < 4 else 0.75
        state.hyperparams["sparsity"] = jnp.float32(sparsity)
        params, state = step(params, state, grads)
        options["sparsity"] = [sparsity]
        expected = reference_step(t, expected[0], as_rows(grads, front), *expected[1:], **options)
    assert_close(params, expected[0])


def test_chain_partition_none_leaves_and_vmap():
    options = {"sparsity": (0.99,), "min_size": 0}
    parts = {
        "compressed": optax.chain(ox.scale_by_dgc(workers=2, **options), optax.scale(-0.1)),
        "dense": ox.dgc_momentum(0.1, workers=2),
        "unused": ox.dgc_momentum(0.1, workers=2, weight_decay=0.1, clip_norm=1.0),
    }
    tx = optax.partition(parts, {"kernel": "compressed", "bias": "dense", "frozen": None})
    shapes = {name: SHAPES[name] for name in ("kernel", "bias")}
    params, grads = normal(0, shapes, (3,)), normal(1, shapes, (3, 2))

    def one_model(params, grads):
        params, grads = {**params, "frozen": None}, {**grads, "frozen": None}
        return stepper(tx)(params, tx.init(params), grads)[0]

    result = jax.device_get(jax.jit(jax.vmap(one_model))(params, grads))
    assert result.pop("frozen") is None
    for i in range(3):
        p, g, actual = jax.tree.map(lambda x, i=i: x[i], (params, grads, result))
        zeros = jax.tree.map(np.zeros_like, g)
        expected = reference_step(
            0, p, g, zeros, zeros, learning_rate=0.1, sparsity=(0.99,), min_size=100
        )
        assert_close(actual, expected[0])


def test_weight_normalized_parameters():
    def loss(split, x):
        params = ox.merge_weight_norm(split)
        return jnp.sum((x @ params["kernel"] + params["bias"][None]) ** 2) / (2 * len(x))

    def flat(split):
        return {**split["kernel"]._asdict(), "bias": split["bias"]}

    def reference_grads(p, x):
        y = x @ weight_norm.weight(p["v"], p["g"]) + p["bias"]
        v, g = weight_norm.gradients(p["v"], p["g"], x.T @ y / len(x))
        return {"v": v, "g": g, "bias": y.mean(axis=0)}

    # The direction is compressed and decays. The length is too small for the one, and masked.
    options = {"learning_rate": 0.05, "sparsity": (0.9,), "min_size": 20, "weight_decay": 0.1}
    mesh, mask = TEAMS["auto"]["workers"], {"kernel": ox.WeightNormed(True, False), "bias": False}
    tx = ox.dgc_momentum(**options, workers=mesh, weight_decay_mask=mask)
    step = jax.jit(lambda p, state, x: stepper(tx)(p, state, ox.local_grad(loss, mesh)(p, x)))
    split = ox.split_weight_norm(normal(0, {"kernel": (12, 10), "bias": (10,)}))
    split = jax.device_put(split, NamedSharding(mesh, P()))
    state = tx.init(split)
    expected = jax.device_get([flat(split), flat(state.velocity), flat(state.residual)])
    for t in range(6):
        x = normal(t + 1, {"x": (8, 12)})["x"] / 4
        split, state = step(split, state, x)
        grads = [reference_grads(expected[0], part) for part in np.split(x, 4)]
        expected = reference_step(
            t, expected[0], jax.tree.map(lambda *g: np.stack(g), *grads), *expected[1:],
            **options, weight_decay_mask=flat(mask),
        )  # fmt: skip
        assert_close((flat(split), flat(state.velocity), flat(state.residual)), expected)
    assert np.count_nonzero(expected[2]["v"]) == 4 * 108


def test_derivative_reaches_the_entries_that_were_sent():
    tx, grads = ox.scale_by_dgc(workers=2, sparsity=0.9, min_size=0), normal(0, {"w": (2, 50)})["w"]
    slope = jax.jit(jax.grad(lambda g: tx.update(g, tx.init(g[0]))[0].sum()))(grads)
    assert_close(slope, (abs(grads) >= np.sort(abs(grads))[:, -5, None]) / 2)


@pytest.mark.sweep
@pytest.mark.parametrize("workers", [None, 2, "mesh"])
def test_explicitly_sharded_parameters_keep_their_sharding(workers):
    mesh, front = mesh_of("Explicit", data=2, model=2), (2,) if workers else ()
    team = {"workers": mesh, "axis_name": "data"} if workers == "mesh" else {"workers": workers}
    options = {"learning_rate": 0.1, "sparsity": (0.4,), "min_size": 0, "weight_decay": 0.1}
    tx = ox.dgc_momentum(**options, **team)
    params, grads = normal(0, {"w": (6, 8)}), normal(1, {"w": (6, 8)}, front)
    zeros = jax.tree.map(np.zeros_like, as_rows(grads, front))
    expected = reference_step(0, params, as_rows(grads, front), zeros, zeros, **options)[0]
    with jax.set_mesh(mesh):
        params = jax.device_put(params, NamedSharding(mesh, P(None, "model")))
        grads = jax.device_put(grads, NamedSharding(mesh, P(*[None] * len(front), None, "model")))
        before = params, tx.init(params)
        after = stepper(tx)(*before, grads)
    assert_close(after[0], expected)
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 1.0}, "sparsity must be a finite number at least 0 and below 1, got 1.0"),
        ({"sparsity": (0.5, -0.1)}, "sparsity must be .* got -0.1"),
        ({"sparsity": float("nan")}, "sparsity must be .* got nan"),
        ({"sparsity": []}, "sparsity needs at least one value"),
        ({"learning_rate": -1.0}, "learning_rate must be"),
        ({"learning_rate": None}, "learning_rate must be"),
        ({"momentum": float("nan")}, "momentum must be"),
        ({"weight_decay": -1.0}, "weight_decay must be"),
        ({"clip_norm": 0.0}, "clip_norm must be"),
        ({"rampup_steps": 0}, "rampup_steps must be an integer of at least 1"),
        ({"rampup_begin_step": 1.5}, "rampup_begin_step must be an integer"),
        ({"min_size": -1}, "min_size must be"),
        ({"workers": 0}, "workers must be an integer of at least 1"),
        ({"workers": "data"}, "workers must be a jax.sharding.Mesh, an integer or None"),
        ({"axis_name": "data"}, "got axis_name='data' but workers=None"),
        ({"workers": TEAMS["explicit"]["workers"]}, "axis_name must say which .* got None"),
        ({**TEAMS["auto"], "axis_name": "dta"}, "axis_name must say which .* got 'dta'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match="dgc_momentum: " + message):
        ox.dgc_momentum(**{"learning_rate": 0.1, **options})


@pytest.mark.parametrize(
    ("options", "gradient", "message"),
    [
        ({"workers": 4}, np.ones((4, 3)), "'layer/w' has the parameter's shape (4, 3), without a"),
        (
            {"workers": 4},
            np.ones((2, 4, 3)),
            "which is for 2 workers, but workers=4 needs (4, 4, 3)",
        ),
        ({}, np.ones((2, 4, 3)), "which is for 2 workers, but workers=None needs (4, 3)"),
        ({}, np.ones((4, 1)), "'layer/w' has shape (4, 1)"),
        ({}, ox.Clipped(np.ones((4, 3)), 1.0), "compressing it is not private"),
        ({}, np.ones((4, 3), complex), "must be real floating point, got complex128"),
        ({}, None, "the gradients have the structure"),
        ({"weight_decay": 0.1}, np.ones((4, 3)), "weight_decay needs the parameters"),
    ],
)
def test_bad_gradients(options, gradient, message):
    tx = ox.dgc_momentum(0.1, **options)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        tx.update({"layer": {"w": gradient}}, tx.init({"layer": {"w": np.ones((4, 3))}}))


def test_a_mask_with_a_typo_is_an_error():
    params = {"kernel": np.ones(2)}
    tx = ox.dgc_momentum(0.1, weight_decay=0.1, weight_decay_mask={"kernal": True})
    with pytest.raises(ValueError, match="weight_decay_mask must be a prefix"):
        tx.update(params, tx.init(params), params)


def test_a_mesh_needs_static_message_sizes():
    inject = functools.partial(optax.inject_hyperparams, ox.dgc_momentum)
    params, mesh = np.ones(3, np.float32), TEAMS["auto"]["workers"]
    with pytest.raises(TypeError, match="list 'workers' in static_args"):
        inject()(0.1, workers=mesh).init(params)
    tx = inject(static_args="workers")(0.1, workers=mesh)
    with pytest.raises(TypeError, match="sparsity and min_size fix the size of the messages"):
        stepper(tx)(params, tx.init(params), np.ones((4, 3)))
    tx = inject(static_args=("workers", "sparsity", "min_size"))(0.1, workers=mesh)
    assert_close(stepper(tx)(params, tx.init(params), np.ones((4, 3)))[0], np.full(3, 0.9))


def test_numbers_that_inject_hyperparams_rounds_to_half_precision():
    inject, ones = optax.inject_hyperparams, np.ones(3, jnp.bfloat16)
    tx = inject(ox.scale_by_dgc)(0.999)
    for init in (tx.init, jax.jit(tx.init)):
        with pytest.raises(TypeError, match="sparsity is in bfloat16, which is too coarse"):
            init(ones)
    tx = inject(ox.scale_by_dgc, static_args="sparsity")(0.999)
    with pytest.raises(ValueError, match="momentum is so near 1 that bfloat16 cannot hold it"):
        tx.init(ones)


def test_adamw_on_the_biases_gets_their_mean_gradient():
    """The recipe of docs/compression.md."""
    shapes, adamw = {"kernel": (20, 10), "bias": (10,)}, optax.adamw(0.1)
    mean = ox.scale_by_dgc(momentum=0.0, workers=2, sparsity=0.0)
    parts = {"kernel": ox.dgc_momentum(0.1, workers=2), "bias": optax.chain(mean, adamw)}
    tx, params = optax.partition(parts, {name: name for name in shapes}), normal(0, shapes)
    update, state, alone = jax.jit(tx.update), tx.init(params), adamw.init(params["bias"])
    for t in range(1, 4):
        grads = normal(t, shapes, (2,))
        updates, state = update(grads, state, params)
        expected, alone = adamw.update(grads["bias"].mean(axis=0), alone, params["bias"])
        assert_close(updates["bias"], expected)
        assert updates["kernel"].shape == shapes["kernel"]


@pytest.mark.parametrize("other", [optax.adam(0.1), optax.set_to_zero()])
def test_a_part_with_no_exchange_is_an_error(other):
    shapes = {"kernel": (20, 10), "bias": (3,)}
    parts = {"kernel": ox.dgc_momentum(0.1, workers=2), "bias": other}
    tx, params = optax.partition(parts, {name: name for name in shapes}), normal(0, shapes)
    with pytest.raises(ValueError, match="sends 'bias' through no exchange"):
        jax.eval_shape(tx.update, normal(1, shapes, (2,)), tx.init(params), params)
