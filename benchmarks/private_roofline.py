"""A whole private AdamW step over a plain one on an H100, on paper. It needs no GPU.

    pip install "jax[cuda12]==0.12.1" flax
    python benchmarks/private_roofline.py --devices 1 8

XLA compiles both steps for that device, and `roofline.py` costs their kernels. The private step
takes padded samples from a large data set, and its time is the mean over their sizes.
"""

import argparse
import collections
import os
import pathlib
from collections.abc import Callable, Sequence

# All that runs here runs on the CPU.
os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import hlo
import jax
import numpy as np
import optax
import roofline
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from private_large import LARGE, Job
from scipy import stats

import optix_ops as ox

BATCHES_AN_EPOCH = 200
# Tuning needs a device. The rest saves time on machine code, which nothing here reads.
COMPILER_OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}
# A kernel belongs to the first part whose word is in the name of its source.
PARTS = {
    "noise": "draw",
    "rounding": "settled",
    "clipped sum": "add_to",
    "norms": "weighted_sums",
    "model and optimizer": "",
}


class Repeated:
    """A large data set that is all one example."""

    def __init__(self, job: Job, length: int) -> None:
        self._example, self._length = tuple(x[0] for x in job.data(1)), length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, _: int) -> tuple[np.ndarray, ...]:
        return self._example


def h100s(count: int) -> Mesh:
    description = pathlib.Path(__file__).with_name("h100.txtpb").read_text()
    found = topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology=f"1x1x{count}"
    )
    return Mesh(found.devices, "data", axis_types=(AxisType.Auto,))


def placed(tree: object, mesh: Mesh, *axes: str) -> object:
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def compiled(
    mesh: Mesh, job: Job, grad: Callable, tx: optax.GradientTransformation, batch: object
) -> list[hlo.Instruction]:
    def step(params: optax.Params, state: optax.OptState, batch: object) -> object:
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    params = jax.eval_shape(job.init)
    state = jax.eval_shape(tx.init, params)
    arguments = *placed((params, state), mesh), placed(batch, mesh, "data")
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments)
    return hlo.entry_of(lowered.compile(COMPILER_OPTIONS).as_text())


def plain_kernels(mesh: Mesh, job: Job, size: int) -> list[roofline.Kernel]:
    program = compiled(mesh, job, jax.grad(job.loss), optax.adamw(1e-3), job.data(size))
    return list(roofline.kernels(program, lambda loop: 0))


def private_kernels(mesh: Mesh, job: Job, size: int, examples: int) -> list[roofline.Kernel]:
    plan = ox.PrivacyPlan(
        num_examples=examples,
        batch_size=size,
        steps=1,
        noise_multiplier=1.0,
        clip_norm=1.0,
        delta=1e-5,
    )
    tx, grad = plan.optimizer(optax.adamw(1e-3), key=0), plan.clipped_grad(job.loss)
    [batch] = plan.load(Repeated(job, examples), tx.init(np.float32(0)), multiple_of=mesh.size)
    pieces = []

    def noting_its_pieces(params: optax.Params, batch: ox.Batch) -> optax.Updates:
        # A piece runs if the sample is larger than all pieces before it.
        starts = np.arange(0, len(batch.mask), grad.explain(params, batch).examples)
        pieces.append(stats.binom.sf(starts, examples, size / examples).sum())
        return grad(params, batch)

    def rounds(loop: hlo.Instruction) -> float:
        """The only other loop of unknown length is for examples in doubt, which are rare."""
        return 0 if "weighted_sums" in source_of(loop) else pieces[0]

    # The library chooses the shapes of a step by JAX's default device.
    with jax.default_device(mesh.devices[0]):
        program = compiled(mesh, job, noting_its_pieces, tx, batch)
    return list(roofline.kernels(program, rounds))


def source_of(instruction: hlo.Instruction) -> str:
    return instruction.attribute(r'op_name="([^"]*)"')


def milliseconds(kernels: Sequence[roofline.Kernel]) -> float:
    return 1e3 * sum(kernel.seconds for kernel in kernels)


def print_profile(kernels: Sequence[roofline.Kernel], top: int) -> None:
    parts, alike = collections.defaultdict(list), collections.defaultdict(list)
    for kernel in kernels:
        source, results = source_of(kernel.instruction), kernel.instruction.results
        parts[next(part for part, word in PARTS.items() if word in source)].append(kernel)
        shapes = " ".join(f"{x.dtype}{list(x.shape)}" for x in results[:2])
        alike[f"{shapes} {'/'.join(source.split('/')[-3:])}"].append(kernel)
    print("  " + ", ".join(f"{name} {milliseconds(x):.2f} ms" for name, x in parts.items()))
    for name, x in sorted(alike.items(), key=lambda item: -milliseconds(item[1]))[:top]:
        print(f"  {milliseconds(x):7.3f} ms in {len(x):3} kernels: {name}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=LARGE, default=list(LARGE))
    parser.add_argument("--devices", nargs="+", type=int, default=[1])
    parser.add_argument("--batch-size", type=int, help="for each device, in place of the model's")
    parser.add_argument("--no-padding", action="store_true", help="a batch is the whole data set")
    parser.add_argument("--top", type=int, help="profile the steps, with so many kinds of kernel")
    args = parser.parse_args()
    print(f"On paper, for H100s, with jax {jax.__version__}")
    for name in args.models:
        for mesh in map(h100s, args.devices):
            job = LARGE[name]
            size = (args.batch_size or job.shape[0]) * mesh.size
            examples = size if args.no_padding else size * BATCHES_AN_EPOCH
            steps = plain_kernels(mesh, job, size), private_kernels(mesh, job, size, examples)
            plain, private = map(milliseconds, steps)
            print(f"{name}, batch {size} on {mesh.size}: {plain:.2f} ms, {private / plain:.2f}x")
            if args.top:
                print_profile(steps[1], args.top)


if __name__ == "__main__":
    main()
