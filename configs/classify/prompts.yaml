# Prompts and the head on a frozen ViT, for images with no preferred orientation, such as tissue.
mode: prompts
epochs: 4
batch_size: 16
view: {crop_area: 0.8, flip_vertical: 0.5}
encoder: {prompts: deep, prompt_count: 4}
eval_every: 200
