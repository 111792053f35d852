"""Runs the check of the loss by itself, which takes a fifth of the time of tracing a gradient."""

from unittest import mock

import jax.numpy as jnp
import optax
import pytest

import optix_ops as ox
from optix_ops._clipping import _models
from optix_ops._clipping._call import Call
from optix_ops._clipping._loss_check import _walk, check_loss


def load(data, people=None, **size):
    """The first `Batch` of a run on `data`."""
    plan = ox.PrivacyPlan(
        noise_multiplier=1.0, batch_size=6, steps=2, delta=1e-8, clip_norm=1.0, **size
    )
    state = plan.optimizer(optax.sgd(0.1), key=0).init(jnp.zeros(()))
    return plan.load(data, state, people=people)[0]


def check(loss, params, batch, *args, key=None, **kwargs):
    """Raises what the gradient would. A rule that fails, and a loss that does, are errors here."""
    call = Call.parse(
        "grad", loss, _models.split_model(params, None), batch, args, kwargs, None, key
    )
    call.trace(call.shared, call.examples, 17)
    with mock.patch.object(_walk, "_GIVES_UP", _walk.CannotTell):
        check_loss("grad", call, has_aux=False)


def assert_followed(each_loss, *args, **kwargs):
    """The mean passes, and not because the rows were lost: its root is refused."""
    check(lambda *a, **k: jnp.mean(each_loss(*a, **k)), *args, **kwargs)
    with pytest.raises(ValueError, match=r"(?s)mixes its examples.*goes on into sqrt at \S*losses"):
        check(lambda *a, **k: jnp.sqrt(jnp.mean(each_loss(*a, **k))), *args, **kwargs)
