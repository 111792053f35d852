"""Differentially private training."""

from optix_ops._privacy._clipped_grad import clipped_grad, clipped_value_and_grad
from optix_ops._privacy._optimizers import dpadam, dpsgd
from optix_ops._privacy._plan import PrivacyPlan
from optix_ops._privacy._privatize import PrivatizeState, privatize

__all__ = [
    "PrivacyPlan",
    "PrivatizeState",
    "clipped_grad",
    "clipped_value_and_grad",
    "dpadam",
    "dpsgd",
    "privatize",
]
