"""Secrets, and the words and normal numbers that follow from them."""
