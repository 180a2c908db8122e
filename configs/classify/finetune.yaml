# Full fine-tuning, with layer-wise learning-rate decay.
epochs: 30
label_smoothing: 0.1
optimizer: {scratch_lr: 1e-3, layer_decay: 0.75}
eval_every: 250
