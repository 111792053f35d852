"""Which axes of a weight are its outputs, where a framework does not put them last."""

import re
import sys
from collections.abc import Iterator

import jax

from optix_ops._trees import PyTree
from optix_ops._weight_norm._reparameterize import is_pair

# Haiku names a module after its class, as `conv2_d_transpose_1`. Its `w` is (..., outputs, inputs).
_HAIKU_TRANSPOSED = re.compile(r"(.*/)?conv(\d|_n)_?d_transpose(_\d+)?")


def output_axes(params: PyTree) -> dict[jax.tree_util.KeyPath, tuple[int, ...] | None]:
    """By each leaf's path, the axes that keep a norm each. A bias of Equinox's has `None`."""
    paths = [path for path, _ in jax.tree.leaves_with_path(params, is_pair)]
    axes: dict[jax.tree_util.KeyPath, tuple[int, ...] | None] = {
        path: (-2,) if _is_haikus_transposed_kernel(path) else (-1,) for path in paths
    }
    return axes | dict(_in_equinox_layers(params))


def _is_haikus_transposed_kernel(path: jax.tree_util.KeyPath) -> bool:
    names = [str(getattr(key, "key", "")) for key in path[-2:]]
    return len(names) == 2 and names[1] == "w" and bool(_HAIKU_TRANSPOSED.fullmatch(names[0]))


def _in_equinox_layers(
    params: PyTree,
) -> Iterator[tuple[jax.tree_util.KeyPath, tuple[int, ...] | None]]:
    """A weight is (outputs, inputs, ...), after the axes along which `vmap` has stacked layers."""
    nn = sys.modules.get("equinox.nn")  # Whoever has such a layer has imported it.
    if nn is None:
        return
    kinds = nn.Linear | nn.Conv | nn.ConvTranspose | nn.GRUCell | nn.LSTMCell
    for start, layer in jax.tree.leaves_with_path(params, lambda x: isinstance(x, kinds)):
        if not isinstance(layer, kinds):
            continue
        rank = 2 + getattr(layer, "num_spatial_dims", 0)
        for path, leaf in jax.tree.leaves_with_path(layer, is_pair):
            if path[0].name.startswith("weight"):
                stacked = max(0, getattr(leaf, "ndim", 0) - rank)
                yield (*start, *path), tuple(range(stacked + 1))
            elif path[0].name.startswith("bias"):
                yield (*start, *path), None
