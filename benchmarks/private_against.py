"""A private step of this checkout over that of another, such as the last release's.

    git worktree add ../release COMMIT
    python benchmarks/private_against.py ../release --bands 1 4 16

A step is that of the README's loop, with default options: it loads a padded Poisson sample, clips,
and updates. Each checkout runs in a process of its own, and the two take turns. Give the path of
this checkout to see how much the ratios vary by chance.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import pathlib
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
import private_workloads
from timing import hardware

# optix_ops, and all that imports it, is imported only once a worker has chosen its checkout.

MODELS = "tiny", "linear", "mlp", "cnn", "residual", "lstm", "recommender", "encoder"
OPTIMIZERS = {"sgd": optax.sgd(0.01), "adam": optax.adam(1e-3)}
# The data set holds so many batches, so that samples are padded even with 16 bands.
BATCHES_AN_EPOCH = 32
# More than any measurement takes.
STEPS = 100_000
# Short enough that the two turns of a round meet the same load on the machine.
TURN_SECONDS = 0.03


class Seconds(NamedTuple):
    """On the clock, and of all the process's threads on a CPU."""

    wall: float
    cpu: float


class Run:
    """A private run on one model."""

    def __init__(self, model: str, bands: int, optimizer: str) -> None:
        import private_models

        import optix_ops as ox

        family = private_models.FAMILIES.get(model)
        work = family() if family else private_workloads.workload(model)
        data = jax.tree.map(lambda x: np.concatenate([x] * BATCHES_AN_EPOCH), work.batch)
        self._plan = ox.PrivacyPlan(
            num_examples=len(data[0]),
            batch_size=len(work.batch[0]),
            steps=STEPS,
            noise_multiplier=1.0,
            clip_norm=1.0,
            delta=1e-5,
            bands=bands,
        )
        self._loss, self._tx = work.loss, self._plan.optimizer(OPTIMIZERS[optimizer])
        self._params, self._state = work.params, self._tx.init(work.params)
        self._batches = iter(self._plan.load(data, self._state))
        self._next = next(self._batches)

    def compile(self) -> None:
        """Traces and compiles the step afresh."""
        grad = self._plan.clipped_grad(self._loss)

        def step(params: optax.Params, state: optax.OptState, batch: object) -> object:
            updates, state = self._tx.update(grad(params, batch), state, params)
            return optax.apply_updates(params, updates), state

        self._step = jax.jit(step)
        self._step.lower(self._params, self._state, self._next).compile()

    def take(self, steps: int) -> None:
        for _ in range(steps):
            self._params, self._state = self._step(self._params, self._state, self._next)
            self._next = next(self._batches)
        jax.block_until_ready(self._params)


# What follows, up to `Workers`, runs in a worker.
_run: Run


def use_checkout(path: pathlib.Path) -> None:
    sys.path.insert(0, str(path))


def start(model: str, bands: int, optimizer: str) -> None:
    global _run
    _run = Run(model, bands, optimizer)


def time_compiling() -> Seconds:
    jax.clear_caches()
    return timed(_run.compile)


def time_a_step(steps: int) -> Seconds:
    return Seconds(*(x / steps for x in timed(functools.partial(_run.take, steps))))


def timed(call: Callable[[], None]) -> Seconds:
    wall, cpu = time.perf_counter(), time.process_time()
    call()
    return Seconds(time.perf_counter() - wall, time.process_time() - cpu)


class Workers:
    """A process for each checkout. Only one of them works at a time."""

    def __init__(self, checkouts: Sequence[pathlib.Path]) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pools = [
            concurrent.futures.ProcessPoolExecutor(1, spawn, use_checkout, (path,))
            for path in checkouts
        ]

    def in_turn(self, rounds: int, function: Callable, *arguments: object) -> list[np.ndarray]:
        """Each worker's results, with a row for each round. The one that goes first alternates."""
        results = {pool: [] for pool in self._pools}
        for i in range(rounds):
            for pool in self._pools[:: (-1) ** i]:
                results[pool].append(pool.submit(function, *arguments).result())
        return [np.array(rows) for rows in results.values()]


def measure(workers: Workers, model: str, bands: int, args: argparse.Namespace) -> float:
    """Prints one row, and returns its ratio of CPU times."""
    workers.in_turn(1, start, model, bands, args.optimizer)
    compiling = [x[:, 1].min() for x in workers.in_turn(args.compiles, time_compiling)]
    warm = workers.in_turn(3, time_a_step, 1)[0][:, 0].min()
    steps = max(round(TURN_SECONDS / warm), 1)
    rounds = max(round(args.seconds / (2 * steps * warm)), 10)
    ours, theirs = workers.in_turn(rounds, time_a_step, steps)
    wall, cpu = np.median(ours / theirs, axis=0)
    print(
        f"{model:16} {bands:5} {1e3 * theirs[:, 0].min():9.2f} ms "
        f"{ours[:, 0].min() / theirs[:, 0].min():7.3f} {wall:7.3f} {cpu:7.3f} "
        f"{compiling[1]:8.1f} s {compiling[0] / compiling[1]:5.2f}",
        flush=True,
    )
    return cpu


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("other", type=pathlib.Path, help="a folder that holds optix_ops/")
    parser.add_argument("--models", nargs="+", default=MODELS, help="workloads or families")
    parser.add_argument("--bands", nargs="+", type=int, default=[1])
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="sgd")
    parser.add_argument("--seconds", type=float, default=10, help="of steps, for each row")
    parser.add_argument("--compiles", type=int, default=2, help="the fastest of so many counts")
    args = parser.parse_args()
    if not (args.other / "optix_ops" / "__init__.py").exists():
        parser.error(f"{args.other} holds no optix_ops/. Give the root of a checkout.")
    workers = Workers([pathlib.Path(__file__).resolve().parents[1], args.other.resolve()])
    print(hardware())
    print("The other's fastest step, and ours over it: the fastest, and the median round's wall")
    print("and CPU time. Then the other's CPU time to trace and compile, and ours over it.")
    print(f"{'':16} bands {'step':>12} fastest    wall     CPU {'compile':>10}")
    for bands in args.bands:
        ratios = [measure(workers, model, bands, args) for model in args.models]
        print(f"CPU time: {statistics.geometric_mean(ratios):.3f}x, at worst {max(ratios):.3f}x")


if __name__ == "__main__":
    main()
