"""What the check of the loss adds to the time to compile a private step, in CPU time."""

import argparse
import functools
import gc
import statistics
import time

import jax
import optax
import private_models
from private_workloads import MODELS, Workload, workload
from timing import hardware

import optix_ops as ox

WORKLOADS = {name: functools.partial(workload, name) for name in MODELS} | private_models.FAMILIES


def trace(work: Workload, check_loss: bool) -> tuple[jax.stages.Traced, float]:
    """A step's program, and the seconds that tracing it took with empty caches."""
    grad = ox.clipped_grad(work.loss, 1.0, check_loss=check_loss)
    tx = ox.dpsgd(0.1, 1.0, 1.0, len(work.batch[0]))

    def step(params: optax.Params, state: optax.OptState, batch: object) -> object:
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(work.params)
    jax.clear_caches()
    gc.collect()
    start = time.process_time()
    return jax.jit(step).trace(work.params, state, work.batch), time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(hardware())
    print(f"{'':17}{'unchecked':>10}{'the check':>11}{'adds':>7}")
    for name in args.models:
        work = WORKLOADS[name]()
        # The check leaves the program as it is, so all of its cost is in the tracing.
        rounds = [(trace(work, False)[1], trace(work, True)[1]) for _ in range(args.rounds)]
        added = statistics.median(checked - unchecked for unchecked, checked in rounds)
        traced, seconds = trace(work, False)
        start = time.process_time()
        traced.lower().compile()
        seconds += time.process_time() - start
        print(f"{name:17}{seconds:8.2f} s{added:9.3f} s{added / seconds:7.1%}", flush=True)


if __name__ == "__main__":
    main()
