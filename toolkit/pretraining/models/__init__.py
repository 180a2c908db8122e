"""Encoders, their pretrained weights, and the decoders of masked autoencoders."""
