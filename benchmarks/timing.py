"""Times rivals in turn, so that a noisy machine slows them all alike."""

import os
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping

import jax


def time_in_turn(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int = 15,
    turn_seconds: float = 0.05,
    average: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """Each rival's seconds a call. A turn repeats the call for about `turn_seconds`."""
    for call in rivals.values():
        jax.block_until_ready(call())
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, call in rivals.items():
            calls, start = 0, time.perf_counter()
            while calls == 0 or time.perf_counter() - start < turn_seconds:
                jax.block_until_ready(call())
                calls += 1
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: average(seconds) for name, seconds in samples.items()}


def ratios_in_turn(rivals: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Each rival's time over the first's, as the median of many rounds of one call each.

    The calls of a round meet the same load, so this resolves a few percent where `time_in_turn`
    does not. Their order is shuffled, since a call's speed depends on what ran before it.
    """
    for call in rivals.values():
        jax.block_until_ready(call())
    names, shuffler = list(rivals), random.Random(0)
    rounds, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        rounds.append({})
        for name in shuffler.sample(names, len(names)):
            start = time.perf_counter()
            jax.block_until_ready(rivals[name]())
            rounds[-1][name] = time.perf_counter() - start
    return {name: statistics.median(x[name] / x[names[0]] for x in rounds) for name in names}


def hardware() -> str:
    """One line that says where the figures were taken."""
    return (
        f"{jax.devices()[0].device_kind} ({platform.machine()}, {os.cpu_count()} cores), "
        f"Python {platform.python_version()}, jax {jax.__version__}"
    )
