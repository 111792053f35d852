"""Every right way to run a plan gives the same numbers, and no warning."""

import functools
import itertools
import pickle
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
from tests.optimizers.checkpoints import round_trips
from tests.privacy import checked
from tests.privacy.checked import (
    DATA,
    GRAD,
    KEY,
    PARAMS,
    UPDATE,
    Source,
    add,
    loss,
    make_plan,
    opened,
    optimizer,
    rows,
    start,
    straight,
    train,
)
from tests.privacy.reference import clipped_sum, normal, wide
from tests.processes import run_processes

each_axis_type = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def assert_as_straight(params, state):
    chex.assert_trees_all_close(jax.device_get(params), straight()[0], atol=1e-6)
    assert make_plan().epsilon_spent(state) == make_plan().epsilon


def test_the_steps_follow_the_formula():
    plan = make_plan()
    grad, nothing = jax.jit(plan.clipped_grad(loss)), plan.clipped_grad(lambda p, b: 0 * loss(p, b))
    bare = plan.optimizer(optax.identity(), key=3)
    state, batches = start()
    params, b, w, momentum = PARAMS, wide(PARAMS["b"]), wide(PARAMS["w"]), [0, 0]
    for batch in batches:
        noise, _ = bare.update(nothing(params, batch), state._replace(inner=optax.EmptyState()))
        data, mask = opened(batch)
        x, y = (wide(column)[mask] for column in data)
        slopes = x @ w + b - y
        sums = clipped_sum([[d[None], np.outer(a, d)] for a, d in zip(x, slopes, strict=True)], 1)
        for i, name in enumerate("bw"):
            momentum[i] = 0.9 * momentum[i] + sums[i] / 12 + wide(noise[name])
        b, w = b - 0.1 * momentum[0], w - 0.1 * momentum[1]
        params, state = train([batch], state, params, grad)
        chex.assert_trees_all_close(params, {"b": b, "w": w}, atol=1e-6)


def in_chunks(params, batch):
    return add(*(GRAD(params, rows(batch, slice(i, i + 16))) for i in (16, 0)))


@jax.jit
def in_scanned_chunks(params, batch):
    chunks = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), batch)
    return jax.tree.map(lambda x: x.sum(0), jax.lax.map(lambda b: GRAD(params, b), chunks))


def padded_with_zeros(params, batch):
    return GRAD(params, jax.tree.map(lambda x: np.concatenate([x, np.zeros_like(x)]), batch))


def with_nan_as_padding(params, batch):
    def spoil(x):
        return np.where(ox.reveal(batch.mask)[:, None], x, np.nan) if x.dtype == np.float32 else x

    return GRAD(params, jax.tree.map(spoil, batch))


def mapped(batch):
    return batch.map(lambda b: {"x": 2 * b[0], "y": b[1]}).map(lambda b: (b["x"] / 2, b["y"]))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "grad",
    [
        in_chunks,
        in_scanned_chunks,
        padded_with_zeros,
        with_nan_as_padding,
        jax.jit(functools.partial(make_plan().clipped_grad(loss, microbatch_size=5), key=KEY)),
        lambda p, batch: GRAD(p, rows(batch, np.random.default_rng(0).permutation(32))),
        lambda p, batch: GRAD(p, mapped(batch)),
        jax.jit(lambda p, batch: GRAD(p, mapped(batch))),
    ],
    ids=["chunks", "scan", "zeros", "nan", "microbatches", "order", "map", "traced map"],
)
def test_ways_to_take_the_gradient(grad):
    state, batches = start()
    assert_as_straight(*train(batches, state, grad=grad))


def test_without_jit_and_in_a_scan():
    state, (*batches,) = start()
    assert_as_straight(*train(batches, state, update=optimizer().update))

    def step(carry, batch):
        return train([batch], carry[1], carry[0]), None

    stacked = jax.tree.map(lambda *xs: np.stack(xs), *batches)
    assert_as_straight(*jax.lax.scan(step, (PARAMS, state), stacked)[0])


def test_with_64_bit_numbers():
    with jax.enable_x64():
        plan, params = make_plan(), jax.tree.map(wide, PARAMS)
        tx, data = optimizer(plan), jax.tree.map(wide, DATA)
        state = tx.init(params)
        params, _ = train(plan.load(data, state), state, params, jax.jit(plan.clipped_grad(loss)))
    assert params["w"].dtype == np.float64
    state, batches = start()
    expected, _ = train(batches, state, grad=jax.jit(make_plan().clipped_grad(loss)))
    chex.assert_trees_all_close(jax.device_get(params), jax.device_get(expected), atol=1e-6)


@pytest.mark.sweep
@each_axis_type
def test_a_sharded_batch_stays_where_it_is(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    state, batches = start()
    params, state = jax.device_put((PARAMS, state), NamedSharding(mesh, P()))
    batches = jax.device_put(list(batches), NamedSharding(mesh, P("data")))
    batches[1] = mapped(batches[1])
    step = jax.jit(lambda p, s, batch: train([batch], s, p)).lower(params, state, batches[0])
    assert not re.search("all-gather|all-to-all|collective-permute", step.compile().as_text())
    assert_as_straight(*train(batches, state, params))


@pytest.mark.slow
@each_axis_type
def test_sharded_parameters(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    specs = {"b": P(None, "model"), "w": P("data", "model")}
    params = jax.device_put(PARAMS, {name: NamedSharding(mesh, s) for name, s in specs.items()})
    with jax.set_mesh(mesh):
        state = optimizer().init(params)
        batches = jax.device_put(list(make_plan().load(DATA, state)), P("data"))
        params, state = train(batches, state, params)
    assert_as_straight(params, state)
    assert not params["w"].sharding.is_fully_replicated


@pytest.mark.slow
def test_the_whole_step_under_shard_map_and_pmap():
    def step(params, state, batch):
        updates, state = UPDATE(jax.lax.psum(GRAD(params, batch), "data"), state, params)
        return optax.apply_updates(params, updates), state

    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    on_shards = jax.jit(
        jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    )
    on_devices = jax.pmap(step, "data", in_axes=(None, None, 0), out_axes=None)
    state, batches = start()
    first = second = PARAMS, state
    for batch in batches:
        first = on_shards(*first, batch)
        second = on_devices(*second, jax.tree.map(lambda x: x.reshape(4, 8, *x.shape[1:]), batch))
    assert_as_straight(*first)
    assert_as_straight(*second)


@pytest.mark.slow
@pytest.mark.processes
def test_two_processes_each_read_their_own_rows(tmp_path):
    run_processes(checked.__file__, 2, tmp_path)
    first, second = (dict(np.load(tmp_path / f"{rank}.npz")) for rank in range(2))
    reads = first.pop("read").tolist(), second.pop("read").tolist()
    refusals = [str(first.pop(name)) for name in ("shuffled", "other_state", "no_room")]
    assert refusals == [str(second.pop(name)) for name in ("shuffled", "other_state", "no_room")]
    chex.assert_trees_all_equal(first, second)
    assert len(np.unique(first["run_ids"], axis=0)) == 5
    assert first["refusal"] != 0
    assert "in different orders" in refusals[0] and "different states" in refusals[1]
    assert "Budget has room for 0" in refusals[2]
    room = make_plan(batch_size=40, steps=9).epsilon
    releases = ox.Budget(room, 1e-5, tmp_path / "ledger").statement().to_dict()["releases"]
    assert [x["charged_steps"] for x in releases] == [4, 4, 1]

    plan, source = make_plan(batch_size=40), Source()
    tx = optimizer(plan)
    batches = plan.load(source, tx.init(PARAMS))
    source.read.clear()
    params, _ = train(batches, tx.init(PARAMS), update=jax.jit(tx.update))
    chex.assert_trees_all_close({name: first[name] for name in params}, params, atol=1e-6)
    assert first["epsilon"] == plan.epsilon
    assert all(len(read) < len(source.read) for read in reads)
    # A process whose rows are all padding reads the first example, for its shapes.
    assert sorted(filter(None, reads[0] + reads[1])) == sorted(filter(None, source.read))


def memory_mapped(folder):
    for name, x in zip("xy", DATA, strict=True):
        np.save(folder / f"{name}.npy", x)
    return tuple(np.load(folder / f"{name}.npy", mmap_mode="r") for name in "xy")


@pytest.mark.parametrize(
    "data",
    [
        memory_mapped,
        lambda _: jax.device_put(DATA),
        lambda _: tuple(x.astype(">f8") for x in DATA),
        lambda _: Source(),
        lambda _: list(zip(*DATA, strict=True)),
        lambda _: (DATA[0], DATA[1].tolist()),
    ],
    ids=["memory map", "jax", "big-endian float64", "source", "list", "list of lists"],
)
def test_kinds_of_data_through_a_pickled_loader(data, tmp_path):
    state, _ = start()
    loader = pickle.loads(pickle.dumps(make_plan().load(data(tmp_path), state)))
    chex.assert_trees_all_equal(train(loader, state), straight())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
@pytest.mark.processes
def test_through_grain_with_workers():
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    state, loader = start()
    workers = grain.MultiprocessingOptions(num_workers=2)
    batches = grain.MapDataset.source(loader).to_iter_dataset().mp_prefetch(workers)
    chex.assert_trees_all_equal(train(batches, state), straight())


def test_empty_batches_are_steps_of_noise():
    plan = make_plan(batch_size=1, steps=8)
    tx = optimizer(plan)
    state = tx.init(PARAMS)
    batches = list(plan.load(Source(), state))
    assert 0 in [ox.reveal(batch.mask).sum() for batch in batches]
    params, state = train(batches, state, update=jax.jit(tx.update))
    chex.assert_tree_all_finite(params)
    assert plan.epsilon_spent(state) == plan.epsilon


def test_with_a_key_a_resumed_run_repeats_the_straight_one_bit_for_bit(tmp_path):
    plan, state = make_plan(), start()[0]
    halfway = train(itertools.islice(plan.load(DATA, state), 2), state)
    template = PARAMS, optimizer(plan, None).init(PARAMS)
    for params, state in round_trips(halfway, template, tmp_path):
        batches = make_plan().load(DATA, state)
        assert len(batches) == 2
        chex.assert_trees_all_equal(train(batches, state, params), straight())


def test_training_for_longer_at_another_delta_and_clip_norm():
    shorter, state = make_plan(steps=2, delta=1e-12, clip_norm=2.0), start()[0]
    params, state = train(shorter.load(DATA, state), state)
    assert_as_straight(*train(make_plan().load(DATA, state), state, params))
    assert shorter.epsilon_spent(straight()[1], delta=1e-5) == make_plan().epsilon


def test_resetting_the_inner_schedule_leaves_the_steps_and_the_noise():
    plan = make_plan()
    tx = plan.optimizer(optax.sgd(lambda count: 0.1 * (1 + count)), key=3)
    state, update = tx.init(PARAMS), jax.jit(tx.update)
    steady = jax.jit(plan.optimizer(optax.sgd(lambda _: 0.1)).update)
    expected, _ = train(make_plan().load(DATA, state), state, update=steady)
    resetting = lambda g, state, p: update(g, optax.tree.set(state, count=jnp.int32(0)), p)  # noqa: E731
    params, state = train(plan.load(DATA, state), state, update=resetting)
    chex.assert_trees_all_close(params, expected, atol=1e-7)
    assert optax.tree.get(state.inner, "count") == 1
    assert plan.epsilon_spent(state) == plan.epsilon


def test_the_corrected_adam_takes_the_noises_variance_out():
    plan, variance = make_plan(), (2.0 * 1.0 / 12) ** 2
    bare, tx = (
        plan.optimizer(inner, key=3)
        for inner in (optax.identity(), plan.corrected_adam(0.1, b1=0.8, b2=0.9))
    )
    state, bare_state, m, v = tx.init(PARAMS), bare.init(PARAMS), 0, 0
    for t, batch in enumerate(plan.load(DATA, state), 1):
        noised, bare_state = bare.update(GRAD(PARAMS, batch), bare_state)
        updates, state = tx.update(GRAD(PARAMS, batch), state)
        m, v = 0.8 * m + 0.2 * wide(noised["w"]), 0.9 * v + 0.1 * wide(noised["w"]) ** 2
        signal = np.maximum(v / (1 - 0.9**t) - variance, variance / 100)
        expected = -0.1 * m / (1 - 0.8**t) / (np.sqrt(signal) + 1e-8)
        np.testing.assert_allclose(updates["w"], expected, rtol=1e-4)


def test_half_precision_parameters_get_float32_noise_and_their_own_dtype():
    state, batches = start()
    params = PARAMS | {"w": PARAMS["w"].astype(jnp.bfloat16)}
    tx = optimizer()
    state = tx.init(params)
    updates, after = jax.eval_shape(tx.update, jax.eval_shape(GRAD, params, batches[0]), state)
    chex.assert_trees_all_equal_shapes_and_dtypes((updates, after), (params, state))


def test_the_step_compiles_once_and_exports_for_every_platform():
    state, batches = start()
    traces = []

    @jax.jit
    def step(params, state, batch):
        traces.append(batch)
        return train([batch], state, params)

    step(*step(PARAMS, state, batches[0]), batches[1])
    assert len(traces) == 1
    export = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])
    exported = export(PARAMS, state, batches[0])
    chex.assert_trees_all_close(
        exported.call(PARAMS, state, batches[0]), step(PARAMS, state, batches[0])
    )
    params, refused = exported.call(PARAMS, state, batches[1])
    chex.assert_trees_all_equal(params, PARAMS)
    assert refused.refusals == 1


def test_every_dtype_of_data_has_the_same_checksum_on_the_host_and_the_device():
    kinds = [bool, np.uint8, np.int16, np.int64, jnp.bfloat16, np.float16, np.complex64]
    data = [(9 * abs(normal(60, 3, 2))).astype(kind) for kind in kinds]
    data += [
        normal(60, 5000),
        normal(60, 0),
        normal(60) * 1e-42,
        np.where(normal(60) > 1, np.nan, 1),
    ]
    state, plan = start()[0], make_plan()
    grad = jax.jit(ox.clipped_grad(lambda p, _: p["w"].sum(), 1.0))
    last = train(plan.load(data, state), state, grad=grad)[1]
    assert plan.epsilon_spent(last) == plan.epsilon
