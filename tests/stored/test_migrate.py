"""The private states of formats 1 and 2 open whole, and train on with what they had spent."""

import collections
import pickle

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec

import optix_ops as ox
from tests.optimizers.checkpoints import through_orbax
from tests.optimizers.frameworks import import_nnx
from tests.stored.cases import (
    BANDS_AND_PEOPLE,
    CASES,
    CLIPPED,
    DATA,
    EXAMPLES,
    FOLDER,
    PARAMS,
    X,
    load,
    make_plan,
    start,
    step,
)

MOMENTUM = optax.sgd(0.1, 0.9)
# For each file: its plan, its inner optimizer, where that one's state is, and the epsilon that the
# release which wrote it gave for its two steps.
OLD = {
    "privatize": (EXAMPLES, lambda _: optax.identity(), None, 0.449142485),
    "dpsgd": (EXAMPLES, lambda _: MOMENTUM, "1", 0.449142485),
    "dpadam": (EXAMPLES, lambda plan: plan.corrected_adam(0.1), "1", 0.449142485),
    "checked": (EXAMPLES, lambda _: MOMENTUM, "inner", 0.449142485),
    "checked_bands_people": (BANDS_AND_PEOPLE, lambda _: MOMENTUM, "inner", 1.914833577),
}


def read(name):
    return flax.serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes())


def like(name, **changes):
    settings, inner, *_ = OLD[name]
    plan = make_plan(**settings | changes)
    tx = plan.optimizer(inner(plan))
    return plan, tx, {"params": PARAMS, "state": tx.init(PARAMS)}


def with_tuples(tree):
    """As the release held it, so that Orbax saves chains and empty states in its own way."""
    if not isinstance(tree, dict):
        return tree
    children = {name: with_tuples(child) for name, child in tree.items()}
    if children and all(map(str.isdigit, children)):
        return tuple(children.values())
    return collections.namedtuple("State", children)(**children)


def test_every_stored_file_is_tested():
    train_states = {f"train_state_of_format_{version}" for version in (1, 2)}
    tested = {*CASES, *OLD, *train_states, "local_steps"}
    assert {path.stem for path in FOLDER.glob("*.msgpack")} == tested


@pytest.mark.sweep
@pytest.mark.parametrize("name", OLD)
def test_an_old_run_goes_on_under_a_plan(name, tmp_path):
    stored, (plan, tx, blank), (*_, inner, epsilon) = read(name)["saved"], like(name), OLD[name]
    run = ox.migrate(stored, blank)
    from_orbax = through_orbax(with_tuples(stored), None, tmp_path)
    chex.assert_trees_all_equal(ox.migrate(from_orbax, blank), run)
    chex.assert_trees_all_equal_shapes_and_dtypes(run, blank)
    params, state = run["params"], run["state"]
    chex.assert_trees_all_equal(params, stored["params"])
    chex.assert_trees_all_equal(*map(jax.tree.leaves, (state.inner, stored["state"].get(inner))))
    assert plan.epsilon_spent(state) == pytest.approx(epsilon, rel=1e-6)

    update = jax.jit(lambda state, batch: tx.update(CLIPPED(params, batch), state)[1])
    for batch in load(plan, state):
        state = update(state, batch)
    assert state.private_steps == (9 if plan.bands == 1 else 8)
    assert plan.epsilon_spent(state) == plan.epsilon
    assert "was resumed" in plan.report(state)


def test_the_secret_and_the_past_noise_are_dropped_and_the_bands_are_kept():
    stored = read("checked_bands_people")["saved"]
    state = ox.migrate(stored, like("checked_bands_people", steps=900)[2])["state"]
    old, saved = stored["state"], pickle.dumps(jax.device_get(state))
    assert not any(word.tobytes() in saved for word in old["secret"])
    assert not any(map(np.any, state.noise_memory.past_noise))
    np.testing.assert_array_equal(state.noise_memory[0], old["noise_memory"]["band_weights"])


@pytest.mark.parametrize("version", [1, 2])
def test_a_train_state_of_each_release(version):
    """Three steps of AdamW: after `plan.privatize()` in format 1, and checked in format 2."""
    stored = read(f"train_state_of_format_{version}")
    plan = make_plan(**EXAMPLES, noise_multiplier=None, epsilon=2.0)
    tx = plan.optimizer(optax.adamw(optax.linear_schedule(0.1, 0, 9)))
    blank = TrainState.create(apply_fn=None, params={"w": jnp.ones((3, 4))}, tx=tx)
    state = ox.migrate(stored, blank)
    assert (state.step, state.opt_state.inner[0].count, state.opt_state.inner[2].count) == (3, 3, 3)
    assert plan.epsilon_spent(state) == pytest.approx(1.4805187, rel=1e-6)
    assert len(plan.load(DATA, state)) == 6


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["privatize", "dpsgd", "dpadam"])
def test_an_old_transformation_goes_on_as_itself_with_a_new_key(name):
    stored, blank = read(name)["saved"], start(f"{name}_3")
    run = ox.migrate(stored, blank)
    first = (lambda state: state) if name == "privatize" else lambda state: state[0]
    np.testing.assert_array_equal(first(run["state"]).key, first(blank["state"]).key)
    if name != "privatize":
        chex.assert_trees_all_equal(*map(jax.tree.leaves, (run["state"][1], stored["state"]["1"])))
    assert first(step(f"{name}_3", run)["state"]).count == 3


@pytest.mark.parametrize(
    ("links", "inner"),
    [
        (lambda state: {"1": state["0"], "2": {}}, MOMENTUM),
        (lambda state: {"1": {}, "2": state}, optax.chain(optax.clip(1.0), MOMENTUM)),
        (lambda state: {"sgd": state}, MOMENTUM),
    ],
    ids=["flat", "three links", "named"],
)
def test_other_chains(links, inner):
    old = read("dpsgd")["saved"]["state"]
    state = ox.migrate(
        {"0": old["0"], **links(old["1"])}, make_plan(**EXAMPLES).optimizer(inner).init(PARAMS)
    )
    chex.assert_trees_all_equal(optax.tree.get(state, "trace"), old["1"]["0"]["trace"])


def test_the_state_of_an_nnx_optimizer_and_random_keys():
    nnx, plan = import_nnx(), make_plan(**EXAMPLES)
    model = nnx.Dict(jax.tree.map(nnx.Param, PARAMS))
    optimizer = nnx.Optimizer(model, plan.optimizer(MOMENTUM), wrt=nnx.Param)
    variables = jax.tree.map(lambda x: {"value": x}, read("checked")["saved"]["state"])
    stored = {"optimizer": {"opt_state": variables, "step": 2}, "key": np.uint32([0, 7])}
    run = ox.migrate(stored, {"optimizer": nnx.state(optimizer), "key": jax.random.key(0)})
    nnx.update(optimizer, run["optimizer"])
    assert len(plan.load(DATA, optimizer)) == 7
    assert run["key"] == jax.random.key(7)


def test_arrays_go_to_the_devices_of_like():
    sharding = NamedSharding(jax.make_mesh((4,), ("model",)), PartitionSpec(None, "model"))
    stored = read("checked")["saved"]["params"]
    assert ox.migrate(stored, jax.device_put(PARAMS, sharding))["w"].sharding == sharding


@pytest.mark.parametrize("name", ["dpsgd", "checked"])
def test_an_old_state_without_migrate_is_an_error_that_names_it(name):
    (plan, tx, _), old = like(name), with_tuples(read(name)["saved"]["state"])
    batch = load(plan, tx.init(PARAMS))[0]
    calls = [
        plan.epsilon_spent,
        lambda s: load(plan, s),
        lambda s: tx.update(CLIPPED(PARAMS, batch), s),
    ]
    if name == "dpsgd":
        calls.append(lambda s: CASES["dpsgd_3"][0].update(CLIPPED(PARAMS, X), s))
    for call in calls:
        with pytest.raises(ValueError, match=r"before 0\.3.*optix_ops\.migrate"):
            call(old)


def with_larger_batches(run):
    return run | {"state": run["state"] | {"sampling_rate": np.float32(-5)}}


def rewound(run):
    return run | {"state": run["state"] | {"private_steps": np.int32(0)}}


@pytest.mark.parametrize(
    ("name", "change", "settings", "message"),
    [
        ("checked", rewound, {}, "was altered"),
        ("checked", lambda run: run | {"more": 1}, {}, r"no place in like: 1 \(more\)"),
        ("checked", lambda run: {"state": run["state"]}, {}, r"not stored: 2 \(params/b, "),
        ("checked", lambda run: run | {"params": PARAMS | {"b": X}}, {}, "'params/b' is stored as"),
        (
            "checked",
            lambda run: run | {"params": PARAMS | {"b": np.full((1, 4), 0.1)}},
            {},
            "float64",
        ),
        ("checked", lambda run: run, {"bands": 2}, "has bands=1"),
        ("dpsgd", lambda run: run, {"bands": 2}, "had no bands"),
        ("privatize", with_larger_batches, {}, "would under-report"),
        ("privatize", lambda run: run, {"num_examples": 41}, "would under-report"),
    ],
)
def test_what_does_not_fit_is_an_error(name, change, settings, message):
    with pytest.raises(ValueError, match=f"migrate: .*{message}"):
        ox.migrate(change(read(name)["saved"]), like(name, **settings)[2])


@pytest.mark.parametrize("name", ["dpsgd", "checked"])
def test_a_migrated_run_keeps_its_own_noise_whatever_the_plan_of_like(name):
    plan, _, blank = like(name, noise_multiplier=3.0)
    state = ox.migrate(read(name)["saved"], blank)["state"]
    with pytest.raises(ValueError, match=r"noise_multiplier=2\.0 where this plan has 3\.0"):
        plan.epsilon_spent(state)
    assert like(name)[0].epsilon_spent(state) == pytest.approx(OLD[name][-1], rel=1e-6)


@pytest.mark.parametrize("is_pickle", [False, True])
def test_local_steps_with_a_span_take_the_step_that_they_took(is_pickle):
    stored, like = read("local_steps"), start("local_steps_4")
    run = ox.migrate(stored["saved"], like)
    if is_pickle:
        old = run["state"]._replace(watch=stored["saved"]["state"]["span"])
        run = ox.migrate(run | {"state": old}, like)
    actual, expected = (
        (x["params"], x["state"][:-1])
        for x in (step("local_steps_4", run), ox.migrate(stored["next"], like))
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-6)


def test_local_steps_with_a_span_keep_what_they_held_back_between_rounds():
    outer = optax.sgd(0.7, 0.9)
    tx = ox.local_steps(optax.adamw(0.1), 2, every=3, sparsity=0.75, outer=outer, min_size=8)
    params = ox.replicate(PARAMS, 2)
    run = ox.migrate(read("local_steps")["saved"], {"params": params, "state": tx.init(params)})
    with pytest.raises(ValueError, match="steps since the last round"):
        ox.shared_params(run["state"])
    model = ox.shared_params(run["state"], jax.tree.map(lambda p: p + 5, run["params"]))
    expected = (run["params"]["w"] + 5 - run["state"].residual["w"]).mean(0)
    np.testing.assert_allclose(model["w"], expected, rtol=1e-6)
