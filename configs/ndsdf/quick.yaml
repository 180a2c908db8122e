# A room within about 2 minutes on two CPU cores.
steps: 1000
optimizer: {kind: lazy_adamw, cooldown_fraction: 0.1}
eval_every: null
preview_downscale: 2
mesh:
  cell_size: auto
  resolution: 192  # without depth to fuse
formerly: {steps: 1500}  # a stored run of that length keeps it
