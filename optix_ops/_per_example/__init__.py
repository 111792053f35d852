"""Per-example norms and weighted sums of gradients, read from the gradient's program.

1. Trace one example's gradient (`_program`), and cut each output into blocks (`_blocks`).
2. Walk back from each block to the products that it is a sum of (`_rules`, with `_layers`,
   `_scaling` and `_absorbing`), and put those in one standard form (`_form`, `_terms`).
3. Keep a block as factors (`_factored`) or build it (`_holders`), as `_methods` finds cheaper.
4. Map what remains over the batch (`_gradients`), some steps in a faster form (`_shortcuts`,
   `_reuse`, `_substitutes`).
5. Take the norms (`_norms`) and the sums (`_sums`), in the hardware's precision (`_arithmetic`).
"""

from optix_ops._per_example._gradients import Gradients, OfExample, per_example
from optix_ops._per_example._sums import norms, weighted_sums

__all__ = ["Gradients", "OfExample", "norms", "per_example", "weighted_sums"]
