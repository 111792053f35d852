"""A mistake in the loop is refused, and never lowers the epsilon that is reported."""

import contextlib
import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import optix_ops as ox
from tests.privacy.checked import (
    DATA,
    GRAD,
    PARAMS,
    REFUSED,
    UPDATE,
    add,
    loss,
    make_plan,
    on_four_devices,
    opened,
    optimizer,
    rows,
    start,
    straight,
    train,
)


def compiled_update(*arguments):
    """JAX raises at the call only if the arguments have been computed."""
    return UPDATE(*jax.block_until_ready(arguments))


def batch_of(step, key=3, **changes):
    plan = make_plan(**changes)
    return plan.load(DATA, optimizer(plan, key).init(PARAMS), multiple_of=32)[step]


def on_floats(f, batch):
    return jax.tree.map(lambda x: f(x) if x.dtype == np.float32 else x, batch)


def written_in_place(batch):
    batch = copy.deepcopy(batch)
    x = ox.reveal(batch.data[0])
    x -= x.mean(0)
    return batch


def labels_swapped(batch):
    swap = np.r_[1, 0, 2:32]
    return jax.tree.map(lambda x: x[swap] if x is ox.reveal(batch.data[1]) else x, batch)


NOTHING = jax.jit(make_plan().clipped_grad(lambda p, b: jnp.zeros(())))


def of_two_losses(batch):
    other = jax.jit(make_plan().clipped_grad(lambda p, b: -loss(p, b)))
    return {"b": GRAD(PARAMS, batch)["b"], "w": other(PARAMS, batch)["w"]}


def centred_after_a_compiled_map(batch):
    return on_floats(lambda x: x - x.mean(0)[None], jax.jit(lambda b: b.map(lambda d: d))(batch))


# Each makes a wrong gradient for step 1 from that step's batch.
WRONG_RECEIPTS = {
    "used twice": lambda b: GRAD(PARAMS, batch_of(0)),
    "skipped": lambda b: GRAD(PARAMS, batch_of(2)),
    "another run": lambda b: GRAD(PARAMS, batch_of(1, key=4)),
    "another batch size": lambda b: GRAD(PARAMS, batch_of(1, batch_size=13)),
    "another noise": lambda b: GRAD(PARAMS, batch_of(1, noise_multiplier=2.01)),
    "two batches added": lambda b: add(GRAD(PARAMS, b), GRAD(PARAMS, batch_of(2))),
    "two augmentations": lambda b: add(GRAD(PARAMS, b), GRAD(PARAMS, b.map(lambda d: d))),
    "a chunk short": lambda b: GRAD(PARAMS, rows(b, slice(16))),
    "chunks overlap": lambda b: add(*(GRAD(PARAMS, rows(b, slice(i, i + 16))) for i in (0, 8, 16))),
    "a row twice": lambda b: GRAD(PARAMS, rows(b, np.r_[0, 0, 2:32])),
    "scaled": lambda b: jax.tree.map(lambda x: 3 * x, GRAD(PARAMS, b)),
    "one leaf scaled": lambda b: (g := GRAD(PARAMS, b)) | {"w": add(g["w"], g["w"])},
    "floats scaled": lambda b: on_floats(lambda x: 10 * x, GRAD(PARAMS, b)),
    "two losses": of_two_losses,
    "a leaf of another step": lambda b: (
        NOTHING(PARAMS, b) | {"w": NOTHING(PARAMS, batch_of(2))["w"]}
    ),
    "centred after a compiled map": lambda b: GRAD(PARAMS, centred_after_a_compiled_map(b)),
    "the padding left out": lambda b: GRAD(PARAMS, rows(b, slice(31))),
    "zeroed": lambda b: optax.tree.zeros_like(GRAD(PARAMS, b)),
    "mask filled": lambda b: GRAD(
        PARAMS, jax.tree.map(lambda x: x | True if x.dtype == bool else x, b)
    ),
    "identities zeroed": lambda b: GRAD(
        PARAMS, jax.tree.map(lambda x: x * (x.shape[1:] != (2,)), b)
    ),
    "batch normalized": lambda b: GRAD(PARAMS, on_floats(lambda x: x - x.mean(0), b)),
    "mixup": lambda b: GRAD(PARAMS, on_floats(lambda x: (x + np.roll(x, 1, 0)) / 2, b)),
    "data moved between rows": lambda b: GRAD(PARAMS, on_floats(lambda x: x[np.r_[1, 0, 2:32]], b)),
    "labels swapped": lambda b: GRAD(PARAMS, labels_swapped(b)),
    "written in place": lambda b: GRAD(PARAMS, written_in_place(b)),
    "altered, then mapped": lambda b: GRAD(PARAMS, written_in_place(b).map(lambda d: d)),
    "mapped, then altered": lambda b: GRAD(
        PARAMS, on_floats(lambda x: x / x.std(), b.map(lambda d: d))
    ),
}


@pytest.fixture(scope="module")
def after_one():
    state, batches = start()
    return train(batches[:1], state)[1]


@pytest.mark.parametrize("mistake", WRONG_RECEIPTS)
def test_a_wrong_gradient_raises_and_the_run_goes_on_from_where_it_was(mistake, after_one):
    grads = WRONG_RECEIPTS[mistake](batch_of(1))
    for update in compiled_update, optimizer().update:
        with pytest.raises(REFUSED, match="not that of exactly this step's batch"):
            update(grads, after_one, PARAMS)
    assert UPDATE(GRAD(PARAMS, batch_of(1)), after_one, PARAMS)[1].private_steps == 2


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        (lambda b: jax.grad(loss)(PARAMS, DATA), "'b' is a plain array"),
        (lambda b: ox.clipped_grad(loss, 1.0)(PARAMS, DATA), "has no receipt"),
        (lambda b: jax.tree.map(lambda x: x / 2, GRAD(PARAMS, b)), "was scaled, averaged or cast"),
        (lambda b: jax.tree.map(lambda x: x[None], GRAD(PARAMS, b)), "do not stack"),
        (lambda b: ox.clipped_grad(loss, 1.5)(PARAMS, b), "by 1.5, but .* clip_norm=1"),
        (lambda b: {}, "has no leaves"),
        (lambda b: dict.fromkeys("vw", GRAD(PARAMS, b)["w"]), "holds a leaf twice"),
        (lambda b: GRAD(PARAMS, b, mask=opened(b)[1]), "brings its own mask"),
        (lambda b: GRAD(PARAMS, (b, DATA[1])), "must be the second argument"),
        (lambda b: GRAD(PARAMS, b, other=b), "must be the second argument"),
        (lambda b: GRAD(PARAMS, jax.tree.map(lambda x: x / 255, b)), "Batch was altered"),
        (lambda b: GRAD(PARAMS, on_floats(lambda x: x[:9], b)), "Batch was altered"),
        (lambda b: b.map(lambda d: d[0].mean(0)), "first axis has that length of 1"),
        (lambda b: opened(b)[1].fill(True), "read-only"),
        (lambda b: dataclasses.replace(b, mask=None), "dataclass"),
        (lambda b: ox.Batch(), "only plan.load makes batches"),
        (lambda b: loss(PARAMS, b), "cannot be indexed or unpacked"),
    ],
)
def test_what_shows_before_anything_runs(grads, message):
    state, batches = start()
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: optimizer().update(grads(batches[0]), state, PARAMS))


def test_a_step_on_large_batches_raises_before_its_results_replace_anything():
    plan = make_plan(steps=20)
    tx, grad = optimizer(plan), plan.clipped_grad(lambda w, x: jnp.sum(x @ w))
    step = jax.jit(lambda w, state, batch: tx.update(grad(w, batch), state))
    w = jnp.zeros(20_000)
    state = jax.block_until_ready(tx.init(w))
    for batch in plan.load(np.ones((60, 20_000), "f"), state):
        w, state = step(w, state, batch)
        with pytest.raises(REFUSED, match="used twice"):
            w, state = step(w, state, batch)
    assert plan.epsilon_spent(state) == plan.epsilon


def test_stacked_sums_are_refused_without_params_too():
    state, batches = start()
    stacked = jax.tree.map(lambda x: x[None], GRAD(PARAMS, batches[0]))
    with pytest.raises(ValueError, match="is a stack of several sums"):
        optimizer().update(stacked, state)


def test_the_mask_and_the_data_cannot_be_assigned():
    for name in "mask", "data":
        with pytest.raises(AttributeError):
            setattr(batch_of(0), name, None)


def test_map_cannot_mix_examples():
    batch = batch_of(0).map(lambda d: d[0] - d[0].mean(0, keepdims=True))
    assert not ox.reveal(batch.data).any()


def of_another_plan(state):
    other = optimizer(make_plan(batch_size=13))
    return train([batch_of(0, batch_size=13)], other.init(PARAMS), update=other.update)[1]


WRONG_STATES = {
    "rewound": lambda s: s._replace(private_steps=jnp.int32(0)),
    "zeroed": optax.tree.zeros_like,
    "doubled": lambda s: optax.tree.add(s, s),
    "cast": lambda s: optax.tree.cast(s, jnp.float32),
    "averaged": lambda s: optax.incremental_update(s, s, 0.5),
    "the id not restored": lambda s: s._replace(run_id=start(4)[0].run_id),
    "the key hidden": lambda s: s._replace(test_key=0 * s.test_key),
    "the terms rewritten": lambda s: s._replace(plan_terms=s.plan_terms.at[11].add(1)),
    "another plan's": of_another_plan,
}


@pytest.mark.parametrize("mistake", WRONG_STATES)
def test_a_wrong_state_gets_no_step_no_batches_and_no_epsilon(mistake, after_one):
    plan, state = make_plan(), WRONG_STATES[mistake](after_one)
    changes = {"batch_size": 13} if mistake == "another plan's" else {}
    for step in 0, 1:
        with pytest.raises(REFUSED, match="state is of another plan"):
            compiled_update(GRAD(PARAMS, batch_of(step, **changes)), state, PARAMS)
    for method in plan.epsilon_spent, plan.report, plan.dp_event, lambda s: plan.load(DATA, s):
        with pytest.raises(ValueError, match="state is of another plan"):
            method(state)


def test_the_optimizer_of_a_plan_with_other_noise_takes_no_step():
    state, batches = start()
    with pytest.raises(ox.RefusedError, match="by another plan"):
        optimizer(make_plan(noise_multiplier=3.0)).update(GRAD(PARAMS, batches[0]), state)


def test_centring_one_column_of_many_is_refused():
    plan, w = make_plan(), jnp.zeros(300)
    tx, grad = optimizer(plan), jax.jit(plan.clipped_grad(lambda w, x: jnp.mean(x @ w)))
    batch = plan.load(np.ones((60, 300), "f"), tx.init(w))[0]
    for column in range(0, 300, 7):
        centred = on_floats(lambda x, i=column: x - np.eye(300, dtype="f")[[i]], batch)
        with pytest.raises(ox.RefusedError, match="Batch was altered"):
            tx.update(grad(w, centred), tx.init(w))


def test_a_state_of_a_later_format_is_an_error():
    with pytest.raises(ValueError, match=r"has format 4.*Upgrade"):
        make_plan().epsilon_spent(start()[0]._replace(format_version=jnp.int32(4)))


@pytest.mark.parametrize("tx", [ox.privatize(1.0, 2.0, 12), ox.dpsgd(0.1, 1.0, 2.0, 12)])
def test_a_run_that_nothing_checks_gets_no_batches_and_no_epsilon(tx):
    plan = make_plan()
    for method in plan.epsilon_spent, plan.report, plan.dp_event, lambda s: plan.load(DATA, s):
        with pytest.raises(ValueError, match="a plan has no epsilon for them"):
            method(tx.init(PARAMS))


@pytest.mark.parametrize(
    "changes", [{"batch_size": 6}, {"num_examples": 61}, {"noise_multiplier": 3.0}]
)
def test_the_error_names_the_setting_that_differs(changes):
    [(name, value)] = changes.items()
    with pytest.raises(ValueError, match=f"{name}=.* where this plan has {value}.*spent="):
        make_plan(**changes).epsilon_spent(straight()[1])


def test_devices_that_do_not_add_their_sums_are_refused():
    state, batches = start()
    parts = jax.tree.map(lambda x: x.reshape(4, 8, *x.shape[1:]), batches[0])
    updates = jax.pmap(lambda batch: UPDATE(GRAD(PARAMS, batch), state)[0])(parts)
    assert not np.asarray(updates["w"]).any()


def test_shards_with_parameters_of_their_own_are_refused_though_each_has_the_receipt():
    state, batches = start()

    @jax.shard_map(mesh=jax.make_mesh((4,), ("data",)), in_specs=P(), out_specs=P("data"))
    def step(params, state, batch):
        params = jax.lax.pcast(params, "data", to="varying")
        return optimizer().update(make_plan().clipped_grad(loss)(params, batch), state)[0]

    with pytest.raises(ValueError, match="every shard would get the same noise"):
        jax.eval_shape(step, PARAMS, state, batches[0])


@pytest.mark.parametrize("seed", range(60))
def test_whatever_goes_wrong_the_reported_epsilon_is_not_below_the_true_one(seed):
    """The truth is kept outside: each update that is not zero is a release. If one was of a wrong
    gradient, or of a batch that had been used, no epsilon of the plan's holds at all."""
    rng, plan = np.random.default_rng(seed), make_plan(steps=6, runs=2)
    tx, place = optimizer(plan, None), on_four_devices if seed % 2 else lambda tree: tree
    state, used, is_void = tx.init(PARAMS), [], False
    batches, position = plan.load(DATA, state), 0
    mistakes = ["skip", "repeat", "gradient", "state", "init", "reload", "restart", "schedule"]
    for _ in range(20):
        if position >= len(batches):
            break
        mistake = rng.choice(mistakes) if rng.random() < 0.25 else None
        before = state, batches, position
        try:
            position += {"skip": 1, "repeat": -1}.get(mistake, 0)
            if mistake == "state":
                state = WRONG_STATES[rng.choice(["rewound", "zeroed", "doubled"])](state)
            if mistake == "schedule":
                with contextlib.suppress(KeyError):
                    state = optax.tree.set(state, count=0)
            if mistake in ("init", "restart"):
                plan.report(state)  # A run of one step that is never shown passes for a look.
                state = tx.init(PARAMS)
            if mistake in ("reload", "restart"):
                batches, position = plan.load(DATA, state, retry=True), 0
            batch = batches[position % len(batches)]
            grads = GRAD(PARAMS, batch)
            if mistake == "gradient":
                grads = WRONG_RECEIPTS[rng.choice(list(WRONG_RECEIPTS))](batch)
            updates, state = compiled_update(*place((grads, state)), PARAMS)
            position += 1
        except REFUSED:
            state, batches, position = before
            continue
        if np.any(updates["w"]):
            sample = ox.reveal(batch.data[0]).tobytes()
            is_void |= mistake == "gradient" or sample in used
            used.append(sample)
    assert not is_void
    assert len(used) <= 12
    with contextlib.suppress(ox.RefusedError):  # Then it gives no epsilon at all.
        covered = make_plan(steps=1, noise_multiplier=1e4, spent=plan.dp_event(state)).epsilon
        assert covered >= (make_plan(steps=len(used)).epsilon if used else 0) - 1e-6
