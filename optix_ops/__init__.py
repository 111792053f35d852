"""Optax gradient transformations from PaddlePaddle."""

from optix_ops._clipped import Clipped  # noqa: F401
from optix_ops._compression import *  # noqa: F403
from optix_ops._optimizers import *  # noqa: F403
from optix_ops._privacy import *  # noqa: F403
from optix_ops._weight_norm import *  # noqa: F403
from optix_ops import ragged  # noqa: F401
