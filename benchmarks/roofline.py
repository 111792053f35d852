"""What each kernel of a compiled program would take on an H100, on paper.

A kernel takes as long as its slowest resource: memory, tensor cores, other arithmetic, the links
between devices, or its launch. Kernels do not overlap. Left out are the L2 cache, autotuning,
products too small to fill the device, and waits for the host.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hlo import Instruction

# From NVIDIA's data sheet for the H100 SXM, each for one second. A multiply-add is two operations.
MEMORY_BYTES, LINK_BYTES = 3.35e12, 450e9
PRODUCT_OPERATIONS = {"half": 989e12, "tf32": 495e12, "float32": 67e12}
OTHER_OPERATIONS = PRODUCT_OPERATIONS["float32"] / 2
LAUNCH_SECONDS = 2e-6

_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_NO_ARITHMETIC = _NO_KERNEL | {"broadcast", "concatenate", "copy", "iota", "pad", "reshape"}
_NO_ARITHMETIC |= {"slice", "transpose", "dynamic-update-slice", "scatter"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
# These change their first operand in place, by the operand at this position.
_IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}
# How often each collective sends its largest array, in a ring of many devices.
_ROUNDS = {"all-reduce": 2, "all-gather": 1, "reduce-scatter": 1, "all-to-all": 1}

# How often a loop of unknown length runs.
Rounds = Callable[[Instruction], float]


class Kernel(NamedTuple):
    instruction: Instruction
    seconds: float


def kernels(computation: Sequence[Instruction], rounds: Rounds) -> Iterator[Kernel]:
    """A kernel in a loop has the time of all its rounds. A branch counts as its slowest side."""
    for x in computation:
        if x.opcode == "while":
            count = float(x.attribute(r'"known_trip_count":\{"n":"(\d+)"') or rounds(x))
            body = kernels(x.called("body"), rounds) if count else ()
            yield from (Kernel(inner, count * seconds) for inner, seconds in body)
        elif x.opcode in ("conditional", "call", "async-start"):
            sides = [list(kernels(side, rounds)) for side in x.calls.values()]
            yield from max(sides, key=lambda side: sum(kernel.seconds for kernel in side))
        elif x.opcode not in _NO_KERNEL and not x.opcode.endswith("-done"):
            yield Kernel(x, _seconds(x))


def _seconds(kernel: Instruction) -> float:
    if sent := _ROUNDS.get(kernel.opcode.removesuffix("-start")):
        given = sum(x.bytes for x in kernel.operands)
        # The start of a collective lists its operands among its results.
        largest = max(given, kernel.bytes - given * kernel.opcode.endswith("-start"))
        return sent * largest / LINK_BYTES + LAUNCH_SECONDS
    steps = list(_steps(kernel))
    return max(
        _bytes_moved(kernel) / MEMORY_BYTES,
        sum(map(_product_seconds, steps)),
        sum(map(_other_operations, steps)) / OTHER_OPERATIONS,
        LAUNCH_SECONDS,
    )


def _steps(x: Instruction) -> Iterator[Instruction]:
    if not x.opcode.startswith("fusion"):
        yield x
        return
    for inner in x.called("calls"):
        yield from _steps(inner)


def _bytes_moved(kernel: Instruction) -> float:
    if kernel.opcode.startswith("fusion"):
        body = kernel.called("calls")
        return _written(body[-1]) + sum(_read(x) for x in body if x.opcode == "parameter")
    is_library = re.search("__cublas|__cudnn", kernel.attributes)
    # A library's further results are its workspace.
    written = kernel.results[0].bytes if is_library else kernel.bytes
    return written + sum(x.bytes for x in kernel.operands)


def _written(result: Instruction) -> float:
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_written, result.operands))
    if result.opcode in _IN_PLACE:
        return result.operands[_IN_PLACE[result.opcode]].bytes
    return result.bytes


def _read(x: Instruction) -> float:
    def by(user: Instruction) -> float:
        if user.opcode == "bitcast":
            return _read(user)
        if user.operands[0] is not x:
            return x.bytes
        if user.opcode in _IN_PLACE:
            return 0
        return user.bytes if user.opcode in _READS_A_PART else x.bytes

    return min(sum(map(by, x.users)), x.bytes) if x.users else x.bytes


def _product_seconds(x: Instruction) -> float:
    if not (multiply_adds := _multiply_adds(x)):
        return 0
    kind = "float32" if "highest" in x.attributes.lower() else "tf32"
    kind = "half" if x.operands[0].results[0].dtype in ("bf16", "f16") else kind
    return 2 * multiply_adds / PRODUCT_OPERATIONS[kind]


def _multiply_adds(x: Instruction) -> float:
    if x.opcode == "dot" or "__cublas" in x.attributes:
        summed = re.findall(r"\d+", x.attribute(r'lhs_contracting_dim\w+"?[=:].([\d,"]*)'))
        left = x.operands[0].results[0].shape
        return x.results[0].size * math.prod(left[int(i)] for i in summed)
    if x.opcode == "convolution" or "__cudnn$conv" in x.attributes:
        first, second, result = (y.results[0] for y in (*x.operands[:2], x))
        direction = x.attribute(r"\$convBackward(Filter|Input)")
        outputs = {"": result, "Filter": second, "Input": first}[direction]
        weights = result if direction == "Filter" else second
        features = weights.shape[x.attribute(r"dim_labels=\w+_(\w+)->").index("o")]
        return outputs.size * weights.size / features
    return 0


def _other_operations(x: Instruction) -> int:
    if x.opcode in _NO_ARITHMETIC or _multiply_adds(x) or not x.results:
        return 0
    return (x.operands[0] if x.opcode == "reduce" else x).results[0].size
