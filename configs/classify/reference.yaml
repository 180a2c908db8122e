# The reference trainer's values, for a GPU.
epochs: 50
batch_size: 8
view: {crop_area: 1, crop_aspect: 1, flip_vertical: 0.5, jitter: 1, jitter_limits: [0.15, 0.3, 0.3, 0.06]}
encoder: {name: google/vit-base-patch16-224}
optimizer: {kind: adam, lr: 1e-5, weight_decay: 0.01, warmup_fraction: 0, final_factor: 1}
eval_every: 1000
