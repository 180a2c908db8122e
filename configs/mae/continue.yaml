# Continue pre-training the published MAE, decoder included, on your own images and a GPU.
epochs: 50
batch_size: 128
microbatch_size: 64
encoder: {name: facebook/vit-mae-base}
decoder: {width: 512, depth: 8, heads: 16}
optimizer: {lr: 1.5e-4}
run: {workers: 8}
