"""The private step over the plain one, for each family of `private_models.py`."""

import argparse
import statistics

import private_models
from private_step import ours, plain
from timing import hardware, time_in_turn


def measure(name: str, rounds: int) -> float:
    work = private_models.FAMILIES[name]()
    base, private = plain(work), ours(work)
    seconds = time_in_turn({"plain": base.run, "private": private.run}, rounds, 0.1)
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
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(hardware())
    print("The plain step's time, temporaries and compile time, and the private step's over each:")
    ratios = [measure(name, args.rounds) for name in args.families]
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
