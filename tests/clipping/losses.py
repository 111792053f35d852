"""Runs the check of the loss by itself, which takes a fifth of the time of tracing a gradient."""

from unittest import mock

import jax.numpy as jnp
import pytest

from optix_ops._clipping import _models
from optix_ops._clipping._call import Call
from optix_ops._clipping._loss_check import _walk, check_loss


def check(loss, params, batch, *args, key=None, **kwargs):
    """Raises what the gradient would. A rule that fails, and a loss that does, are errors here."""
    call = Call.parse("grad", loss, _models.split_model(params), batch, args, kwargs, None, key)
    call.trace(call.shared, call.examples, 17)
    with mock.patch.object(_walk, "_GIVES_UP", _walk.CannotTell):
        check_loss("grad", call, has_aux=False)


def assert_followed(each_loss, *args, **kwargs):
    """The mean passes, and not because the rows were lost: its root is refused."""
    check(lambda *a, **k: jnp.mean(each_loss(*a, **k)), *args, **kwargs)
    with pytest.raises(ValueError, match=r"(?s)mixes its examples.*goes on into sqrt at \S*losses"):
        check(lambda *a, **k: jnp.sqrt(jnp.mean(each_loss(*a, **k))), *args, **kwargs)
