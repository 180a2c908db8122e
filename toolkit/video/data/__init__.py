"""From a folder of videos and captions to cached clips."""
