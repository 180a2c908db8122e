# GLOBER's size and values, for eight GPUs. Set decoder to a run of video_decoder.py with its reference.yaml.
epochs: 10000
batch_size: 192
microbatch_size: 24
data: {mirror: true, sample_by: videos}
transformer: {width: 1152, depth: 28, heads: 16, patch_size: 1}
diffusion: {prediction: noise, timesteps: uniform}
optimizer: {lr: 1e-5, beta2: 0.999, warmup_steps: 0, cooldown_fraction: 0, max_grad_norm: null}
checkpointing: true
eval_every: 5000
sampling: {steps: 50, spacing: leading}
decoding: {steps: 50, spacing: leading, video_scale: 1.5, text_scale: 1.5, shared_noise: false}
run: {seed: 23, precision: fp16, workers: 4, keep_best: 2}
