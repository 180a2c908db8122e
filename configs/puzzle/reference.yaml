# The reference trainer's published run, for eight GPUs: deep prompts, looping tile sizes and a falling ratio.
epochs: 2000
batch_size: 1024
microbatch_size: 64
group_size: 8
encoder: {name: google/vit-base-patch16-224, prompts: deep}
decoder: {width: 512, depth: 8, heads: 16}
curriculum: {sizes: loop, ratios: decay}
optimizer: {lr: 1.5e-4, warmup_fraction: 0.05}
eval_every: 5000
run: {workers: 8}
