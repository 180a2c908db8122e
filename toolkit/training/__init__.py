"""Settings, runs, checkpoints and the parts of a step. `toolkit` itself exports the public names."""
