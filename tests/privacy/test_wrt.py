"""Frozen leaves get no gradient, noise, state or share of the bound, and never move."""

import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optix_ops as ox
from tests.optimizers.frameworks import import_nnx
from tests.privacy.checked import DATA, make_plan, opened
from tests.privacy.reference import normal

PARAMS = {"body": {"w": normal(6, 5), "ids": np.arange(3, dtype=np.int32)}, "head": normal(5, 4)}
FLOATS = {"body": {"w": PARAMS["body"]["w"]}, "head": PARAMS["head"]}
HEAD = {"body": False, "head": True}


def loss(params, batch):
    x, y = batch
    return jnp.mean(jnp.sum((x @ params["body"]["w"] @ params["head"] - y) ** 2, 1)) / 2


def head_sum(head, x, y, bound=1.0):
    """The clipped sum for the head alone, in float64."""
    hidden = np.float64(x) @ np.float64(PARAMS["body"]["w"])
    each = hidden[:, :, None] * (hidden @ np.float64(head) - y)[:, None]
    norms = np.linalg.norm(each, axis=(1, 2), keepdims=True)
    return (each * np.minimum(1, bound / norms)).sum(0)


@functools.cache
def grad_of_head():
    return jax.jit(make_plan().clipped_grad(loss, wrt=HEAD))


def train(plan, tx, grad, params, with_params=True):
    state, update = tx.init(params), jax.jit(tx.update)
    for batch in plan.load(DATA, state):
        updates, state = update(grad(params, batch), state, params if with_params else None)
        params = optax.apply_updates(params, updates)
    assert plan.epsilon_spent(state) == plan.epsilon
    return params, state


@pytest.mark.sweep
@pytest.mark.parametrize(
    "wrt",
    [
        HEAD,
        {"body": {"w": False}, "head": np.True_},
        lambda params: jax.tree.map(lambda x: x.shape != (6, 5), params),
    ],
)
def test_the_trained_leaves_have_the_whole_bound_and_the_others_no_gradient(wrt):
    grads = jax.jit(ox.clipped_grad(loss, 1.0, wrt=wrt))(PARAMS, DATA)
    assert grads["body"] == {"w": None, "ids": None}
    np.testing.assert_allclose(grads["head"].value, head_sum(PARAMS["head"], *DATA), atol=1e-5)


@pytest.mark.parametrize("wrt", [HEAD, None])
def test_a_run_follows_the_formula_and_weight_decay_moves_no_frozen_leaf(wrt):
    plan = make_plan(noise_multiplier=1e-7)
    tx = plan.optimizer(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, 0.9)), wrt=wrt)
    params, state, update = PARAMS, tx.init(PARAMS), jax.jit(tx.update)
    head, trace = np.float64(PARAMS["head"]), 0
    for batch in plan.load(DATA, state):
        updates, state = update(grad_of_head()(params, batch), state, params)
        params = optax.apply_updates(params, updates)
        (x, y), mask = opened(batch)
        trace = 0.9 * trace + head_sum(head, x[mask], y[mask]) / 12 + 0.5 * head
        head = head - 0.1 * trace
    np.testing.assert_allclose(params["head"], head, atol=1e-6)
    chex.assert_trees_all_equal(params["body"], PARAMS["body"])


@pytest.mark.sweep
@pytest.mark.parametrize("with_params", [False, True])
@pytest.mark.parametrize("wrt", [HEAD, None])
@pytest.mark.parametrize("bands", [1, 2])
def test_a_run_equals_one_that_has_only_the_trained_leaves(bands, wrt, with_params):
    plan, alone = make_plan(bands=bands), make_plan(bands=bands)
    tx = plan.optimizer(optax.adam(0.1), wrt=wrt, key=3)
    params, state = train(plan, tx, grad_of_head(), FLOATS, with_params)
    chex.assert_trees_all_equal(params["body"], FLOATS["body"])
    assert np.all(params["head"] != PARAMS["head"])
    if wrt:
        assert {x.shape[-2:] for x in jax.tree.leaves(state) if x.ndim > 1} == {(5, 4)}
    if wrt or bands == 1:  # Or the frozen leaf has a place in the noise too.
        grad = jax.jit(alone.clipped_grad(lambda head, batch: loss(PARAMS | head, batch)))
        tx = alone.optimizer(optax.adam(0.1), key=3)
        expected, _ = train(alone, tx, grad, {"head": PARAMS["head"]})
        np.testing.assert_allclose(params["head"], expected["head"], atol=1e-5)


def test_a_large_frozen_leaf_takes_no_memory_and_no_noise():
    params, plan = {"table": jnp.zeros((4096, 256)), "head": jnp.zeros(256)}, make_plan()
    wrt = {"table": False, "head": True}
    tx = plan.optimizer(optax.adamw(0.1), wrt=wrt)
    grad = plan.clipped_grad(lambda p, ids: jnp.mean(p["table"][ids] @ p["head"]), wrt=wrt)

    @jax.jit(donate_argnums=0)
    def step(params, state, batch):
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    compiled = step.lower(params, state, plan.load(np.arange(60), state)[0]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < params["table"].nbytes / 10
    assert compiled.cost_analysis()["flops"] < params["table"].size


def test_a_bound_whose_leaves_are_all_frozen_adds_no_noise():
    params, wrt = FLOATS | {"tail": normal(3)}, HEAD | {"tail": True}

    def noise(clip_norm):
        plan = make_plan(clip_norm=clip_norm)
        tx = plan.optimizer(optax.identity(), wrt=wrt, key=3)
        grad = plan.clipped_grad(lambda p, b: 0 * p["head"].sum(), wrt=wrt)
        state = tx.init(params)
        step = jax.jit(lambda batch: tx.update(grad(params, batch), state)[0]["head"])
        return step(plan.load(DATA, state)[0])

    np.testing.assert_allclose(
        noise({"body": 12.0, "head": 3.0, "tail": 4.0}), noise(5.0), rtol=1e-6
    )


def test_dpsgd_takes_the_gradient_with_the_same_step():
    tx = ox.dpsgd(1.0, 1.0, 0.0, 60, momentum=0.9)
    params = FLOATS
    grads = jax.jit(ox.clipped_grad(loss, 1.0, wrt=HEAD))(params, DATA)
    after = optax.apply_updates(params, jax.jit(tx.update)(grads, tx.init(params))[0])
    np.testing.assert_array_equal(after["body"]["w"], params["body"]["w"])
    expected = params["head"] - head_sum(params["head"], *DATA) / 60
    np.testing.assert_allclose(after["head"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("wrt", "error", "message"),
    [
        (False, ValueError, "wrt= selects nothing"),
        ({"body": {"w": False, "ids": True}, "head": False}, ValueError, "wrt= selects nothing"),
        (eqx.is_array, ValueError, "wrt= selects nothing"),
        ({"head": True}, ValueError, "wrt= does not match.*says nothing of 'body/w'"),
        (HEAD | {"haed": True}, ValueError, "wrt= does not match.*'haed', which they lack"),
        ({"body": False, "head": {"w": True}}, ValueError, "'head/w', which they lack"),
        ({"body": 0.0, "head": 1.0}, TypeError, "wrt= must be a tree of True and False"),
        (lambda params: params, TypeError, "wrt= must give True or False"),
    ],
)
def test_a_wrt_that_does_not_fit_is_an_error(wrt, error, message):
    with pytest.raises(error, match=message):
        ox.clipped_grad(loss, 1.0, wrt=wrt)(PARAMS, DATA)
    with pytest.raises(error, match=message):
        make_plan().optimizer(optax.sgd(0.1), wrt=wrt).init(PARAMS)


FROZEN, LABELS = {"body": True, "head": False}, {"body": "body", "head": "head"}


def by_part(body):
    return optax.partition({"body": body, "head": optax.adam(0.1)}, LABELS)


def times(mask):
    return optax.stateless(lambda g, _: {"body": {"w": g["body"]["w"] * mask}, "head": g["head"]})


def one_step_late():
    return optax.GradientTransformation(optax.tree.zeros_like, lambda g, last, _=None: (last, g))


def trace_a_step(inner, wrt=None, held=None, **settings):
    plan = make_plan(**settings)
    tx, grad = plan.optimizer(inner, wrt=held), plan.clipped_grad(loss, wrt=wrt, check_loss=False)
    state = tx.init(FLOATS)
    batch = plan.load(DATA, state)[0]
    return jax.eval_shape(lambda: tx.update(grad(FLOATS, batch), state, FLOATS)[0])


FREEZING = {
    "selective_transform": optax.selective_transform(optax.adam(0.1), freeze_mask=FROZEN),
    "a rate of zero": by_part(optax.adam(0.0)),
    "set_to_zero": by_part(optax.set_to_zero()),
    "a mask of zeros": times(np.zeros((6, 5), np.float32)),
    "freeze, then decay": optax.chain(optax.freeze(FROZEN), optax.adamw(0.1)),
    "freeze at the end": optax.chain(optax.clip_by_global_norm(1), optax.freeze(FROZEN)),
    "under MultiSteps": optax.MultiSteps(by_part(optax.set_to_zero()), 2),
    "under apply_if_finite": optax.apply_if_finite(by_part(optax.set_to_zero()), 2),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", FREEZING)
def test_freezing_in_the_optimizer_is_an_error_unless_the_gradient_has_wrt(name):
    with pytest.raises(ValueError, match=r"'body/w' cannot depend on its gradient.*wrt="):
        trace_a_step(FREEZING[name])
    assert trace_a_step(FREEZING[name], HEAD)["body"]["w"].shape == (6, 5)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "inner",
    [
        by_part(one_step_late()),
        optax.sgd(0.0),
        by_part(optax.sgd(optax.linear_schedule(0.0, 1.0, 5))),
        by_part(optax.inject_hyperparams(optax.sgd)(0.0)),
        times(np.eye(6, 5, dtype=np.float32)),
    ],
)
def test_what_only_looks_like_freezing_is_accepted(inner):
    assert trace_a_step(inner)["head"].shape == (5, 4)


def test_an_optimizer_that_ignores_all_is_an_error_unless_the_run_is_for_its_metrics():
    with pytest.raises(ValueError, match="wrt="):
        trace_a_step(optax.set_to_zero())
    assert trace_a_step(optax.set_to_zero(), metrics={"loss": (0, 1)})["head"].shape == (5, 4)


def test_wrt_for_the_optimizer_alone_is_an_error():
    with pytest.raises(ValueError, match=r"'body/w' is outside its wrt=.*plan.clipped_grad"):
        trace_a_step(optax.sgd(0.1), held=HEAD)


def test_an_equinox_model_of_booleans_is_a_tree_and_no_function():
    model, plan = eqx.nn.MLP(6, 4, 5, 1, key=jax.random.key(0)), make_plan()
    nothing = jax.tree.map(lambda _: False, model)
    wrt = eqx.tree_at(lambda m: m.layers[1].weight, nothing, True)
    tx = plan.optimizer(optax.adamw(0.1), wrt=wrt)
    grad = plan.clipped_grad(lambda m, b: jnp.mean((jax.vmap(m)(b[0]) - b[1]) ** 2), wrt=wrt)

    @eqx.filter_jit
    def step(model, state, batch):
        return eqx.apply_updates(model, tx.update(grad(model, batch), state, model)[0])

    state = tx.init(eqx.filter(model, eqx.is_array))
    after = step(model, state, plan.load(DATA, state)[0])
    pairs = zip(
        *(jax.tree.leaves(eqx.filter(m, eqx.is_array)) for m in (model, after)), strict=True
    )
    assert [bool(np.any(a != b)) for a, b in pairs] == [False, False, True, False]


def lora_step(nnx, optimizer_wrt, plan_wrt, grad_wrt):
    """The model before and after one step with next to no noise, and that step's batch."""
    model = nnx.LoRALinear(6, 4, lora_rank=2, rngs=nnx.Rngs(0))
    model.lora.lora_b[...] = normal(2, 4)
    before, plan = nnx.clone(model), make_plan(noise_multiplier=1e-7)
    inner = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0, 0.9))
    optimizer = nnx.Optimizer(model, plan.optimizer(inner, wrt=plan_wrt), wrt=optimizer_wrt)
    grad = plan.clipped_grad(lambda m, b: jnp.sum((m(b[0]) - b[1]) ** 2) / 2, wrt=grad_wrt)
    batch = plan.load(DATA, optimizer)[0]
    nnx.jit(lambda m, o, b: o.update(m, grad(m, b)))(model, optimizer, batch)
    return jax.tree.map(np.float64, before), model, batch


@pytest.mark.sweep
@pytest.mark.parametrize(
    "ways", ["LoRA - LoRA", "LoRA LoRA LoRA", "all - LoRA", "all LoRA LoRA", "all name name"]
)
def test_nnx_trains_only_its_lora(ways):
    nnx = import_nnx()

    def by_name(params):
        return jax.tree.map_with_path(lambda path, _: path[0].key == "lora", params)

    filters = {"LoRA": nnx.LoRAParam, "all": nnx.Param, "-": None, "name": by_name}
    before, after, batch = lora_step(nnx, *map(filters.get, ways.split()))
    (x, y), mask = opened(batch)
    a, b = before.lora.lora_a.get_value(), before.lora.lora_b.get_value()
    error = x[mask] @ (before.kernel.get_value() + a @ b) + before.bias.get_value() - y[mask]
    of_a, of_b = (
        x[mask][:, :, None] * (error @ b.T)[:, None],
        (x[mask] @ a)[:, :, None] * error[:, None],
    )
    norms = np.sqrt((of_a**2).sum((1, 2)) + (of_b**2).sum((1, 2)))[:, None, None]
    expected = 0.5 * a - (of_a * np.minimum(1, 1 / norms)).sum(0) / 12
    np.testing.assert_allclose(after.lora.lora_a[...], expected, atol=1e-6)
    np.testing.assert_array_equal(after.kernel[...], before.kernel.get_value())


def test_an_nnx_filter_that_the_gradient_lacks_is_an_error():
    nnx = import_nnx()
    with pytest.raises(ValueError, match=r"4 leaves were clipped together.*wrt= of plan"):
        lora_step(nnx, nnx.LoRAParam, None, None)
    with pytest.raises(ValueError, match=r"Give plan\.clipped_grad the same wrt="):
        lora_step(nnx, nnx.Param, nnx.LoRAParam, None)
    with pytest.raises(ValueError, match="wrt= selects nothing"):
        lora_step(nnx, nnx.Param, None, nnx.BatchStat)
