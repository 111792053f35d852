"""Weight normalization."""

from optix_ops._weight_norm._data_init import init_weight_norm
from optix_ops._weight_norm._reparameterize import WeightNormed, weight_norm
from optix_ops._weight_norm._split import merge_weight_norm, split_weight_norm

__all__ = [
    "WeightNormed",
    "init_weight_norm",
    "merge_weight_norm",
    "split_weight_norm",
    "weight_norm",
]
