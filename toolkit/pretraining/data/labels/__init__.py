"""Classes and splits from tables of file names."""
