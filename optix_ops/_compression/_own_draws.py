"""Gives each worker and microbatch random numbers of its own, wherever their keys come from.

Their numbers are folded into every key among the arguments, and into any other key whose draw
grows with the batch, as `_draws/_own.py` explains.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._documents import count_examples, slice_examples
from optix_ops._draws._own import (
    OwnDraws,
    folded,
    is_typed_key,
    may_be_raw_key,
    repeated,
    used_as_keys,
)
from optix_ops._trees import PyTree, is_array, take


def with_own_draws(
    function: str,
    evaluate: Callable[[PyTree, jax.Array | None, PyTree], PyTree],
    examples: PyTree,
    key: jax.Array | None,
    arguments: PyTree,
    identity: Sequence[jax.Array | int],
) -> PyTree:
    """`evaluate(examples, key, arguments)`. `key` is this worker's or microbatch's own already."""
    keys, fill = take(arguments, lambda x: is_array(x) and (is_typed_key(x) or may_be_raw_key(x)))
    keys = jax.tree.leaves(keys)

    def run(inputs: PyTree, rows: int) -> PyTree:
        keys, key, examples = inputs
        return evaluate(
            examples if rows == 1 else _resized(function, examples, rows), key, fill(keys)
        )

    traced = OwnDraws.find(function, run, (keys, key, examples), refuses=False)
    words = jnp.stack([jnp.asarray(word).astype(np.uint32) for word in identity])
    is_raw_key = used_as_keys(traced.program.jaxpr) if keys else []
    own_keys = [
        folded(x, words) if is_typed_key(x) or is_raw else x
        for x, is_raw in zip(keys, is_raw_key, strict=False)
    ]
    return traced((own_keys, key, examples), words)


def _resized(function: str, examples: PyTree, rows: int) -> PyTree:
    """A batch of another size: one example of several, or `rows` copies of the only one."""
    if count_examples(function, examples) > 1:
        return slice_examples(function, examples, 0, 1)
    return repeated(examples, rows)
