"""Counts the steps that a plan hands out."""
