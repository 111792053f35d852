"""Decayed Adagrad and heavy ball."""
