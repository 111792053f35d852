"""The compact message of a round: a place and a sign for each entry, and a scale for each chunk.

A leaf is cut into chunks of consecutive entries, and each chunk sends its own largest. So a place
needs few bits, and no leaf is searched as a whole. All entries of a chunk are sent as their sign
times their mean magnitude, which is the scale that leaves the least squared error.

At a sparsity of 0.95, a chunk of 256 sends 13 entries of 8 + 1 bits and a bfloat16 scale. That is
133 bits, where float32 takes 8,192.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from optix_ops._compression._layout import Layout
from optix_ops._compression._selection import largest_in_rows
from optix_ops._compression._shards import on_buffers
from optix_ops._compression._whole import all_reduce_bytes
from optix_ops._compression._workers import Workers

# A place in the shortest chunk is one byte. The longest is a quarter of the default `min_size`,
# which limits the padding. The first that sends 8 entries is used, so that rounding their number
# changes the share that is sent by a sixteenth at most.
_CHUNK_LENGTHS = (256, 512, 1024, 2048, 4096)
_ENOUGH_ENTRIES = 8
# Entries share a magnitude only if they are within this ratio of the chunk's largest. Else one huge
# change would throw its neighbours far. Ordinary entries that are sent are within 2 or 3.
_WIDEST_RATIO = 64
_SCALE = np.dtype(jnp.bfloat16)  # It has the range of float32.


@dataclasses.dataclass(frozen=True)
class Message:
    """The format in which leaves of one layout are sent. A row of the layout is a chunk."""

    layout: Layout
    density: float

    @classmethod
    def for_shapes(
        cls, function: str, shapes: Sequence[tuple[int, ...]], sparsity: float, shards: int
    ) -> "Message":
        density = 1 - sparsity
        long_enough = (n for n in _CHUNK_LENGTHS if n * density >= _ENOUGH_ENTRIES)
        layout = Layout(tuple(shapes), shards, next(long_enough, _CHUNK_LENGTHS[-1]))
        if layout.size >= 2**31:
            raise ValueError(
                f"{function}: got {layout.size:,} entries to compress on one device, but indices "
                "have 32 bits. Shard the parameters over a second axis of the mesh."
            )
        return cls(layout, density)

    def entries_sent(self, length: int) -> int:
        """How many a chunk of this length sends."""
        return max(1, round(length * self.density))

    @property
    def _code_bits(self) -> int:
        """The bits of a place, and one for the sign."""
        return self.layout.row.bit_length()

    @property
    def size(self) -> int:
        """The bytes of one shard's message."""
        chunks = self.layout.size // self.layout.row
        bits = chunks * self.entries_sent(self.layout.row) * self._code_bits
        return chunks * _SCALE.itemsize + -(-bits // 8)

    def bytes_sent(self, dtype: DTypeLike, workers: int) -> int:
        """What each worker sends: its message to every other, or its part in an all-reduce."""
        dense = all_reduce_bytes(self.layout.size * np.dtype(dtype).itemsize, workers)
        return self.layout.shards * min((workers - 1) * self.size, dense)

    def is_gathered(self, dtype: DTypeLike, workers: int) -> bool:
        """Whether messages are sent. Among many workers, an all-reduce takes fewer bytes."""
        return self.bytes_sent(dtype, workers) == self.layout.shards * (workers - 1) * self.size

    def encode(self, buffer: jax.Array, shard: jax.Array | int) -> jax.Array:
        """The bytes of all chunks' scales, and then the packed bits of their entries' codes.

        A code is twice the place, plus 1 for a negative entry. To send 2 of `[1, -5, 0, 3]` takes
        the scale 4 and the codes 3 and 6, which `decode` reads as `[0, -4, 0, 4]`.
        """
        chunks = buffer.reshape(-1, self.layout.row)
        width = self.entries_sent(self.layout.row)
        # Where a chunk has too few entries that are worth sending, a place is repeated.
        sizes = jnp.abs(chunks)
        is_worth = sizes > sizes.max(axis=1, keepdims=True) / _WIDEST_RATIO
        k = jnp.minimum(self._quota(shard), is_worth.sum(axis=1)).astype(jnp.int32)
        places = largest_in_rows(chunks, k, width)
        values = jnp.take_along_axis(chunks, places, axis=1)

        # Divided before they are added, so that the sum cannot overflow.
        shares = jnp.abs(values) / jnp.maximum(k, 1)[:, None].astype(values.dtype)
        scales = jnp.where(jnp.arange(width)[None] < k[:, None], shares, 0).sum(axis=1)
        scales = jnp.minimum(scales, float(jnp.finfo(_SCALE).max)).astype(_SCALE)
        scale_bytes = lax.bitcast_convert_type(scales, jnp.uint8).ravel()

        codes = 2 * places + (values < 0).astype(jnp.int32)
        bits = codes.reshape(-1, 1) >> jnp.arange(self._code_bits, dtype=jnp.int32)[None] & 1
        return jnp.concatenate([scale_bytes, jnp.packbits(bits.astype(jnp.uint8))])

    def decode(self, message: jax.Array, dtype: DTypeLike) -> jax.Array:
        """A buffer with what was sent, and zeros elsewhere."""
        chunks = self.layout.size // self.layout.row
        scale_bytes, code_bytes = jnp.split(message, [chunks * _SCALE.itemsize])
        scales = lax.bitcast_convert_type(scale_bytes.reshape(chunks, -1), _SCALE).astype(dtype)
        shape = chunks, self.entries_sent(self.layout.row), self._code_bits
        bits = jnp.unpackbits(code_bytes)[: np.prod(shape)].reshape(shape).astype(jnp.int32)
        codes = (bits << jnp.arange(shape[2], dtype=jnp.int32)[None, None]).sum(2, jnp.int32)
        values = jnp.where(codes % 2 == 1, -scales[:, None], scales[:, None])
        zeros = jnp.zeros((chunks, self.layout.row), dtype)
        # Set, and not added: a repeated place counts once.
        return zeros.at[jnp.arange(chunks)[:, None], codes // 2].set(values).ravel()

    def _quota(self, shard: jax.Array | int) -> jax.Array:
        """How many entries each chunk may send. The last of a leaf is shorter, and sends fewer.

        At a sparsity of 0.95, a leaf of 600 entries has chunks of 256, 256 and 88, which send 13,
        13 and 4. On two shards, the second holds the chunk of 88 and one of zeros.
        """
        layout = self.layout
        leaf, rows = jnp.asarray(layout.leaf_of_row), jnp.asarray(layout.rows)
        full_chunks, rest = np.divmod(layout.sizes, layout.row)
        number_in_piece = jnp.arange(len(leaf)) - (jnp.cumsum(rows) - rows)[leaf]
        is_full = shard * rows[leaf] + number_in_piece < jnp.asarray(full_chunks)[leaf]
        of_last = jnp.array([self.entries_sent(int(length)) for length in rest])
        return jnp.where(is_full, self.entries_sent(layout.row), of_last[leaf])


def exchange_compactly(
    workers: Workers, message: Message, leaves: Sequence[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Within `Workers.map`: the sum of what all sent of `leaves`, and what this one held back."""
    if not leaves:
        return [], []

    def program(buffer: jax.Array, _: None) -> tuple[tuple[jax.Array, jax.Array], None]:
        decode = functools.partial(message.decode, dtype=buffer.dtype)
        shard = lax.axis_index(workers.fast_axes) if workers.fast_axes else 0
        own = message.encode(lax.stop_gradient(buffer), shard)
        sent = decode(own)
        if message.is_gathered(buffer.dtype, workers.count):
            # Added in the same order on all workers, so that their sums agree in every bit.
            zeros = jnp.zeros(buffer.shape, buffer.dtype)
            total, _ = lax.scan(lambda t, m: (t + decode(m), None), zeros, workers.gather(own))
        else:
            total = workers.sum(sent)
        return (total, buffer - sent), None

    (totals, held_back), _ = on_buffers(workers, message.layout, program, leaves)
    return totals, held_back
