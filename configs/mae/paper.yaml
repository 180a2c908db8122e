# ViT-Large on ImageNet as in He et al. (2021), for many GPUs.
epochs: 800
batch_size: 4096
microbatch_size: 64
normalize_pixels: true
encoder: {name: vit_large_patch16_224}
decoder: {width: 512, depth: 8, heads: 16}
optimizer: {lr: 1.5e-4, warmup_fraction: 0.05}
eval_every: 5000
run: {workers: 8}
