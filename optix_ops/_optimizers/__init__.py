"""Decayed Adagrad and heavy ball."""

from optix_ops._optimizers._decayed_adagrad import (
    ScaleByDecayedAdagradState,
    decayed_adagrad,
    scale_by_decayed_adagrad,
)
from optix_ops._optimizers._heavy_ball import heavy_ball

__all__ = [
    "ScaleByDecayedAdagradState",
    "decayed_adagrad",
    "heavy_ball",
    "scale_by_decayed_adagrad",
]
