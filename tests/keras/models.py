"""Small compiled models, and plans for them."""

import keras
import numpy as np

import optix_ops as ox
from tests.privacy.reference import normal

X = normal(40, 4)
Y = (X[:, 0] > 0).astype(np.int32)


def make_plan(**changes):
    settings = {"num_examples": 40, "batch_size": 20, "clip_norm": 1.0, "delta": 1e-5}
    return ox.PrivacyPlan(**settings | {"noise_multiplier": 1.0, "epochs": 3} | changes)


def exact_plan(**changes):
    """Every step has all examples, and next to no noise."""
    return make_plan(**{"batch_size": 40, "noise_multiplier": 1e-9} | changes)


def make_model(*layers, optimizer=None, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(2)])
    return compiled(model, optimizer, **options)


def compiled(model, optimizer=None, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer or keras.optimizers.SGD(0.5, momentum=0.9), loss, **options)
    return model


def fit(model, plan, x=X, y=Y, **options):
    return ox.keras.fit(model, plan, x, y, **{"verbose": 0} | options)
