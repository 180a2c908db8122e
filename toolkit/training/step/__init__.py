"""What a training step is made of: the accelerator, batches, the update, EMA and schedules."""
