"""Attention within segments. `_attention.py` chooses between the two other files' layouts."""
