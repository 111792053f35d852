"""Deep Gradient Compression."""
