# Deep prompts for DINOv2-S on 96-pixel tissue tiles, on two CPU cores.
epochs: 6
encoder:
  name: facebook/dinov2-small
  size: 84  # six patches of 14
  prompts: deep
  prompt_count: 4
decoder: {width: 128, heads: 4}
curriculum: {sizes: loop, ratios: decay, loop_epochs: 1}
eval_every: null
optimizer: {lr: 2e-2}
