"""Examples that are documents: the outermost segments of a `Ragged`.

Each document is packed into a row of its own, so that it can be clipped as any example is. The
width of those rows must not reach the loss. A loss may depend on shapes, and one long document
would then change the gradient of every other. So each document has a *size*: the first of 32, 64,
128 and so on that holds it, or for tokens of 8, 16 and so on. The loss gets it in arrays of that
size, which nothing but the document itself has decided:

    words     70  9  40  20  33
    size     128 32  64  32  64      three programs, run on 1, 2 and 2 documents

That also skips most of the padding. Which sizes occur decides only which programs are compiled, and
where a document is stored: one that is far longer than the rest is an *outlier*, and lies in the
batch's *spill* and not in its row.

    _sizes.py     the size of each document, the width of the rows, and the room of the spill
    _stack.py     `Stack`, which holds a batch's documents, and the way back to a `Ragged`
    _spill.py     reads the outliers of a `Stack`
    _columns.py   makes a `Stack` of some documents of a `Ragged`
    _by_size.py   runs the loss on the examples of one size after another
    _map.py       does the same for `Batch.map`
"""

from optix_ops._clipping._stacks._by_size import piece_size, size_by_size
from optix_ops._clipping._stacks._columns import ALL_ROWS, Column, with_columns, with_stacks
from optix_ops._clipping._stacks._map import map_examples
from optix_ops._clipping._stacks._sizes import SMALLEST
from optix_ops._clipping._stacks._spill import Fetch, holds_outlier, split_spills, without_outliers
from optix_ops._clipping._stacks._stack import (
    Stack,
    at_smallest_size,
    find_stack,
    is_stack,
    resized,
    stacks_in,
    with_raggeds,
)

__all__ = [
    "ALL_ROWS",
    "SMALLEST",
    "Column",
    "Fetch",
    "Stack",
    "at_smallest_size",
    "find_stack",
    "holds_outlier",
    "is_stack",
    "map_examples",
    "piece_size",
    "resized",
    "size_by_size",
    "split_spills",
    "stacks_in",
    "with_columns",
    "with_raggeds",
    "with_stacks",
    "without_outliers",
]
