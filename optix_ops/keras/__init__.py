"""Private training of Keras 3 models on the JAX backend. It needs the extra `keras`.

_fit.py      the options, and the loop over epochs with its callbacks
_inputs.py   makes a plan's data of what `Model.fit` takes, and checks the validation data
_step.py     one private step through the model's own loss and optimizer
_record.py   keeps the run's place with the optimizer, so that Keras's checkpoints hold it
"""

from optix_ops.keras._fit import History, fit

__all__ = ["History", "fit"]
