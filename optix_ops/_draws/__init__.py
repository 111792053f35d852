"""Random draws in a user's function, which each example, worker or row must have for itself."""
