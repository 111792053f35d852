"""How a run samples and adds noise."""
