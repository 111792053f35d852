"""Per-example norms and weighted sums of gradients, read from the gradient's program.

Trace one example's gradient (`_program`), cut each output into blocks (`_blocks`), walk back from
each block to the products that it is a sum of (`_rules`, `_layers`), and map what remains over the
batch (`_gradients`). A block then stays as factors (`_factored`) or is built (`_built`), whichever
is cheaper (`_methods`). `_group` gives the norms and sums of any set of leaves.
"""

from optix_ops._per_example._gradients import Gradients, per_example
from optix_ops._per_example._group import Group

__all__ = ["Gradients", "Group", "per_example"]
