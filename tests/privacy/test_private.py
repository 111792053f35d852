"""What comes from a batch with no noise reaches neither a log nor the model by accident."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optix_ops as ox
from tests.privacy.checked import DATA, GRAD, PARAMS, loss, make_plan, start

USES = {
    "sum": lambda x: x + 1,
    "product with an array": lambda x: np.ones(32) * x,
    "product with a JAX array": lambda x: jnp.ones(32) * x,
    "method": lambda x: x.mean(),
    "NumPy": np.mean,
    "JAX": jnp.mean,
    "compiled": jax.jit(lambda x: x.sum()),
    "conversion": np.asarray,
    "float": float,
    "truth": bool,
    "list": list,
    "index": lambda x: x[0],
    "format": lambda x: f"{x:.3f}",
    "comparison": lambda x: x == 0,
}


@pytest.fixture(scope="module")
def from_a_batch():
    batch = start()[1][0]
    with_aux = make_plan().clipped_value_and_grad(
        lambda p, b: (loss(p, b), {"mean": b[0].mean()}), has_aux=True
    )
    (losses, aux), _ = jax.jit(with_aux)(PARAMS, batch)
    norms = jax.jit(with_aux.norms)(PARAMS, batch)
    return [batch.data[0], batch.mask, losses, aux["mean"], norms]


@pytest.mark.parametrize("use", USES)
def test_each_use_is_an_error(use, from_a_batch):
    for value in from_a_batch:
        with pytest.raises(TypeError, match="Private"):
            USES[use](value)


def test_it_shows_its_shape_and_dtype_and_reveal_gives_the_array(from_a_batch):
    for value, array in zip(from_a_batch, ox.reveal(from_a_batch), strict=True):
        assert (value.shape, value.dtype) == (array.shape, array.dtype)
        assert str(value) == f"Private({array.dtype}{list(array.shape)}; see optix_ops.reveal)"


@pytest.mark.parametrize(
    "leak",
    [
        lambda b: make_plan().clipped_grad(lambda p, d, y: loss(p, d))(PARAMS, b, b.data[1]),
        lambda b: make_plan().clipped_grad(lambda p, d: loss(p, b.data))(PARAMS, b),
        lambda b: b.map(lambda d: d[0] - b.data[0].mean(0)),
    ],
    ids=["argument", "closure", "map"],
)
def test_the_data_cannot_go_around_the_clipping(leak):
    with pytest.raises(TypeError, match="Private"):
        leak(start()[1][0])


def test_the_batchs_loss_cannot_reach_the_optimizer_and_a_public_one_can(from_a_batch):
    plan = make_plan()
    tx = plan.optimizer(optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()))
    state = tx.init(PARAMS)
    grads = GRAD(PARAMS, plan.load(DATA, state)[0])
    with pytest.raises(TypeError, match="'value' is Private"):
        tx.update(grads, state, PARAMS, value=from_a_batch[2])
    _, state = jax.jit(tx.update)(grads, state, PARAMS, value=jnp.array(0.5))
    assert optax.tree.get(state, "best_value") == 0.5
