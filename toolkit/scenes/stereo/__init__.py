"""Depth from posed photos, by multi-view stereo."""
