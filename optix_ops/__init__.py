"""Private training, gradient compression and more from PaddlePaddle, for JAX and Optax."""

import importlib
from types import ModuleType

from optix_ops import ragged
from optix_ops._clipped import Clipped
from optix_ops._clipping._batch import Batch
from optix_ops._clipping._clipped_grad import ClippedGrad, clipped_grad, clipped_value_and_grad
from optix_ops._clipping._diagnose import Diagnosis
from optix_ops._clipping._explain import Explanation
from optix_ops._clipping._private import Private, reveal
from optix_ops._compression._copies import LocalStepsState, replicate
from optix_ops._compression._dgc._optimizer import dgc_momentum, scale_by_dgc
from optix_ops._compression._dgc._states import resize_dgc_state
from optix_ops._compression._dgc._traffic import DGCTraffic, dgc_traffic
from optix_ops._compression._local._model import shared_params
from optix_ops._compression._local._optimizer import local_steps
from optix_ops._compression._local._resize import resize_local_steps_state
from optix_ops._compression._local._traffic import LocalStepsTraffic, local_steps_traffic
from optix_ops._compression._local_grad import local_grad, local_value_and_grad
from optix_ops._compression._per_worker import per_worker
from optix_ops._compression._state import DGCState
from optix_ops._compression._survivor import survivor
from optix_ops._migrate import migrate
from optix_ops._optimizers._decayed_adagrad import (
    ScaleByDecayedAdagradState,
    decayed_adagrad,
    scale_by_decayed_adagrad,
)
from optix_ops._optimizers._heavy_ball import heavy_ball
from optix_ops._optimizers._lazy import LazyState
from optix_ops._optimizers._rows import Rows
from optix_ops._optimizers._sparse_grad import sparse_grad, sparse_value_and_grad
from optix_ops._privacy._audit import audit
from optix_ops._privacy._audit_one_run import audit_one_run
from optix_ops._privacy._budget._budget import Budget
from optix_ops._privacy._budget._mean import NoisyMean
from optix_ops._privacy._budget._statement import Statement
from optix_ops._privacy._plan import PrivacyPlan
from optix_ops._privacy._run._refusal import RefusedError
from optix_ops._privacy._transforms import PrivatizeState, dpadam, dpsgd, privatize
from optix_ops._weight_norm._data_init import init_weight_norm
from optix_ops._weight_norm._reparameterize import WeightNormed, weight_norm
from optix_ops._weight_norm._split import merge_weight_norm, split_weight_norm

__version__ = "0.3.0"

__all__ = [
    "Batch",
    "Budget",
    "Clipped",
    "ClippedGrad",
    "DGCState",
    "DGCTraffic",
    "Diagnosis",
    "Explanation",
    "LazyState",
    "LocalStepsState",
    "LocalStepsTraffic",
    "NoisyMean",
    "PrivacyPlan",
    "Private",
    "PrivatizeState",
    "RefusedError",
    "Rows",
    "ScaleByDecayedAdagradState",
    "Statement",
    "WeightNormed",
    "audit",
    "audit_one_run",
    "clipped_grad",
    "clipped_value_and_grad",
    "decayed_adagrad",
    "dgc_momentum",
    "dgc_traffic",
    "dpadam",
    "dpsgd",
    "heavy_ball",
    "init_weight_norm",
    "local_grad",
    "local_steps",
    "local_steps_traffic",
    "local_value_and_grad",
    "merge_weight_norm",
    "migrate",
    "per_worker",
    "privatize",
    "ragged",
    "replicate",
    "resize_dgc_state",
    "resize_local_steps_state",
    "reveal",
    "scale_by_decayed_adagrad",
    "scale_by_dgc",
    "shared_params",
    "sparse_grad",
    "sparse_value_and_grad",
    "split_weight_norm",
    "survivor",
    "weight_norm",
]


def __getattr__(name: str) -> ModuleType:
    """`optix_ops.keras` imports Keras, so it is loaded only when it is asked for."""
    if name == "keras":
        return importlib.import_module("optix_ops.keras")
    raise AttributeError(f"module 'optix_ops' has no attribute {name!r}")
