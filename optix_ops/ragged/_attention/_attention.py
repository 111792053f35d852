"""The checks of `attention`, and the choice of its layout."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optix_ops._checks import check_flag, check_number
from optix_ops._devices import is_accelerator
from optix_ops._dtypes import wide_dtype, widen
from optix_ops._trees import is_array
from optix_ops.ragged._attention._blocks import Layout, attend_in_blocks, can_fuse
from optix_ops.ragged._attention._tiles import attend_in_tiles
from optix_ops.ragged._ragged import Ragged
from optix_ops.ragged._segments import Segments, fit_edges
from optix_ops.ragged._shards import together
from optix_ops.ragged._together import zipped

# A block keeps its scores for the gradient. Up to this many a row, they count as linear memory.
_LONGEST_BLOCK = 512
# Blocks may hold this many times the rows. Tiles waste about as much on their corners, and cuDNN
# skips a block's padding, which then costs only memory.
_MOST_PADDING, _MOST_PADDING_IF_FUSED = 1.25, 4


def attention(
    q: Ragged,
    k: Ragged,
    v: Ragged,
    *,
    causal: bool = False,
    scale: ArrayLike | None = None,
    level: int = -1,
) -> Ragged:
    """Dot-product attention in which segment `i` of `q` attends to segment `i` of `k` and `v`.

    For each segment and head, the result is `softmax(scale * q @ k.T) @ v`. The work follows the
    sum of the segments' squares, and the memory the number of rows. The softmax is in at least
    float32. A query whose segment has no key gives zeros.

    Guarantees:
        Padding, even NaN, touches neither values nor gradients, and no segment touches another's
        result.

    Args:
        q: Values of shape `(rows, heads, width)`.
        k: Values of the same width. They may have fewer heads, each for a group of those of `q`.
            Its lengths are its own, but those of the levels above `level` are as in `q`.
        v: The lengths and heads of `k`, and any width.
        causal: Whether row `i` of a segment sees only the keys up to `i` of its own.
        scale: By default `1/sqrt(width)`.
        level: The level whose segments attend within themselves; 0 is the outermost.

    Returns:
        A `Ragged` laid out as `q` is, with the width of `v`, and zeros as padding.

    Example:
        >>> import optix_ops as ox
        >>> v = ox.ragged.pack([[1.0, 3.0], [8.0]]).map(lambda x: x[:, None, None])
        >>> q = v.map(lambda x: 0 * x)
        >>> ox.ragged.attention(q, q, v, causal=True).values[:3, 0, 0].tolist()
        [1.0, 2.0, 8.0]

    References:
        Vaswani et al., Attention Is All You Need, NeurIPS 2017. Dao, FlashAttention-2, 2023.
    """
    check_flag("attention", "causal", causal)
    if scale is not None:
        check_number("attention", "scale", scale)
    # So that no padding reaches its gradient.
    if isinstance(scale, jax.Array) and isinstance(q, Ragged):
        q, scale = q.map(functools.partial(_scaled, scale=scale)), 1.0
    return together("attention", functools.partial(_attend, bool(causal), scale, level), (q, k, v))


def _scaled(x: jax.Array, scale: ArrayLike) -> jax.Array:
    return (widen(x) * scale).astype(jnp.result_type(x, float))


def _attend(
    causal: bool, scale: ArrayLike | None, level: int, q: Ragged, k: Ragged, v: Ragged
) -> Ragged:
    _check_shapes(q.values, k.values, v.values)
    both = zipped("attention", "k and v", k, v)
    queries, keys = Segments.of("attention", "q", q, level).beside(
        Segments.of("attention", "k", both, level), "q and k"
    )
    dtype = jnp.result_type(q.values, k.values, v.values, float)
    if not (len(queries) and queries.rows and keys.rows):
        return queries.per_row(jnp.zeros((*q.values.shape[:2], v.values.shape[2]), dtype))

    # A CPU has no faster product in 16 bits, and XLA lacks some of them there.
    working = dtype if is_accelerator() else wide_dtype(dtype)
    factor = q.values.shape[2] ** -0.5 if scale is None else scale
    scaled = _scaled(q.values.astype(working), factor)
    group = q.values.shape[1] // k.values.shape[1]
    arrays = scaled, *(jnp.repeat(x.astype(working), group, axis=1) for x in both.values)
    edges = queries.edges, fit_edges(keys.edges, len(queries))
    if layout := _blocks_for(queries, keys, can_fuse(*arrays)):
        result = attend_in_blocks(*arrays, *edges, layout, causal)
    else:
        result = attend_in_tiles(*arrays, *edges, causal)
    return queries.per_row(result.astype(dtype))


def _blocks_for(queries: Segments, keys: Segments, is_fusable: bool) -> Layout | None:
    """A block for each segment, if that takes little padding."""
    longest = max(1, queries.longest), max(1, keys.longest)
    padding = len(queries) * max(longest[0] / queries.rows, longest[1] / keys.rows)
    if is_fusable and padding <= _MOST_PADDING_IF_FUSED:
        return Layout(*longest, is_fused=True)
    if padding <= _MOST_PADDING and min(longest) <= _LONGEST_BLOCK:
        return Layout(*longest, is_fused=False)
    return None


def _check_shapes(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    for name, x in {"q": q, "k": k, "v": v}.items():
        if not is_array(x) or x.ndim != 3 or 0 in x.shape[1:] or x.dtype.kind == "c":
            found = f"{x.dtype}{list(x.shape)}" if is_array(x) else f"a {type(x).__name__}"
            raise TypeError(
                f"attention: the values of {name} must be one real array of shape (rows, heads, "
                f"width), got {found}. For one head, use {name}.map(lambda x: x[:, None])."
            )
    if q.shape[2] != k.shape[2] or k.shape[1] != v.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"attention: as (heads, width), q has {q.shape[1:]}, k {k.shape[1:]} and v "
            f"{v.shape[1:]}. q and k need one width, and k and v one number of heads, which "
            "divides that of q."
        )
