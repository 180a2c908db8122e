# ResNet-50 on ImageNet as in Grill et al. (2020), for many GPUs.
epochs: 1000
batch_size: 4096
microbatch_size: 128
encoder: {name: resnet50}
hidden_width: 4096
output_width: 256
target_momentum: 0.996
optimizer: {kind: lars, lr: 0.2, weight_decay: 1.5e-6, warmup_fraction: 0.01}
eval_every: 5000
run: {workers: 8}
predictor_lr_factor: 1
