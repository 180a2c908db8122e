"""Writing, verifying and resuming checkpoints, and the weights that a run exports."""
