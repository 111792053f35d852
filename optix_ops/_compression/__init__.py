"""Training over a slow network: `_dgc/`, `_local/`, and beside them what the two share.

The two states are defined out here, in the modules that users' pickles name.
"""
