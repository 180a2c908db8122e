# Prompts and the head on a frozen ViT.
mode: prompts
epochs: 4
batch_size: 16
view: {crop_area: 0.8}
encoder: {prompts: deep, prompt_count: 4}
optimizer: {scratch_lr: 1e-3}
eval_every: 200
