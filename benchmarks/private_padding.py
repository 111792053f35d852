"""What Poisson sampling and its padding cost, in the Fashion-MNIST run of private_images.py."""

import argparse
import itertools
import pathlib
import runpy
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from private_workloads import workload
from timing import hardware, time_in_turn

import optix_ops as ox


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="a folder of the four IDX files")
    reader = runpy.run_path(str(pathlib.Path(__file__).parents[1] / "examples" / "image_data.py"))
    x, y, *_ = reader["idx_folder"](parser.parse_args().data)
    work, size = workload("cnn"), 2048
    plan = ox.PrivacyPlan(
        epsilon=3.0, delta=1e-5, num_examples=len(x), batch_size=size, epochs=40, clip_norm=0.1
    )
    tx = optax.chain(plan.privatize(), optax.sgd(4.0, momentum=0.9))
    state = tx.init(work.params)

    def stepper(batches: Iterator[Any], microbatch_size: int | None) -> Callable[[], Any]:
        grad = plan.clipped_grad(work.loss, microbatch_size=microbatch_size)
        step = jax.jit(lambda p, batch, mask: tx.update(grad(p, batch, mask=mask), state))
        steps = (step(work.params, (x[i], y[i]), mask) for i, mask in batches)
        return lambda: next(steps)

    print(hardware())
    print(f"Batches of {size} on average are padded to {len(next(plan.batches(state))[0])}")
    exact = np.random.default_rng(0).permutation(len(x))[:size], np.ones(size, bool)
    for microbatch_size in (64, None):
        rivals = {"exact": itertools.repeat(exact), "poisson": plan.batches(state)}
        steps = {name: stepper(batches, microbatch_size) for name, batches in rivals.items()}
        seconds = time_in_turn(steps, rounds=60)
        print(
            f"microbatch_size={microbatch_size}: {1e3 * seconds['poisson']:.0f} ms a step, "
            f"{seconds['poisson'] / seconds['exact']:.3f}x that on batches of exactly {size}"
        )


if __name__ == "__main__":
    main()
