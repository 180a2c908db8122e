# The reference trainer's variant, for GPUs: a constant EMA decay, and a learning rate divided by 5 every 15 epochs.
# It takes its networks, optimizer and views from its caller, so those here are common choices.
epochs: 60
batch_size: 256
encoder: {name: resnet50}
hidden_width: 4096
output_width: 256
target_momentum: 0.99
momentum_schedule: constant
optimizer: {kind: adam, lr: 3e-4, weight_decay: 0, beta2: 0.999, schedule: steps, warmup_fraction: 0}
eval_every: 5000
run: {workers: 8}
predictor_lr_factor: 1
