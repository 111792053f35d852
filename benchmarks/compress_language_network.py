"""Bytes and time of a step between two hosts, for each method of examples/compress_language.py.

It makes two network namespaces, so it needs Linux, root and iproute2.
"""

import pathlib
import sys

import compress_link as link
import numpy as np
from jax.sharding import Mesh
from timing import hardware

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import compress_language as example

STEPS_PER_TURN = 100  # A whole number of rounds for each method.
LINKS = ("uncapped", "100 Mbit/s")


def measure(mesh: Mesh) -> str:
    text, rng = example.load_text(None)[0], np.random.default_rng(0)
    batches = [example.draw(text, rng, mesh) for _ in range(STEPS_PER_TURN)]
    methods = {name: example.build(name, mesh, example.STEPS) for name in example.METHODS}
    turns = {
        name: link.turn_of(method.step, method.start(example.init(0)), batches)
        for name, method in methods.items()
    }
    counted = {name: link.bytes_of(turn) for name, turn in turns.items()}
    seconds = link.seconds_of(turns, LINKS, repeats=3)
    lines = [
        hardware(),
        "Bytes and ms are for one step. Speed is at 100 Mbit/s, against dense on an uncapped link.",
        "method        predicted    counted  fewer  ms uncapped  ms capped  speed",
    ]
    for name, method in methods.items():
        uncapped, capped = (1e3 * seconds[speed, name] / STEPS_PER_TURN for speed in LINKS)
        lines.append(
            f"{name:<13} {method.bytes_after(STEPS_PER_TURN) / STEPS_PER_TURN:>9,.0f} "
            f"{counted[name] / STEPS_PER_TURN:>10,.0f} {counted['dense'] / counted[name]:>5.0f}x "
            f"{uncapped:>12.1f} {capped:>10.1f} "
            f"{seconds[LINKS[0], 'dense'] / seconds[LINKS[1], name]:>6.0%}"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    link.on_two_hosts(measure, __doc__)
