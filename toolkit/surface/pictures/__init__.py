"""Previews, novel views and a look at a scene before training."""
