"""Optax's wrappers and tree utilities, inside the plan's optimizer and around it."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.privacy.checked import (
    DATA,
    GRAD,
    PARAMS,
    REFUSED,
    make_plan,
    optimizer,
    start,
    straight,
    train,
)

SGD = optax.sgd(0.1, 0.9)
BOTH = {"b": True, "w": True}

# Each makes an optimizer of another.
WRAPPERS = {
    "chain": lambda tx: optax.chain(tx, optax.ema(0.5)),
    "named_chain": lambda tx: optax.named_chain(("b", tx), ("a", optax.scale(2))),
    "inject_hyperparams": lambda tx: optax.inject_hyperparams(
        lambda s: optax.chain(tx, optax.scale(s))
    )(2.0),
    "with_extra_args_support": optax.with_extra_args_support,
    "masked": lambda tx: optax.masked(tx, BOTH),
    "partition": lambda tx: optax.partition({True: tx}, BOTH),
    "masked in part": lambda tx: optax.masked(tx, {"b": False, "w": True}),
    "selective_transform": lambda tx: optax.selective_transform(
        tx, freeze_mask={"b": True, "w": False}
    ),
    "flatten": optax.flatten,
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda step: step % 2 == 0),
    "conditionally_transform": lambda tx: optax.conditionally_transform(tx, lambda step: step > 0),
    "after scale": lambda tx: optax.chain(optax.scale(5), tx),
    "after a named scale": lambda tx: optax.named_chain(("b", optax.scale(5)), ("a", tx)),
    "after clip": lambda tx: optax.chain(optax.clip(0.1), tx),
    "after clip_by_global_norm": lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx),
    "after add_decayed_weights": lambda tx: optax.chain(optax.add_decayed_weights(0.1), tx),
    "after apply_every": lambda tx: optax.chain(optax.apply_every(2), tx),
    "after zero_nans": lambda tx: optax.chain(optax.zero_nans(), tx),
    "after a chain": lambda tx: optax.chain(optax.chain(optax.scale(5)), tx),
    "after a snapshot": lambda tx: optax.chain(
        optax.chain(optax.snapshot("n", optax.tree.norm)), tx
    ),
    "schedule_free": lambda tx: optax.contrib.schedule_free(tx, 0.1),
    "mechanize": optax.contrib.mechanize,
    "split_real_and_imaginary": optax.contrib.split_real_and_imaginary,
    "sam": lambda tx: optax.contrib.sam(tx, optax.sgd(0.01)),
}
RIGHT_AROUND = [*list(WRAPPERS)[:6], "schedule_free"]


@functools.cache
def noised_means():
    """What the inner optimizer gets, if the parameters stay where they are."""
    tx = make_plan().optimizer(optax.identity(), key=3)
    state, means, update = tx.init(PARAMS), [], jax.jit(tx.update)
    for batch in start()[1]:
        mean, state = update(GRAD(PARAMS, batch), state)
        means.append(mean)
    return means


def updates_of(tx, state, grads, params=PARAMS):
    history, update = [], jax.jit(tx.update)
    for grad in grads:
        updates, state = update(grad, state, params)
        history.append(jax.block_until_ready(updates))
    return history, state


def check_is_right(wrapper, make, params=PARAMS):
    plan = make_plan()
    tx, plain = make(plan), wrapper(SGD)
    state = tx.init(params)
    grads = [GRAD(PARAMS, batch) for batch in plan.load(DATA, state)]
    actual, state = updates_of(tx, state, grads, params)
    expected, _ = updates_of(plain, plain.init(params), noised_means(), params)
    chex.assert_trees_all_close(actual, expected, atol=1e-6)
    assert plan.epsilon_spent(state) == plan.epsilon


@pytest.mark.sweep
# Inside, that one needs `wrt=`, and test_wrt.py has it.
@pytest.mark.parametrize("name", [name for name in WRAPPERS if name != "selective_transform"])
def test_inside_every_wrapper_is_right(name):
    check_is_right(WRAPPERS[name], lambda plan: plan.optimizer(WRAPPERS[name](SGD), key=3))


@pytest.mark.sweep
@pytest.mark.parametrize("name", RIGHT_AROUND)
def test_around_these_are_right(name):
    check_is_right(WRAPPERS[name], lambda plan: WRAPPERS[name](optimizer(plan)))


@pytest.mark.parametrize("name", [name for name in WRAPPERS if name not in RIGHT_AROUND])
def test_around_the_others_are_refused(name):
    tx = WRAPPERS[name](optimizer())
    state = tx.init(PARAMS)
    with pytest.raises((TypeError, ValueError), match=r"plan\.optimizer"):
        train(make_plan().load(DATA, state), state, update=tx.update)


@pytest.mark.sweep
@pytest.mark.parametrize("reset_state", [False, True])
def test_lookahead_is_right_inside_and_around_unless_it_resets_the_state(reset_state):
    params = optax.LookaheadParams.init_synced(PARAMS)
    wrapper = functools.partial(
        optax.lookahead, sync_period=2, slow_step_size=0.5, reset_state=reset_state
    )
    check_is_right(wrapper, lambda plan: plan.optimizer(wrapper(SGD), key=3), params)
    plan, tx = make_plan(), wrapper(optimizer())
    batches = plan.load(DATA, tx.init(params))
    if reset_state:
        with pytest.raises(REFUSED, match="state was dropped or reset"):
            updates_of(tx, tx.init(params), [GRAD(PARAMS, batch) for batch in batches], params)
    else:
        check_is_right(wrapper, lambda plan: wrapper(optimizer(plan)), params)


def test_the_state_may_lie_beside_that_of_another_optimizer():
    assert len(make_plan().load(DATA, (optax.adam(0.1).init(PARAMS), start()[0]))) == 4


def test_two_optimizers_for_one_run_are_refused():
    tx = optax.partition({0: optimizer(), 1: optimizer()}, {"b": 0, "w": 1})
    with pytest.raises(ValueError, match="exactly one"):
        make_plan().load(DATA, tx.init(PARAMS))


def test_other_extra_arguments_reach_the_inner_optimizer():
    def update(updates, state, params=None, *, rate):
        return optax.tree.scale(rate, updates), state

    tx = make_plan().optimizer(optax.GradientTransformationExtraArgs(lambda _: (), update), key=3)
    updates, _ = tx.update(GRAD(PARAMS, start()[1][0]), tx.init(PARAMS), rate=jnp.array(2.0))
    chex.assert_trees_all_close(updates, optax.tree.scale(2.0, noised_means()[0]), atol=1e-6)


def test_no_field_has_a_name_that_optax_resets():
    state = make_plan().optimizer(optax.identity()).init(PARAMS)
    optax_states = [x for module in (optax, optax.contrib) for x in vars(module).values()]
    taken = {name for kind in optax_states for name in getattr(kind, "_fields", ())}
    assert {"count", "key", "step"} & taken
    assert not set(state._fields) & (taken | {"count", "key", "noise_multiplier"})


def test_utilities_that_touch_only_the_inner_state_leave_the_run_as_it_is():
    state, plan = straight()[1], make_plan()
    changed = [
        optax.tree.map_params(optimizer(), jnp.zeros_like, state),
        optax.tree.set(state, trace=optax.tree.zeros_like(PARAMS)),
        state._replace(inner=SGD.init(PARAMS)),
        jax.tree.map(lambda x: x * 0 if x.dtype == np.float32 else x, state),
    ]
    for state in changed:
        assert not np.any(optax.tree.get(state, "trace")["w"])
        assert plan.epsilon_spent(state) == plan.epsilon
