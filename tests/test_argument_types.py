"""A flag or a function of the wrong type is refused by name, in every public function."""

import jax
import numpy as np
import pytest

import optix_ops as ox

W = np.ones((4, 4), np.float32)
XS = ox.ragged.pack([[[1.0, 2.0]], [[3.0]]])


def loss(w, x):
    return (x @ w).sum()


def cell(carry, x):
    return carry, x


def decayed(**mask):
    tx = ox.scale_by_dgc(weight_decay=0.1, **mask)
    return jax.eval_shape(tx.update, W, tx.init(W), W)


def load(retry):
    plan = ox.PrivacyPlan(
        num_examples=4, batch_size=4, clip_norm=1, delta=1e-5, noise_multiplier=9, steps=1
    )
    return plan.load(W, plan.optimizer(ox.heavy_ball(1, 0)).init(W), retry=retry)


CLIPPING = "loss_fn has_aux automatic check_loss"
# Each function, with right arguments and then the names of those to get wrong.
CALLS = [
    (ox.clipped_grad, {"loss_fn": loss, "clip_norm": 1}, CLIPPING),
    (ox.clipped_value_and_grad, {"loss_fn": loss, "clip_norm": 1}, CLIPPING),
    (ox.clipped_grad(loss, 1), {"params": W, "batch": W}, "key"),
    (
        ox.dpsgd,
        {"learning_rate": 1, "clip_norm": 1, "noise_multiplier": 1, "batch_size": 1},
        "nesterov",
    ),
    (load, {}, "retry"),
    (ox.dgc_momentum, {"learning_rate": 1}, "nesterov"),
    (ox.scale_by_dgc, {}, "nesterov"),
    (decayed, {}, "weight_decay_mask"),
    (ox.local_grad, {"loss_fn": loss, "workers": 2}, "loss_fn has_aux replicas microbatch_size"),
    (ox.local_steps, {"inner": ox.heavy_ball(1, 0), "workers": 2, "every": 2}, "inner outer every"),
    (ox.local_value_and_grad, {"loss_fn": loss, "workers": 2}, "loss_fn has_aux"),
    (lambda apply_fn: ox.init_weight_norm(apply_fn, ox.WeightNormed(W, W[:1])), {}, "apply_fn"),
    (ox.ragged.scan, {"cell": cell, "init": 0.0, "xs": XS}, "cell reverse init_per_segment"),
    (
        ox.ragged.scan_nested,
        {"outer": cell, "inner": cell, "init": 0.0, "xs": XS},
        "outer inner start reverse init_per_segment",
    ),
]


@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [(f, arguments, name) for f, arguments, names in CALLS for name in names.split()],
)
def test_the_wrong_type_is_refused(function, arguments, name):
    for wrong in "no", 0.5, np.ones(2):
        with pytest.raises(TypeError, match=f"{name} must be"):
            function(**arguments | {name: wrong})


@pytest.mark.parametrize("name", [1, ["workers"]])
def test_an_axis_name_is_a_name(name):
    with pytest.raises(TypeError, match="dgc_momentum: axis_name must be a name"):
        ox.dgc_momentum(0.1, workers=2, axis_name=name)


@pytest.mark.parametrize("flag", [1, np.True_, np.array(True)])
def test_what_has_always_meant_true_still_does(flag):
    grad = ox.clipped_grad(lambda w, x: (loss(w, x), 0), 1, has_aux=flag)
    assert jax.eval_shape(grad, W, W)[1].shape == (4,)
