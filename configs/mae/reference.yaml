# The reference trainer's values, for GPUs.
epochs: 200
batch_size: 128
microbatch_size: 64
view: {crop_area: 0.8, crop_aspect: 1, flip_vertical: 0.5}
encoder: {name: vit_base_patch16_224}
decoder: {width: 512, depth: 8, heads: 16}
optimizer: {lr: 1.5e-4}
eval_every: 5000
run: {workers: 8}
