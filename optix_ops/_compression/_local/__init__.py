"""Local steps: a copy of the parameters for each worker, and a sparse round every few steps."""
