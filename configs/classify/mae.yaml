# MAE's published fine-tuning of a ViT-Base on ImageNet, for GPUs.
epochs: 100
batch_size: 1024
label_smoothing: 0.1
view: {crop_area: 0.08}
augment: {mixup: 0.8, cutmix: 1, rand_augment: 9, erasing: 0.25}
encoder: {name: facebook/vit-mae-base, pool: mean, drop_path: 0.1}
optimizer: {lr: 5e-4, reference_batch_size: 256, layer_decay: 0.65, warmup_fraction: 0.05}
eval_every: 1000
run: {workers: 8}
