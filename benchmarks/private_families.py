"""The private step over the plain one, for each family of `private_models.py`."""

import argparse
import statistics

import jax
import numpy as np
import private_models
from private_step import mean_seconds, ours, plain
from private_workloads import Workload
from timing import hardware

# Or a step of 256 texts would take a CPU a minute.
LONGEST_TEXT = 32


def resized(name: str, size: int) -> Workload:
    """The family's workload, with its rows repeated or cut to a batch of `size`."""
    work = private_models.FAMILIES[name]()
    batch = jax.tree.map(lambda x: np.resize(x, (size, *x.shape[1:])), work.batch)
    if name.startswith("llama"):
        batch = jax.tree.map(lambda x: x[:, :LONGEST_TEXT], batch)
    return work._replace(batch=jax.device_put(batch))


def measure(name: str, size: int, rounds: int) -> float:
    work = resized(name, size)
    base, private = plain(work), ours(work)
    seconds = mean_seconds({"plain": base, "private": private}, rounds, 0.3)
    ratio = seconds["private"] / seconds["plain"]
    print(
        f"{name:17} {1e3 * seconds['plain']:7.1f} ms {ratio:5.2f}x  "
        f"{base.megabytes:6.1f} MB {private.megabytes / base.megabytes:5.2f}x  "
        f"compiles in {base.compile_seconds:4.1f} s "
        f"{private.compile_seconds / base.compile_seconds:4.1f}x",
        flush=True,
    )
    return ratio


def main() -> None:
    families = list(private_models.FAMILIES)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=families, default=families)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(hardware())
    print("The plain step's time, temporaries and compile time, and the private step's over each:")
    ratios = [measure(name, args.batch_size, args.rounds) for name in args.families]
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
