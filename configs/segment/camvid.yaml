# Small street scenes on two CPU cores: many cheap steps on crops, with the rare classes favoured.
steps: 1800
eval_every: 600
data:
  fit: crop
  size: 128
  crop_zoom: 1.3
  rare_crops: 0.3
model:
  kind: upernet
  width: 0.25
loss:
  class_weights: sqrt
optimizer:
  lr: 2e-3
  backbone_lr_factor: 0.5
augment:
  shift: 0
  crop: 0
  blur: 0
