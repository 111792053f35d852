"""Refuses a loss that mixes its examples, or that takes them from anywhere but the batch.

Clipping calls the loss on one example at a time. That is the loss as written only if the batch's
loss is a sum of one term for each example. To see whether it is, the loss is traced on a batch of
several rows, and its program is run in NumPy on *marks* in place of numbers. An entry's mark says
which rows it comes from. No data is read, and nothing is compiled.

    _check.py       which sizes are traced, and what is concluded
    _walk.py        runs a program on marks, through its calls, loops and branches
    _marks.py       what a mark says, and how marks combine
    _arithmetic.py  the rules of operations that compute
    _indexing.py    those of gather, scatter and sort
    _layout.py      those of operations that only move entries
    _values.py      the numbers that follow from shapes alone, such as `arange(len(x))`
    _history.py     which operations to blame, and the user's lines
    _messages.py    the errors

Privacy does not rest on finding mixed examples: the clipping bounds any loss. So wherever a rule
cannot tell, the loss passes.
"""

from optix_ops._clipping._loss_check._check import check_loss

__all__ = ["check_loss"]
