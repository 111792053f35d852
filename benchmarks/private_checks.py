"""What each part of a private run costs, from compiling to the accountant."""

import argparse
import functools
import itertools
import time
import tracemalloc
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import private_models
from private_step import CLIP_NORM, NOISE, RATE, ours, plain
from private_workloads import BATCH_SIZES, Workload, workload
from timing import hardware, time_in_turn

import optix_ops as ox

ROUNDS = 20


def layers() -> None:
    for count in 30, 60, 120:
        work = private_models.classifier(private_models.Deep(count), private_models.numbers(32, 64))
        base, private = plain(work).compile_seconds, ours(work).compile_seconds
        print(f"{count} layers compile in {private:.1f} s, {private / base:.1f}x the plain step")


def tables() -> None:
    work = private_models.FAMILIES["recommender"]()
    whole, pieces = ours(work), ours(work, microbatch_size=1024)
    seconds = time_in_turn({"whole": whole.run, "pieces": pieces.run}, ROUNDS, 0)
    print(
        f"Large tables in four microbatches: {seconds['pieces'] / seconds['whole']:.2f}x the time "
        f"and {pieces.megabytes / whole.megabytes:.2f}x the memory of the whole batch"
    )


def run_of(
    work: Workload, plan: ox.PrivacyPlan, **ids: np.ndarray
) -> tuple[Callable[[], object], int]:
    """A call that takes the plan's next step, its batch loaded before; and the mean rows."""
    tx = plan.optimizer(optax.sgd(RATE))
    grad = plan.clipped_grad(work.loss)

    @jax.jit(donate_argnums=0)
    def step(carry: tuple[optax.Params, optax.OptState], batch: ox.Batch) -> object:
        updates, state = tx.update(grad(carry[0], batch), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    carry = jax.tree.map(jnp.copy, work.params), tx.init(work.params)
    batches = list(plan.load(work.batch, carry[1], **ids))
    steps = itertools.accumulate(batches, step, initial=carry)
    next(steps)
    return steps.__next__, round(np.mean([ox.reveal(batch.mask).sum() for batch in batches]))


def plan_of(**sizes: int | bool) -> ox.PrivacyPlan:
    steps = ROUNDS + 1
    return ox.PrivacyPlan(
        steps=steps, noise_multiplier=NOISE, clip_norm=CLIP_NORM, delta=1e-5, **sizes
    )


def bands() -> None:
    for name in "cnn", "encoder":
        size = BATCH_SIZES[name]
        work, sizes = workload(name, 256 * size), {"num_examples": 256 * size, "batch_size": size}
        kinds = {"1": {}, "stored": {"bands": 16}, "redrawn": {"bands": 16, "store_noise": False}}
        runs = {kind: run_of(work, plan_of(**sizes, **more)) for kind, more in kinds.items()}
        seconds = time_in_turn({kind: run for kind, (run, _) in runs.items()}, ROUNDS, 0)
        for kind in "stored", "redrawn":
            print(f"{name}: 16 bands, {kind}, take {seconds[kind] / seconds['1']:.2f}x one")


def errors() -> None:
    """The root of the mean squared sum of the noise so far, in units of the bound."""
    for batches, epochs, epsilon in (117, 10, 3), (256, 8, 8), (1000, 2, 3):
        found = []
        for more in {}, {"bands": "auto"}, {"bands": "auto", "store_noise": False}:
            sizes = {"num_examples": 256 * batches, "batch_size": 256, "epochs": epochs}
            plan = ox.PrivacyPlan(**sizes, epsilon=epsilon, delta=1e-5, clip_norm=1, **more)
            error = plan.noise_multiplier * plan._settings.scheme.error(plan.steps) ** 0.5
            found.append(f"{error:.2f} with {plan.bands} bands")
        print(f"{batches} steps x {epochs}, epsilon {epsilon}: {', '.join(found)} and no memory")


def people() -> None:
    """People have 1 to 16 rows, evenly. A step takes all of them, or a padded sample of a tenth."""
    for name, size in ("mlp", 64), ("cnn", 64), ("encoder", 16):
        for population in size, 10 * size:
            ids = np.repeat(np.arange(population), np.arange(population) % 16 + 1)
            plan = plan_of(num_people=population, rows_per_person=16, batch_size=size)
            private, rows = run_of(workload(name, len(ids)), plan, people=ids)
            rivals = {"plain": plain(workload(name, rows)).run, "private": private}
            seconds = time_in_turn(rivals, ROUNDS // 3, 0)
            print(
                f"{name}, {size} of {population} people: "
                f"{seconds['private'] / seconds['plain']:.2f}x a plain step on their {rows} rows",
                flush=True,
            )


def loader() -> None:
    calls = {}
    for size in 10**4, 10**8:
        plan = ox.PrivacyPlan(
            num_examples=size, batch_size=1024, steps=1, noise_multiplier=1, delta=1e-9, clip_norm=1
        )
        data = np.broadcast_to(np.ones(784, np.float32), (size, 784))
        batches = plan.load(data, plan.optimizer(optax.sgd(RATE)).init(data[0]))
        calls[f"{size:.0e}"] = functools.partial(batches.__getitem__, 0)
    for size, seconds in time_in_turn(calls).items():
        tracemalloc.start()
        calls[size]()
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        print(f"1024 rows of 784 floats from {size}: {1e3 * seconds:.1f} ms, {megabytes:.1f} MB")


def state_after(plan: ox.PrivacyPlan, steps: int) -> optax.OptState:
    """Of a model with one weight."""
    tx, weight = plan.optimizer(optax.sgd(RATE)), jnp.zeros(())
    grad = plan.clipped_grad(lambda w, x: jnp.mean(w * x))
    step = jax.jit(lambda state, batch: tx.update(grad(weight, batch), state)[1])
    state = tx.init(weight)
    batches = plan.load(np.broadcast_to(np.float32(1), plan.num_examples), state)
    return functools.reduce(step, batches[:steps], state)


def accountant() -> None:
    for size, batch_size, epochs, epsilon in [
        (60_000, 2048, 40, 3),
        (60_000, 256, 2, 8),
        (10**6, 1000, 2, 1),
        (10**7, 4096, 40, 1),
    ]:
        start = time.perf_counter()
        plan = ox.PrivacyPlan(
            num_examples=size,
            batch_size=batch_size,
            epochs=epochs,
            epsilon=epsilon,
            delta=0.1 / size,
            clip_norm=1,
        )
        calibrating = time.perf_counter() - start
        state = state_after(plan, 100)
        start = time.perf_counter()
        plan.epsilon_spent(state)
        print(
            f"{size} examples, {plan.steps} steps, epsilon {epsilon}: calibrated in "
            f"{calibrating:.2f} s, epsilon_spent in {time.perf_counter() - start:.2f} s"
        )


def main() -> None:
    parts = {f.__name__: f for f in (layers, tables, bands, errors, people, loader, accountant)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    names = parser.parse_args().parts
    print(hardware())
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
