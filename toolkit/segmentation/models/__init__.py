"""Networks that take (B, 3, H, W) images in [0, 1] and return a list of (B, C, H, W) logits, the prediction first."""
