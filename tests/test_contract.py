"""What every optimizer promises. A new optimizer joins by adding a row to OPTIMIZERS.

Compiling is nearly all of a row's cost. So an optimizer inside a wrapper or a framework is traced,
and then run eagerly, which reuses compiled operations from one test to the next.
"""

import dataclasses
import functools
from collections.abc import Callable

import chex
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optix_ops as ox
from tests.optimizers.checkpoints import round_trips
from tests.optimizers.frameworks import import_nnx

BATCH_SIZE = 8
STEPS = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    build: Callable
    # Real-valued arguments, which may be traced. They should suit a small least-squares problem.
    numbers: dict
    # The other arguments, which stay static. Two optimizers built from them must be identical.
    options: dict = dataclasses.field(default_factory=dict)
    # Turns loss(params, batch) into the function of (params, batch) whose result `update` takes.
    grad: Callable = jax.grad
    label: str = ""
    # For an optimizer around another: that one checks the learning rate, and updates are float32.
    wraps: bool = False

    def __str__(self):
        return self.build.__name__ + self.label

    def make(self, **changes):
        return self.build(**self.numbers | self.options | changes)

    def descending(self):
        """The optimizer, with a learning rate after it if it has none of its own.

        Noise is turned off, since it depends on the names that a framework gives its leaves.
        """
        tx = self.make(**{name: 0.0 for name in self.numbers if name == "noise_multiplier"})
        return tx if "learning_rate" in self.numbers else optax.chain(tx, optax.scale(-0.05))


def local_steps(learning_rate, decay, every):
    """With one worker, whose parameters need no worker axis."""
    inner = ox.heavy_ball(learning_rate, 0.5)
    return ox.local_steps(inner, None, every=every, sparsity=0.5, decay=decay, min_size=8)


PRIVATE = {"clip_norm": 2.0, "noise_multiplier": 0.125, "batch_size": BATCH_SIZE}
CLIPPED_GRAD = functools.partial(ox.clipped_grad, clip_norm=2.0)
OPTIMIZERS = [
    Row(ox.decayed_adagrad, {"learning_rate": 0.05, "decay": 0.9, "eps": 1e-3}),
    Row(
        ox.decayed_adagrad,
        {"learning_rate": 0.05, "decay": 0.9, "eps": 1e-3},
        {"lazy": True},
        label=" lazy",
    ),
    Row(ox.scale_by_decayed_adagrad, {"decay": 0.9, "eps": 1e-3}),
    Row(ox.heavy_ball, {"learning_rate": 0.05, "momentum": 0.5, "weight_decay": 0.01}),
    Row(
        ox.dgc_momentum,
        {"learning_rate": 0.05, "momentum": 0.5, "weight_decay": 0.01, "clip_norm": 1.0},
        {"workers": 2, "sparsity": 0.5, "min_size": 8},
        functools.partial(ox.local_grad, workers=2),
    ),
    Row(ox.scale_by_dgc, {"momentum": 0.5}, {"sparsity": 0.5, "min_size": 8}),
    Row(local_steps, {"learning_rate": 0.05, "decay": 0.9}, {"every": 2}, wraps=True),
    Row(ox.privatize, PRIVATE, {"key": 0}, CLIPPED_GRAD),
    Row(ox.dpsgd, PRIVATE | {"learning_rate": 0.05, "momentum": 0.5}, {"key": 0}, CLIPPED_GRAD),
    Row(ox.dpadam, PRIVATE | {"learning_rate": 0.05, "b2": 0.75}, {"key": 0}, CLIPPED_GRAD),
]


def for_each(rows):
    """An optimizer around another compiles both, for each test anew, so its tests are slow."""
    cases = [pytest.param(row, marks=[pytest.mark.slow] if row.wraps else []) for row in rows]
    return pytest.mark.parametrize("row", cases, ids=str)


every_optimizer = for_each(OPTIMIZERS)

_rng = np.random.default_rng(0)
PARAMS = {"w": _rng.standard_normal((3, 4), np.float32), "b": _rng.standard_normal(4, np.float32)}
_inputs = _rng.standard_normal((STEPS, BATCH_SIZE, 3), np.float32)
BATCHES = [(x, x @ np.float32(np.arange(12).reshape(3, 4) / 6 - 1)) for x in _inputs]


def squared_error(predictions, batch):
    return jnp.mean((predictions - batch[1]) ** 2)


def loss(params, batch):
    return squared_error(batch[0] @ params["w"] + params["b"][None], batch)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@functools.cache
def compiled_grad(row):
    return jax.jit(row.grad(loss))


@functools.cache
def gradients(row):
    """One gradient for each step, in the form that the row's optimizer takes."""
    return [jax.device_get(compiled_grad(row)(PARAMS, batch)) for batch in BATCHES]


def run(update, state, grads, params=PARAMS):
    """The updates of all steps, and the last state."""
    history = []
    for grad in grads:
        updates, state = update(grad, state, params)
        history.append(updates)
    return jax.device_get((history, state))


def updates_of(tx, grads, params=PARAMS):
    """The updates of all steps, run eagerly, from an optimizer that can also be traced."""
    state = tx.init(params)
    traced, _ = jax.eval_shape(tx.update, grads[0], state, params)
    history, _ = run(tx.update, state, grads, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(traced, history[0])
    return history


@functools.cache
def compiled(row):
    return jax.jit(row.make().update)


@functools.cache
def baseline(row):
    """What every other way of running the optimizer must give."""
    history, state = run(compiled(row), row.make().init(PARAMS), gradients(row))
    chex.assert_trees_all_equal_shapes_and_dtypes(PARAMS, *history)
    chex.assert_tree_all_finite(history)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(history))
    return history, state


def assert_same(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.sweep
@every_optimizer
def test_is_an_optax_transformation_that_ignores_extra_arguments(row):
    tx = row.make()
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    updates, _ = tx.update(gradients(row)[0], tx.init(PARAMS), PARAMS, value=1.0)
    assert_same(updates, baseline(row)[0][0])


@every_optimizer
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_dtypes(row, dtype):
    tx, params = row.make(), PARAMS | {"w": PARAMS["w"].astype(dtype)}
    state = jax.eval_shape(tx.init, params)
    grads = jax.eval_shape(row.grad(loss), params, BATCHES[0])
    updates, new_state = jax.eval_shape(tx.update, grads, state, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, PARAMS if row.wraps else params)
    chex.assert_trees_all_equal_shapes_and_dtypes(new_state, state)
    assert dtype not in [leaf.dtype for leaf in jax.tree.leaves(state)]


@pytest.mark.sweep
@every_optimizer
def test_compiles_once(row):
    tx, traces = row.make(), []

    @jax.jit
    def update(*args):
        traces.append(args)
        return tx.update(*args)

    state = tx.init(PARAMS)
    for grad in gradients(row):
        update.trace(grad, state, PARAMS)
        _, state = compiled(row)(grad, state, PARAMS)
    assert len(traces) == 1


@pytest.mark.sweep
@every_optimizer
def test_scan_inside_vmap(row):
    tx, grads = row.make(), gradients(row)

    def loop(grads):
        return jax.lax.scan(lambda s, g: tx.update(g, s, PARAMS)[::-1], tx.init(PARAMS), grads)[1]

    backwards, _ = run(compiled(row), tx.init(PARAMS), grads[::-1])
    actual = jax.jit(jax.vmap(loop))(stack([stack(grads), stack(grads[::-1])]))
    assert_same(actual, stack([stack(baseline(row)[0]), stack(backwards)]))


@pytest.mark.sweep
@every_optimizer
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_parameters(row, axis_type):
    tx, mesh = row.make(), jax.make_mesh((4,), ("model",), (axis_type,))
    specs = {"w": PartitionSpec(None, "model"), "b": PartitionSpec("model")}
    params = jax.device_put(PARAMS, {name: NamedSharding(mesh, s) for name, s in specs.items()})
    step = jax.jit(lambda batch, s, p: tx.update(row.grad(loss)(p, batch), s, p))
    with jax.set_mesh(mesh):
        history, _ = run(step, tx.init(params), BATCHES, params)
    assert_same(history, baseline(row)[0])


@pytest.mark.sweep
@for_each(row for row in OPTIMIZERS if "learning_rate" in row.numbers)
def test_a_schedule_is_read_at_every_step_from_zero(row):
    rate = row.numbers["learning_rate"]
    tx = row.make(learning_rate=lambda step: jnp.where(step < STEPS - 1, rate, 2 * rate))
    *early, last = updates_of(tx, gradients(row))
    assert_same(early, baseline(row)[0][:-1])
    assert not np.allclose(last["w"], baseline(row)[0][-1]["w"], rtol=1e-2)


@every_optimizer
def test_chain(row):
    actual = updates_of(optax.chain(row.make(), optax.scale(2.0)), gradients(row))
    assert_same(actual, jax.tree.map(lambda u: 2 * u, baseline(row)[0]))


@pytest.mark.sweep
@every_optimizer
def test_inject_hyperparams(row):
    inject = optax.inject_hyperparams(row.build, static_args=tuple(row.options))
    tx = inject(**row.numbers, **row.options)
    assert_same(updates_of(tx, gradients(row)), baseline(row)[0])
    # Optax casts the hyper-parameters to the parameters' dtype.
    params = jax.tree.map(lambda p: p.astype(jnp.bfloat16), PARAMS)
    grads = jax.eval_shape(row.grad(loss), params, BATCHES[0])
    state = tx.init(params)
    result = jax.eval_shape(tx.update, grads, state, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(result, (PARAMS if row.wraps else params, state))


@pytest.mark.sweep
@every_optimizer
def test_masked_partition_and_none_leaves_all_leave_a_leaf_out(row):
    tx, grads = row.make(), gradients(row)
    wrapped = {
        "masked": optax.masked(tx, {"w": True, "b": False}),
        "partition": optax.partition({0: tx, 1: optax.identity()}, {"w": 0, "b": 1}),
    }
    alone = updates_of(tx, [{"w": g["w"]} for g in grads], {"w": PARAMS["w"]})
    for name, outer in wrapped.items():
        if "workers" in row.options:  # The leaf that is left out would keep its worker axis.
            with pytest.raises(ValueError, match="sends 'b' through no exchange"):
                updates_of(outer, grads)
            continue
        for actual, expected, grad in zip(updates_of(outer, grads), alone, grads, strict=True):
            chex.assert_trees_all_close(
                actual, expected | {"b": grad["b"]}, rtol=1e-5, custom_message=name
            )
    none = {"b": None}
    assert_same(updates_of(tx, [g | none for g in grads], PARAMS | none), [u | none for u in alone])


@every_optimizer
def test_nan_arguments_are_refused_by_name(row):
    for name in row.numbers.keys() - ({"learning_rate"} if row.wraps else set()):
        with pytest.raises(ValueError, match=f"{row.build.__name__}: {name} .*got nan"):
            row.make(**{name: float("nan")})


def assert_plain(state):
    """Named tuples, alone or in the tuple of a chain, of arrays that are not keys or empty."""
    if type(state) is tuple:
        for part in state:
            assert_plain(part)
        return
    assert hasattr(state, "_fields")
    for leaf in jax.tree.leaves(state):
        assert isinstance(leaf, jax.Array)
        assert leaf.size
        assert not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


@pytest.mark.sweep
@every_optimizer
def test_a_restored_state_carries_on_exactly(row, tmp_path):
    fresh = row.make().init(PARAMS)
    first, *rest = gradients(row)
    _, state = compiled(row)(first, fresh, PARAMS)
    assert_plain(fresh)
    assert_plain(state)
    history, last = baseline(row)
    for restored in round_trips(state, fresh, tmp_path):
        chex.assert_trees_all_equal(run(compiled(row), restored, rest), (history[1:], last))


@every_optimizer
def test_lowers_for_accelerators(row):
    args = gradients(row)[0], row.make().init(PARAMS), PARAMS
    exported = jax.export.export(compiled(row), platforms=["cuda", "tpu"])(*args)
    updates, _ = exported.out_tree.unflatten(exported.out_avals)
    assert exported.platforms == ("cuda", "tpu")
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, PARAMS)


# Each of these trains a dense layer from PARAMS on BATCHES, and returns its weights. `jit` is
# given the framework's own jit and the training step, and returns the step to run.


def flax_train_state(grad, tx, jit):
    model = nn.Dense(4)
    params = {"kernel": PARAMS["w"], "bias": PARAMS["b"]}
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    grad_fn = grad(lambda p, batch: squared_error(model.apply({"params": p}, batch[0]), batch))
    step = jit(jax.jit, lambda state, b: state.apply_gradients(grads=grad_fn(state.params, b)))
    state = functools.reduce(step, BATCHES, state.replace(step=np.int32(0)))
    return {"w": state.params["kernel"], "b": state.params["bias"]}


def nnx_optimizer(grad, tx, jit):
    nnx = import_nnx()
    model = nnx.Linear(3, 4, rngs=nnx.Rngs(0))
    model.kernel[...], model.bias[...] = PARAMS["w"], PARAMS["b"]
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    graph = nnx.graphdef(model)
    grad_fn = grad(lambda p, batch: squared_error(nnx.merge(graph, p)(batch[0]), batch))

    @functools.partial(jit, nnx.jit)
    def step(model, optimizer, batch):
        optimizer.update(model, grad_fn(nnx.state(model), batch))

    for batch in BATCHES:
        step(model, optimizer, batch)
    return {"w": model.kernel[...], "b": model.bias[...]}


def haiku_loop(grad, tx, jit):
    model = hk.transform(lambda x: hk.Linear(4)(x))
    grad_fn = grad(lambda p, batch: squared_error(model.apply(p, None, batch[0]), batch))

    @functools.partial(jit, jax.jit)
    def step(carry, batch):
        params, state = carry
        updates, state = tx.update(grad_fn(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    params = {"linear": PARAMS}
    return functools.reduce(step, BATCHES, (params, tx.init(params)))[0]["linear"]


class EquinoxDense(eqx.Module):
    b: jax.Array
    w: jax.Array
    product: Callable  # A leaf that is not an array.

    def __call__(self, x):
        return self.product(x, self.w) + self.b


def equinox_loop(grad, tx, jit):
    model = EquinoxDense(**PARAMS, product=jnp.dot)
    params, rest = eqx.partition(model, eqx.is_array)
    grad_fn = grad(lambda p, b: squared_error(jax.vmap(eqx.combine(p, rest))(b[0]), b))

    @functools.partial(jit, eqx.filter_jit)
    def step(carry, batch):
        model, state = carry
        params = eqx.filter(model, eqx.is_array)
        updates, state = tx.update(grad_fn(params, batch), state, params)
        return eqx.apply_updates(model, updates), state

    model, _ = functools.reduce(step, BATCHES, (model, tx.init(params)))
    return {"w": model.w, "b": model.b}


@functools.cache
def trained_without_a_framework(row):
    tx, params = row.descending(), PARAMS
    state = tx.init(params)
    for batch in BATCHES:
        updates, state = tx.update(compiled_grad(row)(params, batch), state, params)
        params = jax.tree.map(np.add, params, jax.device_get(updates))
    return params


@pytest.mark.sweep
@every_optimizer
@pytest.mark.parametrize("train", [flax_train_state, nnx_optimizer, haiku_loop, equinox_loop])
def test_trains_through_each_framework(row, train):
    tx = row.descending()
    params = train(lambda loss: jax.jit(row.grad(loss)), tx, lambda _, step: step)
    traced = jax.eval_shape(lambda: train(row.grad, tx, lambda jit, step: jit(step)))
    chex.assert_trees_all_equal_shapes_and_dtypes(traced, PARAMS)
    assert_same(params, trained_without_a_framework(row))
    assert sum(loss(params, b) for b in BATCHES) < sum(loss(PARAMS, b) for b in BATCHES)
