"""Deep Gradient Compression."""

from optix_ops._compression._local_grad import local_grad, local_value_and_grad
from optix_ops._compression._optimizer import dgc_momentum, scale_by_dgc
from optix_ops._compression._state import DGCState, resize_dgc_state
from optix_ops._compression._traffic import DGCTraffic, dgc_traffic

__all__ = [
    "DGCState",
    "DGCTraffic",
    "dgc_momentum",
    "dgc_traffic",
    "local_grad",
    "local_value_and_grad",
    "resize_dgc_state",
    "scale_by_dgc",
]
