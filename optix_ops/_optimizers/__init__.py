"""Decayed Adagrad and heavy ball, and the gradients and updates of a few rows of a table."""
