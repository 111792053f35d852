"""The optimizer of a plan, which checks each step, and its state."""
