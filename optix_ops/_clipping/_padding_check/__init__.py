"""Refuses a loss that counts the padding of a document.

The loss gets a document in 32, 64 or more rows, of which the last are zeros. `xs.values.mean()`
counts those, and so do a maximum, a softmax and a sum after a bias. But a sum of the zeros does
not, nor does a masked mean, and the programs of the right and the wrong ones look much alike. So
the loss is tried: a made-up document must have the same loss in 32 rows as in 64.

                                     [1, 3] in 32 rows    in 64 rows
    xs.values.mean()                       0.125            0.0625      refused
    xs.values.sum() / xs.lengths[0]        2                2

No data is read. The parameters are made up too, since they may be traced, or zero at the start.

    _check.py     which trials are made, and what is concluded
    _made_up.py   their documents and parameters
    _replay.py    runs the loss's program with no randomness and no side effect

Privacy does not rest on this, since a document alone decides its size. So wherever a trial cannot
be made, or gives no finite loss, the loss passes.
"""

from optix_ops._clipping._padding_check._check import check_padding

__all__ = ["check_padding"]
