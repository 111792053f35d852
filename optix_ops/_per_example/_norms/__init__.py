"""The arrays that hold a batch's gradients, with their norms and their weighted sums.

_holders.py      what a holder is, and those whose entries are at hand
_factored.py     the holder of factors, with `_dense.py` and their layout, `_form.py`
_squares.py      its squared norm, and the margin for rounding
_one_by_one.py   the careful way, for examples in doubt
"""
