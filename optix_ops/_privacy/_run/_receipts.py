"""Reads the loader's message from a gradient, if all its leaves are as one call made them."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import leaf_name
from optix_ops._clipped import Clipped, Readings, Receipt
from optix_ops._clipping._gauges import Gauges
from optix_ops._privacy._run._message import ROWS
from optix_ops._privacy._run._refusal import NAME, RefusedError
from optix_ops._privacy._sums import Leaves

# A float32 counts exactly up to 2^24. Beyond that, each chunk that is added rounds by 6e-8.
_ROUNDING = 1e-6


def receipts_of(leaves: Leaves) -> list[Receipt]:
    """Each leaf's receipt, unless types and shapes show that the gradient is not a batch's."""
    if not leaves:
        raise TypeError(f"{NAME}: the gradient has no leaves. Pass that of plan.clipped_grad.")
    receipts = [_receipt_of(f"{NAME}: gradient '{leaf_name(path)}'", x) for path, x in leaves]
    if len({receipt.leaf for receipt in receipts}) < len(receipts):
        raise RefusedError(
            f"{NAME}: the gradient holds a leaf twice, or leaves of several gradients, so one "
            "example can move it by more than the bound. Clip all parameters in one call."
        )
    return receipts


def read_message(receipts: list[Receipt]) -> tuple[jax.Array, jax.Array]:
    """The first leaf's message, and whether all receipts agree with it and with each other."""
    message, *other_messages = _distinct(x.message for x in receipts)
    origin, *other_origins = _distinct(x.origin for x in receipts)
    rows = message[ROWS].astype(np.float32)
    agreements = [
        *(jnp.all(other == message) for other in other_messages),
        *(other == origin for other in other_origins),
        *(abs(x - rows) <= _ROUNDING * rows for x in _distinct(x.rows for x in receipts)),
    ]
    return message.astype(np.uint32), functools.reduce(jnp.logical_and, agreements)


def readings_of(receipts: list[Receipt], gauges: Gauges) -> Readings:
    readings = receipts[0].readings
    if readings is None or readings.gauges != gauges:
        raise TypeError(
            f"{NAME}: the gradient was not made for this plan's metrics= and clip_quantile=. Take "
            "it from this plan's clipped_grad."
        )
    return readings


def _distinct(arrays: Iterable[jax.Array]) -> list[jax.Array]:
    """Within one `jax.jit` all leaves hold the very same array, and there is nothing to compare."""
    return [jnp.asarray(x) for x in {id(x): x for x in arrays}.values()]


def _receipt_of(subject: str, leaf: object) -> Receipt:
    if not isinstance(leaf, Clipped):
        raise TypeError(
            f"{subject} is a plain array, so it was not clipped for each example. Use "
            "plan.clipped_grad(loss) in place of jax.grad(loss), and put wrappers such as "
            "optax.MultiSteps and optax.flatten inside plan.optimizer."
        )
    if leaf.receipt is None:
        raise TypeError(
            f"{subject} has no receipt, because it is not of a Batch. Pass each batch of "
            "plan.load(data, state) whole to the clipped gradient, and not its data."
        )
    if not jnp.issubdtype(jnp.result_type(leaf.receipt.message), jnp.unsignedinteger):
        raise TypeError(
            f"{subject} was scaled, averaged or cast after clipping, which voids its bound. "
            "Add up chunks with jax.tree.map(jnp.add, a, b) and devices with jax.lax.psum, and "
            "put all other transformations inside plan.optimizer."
        )
    if np.ndim(leaf.receipt.rows):
        raise ValueError(f"{subject} is a stack of several sums. Add up chunks; do not stack them.")
    return leaf.receipt
