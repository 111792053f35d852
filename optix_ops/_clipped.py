"""The mark that a sum of clipped gradients carries."""

import dataclasses

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Clipped:
    """One leaf of a sum of per-example gradients that were each clipped."""

    value: jax.Array
    bound: float = dataclasses.field(metadata={"static": True})
