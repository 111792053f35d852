import functools
import re

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optix_ops as ox
from tests.compression.reference import (
    INNER,
    OUTER,
    assert_close,
    mesh_of,
    normal,
    reference_local_steps,
    reference_message,
)

SHAPES = {"kernel": (30, 52), "conv": (3, 3, 40), "bias": (52,), "scale": ()}
SPECS = {"kernel": P(None, "model"), "conv": P(None, None, "model"), "bias": P("model")}
SETTINGS = {"every": 3, "sparsity": 0.95, "decay": 0.9, "min_size": 360}
TEAMS = {
    "simulated": {"workers": 2},
    "mesh": {"workers": mesh_of("Explicit", data=2)},
    "auto shards": {"workers": mesh_of("Auto", data=2, model=2), "axis_name": "data"},
    "explicit shards": {"workers": mesh_of("Explicit", model=2, data=2), "axis_name": "data"},
}
PARAMS = normal(0, SHAPES)
GRADS = [normal(t + 1, SHAPES, (2,)) for t in range(10)]
# One worker's gradient is not finite between rounds, and the other's at a round.
GRADS[3]["bias"][0, 5], GRADS[5]["kernel"][1, 2, 3] = np.nan, np.inf


def stepper(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step)


@functools.cache
def optimizer(team):
    return ox.local_steps(INNER, **TEAMS[team], **SETTINGS, outer=OUTER)


def placed(team):
    if "shards" not in team:
        return PARAMS
    shardings = {k: NamedSharding(TEAMS[team]["workers"], SPECS.get(k, P())) for k in PARAMS}
    return jax.device_put(PARAMS, shardings)


@functools.cache
def history(team):
    """The compiled step, and the copies and the state from the start and after each step."""
    params = ox.replicate(placed(team), **TEAMS[team])
    runs = [(params, optimizer(team).init(params))]
    grads = jax.device_put(GRADS, [jax.tree.map(lambda p: p.sharding, params)] * len(GRADS))
    step = stepper(optimizer(team)).lower(*runs[0], grads[0]).compile()  # One for all steps.
    for g in grads:
        runs.append(step(*runs[-1], g))
    return step, runs


@pytest.mark.sweep
@pytest.mark.parametrize("team", TEAMS)
def test_follows_the_reference_and_skips_what_is_not_finite(team):
    runs = history(team)[1]
    expected = reference_local_steps(PARAMS, GRADS, **SETTINGS)
    for (params, state), (p, anchor, e) in zip(runs[1:], expected, strict=True):
        residual = e | {"bias": None, "scale": None}
        stale = ox.shared_params(state, stale=True)
        assert_close((params, stale, state.residual), (p, anchor, residual))
        now = jax.tree.map(lambda p, e: (p - e).mean(0), p, e)
        assert_close(ox.shared_params(state, params), now)
    assert (state.count, state.skipped.tolist()) == (10, [1, 1])


@pytest.mark.sweep
@pytest.mark.parametrize("team", ["auto shards", "explicit shards"])
def test_each_device_holds_only_its_shard_and_nothing_is_gathered_whole(team):
    (step, runs), tx = history(team), optimizer(team)
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), placed(team)
    )
    shapes = ox.replicate(abstract, **TEAMS[team])
    moved = ox.resize_local_steps_state(*runs[-1][::-1], **TEAMS[team], like=abstract)
    for run in (runs[0], runs[-1], (shapes, tx.init(shapes)), moved):
        kernels = [x for x in jax.tree.leaves(run) if x.shape[-2:] == (30, 52)]
        assert [np.prod(x.sharding.shard_shape(x.shape)) for x in kernels] == [30 * 26] * 6
    assert not re.search(r"f32\[(1,)?(30,52|1560)\]", step.as_text())


@pytest.mark.slow
def test_only_a_round_sends_anything_and_the_report_counts_it():
    text = history("mesh")[0].as_text()
    found = re.findall(r"= (\w+)\[(.*)\]\S* (all-\S+|collective-\S+|reduce-scatter)\((.*)", text)
    assert all("/while/body/" in rest for *_, rest in found)
    chunks = 7 + 2
    size = 2 * chunks + -(-chunks * 13 * 9 // 8)
    assert sorted(x[:3] for x in found) == [
        ("f32", "2", "all-reduce"),  # A piece of the model, only if weights were set.
        ("f32", "2,60", "all-gather"),
        ("u8", f"2,{size}", "all-gather"),
    ]
    traffic = ox.local_steps_traffic(PARAMS, 2, every=3, min_size=360)
    assert traffic.total_bytes(8) == 2 * (size + 4 * 60)


@pytest.mark.parametrize("team", ["simulated", "explicit shards"])
def test_lowers_for_accelerators(team):
    run = history(team)[1][0]
    exported = jax.export.export(stepper(optimizer(team)), platforms=("cuda", "tpu"))(*run, run[0])
    assert [x.shape for x in exported.out_avals] == [x.shape for x in jax.tree.leaves(run)]


def test_resumes_bit_for_bit_between_rounds():
    step, runs = history("simulated")
    run = flax.serialization.from_bytes(runs[0], flax.serialization.to_bytes(runs[4]))
    for grads in GRADS[4:]:
        run = step(*run, grads)
    chex.assert_trees_all_equal(run, runs[-1])


@pytest.mark.parametrize("new", [None, 3, mesh_of("Auto", w=4)])
def test_other_workers_start_from_the_mean(new):
    old_params, old = jax.device_get(history("simulated")[1][-1])
    params, state = ox.resize_local_steps_state(old, old_params, new)
    tx = ox.local_steps(optax.sgd(0.1), new, **SETTINGS)
    fresh = ox.replicate(PARAMS, new)
    chex.assert_trees_all_equal_shapes_and_dtypes(
        (params, state.residual, state.skipped),
        (fresh, *(lambda s: (s.residual, s.skipped))(jax.eval_shape(tx.init, fresh))),
    )
    for pick in (lambda p, s: p, lambda p, s: s.residual, lambda p, s: s.inner_state[1][0].nu):
        actual, before = pick(params, state)["kernel"], pick(old_params, old)["kernel"]
        assert_close(actual, np.broadcast_to(before.mean(axis=0), actual.shape))
    assert np.all(np.asarray(state.inner_state[1][0].count) == 9)
    chex.assert_trees_all_equal(jax.device_get(state.anchor), old.anchor)


def test_a_round_after_every_exact_step_is_data_parallel_sgd():
    tx = ox.local_steps(optax.sgd(0.1), 2, every=1, sparsity=0, min_size=0)
    params, expected, step = ox.replicate(PARAMS, 2), PARAMS, stepper(tx)
    state = tx.init(params)
    for grads in GRADS[:3]:
        params, state = step(params, state, grads)
        expected = jax.tree.map(lambda p, g: p - 0.1 * g.mean(0, np.float64), expected, grads)
        assert_close(params, jax.tree.map(lambda p: np.stack([p, p]), expected))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_each_entry_meets_within_a_rounding_of_its_own_jump(dtype):
    """One gradient is a million times the usual. A frozen leaf keeps every bit."""
    inner = optax.partition({0: optax.sgd(1.0), 1: optax.set_to_zero()}, {"w": 0, "frozen": 1})
    tx = ox.local_steps(inner, 4, every=2, min_size=0)
    start = {"w": np.zeros(20_000, dtype), "frozen": normal(0, {"w": (50,)})["w"].astype(dtype)}
    params, step = ox.replicate(start, 4), stepper(tx)
    state = tx.init(params)
    for t in range(1, 9):
        grads, before = normal(t, {"w": (20_000,), "frozen": (50,)}, (4,)), params["w"]
        grads["w"][0, :100] *= 1e6 if t == 3 else 1
        params, state = step(params, state, grads)
        assert (np.asarray(params["frozen"]) == start["frozen"]).all()
        if t % 2 == 0:
            anchor = np.float64(ox.shared_params(state)["w"].astype(dtype))
            miss, jump = (np.abs(np.float64(p) - anchor) for p in (params["w"], before))
            assert (miss <= 2.0**-22 * jump).all()
    assert np.count_nonzero(params["w"][0]) > 5000


def test_leaves_of_one_shape_give_what_each_gives_alone():
    shapes = {"a": (8, 64), "b": (3,), "c": (8, 64), "d": (), "e": (3,), "f": (), "g": (8, 64)}
    shapes |= {"h": (19, 20), "i": (19, 20)}  # Their chunks would not line up in a stack.
    start, all_grads = normal(0, shapes), [normal(t, shapes, (2,)) for t in range(1, 7)]
    tx, params = optimizer("simulated"), ox.replicate(start, 2)
    state, step = tx.init(params), stepper(tx)
    for grads in all_grads:
        params, state = step(params, state, grads)
    *_, (expected, _, _) = reference_local_steps(start, all_grads, **SETTINGS)
    assert_close(params, expected)


def test_a_random_key_in_the_state_moves_to_other_workers():
    params = ox.replicate(np.zeros(3, np.float32), 2)
    state = ox.local_steps(optax.add_noise(1.0, 0.5, key=7), 2, every=2).init(params)
    _, state = ox.resize_local_steps_state(state, params, mesh_of("Auto", w=4))
    assert jax.random.key_data(state.inner_state.rng_key).tolist() == [[0, 7]] * 4


@pytest.mark.sweep
@pytest.mark.parametrize(("sparsity", "workers"), [(0.995, 1), (0.1, 9)])
def test_the_message_with_zeros_ties_and_short_chunks(sparsity, workers):
    grads = normal(0, {"rare": (5000,), "tiny": (3,), "empty": (0,)}, (workers,))
    grads["rare"][:, 4:4100] = 0
    grads |= {
        "ties": np.ones((workers, 700), np.float32),
        "zeros": np.zeros((workers, 9), np.float32),
    }
    tx = ox.local_steps(optax.sgd(1.0), workers, every=1, sparsity=sparsity, min_size=0)
    params = jax.tree.map(np.zeros_like, grads)
    params, state = stepper(tx)(params, tx.init(params), grads)
    for name in grads.keys() - {"empty"}:
        sent = np.stack([reference_message(g.astype(np.float64), sparsity) for g in grads[name]])
        assert_close(state.residual[name], grads[name] - sent)
        assert_close(params[name][0], -sent.mean(0))


def test_muon_sees_matrices_and_extra_arguments_reach_each_worker():
    def by_value(updates, state, params, *, value, label):
        return jax.tree.map(lambda u: u * value * len(label), updates), state

    scaled = optax.GradientTransformationExtraArgs(lambda _: (), by_value)
    inner = optax.chain(optax.contrib.muon(0.1), scaled)
    tx, start = ox.local_steps(inner, 2, every=2), {"kernel": PARAMS["kernel"]}
    params, grads = ox.replicate(start, 2), {"kernel": GRADS[0]["kernel"]}
    values = ox.per_worker(np.float32([1, 3]))
    updates, _ = tx.update(grads, tx.init(params), params, value=values, label="ab")
    alone = jax.jit(lambda g: inner.update(g, inner.init(start), start, value=3.0, label="ab")[0])
    assert_close(updates["kernel"][1], alone({"kernel": grads["kernel"][1]})["kernel"])


def test_an_extra_argument_that_is_not_marked_reaches_each_worker_whole():
    def by_weights(updates, state, params, *, weights):
        return -updates * weights, state

    tx = ox.local_steps(optax.GradientTransformationExtraArgs(lambda _: (), by_weights), 2, every=1)
    params = ox.replicate(np.zeros(2, np.float32), 2)
    updates, _ = tx.update(params + 1, tx.init(params), params, weights=np.float32([1, 0]))
    assert updates.tolist() == [[-1, 0], [-1, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every must be an integer of at least 1, got 0"),
        ({"every": 2.5}, "every must be an integer"),
        ({"sparsity": 1.0}, "sparsity must be"),
        ({"decay": 1.5}, "decay must be"),
        ({"min_size": -1}, "min_size must be"),
        ({"inner": optax.adam}, "inner must be an Optax optimizer"),
        ({"outer": 0.7}, "outer must be an Optax optimizer"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match="local_steps: " + message):
        ox.local_steps(**{"inner": optax.sgd(0.1), "workers": 2, "every": 2, **options})


@pytest.mark.parametrize("team", ["simulated", "mesh"])
def test_bad_parameters_at_init(team):
    tx = optimizer(team)
    with pytest.raises(ValueError, match=r"'w' has shape \(3,\), without a leading worker axis"):
        tx.init({"w": np.ones(3, np.float32)})
    with pytest.raises(ValueError, match="copies of parameter 'w' differ at init"):
        tx.init({"w": np.float32([[1, 2], [1, 3]])})


def test_bad_updates():
    tx, (params, state) = optimizer("simulated"), history("simulated")[1][0]
    other = functools.partial(ox.local_steps, optax.sgd(0.1), every=3)
    for update, arguments, message in [
        (tx.update, (PARAMS, state, params), "gradient 'bias' .* without a worker axis"),
        (tx.update, (params, state, PARAMS), "parameter 'bias' .* without a worker axis"),
        (tx.update, (params, state), "needs the parameters"),
        (tx.update, (params | {"bias": ox.Clipped(PARAMS["bias"], 1.0)}, state, params), "private"),
        (tx.update, (params, jax.eval_shape(lambda: state), params), "the state is abstract"),
        (other(3).update, (params, state, params), "resize_local_steps_state"),
        (other(2).update, (params, state, params), "compress other leaves"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"local_steps: .*{message}"):
            update(*arguments)
    with pytest.raises(ValueError, match="shared_params: needs one LocalStepsState, but found 0"):
        ox.shared_params(params)
    with pytest.raises(ValueError, match="Pass the copies that were saved with the state"):
        ox.resize_local_steps_state(state, PARAMS, 3)
