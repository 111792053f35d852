"""Per-example norms and weighted sums of gradients, read from the gradient's program.

1. Trace one example's gradient into a graph (`_trace/`).
2. Walk back from each leaf to the products that it is a sum of, and choose between keeping their
   factors and building the leaf (`_rules/`).
3. Map what remains over the batch (`_gradients.py`), into holders (`_norms/`).
4. Pack the holders (`_packing.py`), and take norms, weights and sums (`_sums.py`), in the
   hardware's precision (`_arithmetic.py`).

`_rules` uses `_norms` and `_trace`, and `_norms` uses `_trace`.
"""

from optix_ops._per_example._gradients import Gradients, OfExample, PerExample, per_example
from optix_ops._per_example._sums import norms, weighted_sums

__all__ = ["Gradients", "OfExample", "PerExample", "norms", "per_example", "weighted_sums"]
