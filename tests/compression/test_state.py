import chex
import flax.serialization
import jax
import numpy as np
import optax
import pytest

import optix_ops as ox
from tests.compression.reference import assert_close, mesh_of, normal

SHAPES = {"w": (4, 4), "frozen": (3,)}
PARAMS = normal(0, SHAPES)


def optimizer(workers):
    core = optax.masked(ox.scale_by_dgc(0.5, workers=workers), {"w": True, "frozen": False})
    rest = optax.masked(ox.dgc_momentum(0.0, workers=workers), {"w": False, "frozen": True})
    return optax.chain(core, optax.scale_by_schedule(lambda _: 1.0), rest)


def saved_state(workers):
    rng = np.random.default_rng(0)
    template = optimizer(workers).init(PARAMS)
    state = jax.tree.map(lambda x: (3 * rng.random(x.shape) + 1).astype(x.dtype), template)
    restored = flax.serialization.from_bytes(template, flax.serialization.to_bytes(state))
    chex.assert_trees_all_equal(restored, state)
    return restored


@pytest.mark.parametrize(
    ("old", "new"),
    [(4, 3), (4, None), (None, 4), (3, mesh_of("Auto", w=4)), (4, mesh_of("Explicit", w=2))],
)
def test_resizing_pays_out_all_that_was_owed(old, new):
    state, tx = saved_state(old), optimizer(new)
    resized, fresh = ox.resize_dgc_state(state, PARAMS, new), tx.init(PARAMS)
    chex.assert_trees_all_equal_shapes_and_dtypes(resized, fresh)
    for x, y in zip(jax.tree.leaves(resized[0]), jax.tree.leaves(fresh[0]), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)

    before, zeros = state[0].inner_state, np.zeros(fresh[0].inner_state.velocity["w"].shape)
    sent, after = jax.jit(tx.update)({"w": zeros, "frozen": zeros[..., 0, :3]}, resized)
    owed = before.residual["w"] + 0.5 * before.velocity["w"]
    assert_close(sent["w"], owed.mean(axis=0) if old else owed)
    assert (after[0].inner_state.count, after[1].count) == (before.count + 1, state[1].count + 1)
    assert after[0].inner_state.skipped == before.skipped


def test_the_same_number_of_workers_keep_their_own_state():
    state = saved_state(4)
    moved = ox.resize_dgc_state(state, PARAMS, mesh_of("Auto", w=4))
    chex.assert_trees_all_equal(jax.device_get(moved), state)


def test_a_state_for_other_workers_is_refused():
    with pytest.raises(ValueError, match=r"has shape \(4, 4, 4\).*use optix_ops.resize_dgc_state"):
        optimizer(2).update(normal(0, SHAPES, (2,)), saved_state(4))


def test_resizing_refuses_what_it_cannot_move():
    with pytest.raises(ValueError, match="found no DGCState"):
        ox.resize_dgc_state({"velocity": np.ones(3)}, PARAMS, 2)
    with pytest.raises(ValueError, match=r"parameter 'w' has shape \(5,\)"):
        ox.resize_dgc_state(saved_state(4), {**PARAMS, "w": np.ones(5)}, 2)
