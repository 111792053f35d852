"""From the user's data to each step's `Batch`."""
