"""Finds out whether a function mixes the rows that it is given, during its one real call.

`_watch.py` sees each operation of that call, and `_axes.py` follows the rows through it.
"""
