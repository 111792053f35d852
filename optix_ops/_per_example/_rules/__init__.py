"""Finds the factors of each gradient in the graph. Nothing here is computed until it is asked for.

_blocks.py      cuts a gradient into blocks
_steps.py       walks back from a block to its products (`_products.py`), with a rule for each
                step. The longer rules are in `_layers.py`, `_scaling.py` and `_absorbing.py`
_terms.py       sorts a block's products into three kinds of term, each `_arranged.py` alike
_methods.py     keeps the block as those terms, or builds it
_shortcuts.py   takes sums over a product from its factors
_reuse.py       lets a layer and the norms share one product
"""
