import pickle

import chex
import jax
import numpy as np
import pytest

import optix_ops as ox
from tests.compression import three_processes as dying
from tests.compression import two_processes as script
from tests.compression import two_processes_local_steps as local
from tests.compression.reference import (
    INNER,
    OUTER,
    assert_close,
    mesh_of,
    reference_local_steps,
    reference_step,
)
from tests.processes import run_processes

pytestmark = [pytest.mark.slow, pytest.mark.processes]

SHAPES = jax.eval_shape(lambda p: (p, ox.dgc_momentum(0.1, workers=2).init(p)), script.PARAMS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    run_processes(script.__file__, 2, folder)
    return folder


def read(folder, name, rank, shapes=SHAPES):
    with np.load(folder / f"{name}_{rank}.npz") as leaves:
        return jax.tree.structure(shapes).unflatten(leaves.values())


def reference_run(steps):
    params = script.PARAMS
    u = v = {name: np.zeros((2, *p.shape)) for name, p in params.items()}
    for t in sorted(set(range(steps)) - {script.BAD_STEP}):
        x, y = (a.reshape(2, 4, -1).astype(np.float64) for a in script.batch_at(t).values())
        slope = (x @ params["w"] + params["b"] - y) * 2 / y[0].size
        grads = {"w": x.mT @ slope, "b": slope.sum(axis=1, keepdims=True)}
        params, u, v = reference_step(t, params, grads, u, v, **script.OPTIONS)
    return params, u, v


def test_both_processes_end_with_the_parameters_of_the_reference(folder):
    results = [read(folder, "straight", rank) for rank in range(2)]
    chex.assert_trees_all_equal(results[0][0], results[1][0])
    expected, *own = reference_run(script.STEPS)
    for rank, (params, state) in enumerate(results):
        assert_close(params, expected)
        rows = jax.tree.map(lambda x, rank=rank: x[rank : rank + 1], own)
        assert_close([state.velocity, state.residual], rows)
        assert (state.count, state.skipped) == (script.STEPS, 1)


@pytest.mark.parametrize("rank", range(2))
def test_a_resumed_run_repeats_the_straight_one_bit_for_bit(folder, rank):
    chex.assert_trees_all_equal(read(folder, "resumed", rank), read(folder, "straight", rank))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_the_checkpoint_moves_to_four_workers(folder):
    import orbax.checkpoint as ocp

    template = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), SHAPES)
    with ocp.StandardCheckpointer() as checkpointer:
        params, state = checkpointer.restore(folder / "checkpoint", template)
    state = ox.resize_dgc_state(state, params, mesh_of("Auto", workers=4))
    _, *own = reference_run(script.SAVED_AFTER)
    assert_close(
        [state.velocity, state.residual],
        jax.tree.map(lambda x: np.stack([x.mean(axis=0)] * 4), own),
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_local_steps_follow_the_reference_resume_and_move_to_three_workers(tmp_path):
    import orbax.checkpoint as ocp

    run_processes(local.__file__, 2, tmp_path)
    history = list(reference_local_steps(local.PARAMS, local.GRADS, **local.SETTINGS))
    tx = ox.local_steps(INNER, 2, outer=OUTER, **local.SETTINGS)
    shapes = jax.eval_shape(lambda p: (p, tx.init(p)), ox.replicate(local.PARAMS, 2))
    with np.load(tmp_path / "shared_1.npz") as saved:
        shared = dict(saved)
    assert_close(shared, history[-1][1])
    for rank in range(2):
        params, state = straight = read(tmp_path, "straight", rank, shapes)
        assert_close(params, {name: x[None] for name, x in shared.items()})
        assert_close(state.residual["w"][0], history[-1][2]["w"][rank])
        assert state.skipped.tolist() == [rank]
        chex.assert_trees_all_equal(read(tmp_path, "resumed", rank, shapes), straight)
        assert "differ at init" in (tmp_path / f"error_{rank}.txt").read_text()

    template = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    with ocp.StandardCheckpointer() as checkpointer:
        params, state = checkpointer.restore(tmp_path / "checkpoint", template)
    params, _ = ox.resize_local_steps_state(state, params, mesh_of("Auto", workers=3))
    copies = history[local.SAVED_AFTER - 1][0]
    assert_close(params, {name: np.stack([x.mean(axis=0)] * 3) for name, x in copies.items()})


def test_when_a_process_is_killed_the_others_go_on_without_it(tmp_path):
    run_processes(dying.__file__, 3, tmp_path, killed=2)
    run_processes(dying.__file__, 2, tmp_path)
    # The step of the second round failed. The dead worker's part in the first round is kept.
    *_, (copies, _, held_back) = reference_local_steps(
        dying.PARAMS, dying.GRADS[:5], **dying.SETTINGS
    )
    expected = jax.tree.map(lambda p, e: (p - e)[:2].mean(0), copies, held_back)
    for rank in range(2):
        report = pickle.loads((tmp_path / f"report_{rank}").read_bytes())
        assert_close(report["resumed with"], expected)
        assert report["count"] == len(dying.GRADS)
        assert_close(report["own copy"], jax.tree.map(lambda x: x[None], report["model"]))
