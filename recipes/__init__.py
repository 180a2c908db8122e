"""Training scripts to run or to copy. They install as `toolkit.recipes`."""
