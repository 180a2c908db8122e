"""What any part may need, and what knows nothing of training: errors, files, randomness and collectives."""
