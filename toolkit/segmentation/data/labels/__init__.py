"""Deciding which classes a data set has, and how its masks encode them."""
