"""`fit`: its options, where it finds its run, and the loop over epochs."""

import bisect
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Literal

import keras

from optix_ops._checks import check_flag, check_integer
from optix_ops._clipping._batch import Batch
from optix_ops._clipping._clipped_grad import Options
from optix_ops._privacy._loading._containers import count_rows
from optix_ops._privacy._loading._ids import Ids
from optix_ops._privacy._plan import PrivacyPlan
from optix_ops._privacy._random._keys import KeyLike
from optix_ops._privacy._run._state import CheckedState
from optix_ops._trees import PyTree
from optix_ops.keras import _record
from optix_ops.keras._inputs import FIT, Inputs, Rows
from optix_ops.keras._step import TrainStep, check_metrics
from optix_ops.keras._validation import Logs, Validation, parse_validation
from optix_ops.keras._weights import Weights

# As much as a product of a few floats may be off, with room to spare.
_ROUNDING = 1e-9


class History(keras.callbacks.History):
    """Keras's own, with the `state` of the run for `plan.report` and `plan.epsilon_spent`."""

    state: CheckedState | None = None


def fit(
    model: keras.Model,
    plan: PrivacyPlan,
    x: PyTree,
    y: PyTree = None,
    *,
    batch_size: int | None = None,
    epochs: int | None = None,
    verbose: int | Literal["auto"] = "auto",
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    validation_split: float = 0.0,
    validation_data: PyTree = None,
    shuffle: bool = True,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: PyTree = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Sequence[int] = 1,
    max_weight: float | None = None,
    people: Ids | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    microbatch_size: int | None = None,
    automatic: bool = False,
    check_loss: bool = True,
    rescale_to_unit_norm: bool = False,
    key: KeyLike | None = None,
) -> History:
    """`model.fit(x, y)` under `plan`, with the model's own optimizer and loss.

    Only trainable variables get gradients and noise, so frozen layers and LoRA need nothing more.
    The training metrics are the plan's noisy ones: "loss", and names of the model's metrics. The
    run stays with the model's optimizer, and in Keras's checkpoints, and a later call goes on with
    it. To begin another run, compile the model with a new optimizer.

    Args:
      model: a compiled Keras 3 model on the JAX backend.
      plan: it decides the batches, the noise and the length of the run.
      x: what `Model.fit` or `plan.load` takes, a tokenizer's lists too. Batches, as of a
        `PyDataset`, are read into memory once.
      y: the targets, unless `x` has them.
      batch_size: if given, it must be the plan's.
      epochs: stop early, as in `Model.fit`. By default the run goes to the end of the plan.
      verbose: as in `Model.fit`, and so are `callbacks`, `steps_per_epoch`, `validation_steps`,
        `validation_batch_size` and `validation_freq`.
      validation_split: is refused, since it would release metrics of private data with no noise.
      validation_data: public data. The training arrays are refused.
      shuffle: has no effect, since each batch is a random sample.
      class_weight: as in `Model.fit`. The weights apply after clipping, and so does a
        `sample_weight` with one number for each example. The noise grows with the largest.
      initial_epoch: how many epochs of this plan the weights have had, if no checkpoint says so.
      max_weight: a public bound on `sample_weight`, if that may be above 1.
      people: as for `plan.load`.
      checkpoint: a `.weights.h5` or `.keras` file of this run, to load and go on from.
      microbatch_size: as for `clipped_grad`, and so are `automatic` and `check_loss`.
      rescale_to_unit_norm: divide the noised gradient by the clip norm, so that the learning rate
        need not change with that.
      key: for tests, as for `plan.optimizer`.
    """
    _check_model(model)
    _check_options(plan, batch_size, validation_split)
    check_flag(FIT, "rescale_to_unit_norm", rescale_to_unit_norm)
    ends = _ends_of_epochs(plan, steps_per_epoch, epochs, initial_epoch)
    given, validation = Rows(x, y, sample_weight), None
    if validation_data is not None:
        validation = Validation(
            parse_validation(model, validation_data, given),
            validation_batch_size or microbatch_size or plan.batch_size,
            validation_steps,
            validation_freq,
        )
    length = plan.num_examples if people is None else count_rows(people)
    if length is None:
        raise ValueError(f"{FIT}: a plan of people needs people=, the id of each row.")
    inputs = Inputs.parse(model, given, length, "num_examples" if people is None else "people")
    outputs = _build(model, plan, inputs.blank)
    options = Options(microbatch_size=microbatch_size, automatic=automatic, check_loss=check_loss)
    weights = Weights.parse(inputs, outputs, class_weight, max_weight)
    step = TrainStep(model, plan, weights, options, bool(rescale_to_unit_norm), key)

    record = _record.Record(model.optimizer)
    if checkpoint is not None:
        _load_checkpoint(model, record, checkpoint)
    elif initial_epoch and record.words is None:
        # A model that is compiled again between two calls has lost its optimizer, and not its run.
        earlier = getattr(getattr(model, "history", None), "state", None)
        record.words = _record.words_of(
            earlier or _record.advanced(step.init(), ends[initial_epoch])
        )
    run = _Run(step, record, History(), ends, validation)
    run.train(inputs.data, people, epochs, initial_epoch > 0, callbacks, verbose)
    return run.history


@dataclasses.dataclass(frozen=True)
class _Run:
    """One call of `fit`. Epoch `e` has the plan's steps from `ends[e]` to `ends[e + 1]`."""

    step: TrainStep
    record: _record.Record
    history: History
    ends: Sequence[int]
    validation: Validation | None

    def train(
        self,
        data: PyTree,
        people: Ids | None,
        epochs: int | None,
        is_resumed: bool,
        callbacks: Sequence[keras.callbacks.Callback] | None,
        verbose: int | Literal["auto"],
    ) -> None:
        """As in Keras, `epochs` counts on from here, or if the run `is_resumed`, from its start."""
        model, plan, count = self.step.model, self.step.plan, len(self.ends) - 1
        hooks = keras.callbacks.CallbackList(
            [*(callbacks or ()), self.history],
            add_progbar=verbose != 0,
            model=model,
            verbose=verbose,
            epochs=epochs or count,
            steps=self.ends[1],
        )
        model.stop_training = False
        hooks.on_train_begin()  # `BackupAndRestore` restores here.
        is_resumed |= self.record.is_from_a_file

        batches = self._load(data, people)
        if not batches and not is_resumed:
            # That run has ended, and the plan has seen it. It may have room for another.
            batches = self._load(data, people, is_new=True)
        done = plan.steps - len(batches)
        first = bisect.bisect_right(self.ends, done) - 1
        last = min(count, (epochs or count) + (0 if is_resumed else first))
        hooks.set_params({**hooks.params, "epochs": last})
        batches, logs = batches[: max(self.ends[last] - done, 0)], {}
        for epoch in range(first, last):
            start, stop = max(self.ends[epoch] - done, 0), self.ends[epoch + 1] - done
            logs = self._epoch(epoch, batches, range(start, stop), hooks)
            if model.stop_training:
                break
        model.optimizer.finalize_variable_values(model.trainable_weights)
        hooks.on_train_end(logs)

    def _load(self, data: PyTree, people: Ids | None, is_new: bool = False) -> Sequence[Batch]:
        """The batches that are left of the recorded run, or those of a new one."""
        state, words = self.step.init(), None if is_new else self.record.words
        if words is not None:
            state = _record.restored(state, words)
            try:
                self.step.plan.epsilon_spent(state)
            except ValueError as error:
                raise ValueError(
                    f"{FIT}: the model's optimizer is of a private run that this plan cannot go on "
                    f"with. To begin another, compile the model with a new optimizer. {error}"
                ) from None
        self.history.state = state
        return self.step.plan.load(data, state, people=people)

    def _epoch(
        self,
        epoch: int,
        batches: Sequence[Batch],
        steps: range,
        hooks: keras.callbacks.CallbackList,
    ) -> Logs:
        """Takes those `steps` of `batches`. The logs are the means of their noisy metrics."""
        model, plan, history = self.step.model, self.step.plan, self.history
        logs = dict.fromkeys(plan.metrics_noise, 0.0)
        hooks.set_params({**hooks.params, "steps": len(steps)})
        hooks.on_epoch_begin(epoch)
        for number, index in enumerate(steps):
            hooks.on_train_batch_begin(number)
            assert history.state is not None
            history.state = self.step(history.state, batches[index])
            self.record.words = _record.words_of(history.state)
            noisy = plan.metrics(history.state) if logs else {}
            logs = {name: x + (float(noisy[name]) - x) / (number + 1) for name, x in logs.items()}
            hooks.on_train_batch_end(number, dict(logs))
            if model.stop_training:
                break
        if self.validation:
            logs |= self.validation.logs(model, epoch, hooks)
        hooks.on_epoch_end(epoch, logs)
        return logs


def _check_model(model: keras.Model) -> None:
    if (backend := keras.config.backend()) != "jax":
        raise ValueError(
            f"{FIT}: Keras is on the backend {backend!r}, and private training needs 'jax'. Set "
            "KERAS_BACKEND=jax in the environment before keras is imported."
        )
    if not isinstance(model, keras.Model):
        raise TypeError(f"{FIT}: model must be a keras.Model of Keras 3, got {type(model)}.")
    if not model.compiled or model.optimizer is None:
        raise ValueError(f"{FIT}: the model is not compiled. Call model.compile(optimizer, loss).")
    if type(model).train_step is not keras.Model.train_step:
        raise ValueError(
            f"{FIT}: {type(model).__name__} has a train_step of its own, which a private step "
            "would leave out. Put its loss in compute_loss, or write a loop with plan.clipped_grad."
        )


def _check_options(plan: PrivacyPlan, batch_size: int | None, validation_split: float) -> None:
    if not isinstance(plan, PrivacyPlan):
        raise TypeError(f"{FIT}: the second argument must be a PrivacyPlan, got {type(plan)}.")
    if batch_size not in (None, plan.batch_size):
        raise ValueError(
            f"{FIT}: batch_size={batch_size}, but the plan's noise is for {plan.batch_size}. Leave "
            "it out. To bound the memory, pass microbatch_size=."
        )
    if validation_split:
        raise ValueError(
            f"{FIT}: validation_split would release metrics of private data with no noise. Pass "
            'public validation_data, and give the plan metrics={"loss": (0, 5)} for a private loss.'
        )


def _ends_of_epochs(
    plan: PrivacyPlan, steps_per_epoch: int | None, epochs: int | None, initial_epoch: int
) -> list[int]:
    """0, and the plan's steps at the end of each epoch. 10 steps in 3 epochs give 0, 4, 7, 10."""
    if steps_per_epoch is None:
        # A plan rounds its steps up, so the last epoch is the one in which its last step begins.
        count = math.floor(plan.epochs * (plan.steps - 1) / plan.steps + _ROUNDING) + 1
        ends = [-(-epoch * plan.steps // count) for epoch in range(count + 1)]
    else:
        check_integer(FIT, "steps_per_epoch", steps_per_epoch, at_least=1)
        ends = [*range(0, plan.steps, steps_per_epoch), plan.steps]
    for name, value, least in (
        ("epochs", 1 if epochs is None else epochs, 1),
        ("initial_epoch", initial_epoch, 0),
    ):
        check_integer(FIT, name, value, at_least=least)
        if value >= len(ends):
            raise ValueError(
                f"{FIT}: {name}={value}, but the plan's {plan.steps} steps are {len(ends) - 1} "
                "epochs. The plan decides the length of the run: give it more epochs."
            )
    return ends


def _build(model: keras.Model, plan: PrivacyPlan, blank: Rows) -> PyTree:
    """Makes the variables of the model, its metrics and its optimizer. Returns its outputs."""
    outputs = model(blank.x, training=False)
    model.compute_loss(blank.x, blank.y, outputs, blank.sample_weight)
    names = list(model.compute_metrics(blank.x, blank.y, outputs, blank.sample_weight))
    model.reset_metrics()
    check_metrics(model, plan, names)
    if not model.trainable_variables:
        raise ValueError(f"{FIT}: the model has no trainable variable. Unfreeze a layer.")
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    return outputs


def _load_checkpoint(
    model: keras.Model, record: _record.Record, path: str | os.PathLike[str]
) -> None:
    model.load_weights(path)
    if not record.is_from_a_file:
        raise ValueError(
            f"{FIT}: the checkpoint {os.fspath(path)!r} is of no private run. To start from "
            "pretrained weights, load them with model.load_weights, and leave checkpoint= out."
        )
