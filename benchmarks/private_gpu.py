"""All that a new accelerator needs: the tests of rounding, and a table of speeds for the manual.

    pip install ".[test,benchmarks]" "jax[cuda12]"
    python benchmarks/private_gpu.py

It is meant to take under 8 minutes, so the tests run while the steps compile, and a model that
is not ready in time is left out. Nothing else runs during the timing. All batches lie on the
device beforehand, and ours are padded Poisson samples. On a CPU the models are small.
"""

import argparse
import concurrent.futures
import importlib.util
import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable

# The tests and the steps share the device's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import optax
import private_step
from private_large import LARGE, SMALL, Job
from private_step import Step, compiled
from private_workloads import Workload
from timing import hardware

ROOT = pathlib.Path(__file__).parents[1]
ADAMW, ROUNDS, THEIR_MICROBATCH = optax.adamw(1e-4), 16, 8
# The rest of the 8 minutes is for timing.
COMPILING_SECONDS = 330


def start_tests(pattern: str) -> subprocess.Popen:
    """Those that hold on any device, and those for this platform's roundings."""
    platform = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
    chosen = f"({pattern}) and (the_bound_holds or {platform}) and not products_on"
    files = ["tests/clipping/test_bound.py", "tests/clipping/test_rounding.py"]
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", chosen]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def ours(work: Workload) -> Step:
    plan, data = private_step.sampling(work)

    def load(state: optax.OptState) -> list[private_step.Rows]:
        return list(map(jax.device_put, plan.load(data, state)[: ROUNDS + 1]))

    return compiled(work, plan.clipped_grad(work.loss), plan.optimizer(ADAMW), load)


def rivals() -> dict[str, Callable[[Workload], Step]]:
    found = {"plain": lambda work: compiled(work, jax.grad(work.loss), ADAMW), "optix_ops": ours}
    if importlib.util.find_spec("jax_privacy"):
        found["jax-privacy"] = lambda x: private_step.jax_privacy_at(x, THEIR_MICROBATCH, ADAMW)
    return found


def steps_of(job: Job) -> dict[str, Step]:
    work = Workload(job.loss, jax.jit(job.init)(), jax.device_put(job.data(job.shape[0])))
    return {name: make(work) for name, make in rivals().items()}


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def measured(name: str, job: Job, steps: dict[str, Step]) -> str:
    plain, *others = private_step.mean_seconds(steps, ROUNDS, 0).values()
    base, private = steps["plain"], steps["optix_ops"]
    return row(
        name,
        str(job.shape[0]),
        f"{1e3 * plain:.1f} ms",
        *(f"{seconds / plain:.2f}" for seconds in others),
        f"{private.megabytes / base.megabytes:.2f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=LARGE, default=list(LARGE))
    parser.add_argument("--tests", default="test", help="only the tests whose names hold this")
    args, start = parser.parse_args(), time.perf_counter()
    jobs = SMALL if jax.default_backend() == "cpu" else LARGE

    def in_time(name: str) -> dict[str, Step] | None:
        return steps_of(jobs[name]) if time.perf_counter() - start < COMPILING_SECONDS else None

    tests = start_tests(args.tests)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        ready = dict(zip(args.models, pool.map(in_time, args.models), strict=True))
    print(tests.communicate()[0])

    print(f"{hardware()}. A whole AdamW step over a plain one:\n")
    header = "Model", "Batch", "Plain step", *list(rivals())[1:], "Our temporary memory"
    print(row(*header) + "\n" + "|---" * len(header) + "|")
    for name, steps in ready.items():
        print(measured(name, jobs[name], steps) if steps else row(name, "No time"), flush=True)
    print(f"\nThat took {(time.perf_counter() - start) / 60:.1f} minutes.")
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
