"""Keeps the state of a private run where Keras's own checkpoints save and restore it.

Those files must still open in a program that has never heard of this package, so the model and the
optimizer can have no further variable. The state is small, since its noise is of no use to a later
`load`, and it travels as a *record*: its words in hexadecimal, at the end of the optimizer's name.

    adam__private_run_03000000...

A `.keras` file keeps that name, and `load_model` gives it back. A `.weights.h5` file keeps none,
so the optimizer also gets an attribute that saves the record there. Loading passes over it unless
the optimizer has that attribute too, as it has by the time `BackupAndRestore` acts.

The words are the `CHECKED_FIELDS` in order, of which the first is the format; the adaptive bound as
a float32, or 0; and the coefficients of the bands, if there are any.
"""

import math
from collections.abc import MutableMapping

import jax
import keras
import numpy as np

from optix_ops._privacy._run._metrics import BOUND
from optix_ops._privacy._run._state import CHECKED_FIELDS, CheckedState
from optix_ops._privacy._schemes._banded import BandedMemory

_MARK = "__private_run_"
_WORD = np.dtype("<u4")


class Record(keras.metrics.Metric):
    """That of one optimizer. It is a `Metric` only because Keras saves attributes of that class."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        super().__init__(name="private_run")
        # `compile` may have wrapped the optimizer, and it is the inner one that a file describes.
        named = getattr(optimizer, "inner_optimizer", optimizer)
        # In a function, or Keras would save the optimizer a second time, as a part of this.
        self._named = lambda: named
        self.is_from_a_file = False
        object.__setattr__(named, "private_run", self)

    @property
    def words(self) -> np.ndarray | None:
        """`None` if the optimizer has been in no private run."""
        _, mark, digits = self._named().name.partition(_MARK)
        return np.frombuffer(bytes.fromhex(digits), _WORD) if mark else None

    @words.setter
    def words(self, words: np.ndarray | None) -> None:
        record = "" if words is None else _MARK + words.astype(_WORD).tobytes().hex()
        self._named().name = self._named().name.partition(_MARK)[0] + record

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        if self.words is not None:
            store["words"] = self.words

    def load_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        # Weights from elsewhere leave the run where it is: its steps have been spent.
        if "words" in list(store.keys()):
            self.words, self.is_from_a_file = np.array(store["words"]), True


def words_of(state: CheckedState) -> np.ndarray:
    memory = state.noise_memory
    bands = [memory.band_weights] if isinstance(memory, BandedMemory) else []
    bound = state.released.get(BOUND, np.float32(0))
    arrays = jax.device_get([*(getattr(state, name) for name in CHECKED_FIELDS), bound, *bands])
    return np.concatenate([np.reshape(x, -1).view(np.uint32) for x in arrays])


def restored(new: CheckedState, words: np.ndarray) -> CheckedState:
    """`new`, which comes from `init`, as the state of the recorded run."""
    sizes = [math.prod(shape) for shape, _ in CHECKED_FIELDS.values()]
    *parts, bound, bands = np.split(words.astype(np.uint32), np.cumsum([*sizes, 1]))
    fields = {
        name: part.view(dtype).reshape(shape)
        for (name, (shape, dtype)), part in zip(CHECKED_FIELDS.items(), parts, strict=True)
    }
    state = new._replace(**fields)  # type: ignore[arg-type]
    if BOUND in new.released and bound.any():
        state = state._replace(released={**new.released, BOUND: bound.view(np.float32)[0]})
    return _with_blank_memory(state, bands.view(np.float32))


def advanced(new: CheckedState, steps: int) -> CheckedState:
    """`new`, as the state of a run that has taken so many steps and left no record."""
    state = new._replace(private_steps=jax.numpy.array(steps, np.int32)).sealed()
    return _with_blank_memory(state, np.zeros(0, np.float32))


def _with_blank_memory(state: CheckedState, band_weights: np.ndarray) -> CheckedState:
    """`state` has the memory of `init`. It keeps the weights of that, unless others fit."""
    memory = state.noise_memory
    if not isinstance(memory, BandedMemory):
        return state
    if band_weights.shape == memory.band_weights.shape:
        memory = memory._replace(band_weights=jax.numpy.asarray(band_weights))
    return state._replace(noise_memory=memory.sealed(state.private_steps))
