# The shape of Stable Diffusion's autoencoder, for GPUs. Its published weights, which also had perceptual and
# adversarial losses, are sharper than this recipe's: prefer them for natural video.
steps: 200000
batch_size: 64
microbatch_size: 8
clip: {size: 256, fps: 1}
widths: [128, 256, 512, 512]
depth: 2
middle_attention: true
swap_colors: 0
optimizer: {lr: 1e-4, warmup_steps: 1000}
eval_every: 5000
run: {workers: 4}
