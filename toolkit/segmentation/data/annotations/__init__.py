"""Labels as annotation tools export them. Each image's shapes are drawn once, into a mask in the cache."""
