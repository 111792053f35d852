"""Deep Gradient Compression: one set of parameters, and a sparse exchange at every step."""
