"""A script with dropout becomes private through its optimizer, its gradient and its loader.

Each function below takes those three, and is run plainly and privately with the same `step`.
"""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import optix_ops as ox
from tests.optimizers.frameworks import import_nnx
from tests.privacy.reference import normal

X = normal(600, 8)
DATA = X, (X[:, 0] > 0).astype(np.int32)
KEY = jax.random.key(0)


def make_plan():
    return ox.PrivacyPlan(
        num_examples=600, batch_size=100, clip_norm=1.0, delta=1e-5, noise_multiplier=1.0, steps=20
    )


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def linen(tx, grad_of, load):
    model = nn.Sequential([nn.Dense(16), nn.Dropout(0.2, deterministic=False), nn.Dense(2)])
    grad = grad_of(lambda p, b, key: cross_entropy(model.apply(p, b[0], rngs=key), b[1]))

    @jax.jit
    def step(state, batch, key):
        return state.apply_gradients(
            grads=grad(state.params, batch, jax.random.fold_in(key, state.step))
        )

    state = TrainState.create(apply_fn=model.apply, params=model.init(KEY, X[:1]), tx=tx)
    state = state.replace(step=np.int32(0))
    for batch in load(state):
        state = step(state, batch, KEY)
    return model.apply(state.params, X, rngs=KEY), state


def nnx_model(tx, grad_of, load):
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(8, 16, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), nnx.Linear(16, 2, rngs=rngs)
    model = nnx.Sequential(*layers)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    grad = (nnx.grad if grad_of is jax.grad else grad_of)(lambda m, b: cross_entropy(m(b[0]), b[1]))

    @nnx.jit
    def step(model, optimizer, batch):
        optimizer.update(model, grad(model, batch))

    for batch in load(optimizer):
        step(model, optimizer, batch)
    return model(X), nnx.state(optimizer)


def haiku(tx, grad_of, load):
    @hk.transform
    def model(x):
        return hk.Linear(2)(hk.dropout(hk.next_rng_key(), 0.2, hk.Linear(16)(x)))

    grad = grad_of(lambda p, b, rng: cross_entropy(model.apply(p, rng, b[0]), b[1]))

    @jax.jit
    def step(params, state, batch, rng):
        updates, state = tx.update(grad(params, batch, rng), state, params)
        return optax.apply_updates(params, updates), state

    params = model.init(KEY, X[:1])
    state = tx.init(params)
    for batch in load(state):
        params, state = step(params, state, batch, jax.random.PRNGKey(1))
    return model.apply(params, KEY, X), state


def equinox(tx, grad_of, load):
    first, second = eqx.nn.Linear(8, 16, key=KEY), eqx.nn.Linear(16, 2, key=jax.random.key(1))
    model = eqx.nn.Sequential([first, eqx.nn.Lambda(jnp.tanh), eqx.nn.Dropout(0.2), second])

    def logits(model, x, key):
        return jax.vmap(lambda row, key: model(row, key=key))(x, jax.random.split(key, len(x)))

    grad_of = eqx.filter_grad if grad_of is jax.grad else grad_of
    grad = grad_of(lambda model, b, key: cross_entropy(logits(model, b[0], key), b[1]))

    @eqx.filter_jit
    def step(model, state, batch, key):
        updates, state = tx.update(grad(model, batch, key=key), state, model)
        return eqx.apply_updates(model, updates), state

    state = tx.init(eqx.filter(model, eqx.is_array))
    for batch in load(state):
        model, state = step(model, state, batch, KEY)
    return logits(model, X, KEY), state


@pytest.mark.sweep
@pytest.mark.parametrize("script", [linen, nnx_model, haiku, equinox])
def test_three_changed_lines_make_a_script_private(script):
    plain, _ = script(optax.adam(0.05), jax.grad, lambda _: [DATA] * 20)
    plan = make_plan()
    tx = plan.optimizer(optax.adam(0.05), key=0)
    private, state = script(tx, plan.clipped_grad, lambda state: plan.load(DATA, state))
    for logits in plain, private:
        assert np.mean(np.argmax(logits, 1) == DATA[1]) > 0.85
    assert plan.epsilon_spent(state) == plan.epsilon


def test_of_an_nnx_model_only_the_params_get_gradients_and_a_shared_one_gets_one():
    nnx = import_nnx()

    class Model(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(0))
            self.scale, self.seen = nnx.BatchStat(jnp.array(100.0)), nnx.BatchStat(jnp.zeros(()))

        def __call__(self, x):
            self.seen[...] += x.sum()
            return jnp.sum(self.second(self.first(x)) / self.scale[...])

    model, plan = Model(), make_plan()
    optimizer = nnx.Optimizer(model, plan.optimizer(optax.sgd(0.1), key=0), wrt=nnx.Param)
    batch = plan.load(X, optimizer)[0]
    grads = plan.clipped_grad(lambda model, x: model(x))(model, batch)
    data, mask = ox.reveal((batch.data, batch.mask))
    x, w = np.float64(data[mask]).sum(0), np.float64(model.first.kernel[...])
    [found] = [x.value for x in jax.tree.leaves(grads, lambda x: isinstance(x, ox.Clipped))]
    expected = (np.outer(x, w.sum(1)) + np.outer(x @ w, np.ones(8))) / 100
    np.testing.assert_allclose(found, expected, atol=1e-6)
    optimizer.update(model, grads)
    assert (model.scale[...], model.seen[...]) == (100, 0)
