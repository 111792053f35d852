"""What a release saved opens whole, and takes the step that it would have taken then."""

import shutil

import chex
import flax.serialization
import jax
import pytest

import optix_ops as ox
from tests.stored.cases import CASES, EXAMPLES, FOLDER, load, make_plan, start, step


def restore(name):
    data, blank = (FOLDER / f"{name}.msgpack").read_bytes(), start(name)
    # The same names at every level, which is what Orbax goes by too.
    names = jax.tree.structure(flax.serialization.msgpack_restore(data)["saved"])
    assert names == jax.tree.structure(flax.serialization.to_state_dict(blank))
    restored = flax.serialization.from_bytes({"saved": blank, "next": blank}, data)
    chex.assert_trees_all_equal_shapes_and_dtypes(restored["saved"], blank)
    return restored["saved"], restored["next"]


def without_noise_bits(run):
    """The encrypted bits of past noise follow its last digits, which vary with the hardware."""
    varying = "past_noise", "memory_seal"
    return jax.tree.map_with_path(
        lambda p, x: None if any(n in str(p) for n in varying) else x, run
    )


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_the_next_step(name):
    saved, expected = restore(name)
    actual = step(name, saved)
    chex.assert_trees_all_close(*map(without_noise_bits, (actual, expected)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_migrate_leaves_todays_format_as_it_is(name):
    stored = flax.serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes())["saved"]
    chex.assert_trees_all_equal(ox.migrate(stored, start(name)), restore(name)[0])


def test_a_ledger_opens_and_knows_its_run(tmp_path):
    """It has a mean, and the first five batches of the run of `checked_3`."""
    budget = ox.Budget(8.0, 1e-5, shutil.copy(FOLDER / "ledger_1.jsonl", tmp_path))
    assert budget.epsilon_spent == pytest.approx(0.9112, rel=1e-3)
    list(load(make_plan(**EXAMPLES, budget=budget), restore("checked_3")[0]["state"]))
    releases = budget.statement().to_dict()["releases"]
    assert [(x["name"], x["charged_steps"]) for x in releases] == [("a mean", 1), ("a run", 12)]
