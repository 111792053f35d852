"""However the work is spread over devices, the numbers are those of one device."""

import functools
import re

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optix_ops as ox
from tests.privacy import training
from tests.privacy.training import DATA, PARAMS, TX, loss, make_plan, step_of, train
from tests.processes import run_processes

PLAN = make_plan()
each_axis_type = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


@functools.cache
def on_one_device():
    return train(step_of(PLAN.clipped_grad(loss)), PARAMS)[0]


def assert_as_on_one_device(params):
    chex.assert_trees_all_close(jax.device_get(params), on_one_device(), atol=1e-6)


def collectives(compiled):
    names = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return set(re.findall(rf" ({names})(?:-start)?\(", compiled.as_text()))


@pytest.mark.slow
@each_axis_type
@pytest.mark.parametrize("microbatch_size", [None, 12])
def test_a_sharded_batch_stays_where_it_is(kind, microbatch_size):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    params = jax.device_put(PARAMS, NamedSharding(mesh, P()))
    step = step_of(PLAN.clipped_grad(loss, microbatch_size=microbatch_size))
    params, compiled = train(step, params, mesh)
    assert_as_on_one_device(params)
    assert collectives(compiled) == {"all-reduce"}


@pytest.mark.slow
@each_axis_type
def test_sharded_parameters_stay_sharded(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    specs = {"b": P("model"), "table": P("data"), "w": P(None, "model")}
    start = jax.device_put(PARAMS, {name: NamedSharding(mesh, s) for name, s in specs.items()})
    with jax.set_mesh(mesh):
        params, _ = train(step_of(PLAN.clipped_grad(loss)), start, mesh)
    assert_as_on_one_device(params)
    for name, x in params.items():
        assert not x.sharding.is_fully_replicated
        # Automatic axes leave the compiler free to shard further.
        assert kind == AxisType.Auto or x.sharding.is_equivalent_to(start[name].sharding, x.ndim)


@pytest.mark.slow
def test_inside_shard_map_the_sums_are_added_before_the_noise():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    local = PLAN.clipped_grad(loss, microbatch_size=4)
    on_shards = jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    grad = on_shards(lambda p, batch: jax.lax.psum(local(p, batch), "data"))
    params = jax.device_put(PARAMS, NamedSharding(mesh, P()))
    assert_as_on_one_device(train(step_of(grad), params, mesh)[0])

    batch = make_plan().load(DATA, TX.init(PARAMS))[0]
    for tx, rows in (TX, batch), (ox.privatize(1.0, 2.0, 10), DATA[:16]):
        forgetful = on_shards(lambda p, rows, tx=tx: tx.update(local(p, rows), tx.init(p))[0])
        with pytest.raises(ValueError, match="every shard would get the same noise"):
            jax.eval_shape(forgetful, PARAMS, rows)


@pytest.mark.slow
@pytest.mark.processes
def test_two_processes_share_the_secrets_of_the_first(tmp_path):
    run_processes(training.__file__, 2, tmp_path)
    first, second = (dict(np.load(tmp_path / f"{rank}.npz")) for rank in range(2))
    chex.assert_trees_all_equal(first, second)
    assert first.pop("key").all()
    assert_as_on_one_device(first)
