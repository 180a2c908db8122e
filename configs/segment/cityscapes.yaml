# The reference trainer's values, for a GPU. Its warm-up of three epochs is about 320 updates here.
epochs: 1000
batch_size: 48
microbatch_size: 8
eval_every: 310  # five epochs
ema_ramp_steps: 2000
data:
  size: 448
model:
  width: 1
optimizer:
  kind: sgd
  lr: 0.01
  reference_batch_size: 48
  momentum: 0.98
  schedule: one_cycle
  warmup_steps: 320
  first_batch_size: 8
run:
  workers: 4
