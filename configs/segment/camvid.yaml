# Small street scenes on two CPU cores: cheap steps on crops, which favour the rare classes.
steps: 2600
eval_every: null
data:
  fit: crop
  size: 128
  crop_zoom: 1.3
  rare_crops: 0.3
model:
  kind: upernet
  backbone: convnext_pico.d1_in1k
  width: 0.25
optimizer:
  lr: 2e-3
  backbone_lr_factor: 0.15
augment:
  shift: 0
  crop: 0
  blur: 0
