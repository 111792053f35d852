"""What Poisson sampling and its padding cost, in the Fashion-MNIST run of private_images.py."""

import argparse
import itertools
import pathlib
import runpy
from collections.abc import Callable, Iterator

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
    tx = plan.optimizer(optax.sgd(4.0, momentum=0.9))
    state = tx.init(work.params)
    batches = iter(plan.load((x, y), state))

    def stepper(batches: Iterator[object], microbatch_size: int | None) -> Callable[[], object]:
        grad = jax.jit(ox.clipped_grad(work.loss, plan.clip_norm, microbatch_size=microbatch_size))
        return lambda: grad(work.params, next(batches))

    print(hardware())
    print(f"Batches of {size} on average are padded to {len(next(batches).mask)}")
    rows = np.random.default_rng(0).permutation(len(x))[:size]
    for microbatch_size in (64, None):
        exact = ((x[rows], y[rows]) for _ in itertools.count())
        rivals = {"exact": exact, "poisson": batches}
        steps = {name: stepper(source, microbatch_size) for name, source in rivals.items()}
        seconds = time_in_turn(steps, rounds=30)
        print(
            f"microbatch_size={microbatch_size}: {1e3 * seconds['poisson']:.0f} ms a gradient, "
            f"{seconds['poisson'] / seconds['exact']:.3f}x that on batches of exactly {size}"
        )


if __name__ == "__main__":
    main()
