"""How many examples of a padded sample to take at once, so that the step is fastest on average.

A sample of 64 on average is padded to 112 rows. Pieces of 16 compute 72 of them, and one piece of
80 nearly always does. But each piece reads all weights again, and adds to all sums. So the size is
chosen from what the example's matrix products cost for a row, and for a piece. A small model, or a
sample that fills its batch, gets no loop at all. Only shapes and the plan's numbers have a say.
"""

import math
import statistics
from typing import NamedTuple

from jax.extend import core

from optix_ops import _devices, _jaxpr

# Adding the sums over NVLink takes about four times as long as a piece's other passes over them.
_EXCHANGE = 4
# Pieces are fitted to samples this many standard deviations above the mean. One in 700 is larger.
_DEVIATIONS = 0, 1, 2, 3
# The sizes that are tried cut a sample into up to so many pieces. More could save under 2%.
_MOST_PIECES = 32


class _Cost(NamedTuple):
    """In the unit of `_devices.Costs`."""

    row: float
    piece: float


def fastest_size(gradient: core.Jaxpr, rows: int, real_share: float, shards: int) -> int:
    """For a batch of `rows` on so many devices, from the program of one example's `gradient`."""
    mean, length = real_share * rows, rows // shards
    if not 0 < mean < rows:
        return rows
    cost, sample = _cost_of(gradient), statistics.NormalDist(mean, math.sqrt(mean))
    exchange = _EXCHANGE * cost.piece * (shards > 1)

    def time(width: int) -> float:
        if width == length:
            return length * cost.row + exchange
        # A piece runs if the sample is larger than all before it.
        pieces = sum(1 - sample.cdf(start + 0.5) for start in range(0, rows, width * shards))
        return pieces * (width * cost.row + cost.piece + exchange)

    ends = [mean + k * sample.stdev for k in _DEVIATIONS]
    cuts = {math.ceil(end / n / shards) for end in ends for n in range(1, _MOST_PIECES + 1)}
    return shards * min([length, *sorted(x for x in cuts if x < length)], key=time)


def _cost_of(program: core.Jaxpr) -> _Cost:
    """Of a product's three arrays, the largest is taken to be a weight or its gradient."""
    costs, row, piece = _devices.costs(), 0.0, 0.0
    for eqn in program.eqns:
        if multiply_adds := _multiply_adds(eqn):
            *activations, weight = sorted(math.prod(x) for x in _shapes(eqn))
            row += multiply_adds + costs.entry * sum(activations)
            piece += costs.product + costs.entry * weight
        times = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        for inner in map(_cost_of, _jaxpr.inner_programs(eqn)):
            row, piece = row + times * inner.row, piece + times * inner.piece
    return _Cost(row, piece)


def _multiply_adds(eqn: core.JaxprEqn) -> int:
    name, params = eqn.primitive.name, eqn.params
    if name not in ("dot_general", "ragged_dot_general", "conv_general_dilated"):
        return 0
    left, right, result = _shapes(eqn)
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        return math.prod(result) * math.prod(left[i] for i in summed)
    if name == "ragged_dot_general":  # Each row meets one expert, in all three directions.
        return math.prod(left) * result[-1]
    outputs = right[params["dimension_numbers"].rhs_spec[0]]
    return math.prod(result) * math.prod(right) // max(outputs, 1)


def _shapes(product: core.JaxprEqn) -> list[tuple[int, ...]]:
    return [getattr(x.aval, "shape", ()) for x in (*product.invars[:2], product.outvars[0])]
