"""A refused step changes nothing, where it cannot raise too, and the run goes on after a retry."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optix_ops as ox
from tests.optimizers.checkpoints import round_trips
from tests.privacy.checked import (
    DATA,
    PARAMS,
    UPDATE,
    make_plan,
    on_four_devices,
    optimizer,
    rows,
    start,
    straight,
    train,
)


def latching(batches, state, params=PARAMS, update=UPDATE):
    def on_a_mesh(grads, state, params):
        return jax.device_get(update(*on_four_devices((grads, state, params))))

    return jax.device_get(train(batches, state, params, update=on_a_mesh))


def without_refusal(state):
    return state._replace(refusal=(), refusals=(), refused_step=())


def stack(*trees):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


@pytest.mark.sweep
@pytest.mark.parametrize("bands", [1, 3])
def test_a_refused_step_and_all_later_ones_change_nothing(bands):
    plan, seen = make_plan(bands=bands), []

    def look(updates, _):
        jax.debug.callback(seen.append, updates)
        return updates

    tx = plan.optimizer(optax.chain(optax.stateless(look), optax.adamw(0.1)))
    update, state = jax.jit(tx.update), tx.init(PARAMS)
    batches = list(plan.load(DATA, state))
    params, state = latching(batches[:2], state, update=update)
    jax.effects_barrier()
    seen.clear()
    # The second of these would have been right.
    after, refused = latching([batches[3], batches[2]], state, params, update)
    jax.effects_barrier()
    assert len(seen) == 2 and not any(map(np.any, jax.tree.leaves(seen)))
    chex.assert_trees_all_equal((after, without_refusal(refused)), (params, without_refusal(state)))
    assert (refused.refusals, refused.refused_step) == (1, 3)
    for method in plan.epsilon_spent, plan.report, plan.dp_event, lambda s: plan.load(DATA, s):
        with pytest.raises(ox.RefusedError, match=r"step 2 .* refused.*retry=True.*skipped"):
            method(refused)


def test_a_checkpoint_from_after_a_refusal_goes_on_as_if_there_had_been_none(tmp_path):
    state, batches = start()
    saved = latching([batches[0], *batches[2:]], state)
    for params, state in round_trips(saved, (PARAMS, start()[0]), tmp_path):
        plan = make_plan()
        params, state = latching(plan.load(DATA, state, retry=True), state, params)
        chex.assert_trees_all_close(params, straight()[0], atol=1e-6)
        assert plan.epsilon_spent(state) == plan.epsilon


def test_a_step_that_donates_its_arguments_does_not_raise_and_lose_them():
    step = jax.jit(lambda p, s, batch: train([batch], s, p), donate_argnums=(0, 1))
    state, batches = start()
    params, state = step(jax.device_put(jax.tree.map(np.copy, PARAMS)), state, batches[1])
    chex.assert_trees_all_equal(params, PARAMS)
    assert state.refusals == 1


def refused_at_step_one(plan):
    """Every gradient from step 1 on lacks half of its batch."""
    state = optimizer(plan, None).init(PARAMS)
    first, *others = plan.load(DATA, state)
    return latching([first, *map(half, others)], state)[1], others


def half(batch):
    return jax.tree.map(lambda x: np.concatenate([x[:16], np.zeros_like(x[16:])]), batch)


def test_each_refusal_has_one_free_retry():
    plan = make_plan(steps=30)
    state, _ = refused_at_step_one(plan)
    state = latching(map(half, plan.load(DATA, state, retry=True)), state)[1]
    assert state.refusals == 2
    last = latching(plan.load(DATA, state, retry=True), state)[1]
    assert plan.epsilon_spent(last) == plan.epsilon
    assert "58 more batches were handed out for free" in plan.report(last)
    with pytest.raises(ox.RefusedError, match="room for 0 more"):
        plan.load(DATA, state, retry=True)[0]


def test_a_retry_is_free_once_even_if_its_steps_are_never_shown():
    plan = make_plan(steps=30)
    state, _ = refused_at_step_one(plan)
    list(plan.load(DATA, state, retry=True))
    with pytest.raises(ox.RefusedError, match="room for 0 more"):
        plan.load(DATA, state, retry=True)[0]


def test_a_retry_frees_nothing_before_the_refused_batch():
    """An old state is given a late batch. The steps between were real."""
    plan = make_plan(steps=30)
    first = optimizer(plan, None).init(PARAMS)
    batches = list(plan.load(DATA, first))
    refused = latching(batches[20:], first)[1]
    with pytest.raises(ox.RefusedError, match="room for 10 more"):
        plan.load(DATA, refused, retry=True)[0]
    last = latching(plan.load(DATA, refused, retry=True)[:10], refused)[1]
    assert plan.epsilon_spent(last) == plan.epsilon


def test_retry_frees_nothing_without_a_refusal():
    plan = make_plan()
    state = optimizer(plan, None).init(PARAMS)
    list(plan.load(DATA, state))
    with pytest.raises(ox.RefusedError, match="room for 0 more"):
        plan.load(DATA, state, retry=True)[0]


def test_the_batches_that_a_retry_has_freed_fit_its_run_no_more():
    plan = make_plan()
    state, old = refused_at_step_one(plan)
    state = latching(plan.load(DATA, state, retry=True)[:1], state)[1]
    assert (state.private_steps, state.refusal) == (2, 0)
    assert latching(old[1:2], state)[1].private_steps == 2


@pytest.mark.sweep
@pytest.mark.parametrize("in_axes", [(0, None, None), (0, 0, None), (0, 0, 0)])
def test_models_under_vmap_cannot_share_a_batch(in_axes):
    state, batches = start()
    arguments = PARAMS, state, batches[0]
    arguments = [
        x if axis is None else stack(x, x) for x, axis in zip(arguments, in_axes, strict=True)
    ]
    step = jax.vmap(lambda params, state, batch: train([batch], state, params), in_axes)
    with pytest.raises(ox.RefusedError, match="share one batch"):
        params, states = step(*arguments)
        chex.assert_trees_all_equal(params, arguments[0])
        make_plan().epsilon_spent(rows(states, 1))


def test_an_ensemble_trains_on_its_own_batches_and_one_model_does_not_stop_the_other():
    plan = make_plan(runs=2)
    states = jax.vmap(optimizer(plan, None).init)(stack(PARAMS, PARAMS))
    loaders = [plan.load(DATA, rows(states, i)) for i in range(2)]
    step = jax.jit(jax.vmap(lambda params, state, batch: train([batch], state, params)))
    params = stack(PARAMS, PARAMS)
    for i, batches in enumerate(zip(*loaders, strict=True)):
        if i == 3:
            batches = batches[0], loaders[1][0]
        params, states = step(params, states, stack(*batches))
    assert states.private_steps.tolist() == [4, 3]
    assert plan.epsilon_spent(rows(states, 0)) == plan.epsilon == make_plan(steps=8).epsilon
