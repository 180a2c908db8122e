# GLOBER's released architecture and values, for eight GPUs. It starts from Stable Diffusion 1.5.
epochs: 5000
batch_size: 160
microbatch_size: 20
vae: stable-diffusion-v1-5/stable-diffusion-v1-5
data: {mirror: true, sample_by: videos}
clip: {size: 256, fps: 32}
condition: {kind: none}
encoder: {kind: query, key_frames: 8, key_stride: 2, widths: [320, 640], code_channels: 16}
control: {kind: stages}
unet: {name: stable-diffusion-v1-5/stable-diffusion-v1-5}
diffusion: {prediction: noise, timesteps: uniform}
auxiliary_weight: 0
auxiliary_warmup_fraction: 0
kl_weight: 1e-7
condition_dropout: 0.1
optimizer: {lr: 1e-4, beta2: 0.999, warmup_steps: 0, cooldown_fraction: 0, max_grad_norm: null}
checkpointing: true
eval_every: 1000
decoding: {steps: 50, spacing: leading, video_scale: 3, text_scale: 3, shared_noise: false}
run: {seed: 23, precision: fp16, workers: 4, keep_best: 2}
