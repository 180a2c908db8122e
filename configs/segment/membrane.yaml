# Electron microscopy from scratch, on two CPU cores. Such images have no preferred orientation and no colour.
steps: 1000
eval_every: 250
batch_size: 4
data:
  fit: crop
  size: 96
  val_names: ["2[4-9]"]  # neighbouring sections look alike, so a block is held out
  class_names: [membrane, cell]
augment:
  flip_vertical: 0.5
  shift: 0
  crop: 0
  blur: 0
