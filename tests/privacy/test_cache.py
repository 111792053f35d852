"""A second process finds the compiled step in JAX's persistent cache."""

import subprocess
import sys

import pytest

from tests.processes import worker_environment

SCRIPT = """
import sys
import jax, numpy as np, optax
import optix_ops as ox
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

plan = ox.PrivacyPlan(
    noise_multiplier=1.0, delta=1e-5, num_examples=900, batch_size=20, steps=2, clip_norm=1.0,
    metrics={"loss": (0, 1)}, bands=2,
)
tx = plan.optimizer(optax.adam(0.1))
grad = plan.clipped_grad(lambda p, x: ((x @ p["w"] + p["b"]) ** 2).mean(), microbatch_size=8)

@jax.jit
def private_step(params, state, batch):
    return tx.update(grad(params, batch), state, params)

params = {"w": np.ones((30, 30), "f"), "b": np.ones((1, 30), "f")}
state = tx.init(params)
batch, events = plan.load(np.ones((900, 30), "f"), state)[0], []
lowered = private_step.lower(params, state, batch)
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
compiled = lowered.compile()
print("/jax/compilation_cache/cache_hits" in events)
_, state = compiled(params, state, batch)
assert state.private_steps == 1
try:
    plan.epsilon_spent(compiled(params, state, batch)[1])
except (ValueError, jax.errors.JaxRuntimeError) as error:
    print("refused" in str(error))
"""


@pytest.mark.slow
@pytest.mark.processes
def test_a_second_process_does_not_compile_the_step_and_still_refuses(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    outputs = [subprocess.check_output(command, env=worker_environment()) for _ in range(2)]
    assert [x.split() for x in outputs] == [[b"False", b"True"], [b"True", b"True"]]
