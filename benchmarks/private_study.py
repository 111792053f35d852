"""What a study adds to a private run: metrics, the adaptive bound, and a long ledger."""

import argparse
import pathlib
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
import optax
import private_models
from private_workloads import MODELS, Workload, workload
from timing import hardware, ratios_in_turn

import optix_ops as ox

# The data set holds so many batches, so that samples are padded as in a real run.
BATCHES_AN_EPOCH = 32
KINDS = {
    "plain": {},
    # Its ratio shows how much the others vary by chance.
    "the same": {},
    "metrics": {"metrics": {"loss": (0, 5)}},
    "adaptive": {"clip_quantile": 0.5},
    "budget": {},
}
LEDGER_SIZES = 1_000, 10_000
DELTA = 1e-5


class Run:
    """The README's loop. Each call loads a batch, and takes a step on it."""

    def __init__(self, work: Workload, **options: object) -> None:
        data = jax.tree.map(lambda x: np.concatenate([x] * BATCHES_AN_EPOCH), work.batch)
        sizes = {"num_examples": len(data[0]), "batch_size": len(work.batch[0]), "steps": 10_000}
        plan = ox.PrivacyPlan(noise_multiplier=2.0, clip_norm=1.0, delta=DELTA, **sizes, **options)
        tx, grad = plan.optimizer(optax.sgd(1e-3)), plan.clipped_grad(work.loss)

        @jax.jit
        def step(params: optax.Params, state: optax.OptState, batch: ox.Batch) -> object:
            updates, state = tx.update(grad.at(state)(params, batch), state, params)
            return optax.apply_updates(params, updates), state

        self._step, self._params, self._state = step, work.params, tx.init(work.params)
        self._batches = iter(plan.load(data, self._state))

    def __call__(self) -> optax.Params:
        self._params, self._state = self._step(self._params, self._state, next(self._batches))
        return self._params


def steps(args: argparse.Namespace, folder: pathlib.Path) -> None:
    print("A step, loading included, over one without the option:")
    print(f"{'':12}" + "".join(f"{kind:>10}" for kind in list(KINDS)[1:]))
    for name in args.models:
        family = private_models.FAMILIES.get(name)
        work = family() if family else workload(name)
        kinds = KINDS | {"budget": {"budget": ox.Budget(100.0, DELTA, folder / name)}}
        runs = {kind: Run(work, **options) for kind, options in kinds.items()}
        _, *ratios = ratios_in_turn(runs, args.seconds).values()
        print(f"{name:12}" + "".join(f"{ratio:10.3f}" for ratio in ratios), flush=True)


def start_a_run(budget: ox.Budget, noise_multiplier: float) -> None:
    """Charges a whole run."""
    sizes = {"num_examples": 50_000, "batch_size": 500, "steps": 100}
    plan = ox.PrivacyPlan(
        noise_multiplier=noise_multiplier, clip_norm=1.0, delta=DELTA, budget=budget, **sizes
    )
    data = np.zeros(plan.num_examples, np.float32)
    plan.load(data, plan.optimizer(optax.sgd(1.0)).init(data[0]))[0]


def fill(path: pathlib.Path, releases: int) -> None:
    """A ledger of runs and means in equal numbers, of which no two have the same noise.

    It is written at once. To charge them one by one would take the accountant's time for each.
    """
    budget = ox.Budget(100.0, DELTA)
    start_a_run(budget, 10.0)
    budget.mean(lambda x: x.mean(), np.zeros(10), bounds=(0, 1), epsilon=0.01)
    originals, entries = list(budget._ledger.entries.values()), []
    for number, factor in enumerate(np.random.default_rng(0).uniform(1, 3, releases)):
        entry = originals[number % 2]
        step = entry.step._replace(noise_multiplier=entry.step.noise_multiplier * factor)
        entries.append(entry._replace(id=str(number), step=step))
    ledger = ox.Budget(100.0, DELTA, path)._ledger
    with ledger.writing():
        ledger.write("example", entries)


def ledger(_: argparse.Namespace, folder: pathlib.Path) -> None:
    for releases in LEDGER_SIZES:
        fill(folder / "ledger", releases)
        print(f"A ledger of {releases:,} releases: ", end="", flush=True)
        # A new process has nothing of the accountant's in its caches.
        subprocess.run([sys.executable, __file__, "--add-to", folder / "ledger"], check=True)
        (folder / "ledger").unlink()


def add_to(path: pathlib.Path) -> None:
    start = time.perf_counter()
    budget = ox.Budget(100.0, DELTA, path)
    opened = time.perf_counter()
    start_a_run(budget, 5.0)
    print(f"{opened - start:.2f} s to open, and {time.perf_counter() - opened:.2f} s to add a run")


def main() -> None:
    parts = {part.__name__: part for part in (steps, ledger)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument(
        "--models",
        nargs="+",
        choices=[*MODELS, *private_models.FAMILIES],
        default=["mlp", "cnn", "lstm", "encoder"],
    )
    parser.add_argument("--seconds", type=float, default=60, help="of steps, for each model")
    parser.add_argument("--add-to", type=pathlib.Path, help="only time one run on this ledger")
    args = parser.parse_args()
    if args.add_to:
        return add_to(args.add_to)
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        for name in args.parts:
            parts[name](args, pathlib.Path(folder))


if __name__ == "__main__":
    main()
