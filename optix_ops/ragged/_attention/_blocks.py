"""Attention with each segment padded to a block, for segments that are about equally long."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._devices import has_fused_attention
from optix_ops._documents import Array, merge_first_axes
from optix_ops._dtypes import wide_dtype
from optix_ops._varying import vary_with
from optix_ops.ragged._rows import owners, places_in, take_rows


class Layout(NamedTuple):
    queries: int  # The rows of a block.
    keys: int
    is_fused: bool  # Whether cuDNN does the work.


def can_fuse(q: jax.Array, k: jax.Array, v: jax.Array) -> bool:
    """Whether cuDNN takes these. The conditions are those of the oldest GPU that it serves."""
    width = q.shape[2]
    fits = q.dtype.itemsize == 2 and width == v.shape[2] and width <= 128 and width % 8 == 0
    return fits and has_fused_attention()


@functools.partial(jax.jit, static_argnames=("layout", "causal"))
def attend_in_blocks(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    q_edges: Array,
    k_edges: Array,
    layout: Layout,
    causal: bool,
) -> jax.Array:
    """The result for each row of `q`, which is already scaled."""
    q, k, v, q_edges, k_edges = vary_with((q, k, v, q_edges, k_edges))
    q_lengths, k_lengths = jnp.diff(q_edges), jnp.diff(k_edges)
    for_q = _between(q_edges, len(q), layout.queries)
    for_k = _between(k_edges, len(k), layout.keys)
    q, k, v = [
        _moved(x, *gathers).reshape(len(q_lengths), -1, *x.shape[1:])
        for x, gathers in ((q, for_q), (k, for_k), (v, for_k))
    ]
    # A segment with no key gets one of zeros, whose value is the zeros that it should give.
    q_lengths, k_lengths = jnp.maximum(q_lengths, 1), jnp.maximum(k_lengths, 1)
    if layout.is_fused:
        result = _fused(q, k, v, q_lengths, k_lengths, causal)
    else:
        result = _plain(q, k, v, k_lengths, causal)
    return _moved(merge_first_axes(result), *reversed(for_q))


class _Gather(NamedTuple):
    """For each row of one layout: the row of the other that it is, if it is real."""

    source: Array
    is_real: Array


def _between(edges: Array, rows: int, length: int) -> tuple[_Gather, _Gather]:
    """Into blocks of that length, end to end, and back."""
    source = edges[:-1, None] + jnp.arange(length, dtype=np.int32)[None]
    segment = owners(edges, rows)
    place = places_in(edges, segment)
    back = _Gather(segment * length + place, segment < len(edges) - 1)
    return _Gather(source.ravel(), (source < edges[1:, None]).ravel()), back


@jax.custom_vjp
def _moved(x: jax.Array, there: _Gather, back: _Gather) -> jax.Array:
    """Its gradient is the gather `back`. JAX's would be a scatter, which is much slower."""
    return take_rows(x, *there)


_moved.defvjp(
    lambda x, there, back: (_moved(x, there, back), (back, there)),
    lambda gathers, cotangent: (_moved(cotangent, *gathers), None, None),
)


def _plain(
    q: jax.Array, k: jax.Array, v: jax.Array, k_lengths: jax.Array, causal: bool
) -> jax.Array:
    """`jax.nn.dot_product_attention` would need one width, and cut float64 scores to float32."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=wide_dtype(q.dtype))
    place = jnp.arange(k.shape[1], dtype=np.int32)[None, None, None]
    is_seen = place < k_lengths[:, None, None, None]
    if causal:
        is_seen &= place <= jnp.arange(q.shape[1], dtype=np.int32)[None, None, :, None]
    weights = jax.nn.softmax(jnp.where(is_seen, scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def _fused(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    q_lengths: jax.Array,
    k_lengths: jax.Array,
    causal: bool,
) -> jax.Array:
    # On jax 0.10, `vmap` must map all of cuDNN's operands or none. So each reads a flag that is
    # always true, and is made from all of them.
    operands = q, k, v, q_lengths, k_lengths
    flag = jnp.stack([x.ravel()[0] == 0 for x in operands]).any()
    q, k, v, q_lengths, k_lengths = (jnp.where(flag | ~flag, x, 0) for x in operands)
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        scale=1.0,
        is_causal=causal,
        query_seq_lengths=q_lengths,
        key_value_seq_lengths=k_lengths,
        implementation="cudnn",
    )
