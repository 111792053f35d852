"""`fit` takes the steps of the formula, with the model's own loss and optimizer."""

import os
import subprocess
import sys

import chex
import jax
import keras
import numpy as np
import pandas as pd
import pytest

import optix_ops as ox
from tests.keras.models import X, Y, compiled, exact_plan, fit, make_model, make_plan


def reference(weights, bound, factors=1.0, rate=0.5, steps=3):
    """Softmax regression by clipped SGD with momentum; and each step's loss and accuracy."""
    x, w, velocity, logs = np.c_[np.float64(X), np.ones(40)], np.float64(np.vstack(weights)), 0, []
    for _ in range(steps):
        p = np.exp(x @ w) / np.exp(x @ w).sum(1, keepdims=True)
        logs.append((-np.log(p[np.arange(40), Y]).mean(), np.mean(p.argmax(1) == Y)))
        each = x[:, :, None] * (p - np.eye(2)[Y])[:, None]
        scales = factors * np.minimum(1, bound / np.linalg.norm(each, axis=(1, 2)))
        velocity = 0.9 * velocity - rate * np.tensordot(scales, each, 1) / 40
        w = w + velocity
    return w, np.array(logs)


def test_it_follows_the_formula_and_logs_the_plans_metrics(capsys):
    model = make_model(metrics=["accuracy"])
    plan = exact_plan(clip_norm=0.5, metrics={"loss": (0, 9), "accuracy": (0, 1)})
    expected, logs = reference(model.get_weights(), 0.5)
    public = 2 * X[:8], Y[:8]
    history = fit(model, plan, batch_size=40, epochs=3, validation_data=public, verbose=2)
    np.testing.assert_allclose(np.vstack(model.get_weights()), expected, atol=1e-5)
    found = np.transpose([history.history["loss"], history.history["accuracy"]])
    np.testing.assert_allclose(found, logs, atol=1e-5)
    assert history.history["val_loss"][-1] == model.evaluate(*public, verbose=0)[0]
    assert isinstance(history, keras.callbacks.History) and model.history is history
    assert plan.epsilon_spent(history.state) == plan.epsilon
    assert "Epoch 3/3" in capsys.readouterr().out


def test_nothing_without_noise_is_logged_or_left_in_the_models_metrics():
    model, seen = make_model(metrics=["accuracy"]), []
    spy = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs))
    assert fit(model, make_plan(), callbacks=[spy]).history == {}
    assert seen == [{}] * 6
    assert not any(v.numpy().any() for v in model.metrics_variables)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, i):
        return X[16 * i : 16 * i + 16], Y[16 * i : 16 * i + 16]


class Examples:
    def __len__(self):
        return 40

    def __getitem__(self, i):
        return X[i], Y[i]


WEIGHTS = np.where(Y, 3.0, 1.0)
SCALED = {"learning_rate": 0.5, "momentum": 0.9}
# The arguments of `fit`, the optimizer, and those of the reference.
CASES = {
    "class_weight": ({"class_weight": {1: 3.0}}, None, {"factors": WEIGHTS}),
    "sample_weight": ({"sample_weight": WEIGHTS, "max_weight": 5}, None, {"factors": WEIGHTS}),
    "unit norm": ({"rescale_to_unit_norm": True, "microbatch_size": 16}, None, {"rate": 5.0}),
    "tables": ({"x": pd.DataFrame(X), "y": pd.Series(Y, index=np.arange(40)[::-1])}, None, {}),
    "PyDataset": ({"x": Batches(), "y": None}, None, {}),
    "generator": ({"x": (Batches()[i] for i in range(3)), "y": None}, None, {}),
    "source": ({"x": Examples(), "y": None}, None, {}),
    "loss scale": (
        {},
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(**SCALED)),
        {},
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_options_and_containers_follow_the_formula(name):
    options, optimizer, changes = CASES[name]
    model = make_model(optimizer=optimizer and optimizer())
    expected, _ = reference(model.get_weights(), 0.1, **changes)
    fit(model, exact_plan(clip_norm=0.1), **options)
    np.testing.assert_allclose(np.vstack(model.get_weights()), expected, atol=1e-5)


@pytest.mark.slow
def test_with_nothing_clipped_it_is_model_fit_with_lora_frozen_layers_and_callbacks():
    def trained(train):
        dense = keras.layers.Dense(32, "tanh", bias_regularizer="l2")
        layers = keras.layers.Dense(32), keras.layers.BatchNormalization(), dense
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(2)])
        model.set_weights(
            [np.cos(np.arange(x.size)).reshape(x.shape) ** 2 / 9 for x in model.get_weights()]
        )
        layers[0].trainable = layers[1].trainable = False
        dense.enable_lora(2)
        compiled(model, keras.optimizers.SGD(0.1, weight_decay=0.1, use_ema=True, ema_momentum=0.5))
        before = model.get_weights()
        train(model, callbacks=[keras.callbacks.LearningRateScheduler(lambda e: 0.1 / (1 + e))])
        return model.get_weights(), [
            np.any(a != b) for a, b in zip(before, model.get_weights(), strict=True)
        ]

    private, moved = trained(
        lambda model, **options: fit(model, exact_plan(clip_norm=99), **options)
    )
    plain, expected = trained(lambda model, **options: model.fit(X, Y, 40, 3, 0, **options))
    chex.assert_trees_all_close(private, plain, atol=1e-6)
    assert moved == expected and sum(moved) == 5


@pytest.mark.slow
def test_each_example_has_its_own_dropout_at_each_step():
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dropout(0.5), dense])
    model.compile(keras.optimizers.SGD(1.0), lambda y, outputs: -outputs[:, 0])
    sums = [np.zeros(64)]
    spy = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: sums.append(dense.kernel.numpy()[:, 0])
    )
    fit(model, exact_plan(clip_norm=99), np.ones((40, 64)), callbacks=[spy], key=0)
    # Each step adds, for each input, twice the share of the examples that keep it.
    kept = np.round(20 * np.diff(sums, axis=0))
    assert np.all((kept > 5) & (kept < 35)) and np.any(kept[0] != kept[1])


def text_model(length):
    keras.utils.set_random_seed(0)
    table = keras.layers.Embedding(9, 4, mask_zero=True)
    layers = table, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(2)
    return compiled(keras.Sequential([keras.Input((length,), dtype="int32"), *layers]))


TEXTS = [[1 + i % 8] * (1 + i % 12) for i in range(40)]


@pytest.mark.slow
@pytest.mark.parametrize("length", [None, 12])
def test_a_tokenizers_lists_train_as_their_padded_twin(length):
    ragged, padded = text_model(length), text_model(length)
    history = fit(ragged, exact_plan(), TEXTS, validation_data=([[1], [2, 3]], [0, 1]))
    fit(padded, exact_plan(), keras.utils.pad_sequences(TEXTS, padding="post"))
    chex.assert_trees_all_close(ragged.get_weights(), padded.get_weights(), atol=1e-6)
    assert len(history.history["val_loss"]) == 3


@pytest.mark.slow
def test_it_follows_the_formula_under_data_parallelism():
    distribution = keras.distribution.DataParallel(devices=jax.devices())
    with distribution.scope():
        model = make_model()
        expected, _ = reference(model.get_weights(), 0.1)
        fit(model, exact_plan(clip_norm=0.1))
    np.testing.assert_allclose(np.vstack(model.get_weights()), expected, atol=1e-5)
    assert len(model.weights[0].value.devices()) == 4


@pytest.mark.slow
def test_a_subclass_with_several_inputs_is_built_and_trained_on_people():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2)

        def call(self, inputs):
            return self.dense(inputs["a"] + inputs["b"])

    model = compiled(Model())
    plan = make_plan(
        num_examples=None, num_people=20, rows_per_person=2, epochs=9, noise_multiplier=0.1
    )
    fit(model, plan, {"a": X, "b": X}, people=np.arange(40) // 2, key=0)
    assert np.mean(model({"a": X, "b": X}).argmax(1) == Y) > 0.85


class OwnStep(keras.Sequential):
    def train_step(self, *args):
        raise NotImplementedError


def nested_batch_norm():
    return make_model(keras.Sequential([keras.layers.BatchNormalization(name="stem_bn")]))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nested_batch_norm, {}, r"'stem_bn' \(BatchNormalization\).*trainable = False"),
        (make_model, {"validation_split": 0.1}, "validation_split would release"),
        (make_model, {"validation_data": (X, Y)}, "is the training data"),
        (make_model, {"validation_data": (X[:9], Y[:9])}, "is the training data"),
        (make_model, {"validation_data": (X.copy(), Y.copy())}, "is the training data"),
        (make_model, {"validation_data": (np.float64(X[::-3]), Y[::-3])}, "is the training data"),
        (make_model, {"x": TEXTS, "validation_data": (TEXTS[:9], Y[:9])}, "is the training data"),
        (make_model, {"batch_size": 32}, "the plan's noise is for 20"),
        (make_model, {"epochs": 4}, "are 3 epochs"),
        (make_model, {"x": X[:30], "y": Y[:30]}, "must have 40 rows"),
        (make_model, {"sample_weight": WEIGHTS}, "needs max_weight="),
        (make_model, {"class_weight": {0: -1}}, r"class_weight\[0\] must be"),
        (make_model, {"x": iter(lambda: (X, Y), None), "y": None}, "examples once, got more"),
        (lambda: text_model(10), {"x": TEXTS}, "longer than the model takes.*12 tokens"),
        (lambda: keras.Sequential([keras.layers.Dense(2)]), {}, "not compiled"),
        (lambda: compiled(OwnStep([keras.layers.Dense(2)])), {}, "train_step of its own"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(model, options, message):
    model = model()
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        fit(model, make_plan(), **options)
    chex.assert_trees_all_equal(model.get_weights(), before)


@pytest.mark.slow
def test_public_rows_may_equal_private_ones_where_few_values_exist():
    history = fit(make_model(), make_plan(), X > 0, validation_data=((X > 0)[::-2].copy(), Y[:20]))
    assert len(history.history["val_loss"]) == 3


def test_a_metric_of_the_plan_must_be_a_mean_that_the_model_has():
    metric = keras.metrics.RootMeanSquaredError(name="rmse")
    for name, message in ("rmse", "no mean over the examples"), ("f1", "has only.*rmse"):
        with pytest.raises(ValueError, match=message):
            fit(make_model(metrics=[metric]), make_plan(metrics={name: (0, 1)}))


@pytest.mark.slow
def test_keras_is_imported_on_demand_and_another_backend_is_an_error():
    script = (
        "import sys, optix_ops as ox; assert 'keras' not in sys.modules; import keras;"
        "ox.keras.fit(keras.Sequential(), None, [])"
    )
    environment = os.environ | {"KERAS_BACKEND": "numpy"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert "on the backend 'numpy'" in done.stderr and "KERAS_BACKEND=jax" in done.stderr


def test_no_other_name_is_made_up():
    with pytest.raises(AttributeError, match="kersa"):
        _ = ox.kersa
