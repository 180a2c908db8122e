# A linear probe: logistic regression on standardised features.
mode: linear
steps: 3000
batch_size: 256
optimizer: {lr: 5e-3, weight_decay: 0.5, warmup_fraction: 0}
eval_every: 1000
