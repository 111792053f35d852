"""Weight normalization."""
