"""From a scene's frames to rays on the training device."""
