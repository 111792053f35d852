"""Skipping the padding changes no result."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optix_ops as ox
from tests.privacy.checked import REFUSED, make_plan
from tests.privacy.reference import norm, normal, wide

W, X = normal(128, 128) / 11, normal(2000, 32, 128)


def loss(w, x):
    return jnp.mean(jnp.sum((x @ w) ** 2, (1, 2))) / 2


def by_formula(rows):
    each = [wide(x).T @ wide(x) @ wide(W) for x in rows]
    return sum(g / max(norm([g]), 1) for g in each)


def sample(**options):
    plan = make_plan(num_examples=len(X), batch_size=32)
    tx = plan.optimizer(optax.identity(), key=0)
    return tx, plan.load(X, tx.init(W), **options)[0]


def on_a_mesh(batch, kind=AxisType.Auto):
    return jax.device_put(batch, NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), P("data")))


def test_by_default_little_of_the_padding_is_computed_wherever_it_lies():
    seen, (tx, batch) = [], sample()

    def counted(w, x):
        jax.debug.callback(seen.append, x[0, 0, 0])
        return loss(w, x)

    @jax.jit
    def step(batch):
        losses, grads = ox.clipped_value_and_grad(counted, 1.0)(W, batch)
        return losses, grads.value, tx.update(grads, tx.init(W))[1].private_steps

    order = np.random.default_rng(0).permutation(len(batch.mask))
    for own in batch, jax.tree.map(lambda x: x[order], batch):
        seen.clear()
        losses, total, steps = step(own)
        losses, data, mask = ox.reveal((losses, own.data, own.mask))
        np.testing.assert_allclose(total, by_formula(data[mask]), atol=2e-5)
        np.testing.assert_allclose(losses, np.sum((data @ wide(W)) ** 2, (1, 2)) / 2, rtol=1e-5)
        assert steps == 1
        assert mask.sum() <= len(seen) <= mask.sum() + 16 < len(mask)
    assert step._cache_size() == 1

    # The check sees the rows that are skipped.
    last = np.flatnonzero(~ox.reveal(batch.mask))[-1]
    with pytest.raises(REFUSED, match="not that of exactly this step's batch"):
        jax.block_until_ready(step(jax.tree.map(lambda x: np.delete(x, last, 0), batch)))
    # JAX keeps the outcome of the last call that had effects, and would raise it again at exit.
    assert step(batch)[2] == 1


def test_all_devices_get_their_share_of_the_real_rows():
    counts = ox.reveal(sample()[1].mask).reshape(4, -1).sum(1)
    assert 0 < counts.min() >= counts.max() - 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_on_a_mesh_no_row_leaves_its_device(kind):
    batch = sample()[1]
    data, mask = ox.reveal((batch.data, batch.mask))
    batch = on_a_mesh(batch, kind)
    grad = jax.jit(ox.clipped_grad(loss, 1.0, microbatch_size=12)).lower(W, batch).compile()
    np.testing.assert_allclose(grad(W, batch).value, by_formula(data[mask]), atol=2e-5)
    assert not re.search("all-gather|all-to-all|collective-permute", grad.as_text())


@pytest.mark.slow
def test_pieces_can_be_mapped_and_differentiated():
    masks = np.random.default_rng(0).random((3, 9)) < np.c_[[0, 0.4, 1]]

    def results(size):
        def total(w, mask):
            grad = ox.clipped_grad(loss, 1.0, microbatch_size=size)
            return jnp.sum(grad(w, X[:9], mask=mask).value * W)

        return jax.jit(jax.vmap(jax.value_and_grad(total), (None, 0)))(W, masks)

    chex.assert_trees_all_close(results(2), results(None), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_examples_in_doubt_on_a_mesh_are_added_up_once():
    def with_a_table(p, batch):
        return loss(p["w"], batch[0]) + jnp.sum(p["table"][batch[1]] * batch[0][:, :3])

    sizes = np.float32([1e12, 1, 1e12, np.nan, 1, 1, 1e15, 1e12])
    batch = X[:8, :4] * sizes[:, None, None], np.arange(24).reshape(8, 3) % 5
    params, grad = {"w": W, "table": normal(50, 128)}, jax.jit(ox.clipped_grad(with_a_table, 1.0))
    compiled = grad.lower(params, on_a_mesh(batch)).compile()
    found = jax.tree.leaves(jax.device_get(compiled(params, on_a_mesh(batch))))
    for actual, expected in zip(found, jax.tree.leaves(grad(params, batch)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-7 * abs(expected).max())
    sources = re.findall(r'all-reduce\(.*op_name="(.*?)"', compiled.as_text())
    assert max(source.count("while/body") for source in sources) == 1
