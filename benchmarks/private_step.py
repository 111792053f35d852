"""The whole private step, noise included, beside the plain step and other libraries' steps.

For each workload this prints the time, the compiled program's temporary memory and the time to
trace and compile. jax-privacy is tried with microbatches of 1, 16 and the whole batch, and the
fastest is shown. Opacus is measured against PyTorch's own plain step, if it is installed.
"""

import argparse
import importlib.util
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from private_workloads import Workload, workload
from timing import hardware, time_in_turn

import optix_ops as ox

WORKLOADS = "mlp", "cnn", "encoder", "decoder"
RATE, CLIP_NORM, NOISE = 0.01, 1.0, 1.0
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
    batch_for: Callable[[optax.OptState], Rows] | None = None,
) -> Step:
    """A training step that updates its own parameters in place.

    Each run is a first step, on the workload's batch or on `batch_for(state)`. So a private one
    repeats its noise, which suits a timing and no training.
    """

    def step(
        params: optax.Params, state: optax.OptState, batch: Rows
    ) -> tuple[optax.Params, optax.OptState]:
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    params, state = jax.tree.map(jnp.copy, work.params), tx.init(work.params)
    batch = jax.device_put(batch_for(state)) if batch_for else work.batch
    jax.clear_caches()
    start = time.perf_counter()
    program = jax.jit(step, donate_argnums=0).lower(params, state, batch).compile()
    seconds = time.perf_counter() - start

    def run() -> optax.Params:
        nonlocal params
        params, _ = program(params, state, batch)
        return params

    return Step(run, program.memory_analysis().temp_size_in_bytes / 1e6, seconds)


def plain(work: Workload) -> Step:
    return compiled(work, jax.grad(work.loss), optax.sgd(RATE))


def ours(work: Workload, microbatch_size: int | None = None) -> Step:
    """A plan's step. Its batch is the whole workload, so that all rivals have the same rows."""
    size = len(work.batch[0])
    plan = ox.PrivacyPlan(
        num_examples=size,
        batch_size=size,
        steps=1,
        noise_multiplier=NOISE,
        clip_norm=CLIP_NORM,
        delta=1e-5,
    )
    grad = plan.clipped_grad(work.loss, microbatch_size=microbatch_size)
    tx = plan.optimizer(optax.sgd(RATE))
    return compiled(work, grad, tx, lambda state: plan.load(work.batch, state)[0])


def optax_contrib(work: Workload) -> Step:
    def each(params: optax.Params, batch: Rows) -> optax.Updates:
        examples = jax.tree.map(lambda x: x[:, None], batch)
        return jax.vmap(jax.grad(work.loss), (None, 0))(params, examples)

    return compiled(work, each, optax.contrib.dpsgd(RATE, CLIP_NORM, NOISE, jax.random.key(0)))


def jax_privacy(work: Workload) -> Iterator[tuple[str, Step]]:
    from jax_privacy import clipping, noise_addition

    size, steps = len(work.batch[0]), {}
    for microbatch_size in (1, 16, size):
        grad = clipping.clipped_grad(
            work.loss, l2_clip_norm=CLIP_NORM, normalize_by=size, microbatch_size=microbatch_size
        )
        noise = noise_addition.gaussian_privatizer(
            stddev=NOISE * CLIP_NORM / size, prng_key=jax.random.key(0)
        )
        name = f"jax-privacy, microbatches of {microbatch_size}"
        steps[name] = compiled(work, grad, optax.chain(noise, optax.sgd(RATE)))
    seconds = time_in_turn({name: step.run for name, step in steps.items()}, rounds=3)
    best = min(seconds, key=seconds.__getitem__)
    yield best, steps[best]


def measure(name: str, peers: bool, rounds: int) -> dict[str, float]:
    """Prints one workload's table, and returns each library's time over the plain step's."""
    work = workload(name)
    steps = {"plain": plain(work), "optix_ops": ours(work)}
    # The peers' gigabytes disturb the allocator and the caches, so they get turns of their own.
    seconds = time_in_turn({label: step.run for label, step in steps.items()}, rounds, 0.2)
    ratios = {label: seconds[label] / seconds["plain"] for label in steps}
    if peers:
        others = {"optax.contrib": optax_contrib(work), **dict(jax_privacy(work))}
        calls = {label: step.run for label, step in {"plain": steps["plain"], **others}.items()}
        theirs = time_in_turn(calls, max(3, rounds // 5), 0.2)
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
    batch = len(work.batch[0])
    small, large = (ours(workload(name, n * batch), batch // 4).megabytes for n in (1, 10))
    print(
        f"  optix_ops in microbatches of {batch // 4}: {small:.1f} MB for {batch} examples, "
        f"{large:.1f} MB for {10 * batch}",
        flush=True,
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
