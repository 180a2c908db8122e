"""The networks: the SDF with its hash grid, and the heads that read its features."""
