"""Attention, recurrence and pooling over ragged and nested sequences, with no padding."""

from optix_ops.ragged._attention._attention import attention
from optix_ops.ragged._neighbours import positions, windows
from optix_ops.ragged._nested import scan_nested
from optix_ops.ragged._offsets import from_offsets
from optix_ops.ragged._pack import pack, unpack
from optix_ops.ragged._padded import from_padded, to_padded
from optix_ops.ragged._pool import expand, pool, softmax
from optix_ops.ragged._ragged import Ragged
from optix_ops.ragged._scan import scan
from optix_ops.ragged._together import concatenate, map

__all__ = [
    "Ragged",
    "attention",
    "concatenate",
    "expand",
    "from_offsets",
    "from_padded",
    "map",
    "pack",
    "pool",
    "positions",
    "scan",
    "scan_nested",
    "softmax",
    "to_padded",
    "unpack",
    "windows",
]
