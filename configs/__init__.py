"""Presets, one folder per recipe. They install as `toolkit.configs`."""
