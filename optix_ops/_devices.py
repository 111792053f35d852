"""What the device is fast at. This chooses among forms of a program that differ in rounding."""

from typing import NamedTuple

import jax


class Costs(NamedTuple):
    """Each is a time, as the multiply-adds of a large matrix product that would fill it.

    Attributes:
      entry: writing one entry of an operand to memory, and reading it back.
      product: starting a product and the few kernels around it, however small they are.
    """

    entry: int
    product: int


# Two cores do 45 billion multiply-adds a second. They took 1.4 ns for an entry and 10 us to start.
_CPU = Costs(entry=64, product=500_000)
# An H100 does 495 trillion in bfloat16 and moves 3.35 TB, so 4 bytes take 600. In TF32 the products
# are half as fast and the entries twice as large. Two launches take 4 us.
_ACCELERATOR = Costs(entry=600, product=2_000_000_000)
# The first part of its compute capability.
_AMPERE = 8


def is_accelerator() -> bool:
    """Whether JAX's default device is no CPU. Shapes are chosen before a program has its own."""
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen) != "cpu"


def costs() -> Costs:
    return _ACCELERATOR if is_accelerator() else _CPU


def has_tf32() -> bool:
    """Whether CUDA can be asked for TF32: from Ampere on, or where a program is only exported."""
    major = _cuda_generation()
    return major is None or major >= _AMPERE


def has_fused_attention() -> bool:
    """Whether the default device runs cuDNN's attention, which needs Ampere or later."""
    return is_accelerator() and (_cuda_generation() or 0) >= _AMPERE


def _cuda_generation() -> int | None:
    major = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")[0]
    return int(major) if major.isdigit() else None
