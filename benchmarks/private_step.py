"""The whole private step, noise included, beside the plain step and other libraries' steps.

Ours loads a new padded Poisson sample for each step. All other steps repeat one batch of the
expected size, so no other library pays for loading or padding here.

For each workload this prints the time, the compiled program's temporary memory and the time to
trace and compile. jax-privacy is tried with microbatches of 1, 16 and the whole batch, and the
fastest is shown. Opacus is measured against PyTorch's own plain step, if it is installed.
"""

import argparse
import functools
import importlib.util
import itertools
import pathlib
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from private_workloads import Workload, workload
from timing import hardware, time_in_turn

import optix_ops as ox

WORKLOADS = "mlp", "cnn", "encoder", "decoder"
RATE, CLIP_NORM, NOISE = 0.01, 1.0, 1.0
SGD = optax.sgd(RATE)
# From this many batches on, a sample's size varies within 2% as much as in any larger data set.
BATCHES_AN_EPOCH = 32
# More than any measurement takes.
STEPS = 100_000
# The inputs and the labels, as they are or in an `ox.Batch`.
Rows = tuple[jax.Array, jax.Array] | ox.Batch
Gradient = Callable[[optax.Params, Rows], optax.Updates]


class Step(NamedTuple):
    run: Callable[[], object]
    megabytes: float
    compile_seconds: float


def compiled(
    work: Workload,
    grad: Gradient,
    tx: optax.GradientTransformation,
    load: Callable[[optax.OptState], Iterable[Rows]] | None = None,
) -> Step:
    """A step that updates its parameters and state in place, on `load(state)` or on one batch."""

    def step(
        params: optax.Params, state: optax.OptState, batch: Rows
    ) -> tuple[optax.Params, optax.OptState]:
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    run = jax.tree.map(jnp.copy, (work.params, tx.init(work.params)))
    batches = iter(load(run[1]) if load else itertools.repeat(work.batch))
    first, start = next(batches), time.perf_counter()
    program = jax.jit(step, donate_argnums=(0, 1)).lower(*run, first).compile()
    seconds = time.perf_counter() - start
    runs = itertools.accumulate(
        itertools.chain([first], batches), lambda run, batch: program(*run, batch), initial=run
    )
    next(runs)
    return Step(runs.__next__, program.memory_analysis().temp_size_in_bytes / 1e6, seconds)


def plain(work: Workload) -> Step:
    jax.clear_caches()
    return compiled(work, jax.grad(work.loss), SGD)


def sampling(work: Workload) -> tuple[ox.PrivacyPlan, tuple[np.ndarray, np.ndarray]]:
    """A plan whose samples have the size of the workload's batch on average, and its data."""
    data = jax.tree.map(lambda x: np.concatenate([np.asarray(x)] * BATCHES_AN_EPOCH), work.batch)
    plan = ox.PrivacyPlan(
        num_examples=len(data[0]),
        batch_size=len(work.batch[0]),
        steps=STEPS,
        noise_multiplier=NOISE,
        clip_norm=CLIP_NORM,
        delta=1e-5,
    )
    return plan, data


def ours(work: Workload, microbatch_size: int | None = None) -> Step:
    plan, data = sampling(work)
    grad = plan.clipped_grad(work.loss, microbatch_size=microbatch_size)
    jax.clear_caches()
    return compiled(work, grad, plan.optimizer(SGD), functools.partial(plan.load, data))


def mean_seconds(steps: dict[str, Step], rounds: int, turn_seconds: float) -> dict[str, float]:
    """A median would hide the few samples that need one more piece."""
    calls = {name: step.run for name, step in steps.items()}
    return time_in_turn(calls, rounds, turn_seconds, statistics.mean)


def optax_contrib(work: Workload) -> Step:
    def each(params: optax.Params, batch: Rows) -> optax.Updates:
        examples = jax.tree.map(lambda x: x[:, None], batch)
        return jax.vmap(jax.grad(work.loss), (None, 0))(params, examples)

    return compiled(work, each, optax.contrib.dpsgd(RATE, CLIP_NORM, NOISE, jax.random.key(0)))


def jax_privacy_at(
    work: Workload, microbatch_size: int, inner: optax.GradientTransformation = SGD
) -> Step:
    from jax_privacy import clipping, noise_addition

    size = len(work.batch[0])
    grad = clipping.clipped_grad(
        work.loss, l2_clip_norm=CLIP_NORM, normalize_by=size, microbatch_size=microbatch_size
    )
    noise = noise_addition.gaussian_privatizer(
        stddev=NOISE * CLIP_NORM / size, prng_key=jax.random.key(0)
    )
    return compiled(work, grad, optax.chain(noise, inner))


def jax_privacy(work: Workload) -> Iterator[tuple[str, Step]]:
    sizes = 1, 16, len(work.batch[0])
    steps = {f"jax-privacy, microbatches of {n}": jax_privacy_at(work, n) for n in sizes}
    seconds = mean_seconds(steps, 2, 0)
    best = min(seconds, key=seconds.__getitem__)
    yield best, steps[best]


def measure(name: str, peers: bool, rounds: int) -> dict[str, float]:
    """Prints one workload's table, and returns each library's time over the plain step's."""
    work = workload(name)
    steps = {"plain": plain(work), "optix_ops": ours(work)}
    # The peers' gigabytes disturb the allocator and the caches, so they get turns of their own.
    seconds = mean_seconds(steps, rounds, 0.2)
    ratios = {label: seconds[label] / seconds["plain"] for label in steps}
    if peers:
        others = {"optax.contrib": optax_contrib(work), **dict(jax_privacy(work))}
        theirs = mean_seconds({"plain": steps["plain"], **others}, max(3, rounds // 5), 0.2)
        ratios |= {label: theirs[label] / theirs["plain"] for label in others}
        steps |= others
    size = sum(x.nbytes for x in jax.tree.leaves(work.params)) / 1e6
    print(f"\n{name}: {size:.1f} MB of parameters, plain step {1e3 * seconds['plain']:.1f} ms")
    for label, step in steps.items():
        print(
            f"  {label:34} {ratios[label]:6.2f}x the time  {step.megabytes:7.1f} MB  "
            f"compiles in {step.compile_seconds:5.2f} s "
            f"({step.compile_seconds / steps['plain'].compile_seconds:.1f}x)"
        )
    if peers and importlib.util.find_spec("opacus"):
        import private_opacus

        theirs = time_in_turn(private_opacus.steps(name, RATE, CLIP_NORM, NOISE), rounds // 2, 0.2)
        ratios["Opacus"] = theirs["private"] / theirs["plain"]
        print(
            f"  {'Opacus, ghost clipping':34} {ratios['Opacus']:6.2f}x PyTorch's plain step "
            f"of {1e3 * theirs['plain']:.1f} ms"
        )
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--no-peers", action="store_true", help="only the plain step and ours")
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--plot", type=pathlib.Path, help="draw the ratios here")
    args = parser.parse_args()
    print(hardware())
    ratios = {name: measure(name, not args.no_peers, args.rounds) for name in args.workloads}
    if args.plot:
        plot(ratios, args.plot)


def plot(ratios: dict[str, dict[str, float]], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.1), layout="constrained")
    panels = figure.subplots(1, len(ratios), sharey=True, squeeze=False)[0]
    for axes, (name, row) in zip(panels, ratios.items(), strict=True):
        row = {label.split(",")[0]: ratio for label, ratio in row.items() if label != "plain"}
        colors = ["C0" if label == "optix_ops" else "0.7" for label in row]
        bars = axes.barh(list(row), list(row.values()), color=colors)
        axes.bar_label(bars, fmt=lambda x: f" {x:.{2 * (x < 10)}f}x")
        axes.set(title=name, xticks=[], xlim=(0, 1.4 * max(row.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("A private step's time over a plain step's (lower is better)", size="medium")
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    main()
