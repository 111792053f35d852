"""A run goes on from Keras's own checkpoints, and its steps stay counted."""

import pathlib
import shutil

import chex
import keras
import numpy as np
import pytest

import optix_ops as ox
from tests.keras.models import X, compiled, fit, make_model, make_plan


class Crash(keras.callbacks.Callback):
    """After the third step, which is in the middle of the second epoch."""

    def on_train_batch_end(self, batch, logs=None):
        if self.model.optimizer.iterations == 3:
            raise InterruptedError


def by_backup(model, folder):
    backup = keras.callbacks.BackupAndRestore(str(folder / "backup"), save_freq=1)
    return [backup], lambda: (make_model(), {"callbacks": [backup], "epochs": 3})


def by_load_model(model, folder):
    saver = keras.callbacks.ModelCheckpoint(folder / "run.keras", save_freq=1)
    return [saver], lambda: (keras.models.load_model(saver.filepath), {})


def by_weights_file(model, folder):
    path = folder / "run.weights.h5"
    saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=1)
    return [saver], lambda: (make_model(), {"checkpoint": path})


def by_calling_again(model, folder):
    return [], lambda: (model, {})


@pytest.mark.sweep
@pytest.mark.parametrize("way", [by_backup, by_load_model, by_weights_file, by_calling_again])
def test_a_resumed_run_equals_one_that_never_stopped(way, tmp_path):
    settings, straight, model = {"clip_quantile": 0.5}, make_model(), make_model()
    fit(straight, make_plan(**settings), key=0)
    callbacks, restart = way(model, tmp_path)
    with pytest.raises(InterruptedError):
        fit(model, make_plan(**settings), key=0, callbacks=[*callbacks, Crash()])
    (model, options), plan = restart(), make_plan(**settings)
    history = fit(model, plan, key=0, **options)
    assert history.epoch == [1, 2] and plan.epsilon_spent(history.state) == plan.epsilon
    chex.assert_trees_all_close(model.get_weights(), straight.get_weights(), atol=1e-6)


@pytest.mark.slow
def test_a_run_with_bands_and_a_ledger_goes_on_with_the_same_plan(tmp_path):
    budget = ox.Budget(make_plan(bands=2).epsilon * 1.001, 1e-5, tmp_path / "ledger")
    model, plan = make_model(), make_plan(bands=2, budget=budget)
    assert fit(model, plan, epochs=1).epoch == [0]
    model.save(tmp_path / "run.keras")
    model = keras.models.load_model(tmp_path / "run.keras")
    assert fit(model, plan, epochs=1).epoch == [1]
    history = fit(compiled(model), plan, initial_epoch=2)
    assert history.epoch == [2] and plan.epsilon_spent(history.state) == plan.epsilon


@pytest.mark.slow
def test_weights_with_no_record_count_the_epochs_that_the_user_names(tmp_path):
    plan = make_plan()
    history = fit(make_model(), plan, initial_epoch=2)
    assert history.epoch == [2] and plan.epsilon_spent(history.state) == plan.epsilon
    make_model().save_weights(tmp_path / "public.weights.h5")
    with pytest.raises(ValueError, match="is of no private run"), pytest.warns(match="Skipping"):
        fit(make_model(), plan, checkpoint=tmp_path / "public.weights.h5")


@pytest.mark.slow
def test_a_second_run_of_a_model_is_counted_by_any_plan():
    model, plan = make_model(), make_plan()
    fit(model, plan)
    for other in plan, make_plan():
        with pytest.raises(ox.RefusedError, match="runs="):
            fit(model, other)
    with pytest.raises(ValueError, match=r"compile the model with a new optimizer.*batch_size=20"):
        fit(model, make_plan(batch_size=10))
    for_two = make_plan(runs=2)
    assert for_two.epsilon_spent(fit(model, for_two).state) == for_two.epsilon


@pytest.mark.slow
def test_early_stopping_spends_only_its_steps_and_plain_keras_opens_the_files(tmp_path):
    model, plan = make_model(), make_plan()
    stop = keras.callbacks.EarlyStopping("val_loss", min_delta=9, patience=1)
    history = fit(model, plan, validation_data=(-X, np.zeros(40)), callbacks=[stop])
    assert plan.report(history.state) == make_plan(epochs=2).report()
    model.save_weights(tmp_path / "run.weights.h5")
    fresh = make_model()
    fresh.optimizer.build(fresh.trainable_variables)
    fresh.load_weights(tmp_path / "run.weights.h5")
    chex.assert_trees_all_equal(fresh.get_weights(), model.get_weights())


@pytest.mark.slow
def test_a_stored_checkpoint_opens(tmp_path):
    """It was saved after the first epoch of this plan, and never changes."""
    path = shutil.copy(pathlib.Path(__file__).with_name("format_3.weights.h5"), tmp_path)
    plan = make_plan(bands=2, clip_quantile=0.5)
    history = fit(make_model(), plan, checkpoint=path)
    assert history.epoch == [1, 2] and plan.epsilon_spent(history.state) == plan.epsilon
