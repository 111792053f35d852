"""Private training of Keras 3 models on the JAX backend. It needs the extra `keras`.

_fit.py          the options, and the loop over epochs with its callbacks
_inputs.py       makes a plan's data of what `Model.fit` takes
_validation.py   evaluates, on anything but that data
_weights.py      the weights of classes and of examples
_step.py         one private step through the model's own loss and optimizer
_record.py       keeps the run's place with the optimizer, where Keras's checkpoints hold it
"""

from optix_ops.keras._fit import History, fit

__all__ = ["History", "fit"]
