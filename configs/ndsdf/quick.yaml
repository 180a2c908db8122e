# A room within about 2 minutes on two CPU cores.
steps: 1000
optimizer: {kind: lazy_adamw, cooldown_fraction: 0.1}
eval_every: null
preview_downscale: 2
loss: {point_sdf: 2}
mesh:
  cell_size: auto
  resolution: 192  # without depth to fuse
formerly: {steps: 1500, loss: {point_sdf: 0.5}}  # a run that was stored with these keeps them
