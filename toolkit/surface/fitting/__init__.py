"""From renders to updates: loss terms, the angle map and the optimizer."""
