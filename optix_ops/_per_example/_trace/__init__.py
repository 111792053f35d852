"""One example's gradient as a graph that can be run for any of its values.

_program.py       the graph
_substitutes.py   steps that run in another form, with `_convolution.py` and `_ragged_dot.py`
_isolation.py     steps that would let examples meet
"""
